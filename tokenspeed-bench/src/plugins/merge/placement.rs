//! Finding each launch of a cycle trace in the other traces.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    Result,
    files::{Input, cycles::Cycles, trace},
    terminal,
};

/// The clocks of two traces of one run agree far better than this.
const MAX_DISTANCE_US: f64 = 1000.0;

/// Where a launch's lanes go.
#[derive(Clone)]
pub struct Place {
    /// The file with its launch, and the launch's process and lane there.
    pub file: usize,
    pub pid: Option<String>,
    pub tid: u64,
    /// What moves it inside that launch.
    pub shift_us: f64,
}

/// By invocation id. `others` are traces with their indices, and how much later their times count from.
pub fn find<'a>(
    cycles: &Cycles,
    others: impl Iterator<Item = (usize, &'a Input, f64)>,
) -> Result<HashMap<u64, Place>> {
    // By kernel and kind of device: the start, end and place of each launch.
    let mut launches: HashMap<_, Vec<(f64, f64, Place)>> = cycles
        .launches
        .iter()
        .map(|launch| ((launch.kernel.as_str(), launch.on_gpu), Vec::new()))
        .collect();
    for (file, input, later_us) in others {
        trace::read_events(input, |event| {
            let (pid, event) = (event.get("pid").map(Value::to_string), Value::Object(event));
            let (Some(start), Some(length)) = (event["ts"].as_f64(), event["dur"].as_f64()) else {
                return Ok(());
            };
            // The event is named for the kernel, or lies directly in its scope.
            let names = event["args"]["call_stack"]
                .as_array()
                .into_iter()
                .flatten()
                .rev()
                .take(2)
                .chain([&event["name"]]);
            let is_of = |kernel: &str| {
                names
                    .clone()
                    .filter_map(Value::as_str)
                    .any(|name| name == kernel || name.ends_with(&format!("[{kernel}]")))
            };
            let is_launch = |on_gpu| {
                if on_gpu {
                    event["cat"] == "kernel"
                } else {
                    event["args"]["dtype"].is_string()
                }
            };
            for (_, found) in launches
                .iter_mut()
                .filter(|((kernel, on_gpu), _)| is_launch(*on_gpu) && is_of(kernel))
            {
                let place = Place {
                    file,
                    pid: pid.clone(),
                    tid: event["tid"].as_u64().unwrap_or(0),
                    shift_us: 0.0,
                };
                found.push((start + later_us, start + later_us + length, place));
            }
            Ok(())
        })?;
    }

    let mut places = HashMap::new();
    for launch in &cycles.launches {
        let (start, end) = launch.extent();
        let distance =
            |found: &&(f64, f64, Place)| (found.0 - start).abs().max((found.1 - end).abs());
        let is_near = |found: &&(f64, f64, Place)| {
            found.0 - start < MAX_DISTANCE_US && end - found.1 < MAX_DISTANCE_US
        };
        let candidates = launches[&(launch.kernel.as_str(), launch.on_gpu)]
            .iter()
            .filter(is_near);
        if let Some((first, last, place)) =
            candidates.min_by(|a, b| distance(a).total_cmp(&distance(b)))
        {
            // The least move that puts it inside.
            places.insert(
                launch.id,
                Place {
                    shift_us: (last - end).min(0.0).max(first - start),
                    ..place.clone()
                },
            );
        }
    }
    if places.len() < cycles.launches.len() {
        let missing = cycles.launches.len() - places.len();
        terminal::remark(
            "warning",
            format_args!(
                "{missing} traced launch(es) are in no other trace, and keep lanes of their own"
            ),
        );
    }
    Ok(places)
}
