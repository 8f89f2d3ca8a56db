//! Drawing in SVG: a canvas, and logarithmic axes.
//!
//! An x is a percentage of the width and a y is in pixels, so a chart fits any screen and its text
//! keeps its size.

use std::fmt::Write;

use super::html::Html;
use crate::table::escape_html;

/// The x of the right edge.
pub const WIDTH: f64 = 100.0;
/// The room below a plot for its ticks and their title.
pub const AXIS_HEIGHT: f64 = 42.0;
/// As many labels as fit across a phone.
const MAX_TICKS: usize = 7;
/// An axis reaches this factor beyond its values.
const MARGIN: f64 = 1.2;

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
        let (low, high) = values
            .into_iter()
            .filter(|value| (1e-30..1e30).contains(value))
            .map(|value| (value, value))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or((1.0, 1.0));
        Self {
            low: low / MARGIN,
            high: high * MARGIN,
            from,
            to,
        }
    }

    pub fn at(&self, value: f64) -> f64 {
        let from_low = (value.clamp(self.low, self.high) / self.low).ln();
        self.from + (self.to - self.from) * from_low / (self.high / self.low).ln()
    }

    /// The finest set of round values that is not too many.
    fn ticks(&self) -> Vec<f64> {
        // As tenths, so that each is parsed exactly.
        const STEPS: [&[u8]; 4] = [
            &[10, 12, 14, 16, 18, 20, 25, 30, 35, 40, 50, 60, 70, 80, 90],
            &[10, 15, 20, 30, 50, 70],
            &[10, 20, 50],
            &[10],
        ];
        let exponents = self.low.log10().floor() as i32 - 1..=self.high.log10() as i32;
        let mut ticks = Vec::new();
        for steps in STEPS {
            ticks.clear();
            for exponent in exponents.clone() {
                let round = steps.iter().map(|step| format!("{step}e{exponent}"));
                ticks.extend(round.filter_map(|text| text.parse::<f64>().ok()));
            }
            ticks.retain(|value| (self.low..=self.high).contains(value));
            if ticks.len() <= MAX_TICKS {
                return ticks;
            }
        }
        let stride = ticks.len().div_ceil(MAX_TICKS);
        ticks.into_iter().step_by(stride).collect()
    }
}

fn tick_label(value: f64) -> String {
    if (1e-3..1e6).contains(&value) {
        value.to_string()
    } else {
        format!("{value:e}")
    }
}

pub struct Canvas {
    height: f64,
    shapes: String,
    has_left_labels: bool,
}

impl Canvas {
    pub fn new(height: f64) -> Self {
        Self {
            height,
            shapes: String::new(),
            has_left_labels: false,
        }
    }

    /// `anchor` is `start`, `middle` or `end`. Text that the edge cuts is whole under the pointer.
    pub fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let text = escape_html(text);
        let _ = writeln!(
            self.shapes,
            r#"<text x="{x:.2}%" y="{y:.1}" dy=".35em" text-anchor="{anchor}">{text}<title>{text}</title></text>"#
        );
    }

    /// A few characters in the margin to the left of the plot.
    pub fn left_label(&mut self, y: f64, text: &str) {
        self.has_left_labels = true;
        let _ = writeln!(
            self.shapes,
            r#"<text x="-6" y="{y:.1}" dy=".35em" text-anchor="end">{}</text>"#,
            escape_html(text)
        );
    }

    /// A line in the style sheet's `class`.
    pub fn line(&mut self, class: &str, points: &[(f64, f64)]) {
        self.segments(&format!("class=\"{class}\""), points);
    }

    pub fn curve(&mut self, color: &str, points: &[(f64, f64)]) {
        self.segments(&format!("class=\"curve\" stroke=\"{color}\""), points);
    }

    /// A polyline takes no percentages.
    fn segments(&mut self, attributes: &str, points: &[(f64, f64)]) {
        for [(x1, y1), (x2, y2)] in points.array_windows() {
            let _ = writeln!(
                self.shapes,
                r#"<line {attributes} x1="{x1:.2}%" y1="{y1:.1}" x2="{x2:.2}%" y2="{y2:.1}"/>"#
            );
        }
    }

    pub fn dot(&mut self, x: f64, y: f64, color: &str, tip: &str) {
        let _ = writeln!(
            self.shapes,
            r#"<circle cx="{x:.2}%" cy="{y:.1}" r="4" fill="{color}"><title>{}</title></circle>"#,
            escape_html(tip)
        );
    }

    /// Centred on `y`.
    pub fn bar(&mut self, [left, right]: [f64; 2], y: f64, height: f64, color: &str, tip: &str) {
        const LEAST_WIDTH: f64 = 0.1;
        let top = y - height / 2.0;
        let width = (right - left).max(LEAST_WIDTH);
        let _ = writeln!(
            self.shapes,
            r#"<rect x="{left:.2}%" y="{top:.1}" width="{width:.2}%" height="{height:.1}" fill="{color}"><title>{}</title></rect>"#,
            escape_html(tip)
        );
    }

    /// Grid lines from the top down to `bottom`, with their labels and a title below.
    pub fn x_axis(&mut self, axis: LogAxis, bottom: f64, title: &str) {
        for value in axis.ticks() {
            self.x_tick(axis.at(value), bottom, &tick_label(value));
        }
        self.text(WIDTH / 2.0, bottom + 30.0, "middle", title);
    }

    pub fn x_tick(&mut self, x: f64, bottom: f64, label: &str) {
        /// Nearer to an edge than this, a centred label would be cut.
        const EDGE: f64 = 4.0;
        let anchor = match x {
            ..EDGE => "start",
            _ if x > WIDTH - EDGE => "end",
            _ => "middle",
        };
        self.line("grid", &[(x, 0.0), (x, bottom)]);
        self.text(x, bottom + 12.0, anchor, label);
    }

    pub fn y_axis(&mut self, axis: LogAxis) {
        for value in axis.ticks() {
            let y = axis.at(value);
            self.line("grid", &[(0.0, y), (WIDTH, y)]);
            self.left_label(y, &tick_label(value));
        }
    }

    pub fn into_figure(self, caption: &str) -> Html {
        let class = if self.has_left_labels { "plot" } else { "rows" };
        let svg = format!(
            "<div class=\"{class}\"><svg height=\"{:.0}\" role=\"img\" aria-label=\"{}\">\n{}</svg></div>",
            self.height,
            escape_html(caption),
            self.shapes
        );
        Html::figure(caption, Html::markup(svg))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_gets_a_few_round_ticks() {
        let ticks = |low, high| LogAxis::over([low, high], 0.0, WIDTH).ticks();
        assert_eq!(ticks(12.0, 13.0), [10.0, 12.0, 14.0]);
        assert_eq!(ticks(1.0, 50.0), [1.0, 2.0, 5.0, 10.0, 20.0, 50.0]);
        assert_eq!(ticks(0.003, 40.0), [0.01, 0.1, 1.0, 10.0]);
        assert_eq!(ticks(1e-9, 1e9).len(), MAX_TICKS);
    }
}
