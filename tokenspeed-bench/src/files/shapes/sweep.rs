//! A cell that stands for several values: `1..512`, or `[1,8,64]`.

use super::{Cell, MAX_SHAPES, values::size};

/// `None` if the cell is one value.
pub fn values(cell: &Cell) -> Option<Result<Vec<Cell>, String>> {
    let Cell::Text(text) = cell else { return None };
    match text.trim().strip_prefix('[') {
        Some(list) => Some(listed(list)),
        None => doubling(text),
    }
}

/// `rest` follows the opening bracket. An item may be a range.
fn listed(rest: &str) -> Result<Vec<Cell>, String> {
    let items = rest.strip_suffix(']').ok_or("lacks its closing bracket")?;
    let items = items
        .split(',')
        .map(|item| item.trim().trim_matches(['"', '\'']));
    let mut values = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        match doubling(item) {
            Some(range) => values.extend(range?),
            None if item == "null" => values.push(Cell::Empty),
            None => values.push(Cell::Text(item.into())),
        }
        if values.len() > MAX_SHAPES {
            return Err(format!("is more than the limit of {MAX_SHAPES} shapes"));
        }
    }
    match values.is_empty() {
        true => Err("is an empty list".into()),
        false => Ok(values),
    }
}

/// Both ends are included, so `1..100` ends in 64 and 100.
fn doubling(text: &str) -> Option<Result<Vec<Cell>, String>> {
    let (first, last) = text.split_once("..")?;
    let ends = [first, last.trim_start_matches('=')].map(|end| size(end.trim(), false));
    Some(match ends {
        [Ok(first), Ok(last)] if first <= last => {
            let doubled = std::iter::successors(Some(first), |size| size.checked_mul(2));
            let sizes = doubled.take_while(|&size| size < last).chain([last]);
            Ok(sizes.map(|size| Cell::Number(size.to_string())).collect())
        }
        [Ok(_), Ok(_)] => Err("ends before it starts".into()),
        [Err(why), _] | [_, Err(why)] => Err(format!("has an end that {why}")),
    })
}
