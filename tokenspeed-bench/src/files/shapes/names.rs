//! What the name of a column stands for.

use tokenspeed_kernel::{DType, Key, OpTable};

use super::Cell;

/// Columns that are no part of the shape.
pub fn is_setting(name: &str) -> bool {
    name.eq_ignore_ascii_case("dtype") || name.eq_ignore_ascii_case("op")
}

/// The row numbers that pandas and spreadsheets add.
pub fn is_index(name: &str) -> bool {
    let name = name.to_lowercase();
    ["index", "level_0", "#"].contains(&name.as_str()) || name.starts_with("unnamed: ")
}

/// The label that a spreadsheet gives a row of sums.
pub fn is_total(cell: &Cell) -> bool {
    let label = cell.to_string().to_lowercase();
    ["total", "totals", "grand total", "subtotal"].contains(&label.trim_end_matches(':'))
}

/// The keys of `op` of which `name` may be a misspelling.
pub fn keys_like(name: &str, op: &OpTable) -> impl Iterator<Item = &'static Key> {
    op.keys().iter().filter(move |key| {
        let mut spellings = [&key.name].into_iter().chain(key.aliases).chain(key.bounds);
        spellings.any(|known| is_near_miss(name, known))
    })
}

/// Whether this column was probably meant to be `dtype`.
pub fn is_like_dtype(name: &str, cell: &Cell) -> bool {
    is_near_miss(name, "dtype") && cell.to_string().parse::<DType>().is_ok()
}

pub fn is_near_miss(name: &str, key: &str) -> bool {
    let letters = |name: &str| {
        let letters = name.chars().filter(|c| c.is_alphabetic());
        letters.flat_map(char::to_lowercase).collect::<String>()
    };
    let name = letters(name);
    let key = letters(key);
    let allowed_edits = match key.len() {
        // Any short name is one edit from a letter, as `bw` is from `B`.
        0..4 => {
            let rest = name.replacen(&key, "", 1);
            return name.contains(&key) && ["", &key, "dim", "size"].contains(&&*rest);
        }
        4..8 => 1,
        _ => 2,
    };
    name.len().abs_diff(key.len()) <= allowed_edits
        && strsim::osa_distance(&name, &key) <= allowed_edits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typo_is_near_and_another_word_is_not() {
        for (name, key) in [
            ("KK", "K"),
            ("K_dim", "K"),
            ("size K", "K"),
            ("K2", "K"),
            ("bais", "bias"),
            ("SeqLen", "seq_len"),
            ("num_kv_head", "num_kv_heads"),
        ] {
            assert!(is_near_miss(name, key), "{name}");
        }
        for (name, key) in [
            ("bw", "B"),
            ("splitK", "K"),
            ("Q", "K"),
            ("scaleAB", "scales"),
            ("outdtype", "dtype"),
        ] {
            assert!(!is_near_miss(name, key), "{name}");
        }
    }
}
