//! The scopes and operators of each thread, nested by their times.

use std::cmp::Reverse;

use super::labels::Labels;
use crate::files::profile::{
    Clock,
    call_tree::{CallTree, NodeId, ROOT, Role},
    events::{Point, Site, Span},
};

/// How many enclosing spans are looked at. Only a damaged trace has more that do not fit.
const MAX_SEARCH: usize = 256;

pub struct Host {
    /// By thread and start, each after those around it.
    spans: Vec<Span>,
    /// For each span, the one that was open when it started.
    enclosing: Vec<Option<u32>>,
    /// For each span, the node that its time and its launches go to.
    nodes: Vec<NodeId>,
}

/// A span with its place in the tree.
#[derive(Clone, Copy)]
pub struct Placed {
    pub index: usize,
    pub site: u32,
    pub node: NodeId,
}

/// Whether `outer` is the innermost of the scopes that `inner` lists.
pub fn is_directly_in(inner: &Site, outer: &Site) -> bool {
    let listed = inner.stack.as_deref().and_then(<[_]>::split_last);
    listed.is_some_and(|(last, rest)| *last == outer.name && outer.stack.as_deref() == Some(rest))
}

impl Host {
    /// Adds each span's call and own time to the tree.
    pub fn nest(mut spans: Vec<Span>, labels: &mut Labels<'_>, tree: &mut CallTree) -> Self {
        let depth = |span: &Span| labels.site(span.site).stack.as_ref().map_or(0, Vec::len);
        spans.sort_by_key(|span| (span.point(), Reverse(span.end), depth(span)));
        let mut host = Self {
            enclosing: Vec::with_capacity(spans.len()),
            nodes: Vec::with_capacity(spans.len()),
            spans,
        };
        let mut own_ns = Vec::from_iter(host.spans.iter().map(|span| span.end - span.start));
        let mut open = Vec::<usize>::new();
        for index in 0..host.spans.len() {
            let span = host.spans[index];
            let has_ended = |outer: &mut usize| {
                let outer = &host.spans[*outer];
                outer.lane != span.lane || (outer.end <= span.start && outer.end < span.end)
            };
            while open.pop_if(has_ended).is_some() {}
            host.enclosing.push(open.last().map(|&outer| outer as u32));

            // Futures on one thread overlap without nesting, so a listed stack has the last word.
            let site = labels.site(span.site);
            let is_parent = |outer: &usize| {
                site.stack.is_none() || is_directly_in(site, labels.site(host.spans[*outer].site))
            };
            let parent = open.iter().rev().take(MAX_SEARCH).copied().find(is_parent);
            let parent_node = match parent {
                Some(parent) => {
                    let inside_ns = span.end.min(host.spans[parent].end) - span.start;
                    own_ns[parent] = (own_ns[parent] - inside_ns.max(0)).max(0);
                    host.nodes[parent]
                }
                None => labels.stack_node(span.site, tree),
            };
            host.nodes
                .push(count_call(&span, parent_node, labels, tree));
            open.push(index);
        }

        for (&node, own_ns) in host.nodes.iter().zip(own_ns) {
            let node = tree.node_mut(node);
            match labels.clock {
                Some(Clock::Host) => node.usage.time_ns += own_ns as f64,
                _ => node.spare_host_ns += own_ns as f64,
            }
        }
        host
    }

    pub fn has_thread(&self, lane: u32) -> bool {
        let found = self.spans.binary_search_by_key(&lane, |span| span.lane);
        found.is_ok()
    }

    /// Each span that is open at `point`, innermost first.
    pub fn around(&self, point: Point) -> impl Iterator<Item = Placed> {
        let started = self.spans.partition_point(|span| span.point() <= point);
        let outwards = |&index: &usize| self.enclosing[index].map(|outer| outer as usize);
        let is_open = move |&index: &usize| {
            let span = &self.spans[index];
            span.lane == point.lane && span.end >= point.time
        };
        std::iter::successors(started.checked_sub(1), outwards)
            .take(MAX_SEARCH)
            .filter(is_open)
            .map(|index| self.placed(index))
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = Placed> {
        (0..self.spans.len()).map(|index| self.placed(index))
    }

    fn placed(&self, index: usize) -> Placed {
        Placed {
            index,
            site: self.spans[index].site,
            node: self.nodes[index],
        }
    }
}

/// Returns the span's node, which is its parent's if it has none of its own.
fn count_call(span: &Span, parent: NodeId, labels: &mut Labels<'_>, tree: &mut CallTree) -> NodeId {
    let is_in_operator = parent != ROOT && tree.label_of(parent).role == Role::Operator;
    let Some(label) = labels.of_host(span.site, tree).filter(|_| !is_in_operator) else {
        return parent;
    };
    let node = tree.child(parent, label);
    tree.node_mut(node).usage.calls += 1;
    node
}
