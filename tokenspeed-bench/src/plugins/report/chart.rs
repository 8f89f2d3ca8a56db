//! Drawing in SVG: a canvas, and logarithmic axes.

use std::fmt::Write;

use crate::table::escape_html;

pub const WIDTH: f64 = 960.0;

/// Okabe and Ito's colours, which people with colour blindness can tell apart.
const COLORS: [&str; 8] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#b8a800",
];

pub fn color(series: usize) -> &'static str {
    COLORS[series % COLORS.len()]
}

/// Maps positive values to positions.
#[derive(Clone, Copy)]
pub struct LogAxis {
    pub low: f64,
    pub high: f64,
    from: f64,
    to: f64,
}

impl LogAxis {
    /// Covers `values` with a little room, between two positions.
    pub fn over(values: impl IntoIterator<Item = f64>, from: f64, to: f64) -> Self {
        let values = values
            .into_iter()
            .filter(|value| (1e-30..1e30).contains(value));
        let (low, high) = values
            .fold(None, |range, value| {
                Some(range.map_or((value, value), |(low, high): (f64, f64)| {
                    (low.min(value), high.max(value))
                }))
            })
            .unwrap_or((1.0, 1.0));
        Self {
            low: low / 1.5,
            high: high * 1.5,
            from,
            to,
        }
    }

    pub fn at(&self, value: f64) -> f64 {
        self.from
            + (self.to - self.from) * (value.clamp(self.low, self.high) / self.low).ln()
                / (self.high / self.low).ln()
    }

    /// Each round value in range, with its label.
    fn ticks(&self) -> Vec<(f64, String)> {
        let steps: &[u8] = if self.high / self.low > 3000.0 {
            &[1]
        } else {
            &[1, 2, 5]
        };
        let round = (-31..31).flat_map(|exponent| {
            steps
                .iter()
                .filter_map(move |step| format!("{step}e{exponent}").parse::<f64>().ok())
        });
        round
            .filter(|value| (self.low..=self.high).contains(value))
            .map(|value| (self.at(value), value.to_string()))
            .collect()
    }
}

pub struct Canvas {
    height: f64,
    shapes: String,
}

impl Canvas {
    pub fn new(height: f64) -> Self {
        Self {
            height,
            shapes: String::new(),
        }
    }

    /// `anchor` is `start`, `middle` or `end`. Long text is cut, and shown whole under the pointer.
    pub fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let shown = if text.chars().count() > 44 {
            format!("{text:.43}…")
        } else {
            text.into()
        };
        let _ = writeln!(
            self.shapes,
            r#"<text x="{x:.1}" y="{y:.1}" dy=".35em" text-anchor="{anchor}">{}<title>{}</title></text>"#,
            escape_html(&shown),
            escape_html(text)
        );
    }

    pub fn line(&mut self, class: &str, points: &[(f64, f64)]) {
        let points: Vec<_> = points
            .iter()
            .map(|(x, y)| format!("{x:.1},{y:.1}"))
            .collect();
        let _ = writeln!(
            self.shapes,
            r#"<polyline class="{class}" points="{}"/>"#,
            points.join(" ")
        );
    }

    pub fn dot(&mut self, x: f64, y: f64, color: &str, tip: &str) {
        let _ = writeln!(
            self.shapes,
            r#"<circle cx="{x:.1}" cy="{y:.1}" r="5" fill="{color}" fill-opacity=".85"><title>{}</title></circle>"#,
            escape_html(tip)
        );
    }

    /// Centred on `y`.
    pub fn bar(&mut self, [left, right]: [f64; 2], y: f64, height: f64, color: &str, tip: &str) {
        let (top, width) = (y - height / 2.0, (right - left).max(1.0));
        let _ = writeln!(
            self.shapes,
            r#"<rect x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}" fill="{color}"><title>{}</title></rect>"#,
            escape_html(tip)
        );
    }

    /// Grid lines from the top down to `bottom`, with their labels and a title below.
    pub fn x_axis(&mut self, axis: LogAxis, bottom: f64, title: &str) {
        for (x, label) in axis.ticks() {
            self.line("grid", &[(x, 0.0), (x, bottom)]);
            self.text(x, bottom + 12.0, "middle", &label);
        }
        self.text(axis.from.midpoint(axis.to), bottom + 32.0, "middle", title);
    }

    pub fn y_axis(&mut self, axis: LogAxis, left: f64, title: &str) {
        for (y, label) in axis.ticks() {
            self.line("grid", &[(left, y), (WIDTH, y)]);
            self.text(left - 6.0, y, "end", &label);
        }
        self.text(0.0, 8.0, "start", title);
    }

    pub fn into_figure(self, caption: &str) -> String {
        let (Self { height, shapes }, caption) = (self, escape_html(caption));
        format!(
            "<figure><figcaption>{caption}</figcaption>\n<svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{caption}\">\n{shapes}</svg></figure>\n"
        )
    }
}
