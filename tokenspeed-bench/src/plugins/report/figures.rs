//! The report's charts.

use super::chart::{Canvas, LogAxis, WIDTH, color};
use crate::{CaseResult, files::profile::Profile, table::escape_html};

const LABEL_WIDTH: f64 = 300.0;
const AXIS_HEIGHT: f64 = 44.0;
const ROW: f64 = 26.0;
const MAX_BARS: usize = 25;

/// The ranked results of one op, dtype and device, by problem.
pub struct Group<'a> {
    problems: Vec<Vec<&'a CaseResult>>,
    kernels: Vec<&'a str>,
}

impl<'a> Group<'a> {
    pub fn new(problems: &[Vec<&'a CaseResult>]) -> Option<Self> {
        let ranked = |rivals: &Vec<&'a CaseResult>| {
            rivals
                .iter()
                .copied()
                .filter(|result| result.median_us().is_some())
                .collect::<Vec<_>>()
        };
        let problems: Vec<_> = problems
            .iter()
            .map(ranked)
            .filter(|rivals| !rivals.is_empty())
            .collect();
        let kernels: std::collections::BTreeSet<_> = problems
            .iter()
            .flatten()
            .map(|result| result.kernel.as_str())
            .collect();
        (!problems.is_empty()).then(|| Self {
            problems,
            kernels: kernels.into_iter().collect(),
        })
    }

    fn results(&self) -> impl Iterator<Item = &'a CaseResult> {
        self.problems.iter().flatten().copied()
    }

    fn color(&self, result: &CaseResult) -> &'static str {
        color(
            self.kernels
                .binary_search(&result.kernel.as_str())
                .unwrap_or(0),
        )
    }

    pub fn legend(&self) -> String {
        let entry = |(index, kernel): (usize, &&str)| {
            format!(
                "<span><i style=\"background:{}\"></i>{}</span> ",
                color(index),
                escape_html(kernel)
            )
        };
        format!(
            "<div class=\"legend\">{}</div>\n",
            self.kernels
                .iter()
                .enumerate()
                .map(entry)
                .collect::<String>()
        )
    }

    pub fn roofline(&self) -> String {
        let point = |result: &'a CaseResult| {
            Some((
                result,
                result
                    .cost
                    .filter(|cost| cost.bytes > 0.0)
                    .map(|cost| cost.flops / cost.bytes)?,
                result.tflops()?,
            ))
        };
        let (points, roof): (Vec<_>, _) = (
            self.results().filter_map(point).collect(),
            self.results().find_map(|result| result.roofline),
        );
        if points.is_empty() {
            return String::new();
        }
        let (left, bottom) = (60.0, 320.0);
        let peak = roof.and_then(|roof| roof.known_peak_tflops());
        let ridge = roof
            .zip(peak)
            .map(|(roof, peak)| peak * 1e3 / roof.peak_gb_s);
        let x = LogAxis::over(
            points
                .iter()
                .map(|point| point.1)
                .chain(ridge.map(|ridge| 2.0 * ridge))
                .chain(ridge),
            left,
            WIDTH - 20.0,
        );
        let ceiling = |intensity: f64| {
            let by_memory = intensity * roof?.peak_gb_s / 1e3;
            Some(peak.map_or(by_memory, |peak| peak.min(by_memory)))
        };
        let y = LogAxis::over(
            points
                .iter()
                .map(|point| point.2)
                .chain(ceiling(x.low))
                .chain(ceiling(x.high)),
            bottom,
            20.0,
        );
        let mut canvas = Canvas::new(bottom + AXIS_HEIGHT);
        canvas.x_axis(x, bottom, "FLOPs per byte");
        canvas.y_axis(y, left, "TFLOP/s");
        let corners = [Some(x.low), ridge, Some(x.high)]
            .into_iter()
            .flatten()
            .filter_map(|intensity| Some((x.at(intensity), y.at(ceiling(intensity)?))));
        canvas.line("roof", &corners.collect::<Vec<_>>());
        for (result, intensity, tflops) in points {
            canvas.dot(
                x.at(intensity),
                y.at(tflops),
                self.color(result),
                &format!("{}, {}: {tflops:.3} TFLOP/s", result.kernel, result.shape),
            );
        }
        canvas.into_figure(match (roof, peak) {
            (None, _) => "Roofline. An export holds no ceilings.",
            (_, None) => {
                "Roofline. The line is the memory's ceiling; that of arithmetic is unknown."
            }
            _ => "Roofline. The line is the device's measured ceiling.",
        })
    }

    pub fn latencies(&self) -> String {
        let bottom = ROW * self.problems.len() as f64;
        let (mut canvas, x) = (
            Canvas::new(bottom + AXIS_HEIGHT),
            LogAxis::over(
                self.results().filter_map(CaseResult::median_us),
                LABEL_WIDTH,
                WIDTH - 20.0,
            ),
        );
        canvas.x_axis(x, bottom, "median, µs");
        for (row, rivals) in self.problems.iter().enumerate() {
            let y = ROW * (row as f64 + 0.5);
            canvas.text(LABEL_WIDTH - 10.0, y, "end", &rivals[0].shape.to_string());
            canvas.line("grid", &[(LABEL_WIDTH, y), (WIDTH, y)]);
            for (result, time) in rivals
                .iter()
                .rev()
                .filter_map(|result| Some((result, result.median_us()?)))
            {
                canvas.dot(
                    x.at(time),
                    y,
                    self.color(result),
                    &format!("{}: {time:.2} µs", result.kernel),
                );
            }
        }
        canvas.into_figure("Latency by shape and kernel.")
    }

    /// A histogram per kernel on one problem, each on the same axis.
    pub fn distributions(&self, rivals: &[&CaseResult]) -> String {
        const BINS: usize = 120;
        let sampled: Vec<_> = rivals
            .iter()
            .filter(|result| result.median_us().is_some())
            .filter_map(|result| Some((result, &result.timing.as_ref()?.samples_us)))
            .collect();
        if sampled.is_empty() {
            return String::new();
        }
        let (bottom, bin_width) = (
            ROW * sampled.len() as f64,
            (WIDTH - 20.0 - LABEL_WIDTH) / BINS as f64,
        );
        let (mut canvas, x) = (
            Canvas::new(bottom + AXIS_HEIGHT),
            LogAxis::over(
                sampled
                    .iter()
                    .flat_map(|(_, samples)| samples.iter().copied()),
                LABEL_WIDTH,
                WIDTH - 20.0,
            ),
        );
        canvas.x_axis(x, bottom, "µs per call");
        for (row, (result, samples)) in sampled.into_iter().enumerate() {
            let (y, mut counts) = (ROW * (row as f64 + 0.5), [0u32; BINS]);
            canvas.text(LABEL_WIDTH - 10.0, y, "end", &result.kernel);
            samples.iter().for_each(|&time| {
                counts[(((x.at(time) - LABEL_WIDTH) / bin_width) as usize).min(BINS - 1)] += 1
            });
            let most = f64::from(counts.iter().copied().max().unwrap_or(1));
            for (bin, count) in counts
                .into_iter()
                .enumerate()
                .filter(|(_, count)| *count > 0)
            {
                let left = LABEL_WIDTH + bin as f64 * bin_width;
                canvas.bar(
                    [left, left + bin_width],
                    y,
                    2.0 + (ROW - 6.0) * f64::from(count) / most,
                    self.color(result),
                    &format!("{count} of {} samples", samples.len()),
                );
            }
        }
        canvas.into_figure("Distribution of the samples.")
    }
}

pub fn time_by_kernel(profile: &Profile) -> String {
    let (kernels, total_ns) = (
        profile.by_kernel(),
        profile.total_ns().max(f64::MIN_POSITIVE),
    );
    let longest = kernels
        .first()
        .map_or(1.0, |(_, usage)| usage.time_ns.max(1.0));
    let mut canvas = Canvas::new(ROW * kernels.len().clamp(1, MAX_BARS) as f64);
    for (row, (kernel, usage)) in kernels.iter().take(MAX_BARS).enumerate() {
        let (y, right) = (
            ROW * (row as f64 + 0.5),
            LABEL_WIDTH + (WIDTH - LABEL_WIDTH - 220.0) * usage.time_ns / longest,
        );
        canvas.text(LABEL_WIDTH - 10.0, y, "end", kernel);
        canvas.bar([LABEL_WIDTH, right], y, ROW - 8.0, color(0), kernel);
        canvas.text(
            right + 8.0,
            y,
            "start",
            &format!(
                "{:.3} ms, {:.1}%, {} calls",
                usage.time_ns / 1e6,
                100.0 * usage.time_ns / total_ns,
                usage.calls
            ),
        );
    }
    canvas.into_figure(&format!(
        "Time by kernel: the top {} of {}.",
        kernels.len().min(MAX_BARS),
        kernels.len()
    ))
}
