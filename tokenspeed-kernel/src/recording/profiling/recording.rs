//! Everything that one profile has collected from threads and devices.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use rustc_hash::FxHashMap;

use super::{
    Hook, OutputFormat, ProfilingConfig,
    tree::{Kind, NodeId, ROOT, Totals, Tree},
};
use crate::{
    Cost,
    cuda::cupti::{Activity, ActivityKind},
    recording::{
        clock::Clock,
        lane,
        spool::{Encoder, Spool},
    },
    sync::lock,
};

/// The spool's stream of device work. Its records are the node, the device's stream, the start, the
/// duration, the launching thread plus 1 (or 0), and the time of the launch.
pub const DEVICE_STREAM: u32 = u32::MAX;

/// Work that seems to start more than this before its launch shows that the system's clock was set.
const MAX_LEAD_NS: u64 = 1_000_000;

/// Where and when device work was queued.
#[derive(Clone, Copy)]
pub struct Launch {
    pub node: NodeId,
    pub thread: u32,
    pub time_ns: u64,
}

/// A kernel's call that was captured into a graph, and so runs at each replay.
#[derive(Clone, Copy)]
pub struct DeferredCall {
    pub node: NodeId,
    pub cost: Option<(&'static str, Cost)>,
}

/// Where a graph node was captured.
#[derive(Clone)]
pub struct GraphOrigin {
    pub node: NodeId,
    /// The calls whose first graph node it is.
    pub calls: Vec<DeferredCall>,
}

/// What was collected since the last file was cut.
pub struct Part {
    pub totals: FxHashMap<NodeId, Totals>,
    pub spool: Spool,
    pub dropped: u64,
    /// By device, the most that its work has seemed to start before its launch. A tracing library maps a
    /// device's clock to the host's only to some microseconds, so a trace moves all of that work later by this.
    pub leads_ns: BTreeMap<u32, u64>,
}

pub struct Recording {
    pub clock: Clock,
    /// Times in the spool count from here.
    pub start_ns: u64,
    pub is_trace: bool,
    pub wants_costs: bool,
    pub tree: Mutex<Tree>,
    pub part: Mutex<Part>,
    spool_folder: PathBuf,
}

impl Recording {
    pub fn new(config: &ProfilingConfig, spool_folder: PathBuf) -> Self {
        let clock = Clock::get();
        Self {
            clock,
            start_ns: clock.now_ns(),
            is_trace: config.format() == OutputFormat::ChromeTrace,
            wants_costs: config.hook == Hook::Triton,
            tree: Mutex::default(),
            part: Mutex::new(Self::empty_part(spool_folder.clone())),
            spool_folder,
        }
    }

    /// The temporary folder is the second choice, because it is often memory.
    fn empty_part(folder: PathBuf) -> Part {
        let spool =
            Spool::new(move || tempfile::tempfile_in(folder).or_else(|_| tempfile::tempfile()));
        Part {
            totals: FxHashMap::default(),
            spool,
            dropped: 0,
            leads_ns: BTreeMap::new(),
        }
    }

    pub fn take_part(&self) -> Part {
        let mut part = lock(&self.part);
        // The leads stay, or a part's work could overlap that of the one before.
        let next = Part {
            leads_ns: part.leads_ns.clone(),
            ..Self::empty_part(self.spool_folder.clone())
        };
        std::mem::replace(&mut *part, next)
    }

    /// For work that this thread is queueing now.
    pub fn launch(self: &Arc<Self>) -> Launch {
        lane::with_own(|lane| {
            let node = lane
                .profile
                .as_ref()
                .filter(|profile| profile.feeds(self))
                .map_or(ROOT, |profile| profile.node());
            Launch {
                node,
                thread: lane.thread,
                time_ns: self.clock.now_ns(),
            }
        })
    }

    /// For work that this thread is capturing into a graph now.
    pub fn graph_origin(self: &Arc<Self>) -> GraphOrigin {
        lane::with_own(
            |lane| match lane.profile.as_mut().filter(|profile| profile.feeds(self)) {
                Some(profile) => GraphOrigin {
                    node: profile.node(),
                    calls: profile.defer_open_calls(),
                },
                None => GraphOrigin {
                    node: ROOT,
                    calls: Vec::new(),
                },
            },
        )
    }

    /// Adds finished work, whose times are `offset_ns` behind the profile's clock.
    pub fn add_work<'a>(
        &self,
        work: impl Iterator<Item = (&'a Activity, Option<Launch>, Option<&'a GraphOrigin>)>,
        offset_ns: i64,
    ) {
        let (mut tree, mut part, mut encoder) =
            (lock(&self.tree), lock(&self.part), Encoder::default());
        for (activity, launch, origin) in work {
            let launched_in = launch.map_or(ROOT, |launch| launch.node);
            let parent = match origin {
                Some(origin) => origin.node,
                None if activity.graph_node != 0 => tree.child(launched_in, "<graph>", Kind::Scope),
                None => launched_in,
            };
            for call in origin.iter().flat_map(|origin| &origin.calls) {
                let totals = part.totals.entry(call.node).or_default();
                totals.calls += 1;
                call.cost
                    .into_iter()
                    .for_each(|(name, cost)| totals.add_cost(name, cost));
            }
            let node = tree.child(
                parent,
                &activity.name,
                Kind::Work(activity.kind, activity.device),
            );
            let (totals, duration) = (
                part.totals.entry(node).or_default(),
                activity.end_ns.saturating_sub(activity.start_ns),
            );
            totals.launches += 1;
            totals.device_ns += duration;
            if self.is_trace {
                let start = activity
                    .start_ns
                    .saturating_add_signed(offset_ns)
                    .saturating_sub(self.start_ns);
                let (thread, launched) = launch.map_or((0, 0), |at| {
                    (
                        u64::from(at.thread) + 1,
                        at.time_ns.saturating_sub(self.start_ns),
                    )
                });
                if let lead @ 1..=MAX_LEAD_NS = launched.saturating_sub(start) {
                    let most = part.leads_ns.entry(activity.device).or_default();
                    *most = lead.max(*most);
                }
                encoder.put(&[
                    node.into(),
                    activity.stream,
                    start,
                    duration,
                    thread,
                    launched,
                ]);
            }
        }
        part.spool.append(DEVICE_STREAM, &mut encoder);
    }

    pub fn add_samples(
        &self,
        parent: NodeId,
        kernel: &str,
        device: u32,
        samples: BTreeMap<String, u64>,
    ) {
        let node = lock(&self.tree).child(parent, kernel, Kind::Work(ActivityKind::Kernel, device));
        let mut part = lock(&self.part);
        let metrics = &mut part.totals.entry(node).or_default().metrics;
        samples
            .into_iter()
            .for_each(|(metric, count)| *metrics.entry(metric.into()).or_default() += count as f64);
    }

    pub fn add_dropped(&self, count: u64) {
        lock(&self.part).dropped += count;
    }
}
