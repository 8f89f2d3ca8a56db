//! Proton's tree format: `[root, devices]`.
//!
//! A node's metrics leave out its children's, because `proton-viewer` adds those up itself.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::finished::{Finished, VERSION, number};
use crate::recording::profiling::{
    config::Backend,
    start_up::start_up_ns,
    tree::{NodeId, ROOT, Totals},
};

const TIME: &str = "time (ns)";
const HOST_TIME: &str = "cpu_time (ns)";
const IDLE_BEFORE: &str = "idle_before (ns)";
const START_UP: &str = "start_up (ns)";
const OVERLAP: &str = "overlap (ns)";
const DEVICE_ID: &str = "device_id";
const DEVICE_TYPE: &str = "device_type";
const RESERVED: [&str; 9] = [
    TIME,
    "count",
    "calls",
    HOST_TIME,
    IDLE_BEFORE,
    START_UP,
    OVERLAP,
    DEVICE_ID,
    DEVICE_TYPE,
];

#[derive(Serialize)]
pub struct Frame<'a> {
    children: Vec<Frame<'a>>,
    frame: Name<'a>,
    metrics: Metrics<'a>,
    /// The costs in this frame and below it.
    #[serde(skip)]
    costs: BTreeMap<&'static str, f64>,
}

#[derive(Serialize)]
struct Name<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokenspeed: Option<String>,
    r#type: &'static str,
}

/// Sorted by name. A map would take several times the memory, and a tree may have 100,000 frames.
#[derive(Default)]
struct Metrics<'a>(Vec<(Cow<'a, str>, Value)>);

impl<'a> Metrics<'a> {
    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| (**known).cmp(name))
    }

    fn get(&self, name: &str) -> Option<&Value> {
        Some(&self.0[self.position(name).ok()?].1)
    }

    fn set(&mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Value>) {
        let name = name.into();
        match self.position(&name) {
            Ok(known) => self.0[known].1 = value.into(),
            Err(free) => self.0.insert(free, (name, value.into())),
        }
    }

    fn has_device(&self) -> bool {
        self.get(DEVICE_ID).is_some()
    }

    fn set_device(&mut self, device_type: &str, ordinal: u32) {
        self.set(DEVICE_TYPE, device_type);
        self.set(DEVICE_ID, ordinal.to_string());
    }
}

impl Serialize for Metrics<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

pub fn document(profile: &Finished) -> (Frame<'_>, Value) {
    let start_up = start_up_ns(&profile.nodes, &profile.part.totals);
    let mut root =
        frame(profile, &start_up, ROOT).unwrap_or_else(|| Frame::new("ROOT", Vec::new()));

    // The viewer takes its columns from the root.
    let mut columns = BTreeSet::from([TIME.into(), "count".into()]);
    if has_timeline(profile) {
        columns.extend([IDLE_BEFORE, START_UP, OVERLAP].map(Cow::from));
    }
    root.add_numeric_metrics_to(&mut columns);
    for name in columns {
        if root.metrics.get(&name).is_none() {
            root.metrics.set(name, 0);
        }
    }

    if profile.part.dropped > 0 {
        root.metrics.set("dropped_records", profile.part.dropped);
    }
    let backend = profile.backend.name();
    root.frame.tokenspeed = Some(format!("version {VERSION}, backend {backend}"));
    (root, devices(profile))
}

/// Whether the backend's times of different queues are known to be on one clock.
fn has_timeline(profile: &Finished) -> bool {
    profile.backend == Backend::Cupti
}

/// `None` if nothing ran in or below the node.
fn frame<'a>(
    profile: &'a Finished,
    start_up: &FxHashMap<NodeId, u64>,
    id: NodeId,
) -> Option<Frame<'a>> {
    let node = &profile.nodes[id as usize];
    let children = node.children.iter();
    let children = children.filter_map(|&child| frame(profile, start_up, child));
    let mut frame = Frame::new(&node.name, children.collect());
    let Some(totals) = profile.part.totals.get(&id) else {
        return Some(frame).filter(|frame| !frame.children.is_empty());
    };
    let start_up_ns = start_up.get(&id).copied().unwrap_or(0);
    frame.metrics = own_metrics(profile, totals, start_up_ns, node.kind.device());
    frame.add_costs(&totals.costs);
    Some(frame)
}

/// `device` is that of device work, and `None` for a scope.
fn own_metrics<'a>(
    profile: &Finished,
    totals: &'a Totals,
    start_up_ns: u64,
    device: Option<u32>,
) -> Metrics<'a> {
    let mut metrics = Metrics::default();
    match (device, profile.backend) {
        (Some(ordinal), backend) => {
            metrics.set("count", totals.launches);
            metrics.set(TIME, totals.device_ns);
            let is_amd = backend == Backend::Roctracer;
            metrics.set_device(if is_amd { "HIP" } else { "CUDA" }, ordinal);
        }
        (None, Backend::Host) => {
            metrics.set("count", totals.calls);
            metrics.set(TIME, totals.host_ns);
            metrics.set_device("CPU", 0);
        }
        (None, _) => {
            metrics.set("calls", totals.calls);
            metrics.set(HOST_TIME, totals.host_ns);
        }
    }
    for (name, time_ns) in [
        (IDLE_BEFORE, totals.gaps.total_ns),
        (START_UP, start_up_ns),
        (OVERLAP, totals.overlap_ns),
    ] {
        if time_ns > 0 && has_timeline(profile) {
            metrics.set(name, time_ns);
        }
    }
    for (name, &value) in &totals.metrics {
        match RESERVED.contains(&&**name) {
            true => metrics.set(format!("user {name}"), number(value)),
            false => metrics.set(&**name, number(value)),
        }
    }
    metrics
}

impl<'a> Frame<'a> {
    fn new(name: &'a str, mut children: Vec<Self>) -> Self {
        children.shrink_to_fit();
        let mut costs = BTreeMap::new();
        for child in &mut children {
            for (name, value) in std::mem::take(&mut child.costs) {
                *costs.entry(name).or_default() += value;
            }
        }
        Self {
            children,
            frame: Name {
                name,
                tokenspeed: None,
                r#type: "function",
            },
            metrics: Metrics::default(),
            costs,
        }
    }

    fn add_numeric_metrics_to(&self, names: &mut BTreeSet<Cow<'a, str>>) {
        let numeric = self.metrics.0.iter().filter(|(_, value)| value.is_number());
        names.extend(numeric.map(|(name, _)| name.clone()));
        for child in &self.children {
            child.add_numeric_metrics_to(names);
        }
    }

    /// The viewer derives `util` only where a frame has both costs and a device.
    fn add_costs(&mut self, costs: &BTreeMap<&'static str, f64>) {
        if costs.is_empty() {
            return;
        }
        let lacks_device = !self.metrics.has_device();
        let is_work = |child: &Self| lacks_device && child.metrics.has_device();
        let metrics = match &mut self.children[..] {
            [only] if is_work(only) => &mut only.metrics,
            children => {
                let work = children.iter().find(|child| is_work(child));
                for key in [DEVICE_ID, DEVICE_TYPE] {
                    if let Some(value) = work.and_then(|work| work.metrics.get(key)) {
                        self.metrics.set(key, value.clone());
                    }
                }
                &mut self.metrics
            }
        };
        for (&name, &value) in costs {
            // A kernel that calls other kernels must not count their work twice.
            let below = self.costs.entry(name).or_default();
            metrics.set(name, number((value - *below).max(0.0)));
            *below = below.max(value);
        }
    }
}

/// The viewer knows the peaks of GPUs only, so no other device is listed.
fn devices(profile: &Finished) -> Value {
    let mut devices = json!({});
    for (ordinal, info) in profile.gpus() {
        devices["CUDA"][ordinal.to_string()] = json!({
            "arch": info.arch.to_string(),
            "bus_width": info.bus_bits,
            "clock_rate": info.clock_khz,
            "memory_clock_rate": info.memory_clock_khz,
            "name": info.name,
            "num_sms": info.processors,
        });
    }
    devices
}
