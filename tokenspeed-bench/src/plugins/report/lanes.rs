//! A cycle trace, as a lane per worker.

use std::{collections::BTreeSet, fmt::Write};

use super::chart::{Canvas, WIDTH, color};
use crate::{
    files::cycles::{Cycles, Launch},
    plugins::summary::task_table,
    table::escape_html,
};

const LEFT: f64 = 90.0;
const WAIT_COLOR: &str = "#8884";
/// Enough to see a pattern, and few enough for a browser.
const MAX_LAUNCHES: usize = 4;
const MAX_SPANS: usize = 50_000;

pub fn section(cycles: &Cycles) -> String {
    let mut html: String = cycles
        .header
        .warnings
        .iter()
        .map(|warning| format!("<p class=\"failure\">{}</p>\n", escape_html(warning)))
        .collect();
    let entries = cycles
        .task_types
        .iter()
        .enumerate()
        .map(|(index, name)| (color(index), name.as_str()));
    let entry = |(color, name)| {
        format!(
            "<span><i style=\"background:{color}\"></i>{}</span> ",
            escape_html(name)
        )
    };
    let legend: String = entries
        .chain([(WAIT_COLOR, "waiting")])
        .map(entry)
        .collect();
    for (kernel, usage) in cycles.by_kernel() {
        let (name, table, shown) = (
            escape_html(kernel),
            task_table(&usage).html(),
            usage.launches.min(MAX_LAUNCHES),
        );
        let _ = writeln!(html, "<h3>{name}</h3>\n<div class=\"wide\">{table}</div>");
        if shown < usage.launches {
            let _ = writeln!(
                html,
                "<p>The first {shown} of {} launches.</p>",
                usage.launches
            );
        }
        let _ = writeln!(html, "<div class=\"legend\">{legend}</div>");
        html.extend(
            cycles
                .launches
                .iter()
                .filter(|launch| launch.kernel == kernel)
                .take(shown)
                .map(|launch| figure(cycles, launch)),
        );
    }
    html
}

fn figure(cycles: &Cycles, launch: &Launch) -> String {
    let spans = &launch.spans[..launch.spans.len().min(MAX_SPANS)];
    let workers = Vec::from_iter(BTreeSet::from_iter(spans.iter().map(|span| span.worker)));
    let (start, row) = (launch.extent().0, (520.0 / workers.len() as f64).min(26.0));
    let (length, bottom) = (
        spans
            .iter()
            .fold(1e-3, |length, span| f64::max(length, span.end - start)),
        row * workers.len() as f64,
    );
    let (x, mut canvas) = (
        |time: f64| LEFT + (WIDTH - LEFT - 30.0) * time / length,
        Canvas::new(bottom + 26.0),
    );
    for time in (0..=5).map(|fifth| length * f64::from(fifth) / 5.0) {
        canvas.line("grid", &[(x(time), 0.0), (x(time), bottom)]);
        canvas.text(x(time), bottom + 12.0, "middle", &format!("{time:.1} µs"));
    }
    let y = |index: usize| row * (index as f64 + 0.5);
    for (index, worker) in workers
        .iter()
        .enumerate()
        .step_by((16.0 / row).ceil() as usize)
    {
        canvas.text(
            LEFT - 6.0,
            y(index).max(6.0),
            "end",
            &format!("worker {worker}"),
        );
    }
    for span in spans {
        let (name, lane) = (
            &cycles.task_types[span.task_type],
            workers.binary_search(&span.worker).unwrap_or(0),
        );
        let (fill, prefix) = if span.is_wait {
            (WAIT_COLOR, "wait for ")
        } else {
            (color(span.task_type), "")
        };
        let tip = format!(
            "{prefix}{name} of {}: {:.2} µs",
            span.owner,
            span.end - span.start
        );
        canvas.bar(
            [x(span.start - start), x(span.end - start)],
            y(lane),
            0.85 * row,
            fill,
            &tip,
        );
    }
    canvas.into_figure(&format!(
        "Invocation {}: {} of its {} records.",
        launch.id,
        spans.len(),
        launch.spans.len()
    ))
}
