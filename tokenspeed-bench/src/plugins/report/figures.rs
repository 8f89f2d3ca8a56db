//! The charts of one op's results.

use std::collections::BTreeSet;

use tokenspeed_kernel::Shape;

use super::{
    chart::{AXIS_HEIGHT, Canvas, LogAxis, WIDTH, color},
    html::Html,
};
use crate::CaseResult;

/// A label, and under it what it names.
const ROW: f64 = 38.0;
const LABEL_Y: f64 = 9.0;
const MARK_Y: f64 = 26.0;
pub const PLOT_HEIGHT: f64 = 220.0;
/// More rows would bury the rest of the page. The tables have every shape.
const MAX_ROWS: usize = 16;

/// The ranked results of one op, dtype and device, by problem.
pub struct Group<'a> {
    /// None of them is empty.
    pub problems: Vec<Vec<&'a CaseResult>>,
    /// Sorted.
    kernels: Vec<&'a str>,
}

impl<'a> Group<'a> {
    pub fn new(all: &[&'a [CaseResult]]) -> Self {
        let mut problems = Vec::new();
        let mut kernels = BTreeSet::new();
        for rivals in all {
            let ranked = Vec::from_iter(rivals.iter().filter(|it| it.median_us().is_some()));
            kernels.extend(ranked.iter().map(|result| result.kernel.as_str()));
            if !ranked.is_empty() {
                problems.push(ranked);
            }
        }
        Self {
            problems,
            kernels: Vec::from_iter(kernels),
        }
    }

    fn results(&self) -> impl Iterator<Item = &'a CaseResult> {
        self.problems.iter().flatten().copied()
    }

    pub fn color(&self, result: &CaseResult) -> &'static str {
        let place = self.kernels.binary_search(&result.kernel.as_str());
        color(place.unwrap_or(0))
    }

    pub fn legend(&self) -> Html {
        let kernels = self.kernels.iter().enumerate();
        Html::legend(kernels.map(|(place, &kernel)| (color(place), kernel)))
    }

    pub fn roofline(&self) -> Html {
        let points = Vec::from_iter(self.results().filter_map(|result| {
            let cost = result.cost.filter(|cost| cost.bytes > 0.0)?;
            Some((result, cost.flops / cost.bytes, result.tflops()?))
        }));
        if points.is_empty() {
            return Html::default();
        }
        let roof = self.results().find_map(|result| result.roofline);
        let peak = roof.and_then(|roof| roof.known_peak_tflops());
        let ridge = roof
            .zip(peak)
            .map(|(roof, peak)| peak * 1e3 / roof.peak_gb_s);
        let ceiling = |intensity: f64| {
            let by_memory = intensity * roof?.peak_gb_s / 1e3;
            Some(peak.map_or(by_memory, |peak| peak.min(by_memory)))
        };

        let intensities = points.iter().map(|&(_, intensity, _)| intensity);
        let around_ridge = ridge.into_iter().flat_map(|ridge| [ridge, 2.0 * ridge]);
        let x = LogAxis::over(intensities.chain(around_ridge), 0.0, WIDTH);
        let rates = points.iter().map(|&(.., tflops)| tflops);
        let roof_ends = [x.low, x.high].into_iter().filter_map(ceiling);
        let y = LogAxis::over(rates.chain(roof_ends), PLOT_HEIGHT, 0.0);

        let mut canvas = Canvas::new(PLOT_HEIGHT + AXIS_HEIGHT);
        canvas.x_axis(x, PLOT_HEIGHT, "FLOPs per byte");
        canvas.y_axis(y);
        let corners = [Some(x.low), ridge, Some(x.high)]
            .into_iter()
            .flatten()
            .filter_map(|intensity| Some((x.at(intensity), y.at(ceiling(intensity)?))));
        canvas.line("roof", &Vec::from_iter(corners));
        for (result, intensity, tflops) in points {
            let tip = format!("{}, {}: {tflops:.3} TFLOP/s", result.kernel, result.shape);
            canvas.dot(x.at(intensity), y.at(tflops), self.color(result), &tip);
        }
        let line = match (roof, peak) {
            (None, _) => "an export holds no ceilings",
            (_, None) => "the line is the memory's ceiling, and that of arithmetic is unknown",
            _ => "the line is the device's measured ceiling",
        };
        canvas.into_figure(&format!("Roofline. In TFLOP/s; {line}."))
    }

    /// The group has a problem.
    pub fn latencies(&self) -> Html {
        let shown = &self.problems[..self.problems.len().min(MAX_ROWS)];
        let bottom = ROW * shown.len() as f64;
        let medians = shown.iter().flatten().filter_map(|it| it.median_us());
        let x = LogAxis::over(medians, 0.0, WIDTH);
        // What all shapes share goes in the caption, so that a label's end is not cut off.
        let first = &shown[0][0].shape;
        let is_shared = |key: &str| {
            shown
                .iter()
                .all(|it| it[0].shape.get(key) == first.get(key))
        };

        let mut canvas = Canvas::new(bottom + AXIS_HEIGHT);
        canvas.x_axis(x, bottom, "median, µs");
        for (row, rivals) in shown.iter().enumerate() {
            let top = ROW * row as f64;
            let y = top + MARK_Y;
            let label = keys_where(&rivals[0].shape, |key| !is_shared(key));
            canvas.text(0.0, top + LABEL_Y, "start", &label.to_string());
            canvas.line("grid", &[(0.0, y), (WIDTH, y)]);
            // The fastest is drawn last, on top.
            for result in rivals.iter().rev() {
                let time = result.median_us().unwrap_or_default();
                let tip = format!("{}: {time:.2} µs", result.kernel);
                canvas.dot(x.at(time), y, self.color(result), &tip);
            }
        }
        let mut caption = "Latency by shape and kernel".to_owned();
        let shared = keys_where(first, is_shared);
        if !shared.is_empty() {
            caption += &format!(", at {shared}");
        }
        if self.problems.len() > MAX_ROWS {
            caption += &format!(": the first {MAX_ROWS} of {}", self.problems.len());
        }
        canvas.into_figure(&(caption + "."))
    }

    /// A histogram per kernel on one problem, each on the same axis.
    pub fn distributions(&self, rivals: &[CaseResult]) -> Html {
        const BINS: usize = 120;
        const BIN_WIDTH: f64 = WIDTH / BINS as f64;
        const TALLEST: f64 = 18.0;
        let ranked = rivals.iter().filter(|result| result.median_us().is_some());
        let sampled = Vec::from_iter(
            ranked.filter_map(|result| Some((result, &result.timing.as_ref()?.samples_us))),
        );
        if sampled.is_empty() {
            return Html::default();
        }
        let bottom = ROW * sampled.len() as f64;
        let all_samples = sampled.iter().flat_map(|(_, samples)| samples.iter());
        let x = LogAxis::over(all_samples.copied(), 0.0, WIDTH);

        let mut canvas = Canvas::new(bottom + AXIS_HEIGHT);
        canvas.x_axis(x, bottom, "µs per call");
        for (row, (result, samples)) in sampled.into_iter().enumerate() {
            let top = ROW * row as f64;
            canvas.text(0.0, top + LABEL_Y, "start", &result.kernel);
            let mut counts = [0u32; BINS];
            for &time in samples {
                let bin = (x.at(time) / BIN_WIDTH) as usize;
                counts[bin.min(BINS - 1)] += 1;
            }
            let most = f64::from(counts.into_iter().max().unwrap_or(1));
            for (bin, count) in counts.into_iter().enumerate().filter(|(_, it)| *it > 0) {
                let left = bin as f64 * BIN_WIDTH;
                let height = 2.0 + TALLEST * f64::from(count) / most;
                let tip = format!("{count} of {} samples", samples.len());
                let ends = [left, left + BIN_WIDTH];
                canvas.bar(ends, top + MARK_Y, height, self.color(result), &tip);
            }
        }
        canvas.into_figure("Distribution of the samples.")
    }
}

/// The part of a shape whose keys are wanted.
pub fn keys_where(shape: &Shape, is_wanted: impl Fn(&str) -> bool) -> Shape {
    let mut part = Shape::new();
    for (key, value) in shape.iter().filter(|(key, _)| is_wanted(key)) {
        part.set(key, value);
    }
    part
}
