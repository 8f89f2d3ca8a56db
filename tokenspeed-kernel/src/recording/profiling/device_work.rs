//! Putting a device's records under the scopes that launched or captured the work.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    recording::{Part, Recording},
    tree::{Kind, NodeId, ROOT, Tree},
};
use crate::{
    Cost,
    cuda::cupti::{Activity, ActivityKind},
    recording::core::{
        owned_call::{OwnedCall, ShapeValue},
        spool::Encoder,
    },
    sync::lock,
};

/// The spool's stream of device work. A record is:
/// 1. the node, the device's stream, the start and the duration;
/// 2. the launching thread plus 1 (or 0), and the time of the launch;
/// 3. how many replayed calls begin with this work;
/// 4. 0, or if the shape of its call was pooled, that call's signature plus 1 and its numbers.
pub const DEVICE_STREAM: u32 = u32::MAX;

/// Work that seems to start more than this before its launch shows that the system's clock was set.
const MAX_LEAD_NS: u64 = 1_000_000;

/// Where and when device work was queued.
#[derive(Clone, Default)]
pub struct Launch {
    pub node: NodeId,
    pub thread: u32,
    pub time_ns: u64,
    /// It came during the profile's delay, or after its end.
    pub is_left_out: bool,
    /// The innermost kernel call, if a trace needs it because the node does not have its shape.
    pub pooled_call: Option<Box<OwnedCall>>,
    /// Of a graph's replay: what has changed in its calls' shapes since the capture.
    pub shape_values: Option<Arc<[ShapeValue]>>,
}

/// A kernel's or an operator's call that was captured into a graph, and so runs at each replay.
#[derive(Clone)]
pub struct DeferredCall {
    pub node: NodeId,
    /// `None` for an operator's.
    pub call: Option<OwnedCall>,
    pub cost: Option<(&'static str, Cost)>,
}

/// Where a graph node was captured.
#[derive(Clone, Default)]
pub struct GraphOrigin {
    pub node: NodeId,
    pub innermost_call: Option<OwnedCall>,
    /// The calls whose first graph node it is.
    pub calls: Vec<DeferredCall>,
}

/// A device's record, with what is known of where it came from.
pub struct Work<'a> {
    pub activity: &'a Activity,
    pub launch: Option<Launch>,
    pub origin: Option<&'a GraphOrigin>,
}

impl Work<'_> {
    fn shape_values(&self) -> &[ShapeValue] {
        let launch = self.launch.as_ref();
        launch
            .and_then(|launch| launch.shape_values.as_deref())
            .unwrap_or_default()
    }

    fn scope(&self, tree: &mut Tree) -> NodeId {
        let launched_in = self.launch.as_ref().map_or(ROOT, |launch| launch.node);
        match self.origin {
            Some(origin) => tree.reshaped(origin.node, self.shape_values()),
            None if self.activity.graph_node != 0 => {
                tree.child(launched_in, "<graph>", Kind::Scope)
            }
            None => launched_in,
        }
    }

    /// The innermost kernel call, where `scope` does not tell it.
    fn pooled_call(&self, tree: &Tree, scope: NodeId) -> Option<OwnedCall> {
        let Some(origin) = self.origin else {
            return self.launch.as_ref()?.pooled_call.as_deref().cloned();
        };
        if let Kind::Shape(_) = tree.node(scope).kind {
            return None;
        }
        let mut call = origin.innermost_call.clone()?;
        call.set_all(self.shape_values());
        Some(call)
    }
}

impl Recording {
    /// Adds records whose times are `offset_ns` behind the profile's clock.
    pub fn add_work<'a>(&self, records: impl Iterator<Item = Work<'a>>, offset_ns: i64) {
        let is_left_out = |work: &Work| {
            work.launch
                .as_ref()
                .is_some_and(|launch| launch.is_left_out)
        };
        let mut records: Vec<_> = records.filter(|work| !is_left_out(work)).collect();
        // An overlap is charged to the work that began later.
        records.sort_by_key(|work| work.activity.start_ns);

        let tree = &mut *lock(&self.tree);
        let part = &mut *lock(&self.part);
        let mut encoder = Encoder::default();
        for work in records {
            let activity = work.activity;
            if !activity.has_times() {
                part.dropped += 1;
                continue;
            }
            self.count_replayed_calls(&work, tree, part);

            let scope = work.scope(tree);
            let kind = Kind::Work(activity.kind, activity.device);
            let node = tree.child(scope, &activity.name, kind);
            let totals = part.totals.entry(node).or_default();
            totals.launches += 1;
            totals.device_ns += activity.end_ns - activity.start_ns;
            let timeline = part.timelines.entry(activity.device).or_default();
            timeline.add(activity.start_ns..activity.end_ns, node, &mut part.totals);

            if self.is_trace {
                self.encode_times(&work, node, offset_ns, part, &mut encoder);
                encode_calls(&work, work.pooled_call(tree, scope), &mut encoder);
            }
        }
        part.spool.append(DEVICE_STREAM, &mut encoder);
    }

    fn count_replayed_calls(&self, work: &Work, tree: &mut Tree, part: &mut Part) {
        let values = work.shape_values();
        for deferred in work.origin.iter().flat_map(|origin| &origin.calls) {
            let mut call = deferred.call.clone();
            let has_changed = call.as_mut().is_some_and(|call| call.set_all(values));
            let cost = match call.filter(|_| has_changed && self.wants_costs) {
                Some(call) => call.signature.cost(&call.numbers),
                None => deferred.cost,
            };
            let node = tree.reshaped(deferred.node, values);
            let totals = part.totals.entry(node).or_default();
            totals.calls += 1;
            if let Some((flops_name, cost)) = cost {
                totals.add_cost(flops_name, cost);
            }
        }
    }

    fn encode_times(
        &self,
        work: &Work,
        node: NodeId,
        offset_ns: i64,
        part: &mut Part,
        encoder: &mut Encoder,
    ) {
        let activity = work.activity;
        let on_our_clock = activity.start_ns.saturating_add_signed(offset_ns);
        let start = on_our_clock.saturating_sub(self.start_ns);
        let duration = activity.end_ns - activity.start_ns;
        encoder.put(&[node.into(), activity.stream, start, duration]);

        let Some(launch) = &work.launch else {
            return encoder.put(&[0, 0]);
        };
        let launched = launch.time_ns.saturating_sub(self.start_ns);
        encoder.put(&[u64::from(launch.thread) + 1, launched]);
        if let lead @ 1..=MAX_LEAD_NS = launched.saturating_sub(start) {
            let most = part.leads_ns.entry(activity.device).or_default();
            *most = lead.max(*most);
        }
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
        for (metric, count) in samples {
            *metrics.entry(metric.into()).or_default() += count as f64;
        }
    }

    pub fn add_dropped(&self, count: u64) {
        lock(&self.part).dropped += count;
    }
}

fn encode_calls(work: &Work, pooled_call: Option<OwnedCall>, encoder: &mut Encoder) {
    let calls_begun = work.origin.map_or(0, |origin| origin.calls.len());
    encoder.put(&[calls_begun as u64]);
    match pooled_call {
        Some(call) => {
            encoder.put(&[u64::from(call.signature.id) + 1]);
            encoder.put(&call.numbers);
        }
        None => encoder.put(&[0]),
    }
}
