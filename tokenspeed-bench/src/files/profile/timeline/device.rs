//! Device work: who launched it, and the gaps and overlaps before it.

use std::cmp::Reverse;

use super::{
    host::{Host, is_directly_in},
    labels::Labels,
    replays::Replays,
    start_up::StartUp,
};
use crate::files::profile::{
    Usage,
    call_tree::{CallTree, NodeId, ROOT},
    events::{Category, Events, Point, Work},
};

/// Kineto gives the time 0 to work whose start it has missed. No real gap is as long as a year.
const MAX_GAP_NS: i64 = 365 * 86_400 * 1_000_000_000;

pub fn add_work(mut events: Events, host: &Host, labels: &mut Labels<'_>, tree: &mut CallTree) {
    events.launches.sort_unstable();
    events.operators.sort_unstable();
    events.flow_starts.sort_unstable();
    events.flow_ends.sort_unstable();
    let mut all_work = std::mem::take(&mut events.work);
    all_work.sort_by_key(|work| (work.device, work.span.start, Reverse(work.span.end)));

    let mut replays = Replays::new(host);
    for on_device in all_work.chunk_by(|a, b| a.device == b.device) {
        let mut busy_until = on_device[0].span.start;
        // The end and node of each range that the next may lie in.
        let mut open_ranges = Vec::<(i64, NodeId)>::new();
        let mut start_up = StartUp::default();
        for work in on_device {
            let launch = launch_of(work, &events, host);
            let node = place(work, launch, host, labels, tree, &mut replays);
            let (start, end) = (work.span.start, work.span.end);
            let gap_ns = start.saturating_sub(busy_until);
            let mut usage = Usage {
                calls: 1,
                time_ns: (end - start) as f64,
                idle_ns: if (0..MAX_GAP_NS).contains(&gap_ns) {
                    gap_ns as f64
                } else {
                    0.0
                },
                start_up_ns: 0.0,
                overlap_ns: busy_until.min(end).saturating_sub(start).max(0) as f64,
            };
            busy_until = busy_until.max(end);

            if labels.site(work.span.site).category == Category::DeviceRange {
                while open_ranges
                    .pop_if(|(outer_end, _)| *outer_end <= start)
                    .is_some()
                {}
                if let Some(&(outer_end, outer)) = open_ranges.last() {
                    let inside_ns = (end.min(outer_end) - start) as f64;
                    let outer = &mut tree.node_mut(outer).usage;
                    outer.time_ns = (outer.time_ns - inside_ns).max(0.0);
                    usage.overlap_ns -= inside_ns;
                }
                open_ranges.push((end, node));
            }
            start_up.add(&labels.site(work.span.site).name, node, usage.idle_ns);
            tree.node_mut(node).usage.add(usage);
        }
        start_up.charge(tree);
    }
    replays.correct_calls(host, labels, tree);
}

fn values_of<K: Ord, V: Copy>(sorted: &[(K, V)], key: K) -> impl Iterator<Item = V> {
    let first = sorted.partition_point(|(known, _)| *known < key);
    let entries = sorted[first..].iter();
    let entries = entries.take_while(move |(known, _)| *known == key);
    entries.map(|(_, value)| *value)
}

/// Where the event with this id starts. A runtime call shares its id with the driver call in it.
/// An id on several threads tells nothing: another tool has joined ranks that each count from 1.
fn point_of(sorted: &[(u64, Point)], id: u64) -> Option<Point> {
    let mut points = values_of(sorted, id);
    let first = points.next()?;
    match (points.next(), points.next()) {
        (None, _) => Some(first),
        (Some(second), None) if second.lane == first.lane => Some(first),
        _ => None,
    }
}

/// Where the host launched the work.
fn launch_of(work: &Work, events: &Events, host: &Host) -> Option<Point> {
    let by_id = |points, id| (id != 0).then(|| point_of(points, id))?;
    let by_flow = || {
        let mut flows = values_of(&events.flow_ends, work.span.point());
        let flow = flows.next().filter(|_| flows.next().is_none())?;
        point_of(&events.flow_starts, flow)
    };
    let launch = by_id(&events.launches, work.correlation).or_else(by_flow);
    // Early versions of Kineto number the runtime's threads differently from the operators'.
    let on_known_thread = launch.filter(|launch| host.nesting.has_thread(launch.lane));
    on_known_thread
        .or_else(|| by_id(&events.operators, work.external_id))
        .or(launch)
}

/// Returns the work's node.
fn place(
    work: &Work,
    launch: Option<Point>,
    host: &Host,
    labels: &mut Labels<'_>,
    tree: &mut CallTree,
    replays: &mut Replays,
) -> NodeId {
    let site = labels.site(work.span.site);
    let around = || launch.into_iter().flat_map(|launch| host.around(launch));
    if site.stack.is_none() {
        replays.add_launch_in(around());
        let innermost = around().next();
        let parent = innermost.map_or(ROOT, |span| span.node);
        let is_operator = |id: &u32| {
            let site = labels.site(*id);
            site.category == Category::Operator && !labels.is_annotation(site)
        };
        let operator = innermost.map(|span| span.site).filter(is_operator);
        let label = labels.of_work(work.span.site, operator, tree);
        return tree.child(parent, label);
    }

    // The scope's own event knows the shapes of all kernels around the work.
    let scope = around().find(|outer| is_directly_in(site, labels.site(outer.site)));
    let parent = match scope {
        Some(scope) => scope.node,
        None => labels.stack_node(work.span.site, tree),
    };
    let label = labels.of_work(work.span.site, None, tree);
    let node = tree.child(parent, label);
    Replays::add_stated_calls(node, site.calls.unwrap_or(0), tree);
    match (scope, launch) {
        (Some(_), _) => replays.add_direct(node, around()),
        (None, Some(_)) => replays.add_replayed(node, work.span.site),
        (None, None) => replays.add_unlinked(node),
    }
    node
}
