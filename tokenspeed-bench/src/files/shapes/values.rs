//! From a written name and value to an op's key and its value.

use std::fmt;

use tokenspeed_kernel::{Key, KeyKind, OpTable, Value};

/// A value as it was written.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Empty,
    /// A JSON number, in which `.` can only be a decimal point.
    Number(String),
    Text(String),
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => Ok(()),
            Self::Number(text) | Self::Text(text) => f.write_str(text),
        }
    }
}

/// The key that `name` stands for, and whether it stands only for its maximum. An exact spelling
/// wins, so that an op may have both `n` and `N`.
pub fn find_key(op: &OpTable, name: &str) -> Option<(&'static Key, bool)> {
    let names = || {
        op.keys().iter().flat_map(|key| {
            [&key.name]
                .into_iter()
                .chain(key.aliases)
                .chain(key.bounds)
                .map(move |known| (key, *known))
        })
    };
    let found = names()
        .find(|(_, known)| *known == name)
        .or_else(|| names().find(|(_, known)| known.eq_ignore_ascii_case(name)));
    found.map(|(key, known)| (key, key.bounds.contains(&known)))
}

impl Cell {
    pub fn value_of(&self, key: &Key) -> Result<Value, String> {
        let (name, written) = (key.name, self.to_string());
        let (text, shown) = (written.trim().to_lowercase(), format!("{written:.40}"));
        match key.kind {
            KeyKind::Flag => match text.as_str() {
                "true" | "yes" | "y" | "on" | "1" | "1.0" | "1,0" => Ok(true.into()),
                "false" | "no" | "n" | "off" | "0" | "0.0" | "0,0" => Ok(false.into()),
                _ => Err(format!("{name} must be true or false, not {shown:?}")),
            },
            KeyKind::Choice(choices) => {
                let choice = choices
                    .iter()
                    .find(|choice| choice.eq_ignore_ascii_case(&text));
                choice.map(|&choice| choice.into()).ok_or_else(|| {
                    format!(
                        "{name} must be one of {}, not {shown:?}",
                        choices.join(", ")
                    )
                })
            }
            _ => size(&text, matches!(self, Self::Number(_)))
                .map(Value::from)
                .map_err(|why| format!("{name}={shown} {why}")),
        }
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The digits of `1,234,567`, and how many groups they were in.
fn ungrouped(text: &str, separator: char) -> Option<(String, usize)> {
    let groups: Vec<_> = text.split(separator).collect();
    let is_grouped = groups.len() > 1
        && groups[0].len() <= 3
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    (is_grouped && groups.iter().all(|group| is_digits(group)))
        .then(|| (groups.concat(), groups.len()))
}

/// Works on the digits, so that nothing is rounded.
pub(super) fn size(text: &str, is_json_number: bool) -> Result<u64, &'static str> {
    const NOT_A_SIZE: &str = "is not a positive integer";
    let mut text = text.strip_prefix('+').unwrap_or(text).to_owned();
    for separator in [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_']
        .into_iter()
        .filter(|_| !is_json_number)
    {
        match ungrouped(&text, separator) {
            Some((_, 2)) if matches!(separator, ',' | '.') => {
                return Err("is ambiguous: the mark may group thousands or start decimals");
            }
            Some((digits, _)) => text = digits,
            None => {}
        }
    }
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    let shift = i64::from(exponent.parse::<i16>().map_err(|_| NOT_A_SIZE)?) - fraction.len() as i64;
    let (kept, dropped) = digits
        .split_at_checked(
            digits
                .len()
                .saturating_sub(shift.min(0).unsigned_abs() as usize),
        )
        .ok_or(NOT_A_SIZE)?;
    if !is_digits(kept)
        || dropped.bytes().any(|byte| byte != b'0')
        || kept.bytes().all(|byte| byte == b'0')
    {
        return Err(NOT_A_SIZE);
    }
    if shift > 0 && !is_json_number {
        return Err("is ambiguous: a spreadsheet may have rounded its last digits away");
    }
    kept.parse::<u64>()
        .ok()
        .zip(10u64.checked_pow(shift.max(0) as u32))
        .and_then(|(kept, scale)| kept.checked_mul(scale))
        .ok_or("is too large")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_exactly_or_refused() {
        for text in [
            "4096",
            "+4096",
            "4096.0",
            "4096,00",
            "4096.000",
            "4.096e+03",
            "4 096",
            "4'096",
            "4_096",
            "04096",
        ] {
            assert_eq!(size(text, false), Ok(4096), "{text}");
        }
        assert_eq!(
            [
                size("1,048,576", false),
                size("4.000", true),
                size("1e3", true)
            ],
            [Ok(1_048_576), Ok(4), Ok(1000)]
        );
        for (cause, texts) in [
            ("ambiguous", &["4,096", "4.096", "4.000", "1.43e+04"][..]),
            (
                "positive integer",
                &[
                    "0", "-1", "1.5", "", "nan", "0x10", "1e-1", "4k", "1,2,3", "4.é",
                ],
            ),
            ("too large", &["18446744073709551616"]),
        ] {
            texts
                .iter()
                .for_each(|text| assert!(size(text, false).unwrap_err().contains(cause), "{text}"));
        }
    }
}
