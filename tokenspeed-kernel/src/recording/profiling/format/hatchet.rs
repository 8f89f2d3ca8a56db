//! Proton's tree format: `[root, devices]`.
//!
//! A node's metrics leave out its children's, because `proton-viewer` adds those up itself.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Finished, VERSION, number};
use crate::{
    Backend, DeviceId, DeviceInfo,
    recording::profiling::tree::{Kind, NodeId, ROOT},
};

const TIME: &str = "time (ns)";
const RESERVED: [&str; 6] = [
    TIME,
    "count",
    "calls",
    "cpu_time (ns)",
    "device_id",
    "device_type",
];

#[derive(Serialize)]
pub struct Frame {
    children: Vec<Frame>,
    frame: Value,
    metrics: BTreeMap<String, Value>,
    /// The costs in this frame and below it.
    #[serde(skip)]
    costs: BTreeMap<&'static str, f64>,
}

pub fn document(profile: &Finished) -> (Frame, Value) {
    let mut root = frame(profile, ROOT).unwrap_or_else(|| empty_frame("ROOT"));
    // The viewer takes its columns from the root.
    let mut names = BTreeSet::from([TIME.to_owned(), "count".to_owned()]);
    summed_metrics(&root, &mut names);
    for name in names {
        root.metrics.entry(name).or_insert(0.into());
    }
    if profile.part.dropped > 0 {
        root.metrics
            .insert("dropped_records".into(), profile.part.dropped.into());
    }
    root.frame["tokenspeed"] =
        format!("version {VERSION}, backend {}", profile.backend.name()).into();
    (root, devices(profile))
}

fn empty_frame(name: &str) -> Frame {
    Frame {
        children: Vec::new(),
        frame: json!({"name": name, "type": "function"}),
        metrics: BTreeMap::new(),
        costs: BTreeMap::new(),
    }
}

fn summed_metrics(frame: &Frame, names: &mut BTreeSet<String>) {
    names.extend(
        frame
            .metrics
            .iter()
            .filter(|(_, value)| value.is_number())
            .map(|(name, _)| name.clone()),
    );
    frame
        .children
        .iter()
        .for_each(|child| summed_metrics(child, names));
}

/// `None` if nothing ran in or below the node.
fn frame(profile: &Finished, id: NodeId) -> Option<Frame> {
    let node = &profile.nodes[id as usize];
    let children: Vec<_> = node
        .children
        .iter()
        .filter_map(|&child| frame(profile, child))
        .collect();
    let mut costs = BTreeMap::new();
    children
        .iter()
        .flat_map(|child| &child.costs)
        .for_each(|(&name, value)| *costs.entry(name).or_default() += value);
    let mut frame = Frame {
        children,
        costs,
        ..empty_frame(&node.name)
    };
    let Some(totals) = profile.part.totals.get(&id) else {
        return Some(frame).filter(|frame| !frame.children.is_empty());
    };

    let (counted, device) = match (&node.kind, profile.backend) {
        (Kind::Work(_, device), backend) => {
            let device_type = if backend == Backend::Roctracer {
                "HIP"
            } else {
                "CUDA"
            };
            (
                [("count", totals.launches), (TIME, totals.device_ns)],
                Some((device_type, *device)),
            )
        }
        (_, Backend::Host) => (
            [("count", totals.calls), (TIME, totals.host_ns)],
            Some(("CPU", 0)),
        ),
        _ => (
            [("calls", totals.calls), ("cpu_time (ns)", totals.host_ns)],
            None,
        ),
    };
    frame
        .metrics
        .extend(counted.map(|(name, value)| (name.into(), value.into())));
    if let Some((device_type, ordinal)) = device {
        frame.metrics.extend([
            ("device_type".into(), device_type.into()),
            ("device_id".into(), ordinal.to_string().into()),
        ]);
    }
    for (name, &value) in &totals.metrics {
        let name = if RESERVED.contains(&&**name) {
            format!("user {name}")
        } else {
            name.to_string()
        };
        frame.metrics.insert(name, number(value));
    }
    add_costs(&mut frame, &totals.costs);
    Some(frame)
}

/// The viewer derives `util` only where a frame has both costs and a device.
fn add_costs(frame: &mut Frame, costs: &BTreeMap<&'static str, f64>) {
    let mut own = Vec::new();
    for (&name, &value) in costs {
        // A kernel that calls other kernels must not count their work twice.
        let below = frame.costs.entry(name).or_default();
        own.push((name.to_owned(), number((value - *below).max(0.0))));
        *below = below.max(value);
    }
    let is_work = |child: &Frame| {
        child.metrics.contains_key("device_id") && !frame.metrics.contains_key("device_id")
    };
    match &mut frame.children[..] {
        _ if own.is_empty() => {}
        [only] if is_work(only) => only.metrics.extend(own),
        children => {
            let device = children.iter().find(|child| is_work(child)).map(|child| {
                ["device_id", "device_type"].map(|key| (key.to_owned(), child.metrics[key].clone()))
            });
            frame
                .metrics
                .extend(own.into_iter().chain(device.into_iter().flatten()));
        }
    }
}

/// The viewer knows the peaks of GPUs only, so no other device is listed.
fn devices(profile: &Finished) -> Value {
    let mut devices = json!({});
    let ordinals = profile.nodes.iter().filter_map(|node| {
        if let Kind::Work(_, device) = node.kind {
            Some(device)
        } else {
            None
        }
    });
    for ordinal in ordinals
        .filter(|_| profile.backend == Backend::Cupti)
        .collect::<BTreeSet<_>>()
    {
        if let Ok(info) = DeviceInfo::query(DeviceId::Cuda(ordinal as usize)) {
            devices["CUDA"][ordinal.to_string()] = json!({
                "arch": info.arch.to_string(),
                "bus_width": info.bus_bits,
                "clock_rate": info.clock_khz,
                "memory_clock_rate": info.memory_clock_khz,
                "num_sms": info.processors,
            });
        }
    }
    devices
}
