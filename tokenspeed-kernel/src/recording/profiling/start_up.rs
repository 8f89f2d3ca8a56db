//! The part of a device's idle time that is paid once, such as for loading a kernel or building a graph.

use rustc_hash::FxHashMap;

use super::tree::{Node, NodeId, Totals, TotalsByNode};

/// By node: what the gap before a kernel's first launch has above every later one. So a gap that
/// recurs is none, and a kernel that ran once shows none.
pub fn start_up_ns(nodes: &[Node], totals: &TotalsByNode) -> FxHashMap<NodeId, u64> {
    let mut by_kernel = FxHashMap::<_, Vec<(NodeId, &Totals)>>::default();
    for (&id, totals) in totals.iter().filter(|(_, totals)| totals.launches > 0) {
        let node = &nodes[id as usize];
        let kernel = (node.kind.device(), &node.name);
        by_kernel.entry(kernel).or_default().push((id, totals));
    }

    let mut start_up = FxHashMap::default();
    for mut places in by_kernel.into_values() {
        places.sort_by_key(|(_, totals)| totals.gaps.first_start_ns);
        let [(node, first), others @ ..] = &places[..] else {
            continue;
        };
        if first.launches == 1 && others.is_empty() {
            continue;
        }
        let mut later_ns = first.gaps.longest_later_ns;
        for (_, Totals { gaps, .. }) in others {
            later_ns = later_ns.max(gaps.first_ns).max(gaps.longest_later_ns);
        }
        start_up.insert(*node, first.gaps.first_ns.saturating_sub(later_ns));
    }
    start_up
}
