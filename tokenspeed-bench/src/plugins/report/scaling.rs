//! Scaling curves: each kernel's time against one size, where the rest of the shape stays.

use std::cmp::Reverse;

use tokenspeed_kernel::{Shape, Value};

use super::{
    chart::{AXIS_HEIGHT, Canvas, LogAxis, WIDTH},
    figures::{Group, PLOT_HEIGHT, keys_where},
    html::Html,
};
use crate::{CaseResult, groups::grouped};

/// Two points show no trend.
const MIN_POINTS: usize = 3;
const MAX_CHARTS: usize = 12;

/// The rivals on one problem, as a point of the sweep of `key`.
struct Point<'a> {
    key: &'static str,
    size: u64,
    /// The shape without `key`.
    rest: Shape,
    rivals: &'a [&'a CaseResult],
}

pub fn curves(group: &Group<'_>) -> Html {
    let points = group.problems.iter().flat_map(|rivals| points_of(rivals));
    let mut sweeps = grouped(points, |point| (point.key, point.rest.clone()));
    sweeps.retain(|sweep| sweep.len() >= MIN_POINTS);
    sweeps.sort_by_key(|sweep| Reverse(sweep.len()));
    if sweeps.is_empty() {
        return Html::default();
    }

    let shown = sweeps.iter_mut().take(MAX_CHARTS);
    let charts = Html::from_iter(shown.map(|sweep| chart(group, sweep)));
    let mut html = charts.inside("div class=\"charts\"");
    if sweeps.len() > MAX_CHARTS {
        html += Html::note(&format!(
            "These are the {MAX_CHARTS} longest of {} curves.",
            sweeps.len()
        ));
    }
    html
}

/// One for each size of the shape.
fn points_of<'a>(rivals: &'a [&'a CaseResult]) -> impl Iterator<Item = Point<'a>> {
    let shape = &rivals[0].shape;
    shape.iter().filter_map(move |(key, value)| {
        let Value::Size(size @ 1..) = value else {
            return None;
        };
        Some(Point {
            key,
            size,
            rest: keys_where(shape, |other| other != key),
            rivals,
        })
    })
}

fn chart(group: &Group<'_>, sweep: &mut [Point<'_>]) -> Html {
    sweep.sort_by_key(|point| point.size);
    let key = sweep[0].key;
    let mut times = Vec::new();
    let mut floors = Vec::new();
    for point in &*sweep {
        for &result in point.rivals {
            times.extend(result.median_us().map(|us| (result, point.size, us)));
        }
        let floor_us = point.rivals.iter().find_map(|result| result.floor_us());
        floors.extend(floor_us.map(|us| (point.size, us)));
    }

    let x = LogAxis::over(sweep.iter().map(|point| point.size as f64), 0.0, WIDTH);
    let medians = times.iter().map(|&(.., us)| us);
    let y = LogAxis::over(
        medians.chain(floors.iter().map(|&(_, us)| us)),
        PLOT_HEIGHT,
        0.0,
    );
    let at = |size: u64, us: f64| (x.at(size as f64), y.at(us));

    let mut canvas = Canvas::new(PLOT_HEIGHT + AXIS_HEIGHT);
    canvas.x_axis(x, PLOT_HEIGHT, key);
    canvas.y_axis(y);
    let floor = Vec::from_iter(floors.iter().map(|&(size, us)| at(size, us)));
    canvas.line("floor", &floor);
    for curve in grouped(times, |&(result, ..)| result.kernel.as_str()) {
        let color = group.color(curve[0].0);
        let corners = Vec::from_iter(curve.iter().map(|&(_, size, us)| at(size, us)));
        canvas.curve(color, &corners);
        for ((result, size, us), (x, y)) in curve.into_iter().zip(corners) {
            let tip = format!("{}, {key}={size}: {us:.2} µs", result.kernel);
            canvas.dot(x, y, color, &tip);
        }
    }

    let mut caption = format!("Scaling with {key}, in µs");
    if !sweep[0].rest.is_empty() {
        caption += &format!(", at {}", sweep[0].rest);
    }
    if floors.len() > 1 {
        caption += ". The grey line is the hardware's floor";
    }
    canvas.into_figure(&(caption + "."))
}
