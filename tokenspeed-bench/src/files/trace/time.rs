//! A trace's times, to the nanosecond. As Unix microseconds, an `f64` would round them to 250 ns.

/// Times up to the year 2116, so that the sum or difference of two cannot overflow.
const MAX_NS: i64 = i64::MAX / 2;

/// The time that a JSON number of microseconds stands for. Some tools put it in quotes.
pub fn nanoseconds(microseconds: &str) -> Option<i64> {
    let text = microseconds.trim_matches('"');
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let exact = whole
        .parse::<u64>()
        .ok()
        .filter(|_| fraction.bytes().all(|byte| byte.is_ascii_digit()));
    let time = match exact {
        Some(whole) => {
            let digits = fraction.bytes().chain(*b"0000").take(4);
            let tenths = digits.fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
            let whole_ns = i64::try_from(whole).ok()?.checked_mul(1000)?;
            whole_ns.checked_add((tenths + 5) / 10)?
        }
        None => {
            let time = text.parse::<f64>().ok().filter(|time| time.is_finite())?;
            (time * 1e3).round() as i64
        }
    };
    (-MAX_NS..MAX_NS).contains(&time).then_some(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_keeps_its_nanoseconds() {
        for (text, time) in [
            ("1740000000000000.123", Some(1_740_000_000_000_000_123)),
            ("0.9996", Some(1000)),
            ("\"40\"", Some(40_000)),
            ("-1.5", Some(-1500)),
            ("1.5e3", Some(1_500_000)),
            ("1e308", None),
            ("null", None),
        ] {
            assert_eq!(nanoseconds(text), time, "{text}");
        }
    }
}
