//! Bars in plain HTML, whose labels the browser fits.

use std::fmt::Write;

use super::html::Html;
use crate::{table::escape_html, words::brief};

pub struct Bar {
    pub name: String,
    pub length: f64,
    /// The figures beside it.
    pub amount: String,
}

/// One bar a row. The longest fills its row.
pub fn rows(bars: &[Bar]) -> Html {
    let lengths = bars.iter().map(|bar| bar.length);
    let longest = lengths.fold(f64::MIN_POSITIVE, f64::max);
    let mut rows = String::new();
    for bar in bars {
        let name = escape_html(&bar.name);
        let shown = escape_html(&brief(&bar.name));
        let _ = writeln!(
            rows,
            r#"<span class="name" title="{name}">{shown}</span><span class="bar" style="width:{:.2}%"></span><span class="amount">{}</span>"#,
            100.0 * bar.length / longest,
            escape_html(&bar.amount)
        );
    }
    Html::markup(rows).inside("div class=\"bars\"")
}

/// The bars end to end, each in its colour, and their legend.
pub fn stack(bars: &[(&'static str, Bar)]) -> Html {
    let whole: f64 = bars.iter().map(|(_, bar)| bar.length).sum();
    let mut segments = String::new();
    let mut labels = Vec::new();
    for (color, bar) in bars {
        let label = format!("{} {}", bar.name, bar.amount);
        let _ = write!(
            segments,
            r#"<span style="width:{:.2}%;background:{color}" title="{}"></span>"#,
            100.0 * bar.length / whole.max(f64::MIN_POSITIVE),
            escape_html(&label)
        );
        labels.push((*color, label));
    }
    let mut html = Html::markup(segments).inside("div class=\"stack\"");
    html += Html::legend(labels.iter().map(|(color, label)| (*color, label.as_str())));
    html
}
