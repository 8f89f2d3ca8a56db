//! Names and figures as they stand in sentences.

use crate::names::shortened;

const NAME_WIDTH: usize = 72;

/// A kernel's name, short enough for a sentence.
pub fn brief(name: &str) -> String {
    shortened(name, NAME_WIDTH)
}

/// Such as `1 shape` or `2 shapes`.
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}

/// Such as `12.5%`.
pub fn share(part: f64, whole: f64) -> String {
    format!("{:.1}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

/// One unit for a total and all of its parts, so that a reader can add them up.
#[derive(Clone, Copy)]
pub struct TimeUnit {
    pub name: &'static str,
    ns: f64,
}

impl TimeUnit {
    /// The total gets at least four digits.
    pub fn for_total(total_ns: f64) -> Self {
        let (name, ns) = match total_ns {
            ..1e6 => ("us", 1e3),
            ..1e10 => ("ms", 1e6),
            _ => ("s", 1e9),
        };
        Self { name, ns }
    }

    /// The time that its [figure](Self::figure) stands for.
    pub fn rounded(self, time_ns: f64) -> f64 {
        let last_digit_ns = self.ns / 1e3;
        (time_ns / last_digit_ns).round() * last_digit_ns
    }

    /// Such as `1.250`.
    pub fn figure(self, time_ns: f64) -> String {
        // An empty sum is -0, which would be printed with its sign.
        format!("{:.3}", self.rounded(time_ns) / self.ns + 0.0)
    }

    /// Such as `1.250 ms`.
    pub fn time(self, time_ns: f64) -> String {
        format!("{} {}", self.figure(time_ns), self.name)
    }

    /// Such as `Total (ms)`.
    pub fn heading(self, title: &str) -> String {
        format!("{title} ({})", self.name)
    }
}
