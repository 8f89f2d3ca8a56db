//! A cycle trace, as a lane per worker.

use std::collections::BTreeSet;

use super::{
    chart::{Canvas, WIDTH, color},
    html::Html,
};
use crate::{
    files::cycles::{Cycles, Launch},
    plugins::summary::task_table,
    words::counted,
};

const WAIT_COLOR: &str = "#8884";
/// Enough to see a pattern, and few enough for a browser.
const MAX_LAUNCHES: usize = 4;
const MAX_SPANS: usize = 50_000;
/// In pixels.
const MAX_HEIGHT: f64 = 520.0;
const MAX_LANE_HEIGHT: f64 = 26.0;
const LABEL_HEIGHT: f64 = 16.0;
const TIME_STEPS: u8 = 4;

pub fn conclusion(name: &str, cycles: &Cycles) -> Html {
    let lines = cycles.by_kernel().into_iter().map(|(kernel, usage)| {
        let invocations = counted(usage.launches as u64, "invocation");
        Html::paragraph(&format!(
            "{name} shows the inside of {kernel}, over {invocations}."
        ))
    });
    lines.collect()
}

pub fn section(cycles: &Cycles) -> Html {
    let warnings = cycles.header.warnings.iter();
    let mut html = Html::from_iter(warnings.map(|warning| Html::failure(warning)));
    for (kernel, usage) in cycles.by_kernel() {
        html += Html::text(kernel).inside("h3");
        html += Html::table(&task_table(&usage));
        if usage.launches > MAX_LAUNCHES {
            html += Html::note(&format!(
                "The first {MAX_LAUNCHES} of {} launches.",
                usage.launches
            ));
        }
        let types = cycles.task_types.iter().enumerate();
        let entries = types.map(|(index, name)| (color(index), name.as_str()));
        html += Html::legend(entries.chain([(WAIT_COLOR, "waiting")]));
        let launches = cycles.launches.iter().filter(|it| it.kernel == kernel);
        for launch in launches.take(MAX_LAUNCHES) {
            html += figure(cycles, launch);
        }
    }
    html
}

fn figure(cycles: &Cycles, launch: &Launch) -> Html {
    let spans = &launch.spans[..launch.spans.len().min(MAX_SPANS)];
    let workers = Vec::from_iter(BTreeSet::from_iter(spans.iter().map(|span| span.worker)));
    let start = launch.extent().0;
    let ends = spans.iter().map(|span| span.end - start);
    let length = ends.fold(1e-3, f64::max);
    let lane_height = (MAX_HEIGHT / workers.len() as f64).min(MAX_LANE_HEIGHT);
    let bottom = lane_height * workers.len() as f64;
    let x = |time: f64| WIDTH * time / length;
    let y = |lane: usize| lane_height * (lane as f64 + 0.5);

    let mut canvas = Canvas::new(bottom + 26.0);
    for step in 0..=TIME_STEPS {
        let time = length * f64::from(step) / f64::from(TIME_STEPS);
        canvas.x_tick(x(time), bottom, &format!("{time:.1}"));
    }
    let lanes_per_label = (LABEL_HEIGHT / lane_height).ceil() as usize;
    for (lane, worker) in workers.iter().enumerate().step_by(lanes_per_label) {
        canvas.left_label(y(lane), &worker.to_string());
    }
    for span in spans {
        let lane = workers.binary_search(&span.worker).unwrap_or(0);
        let (fill, prefix) = match span.is_wait {
            true => (WAIT_COLOR, "wait for "),
            false => (color(span.task_type), ""),
        };
        let tip = format!(
            "worker {}, {prefix}{} of {}: {:.2} µs",
            span.worker,
            cycles.task_types[span.task_type],
            span.owner,
            span.end - span.start
        );
        let ends = [x(span.start - start), x(span.end - start)];
        canvas.bar(ends, y(lane), 0.85 * lane_height, fill, &tip);
    }
    canvas.into_figure(&format!(
        "Invocation {}: {} of its {} records, with a lane per worker, in µs.",
        launch.id,
        spans.len(),
        launch.spans.len()
    ))
}
