//! The scopes and operators of each thread, as nodes of the call tree.

use super::{labels::Labels, nesting::Nesting};
use crate::files::profile::{
    Clock,
    call_tree::{CallTree, LabelId, NodeId, Role},
    events::{Point, Site},
    operators::is_wrapper,
};

pub struct Host {
    pub nesting: Nesting,
    /// For each span, the node that its time and its launches go to.
    nodes: Vec<NodeId>,
    /// For each span, whether it counts as a call of that node.
    is_call: Vec<bool>,
}

/// A span with its place in the tree.
#[derive(Clone, Copy)]
pub struct Placed {
    pub index: usize,
    pub site: u32,
    pub node: NodeId,
    pub is_call: bool,
}

/// Whether `outer` is the innermost of the scopes that `inner` lists.
pub fn is_directly_in(inner: &Site, outer: &Site) -> bool {
    let listed = inner.stack.as_deref().and_then(<[_]>::split_last);
    listed.is_some_and(|(last, rest)| *last == outer.name && outer.stack.as_deref() == Some(rest))
}

impl Host {
    /// Adds each span's call and own time to the tree.
    pub fn place(nesting: Nesting, labels: &mut Labels<'_>, tree: &mut CallTree) -> Self {
        let spans = &nesting.spans;
        let ops = ops_of(&nesting, labels, tree);
        let mut own_ns = Vec::from_iter(spans.iter().map(|span| span.end - span.start));
        let mut nodes = Vec::with_capacity(spans.len());
        let mut is_call = Vec::with_capacity(spans.len());
        for (index, span) in spans.iter().enumerate() {
            // Futures on one thread overlap without nesting, so a listed stack has the last word.
            let site = labels.site(span.site);
            let is_parent = |&outer: &usize| {
                site.stack.is_none() || is_directly_in(site, labels.site(spans[outer].site))
            };
            let mut node = match nesting.ancestors(index).find(is_parent) {
                Some(parent) => {
                    let inside_ns = span.end.min(spans[parent].end) - span.start;
                    own_ns[parent] = (own_ns[parent] - inside_ns.max(0)).max(0);
                    nodes[parent]
                }
                None => labels.stack_node(span.site, tree),
            };
            // An operator that is one of our ops has everything in it.
            let is_in_op = tree.label_of(node).role == Role::Operator;
            let label = ops[index].or_else(|| labels.of_host(span.site, tree));
            let label = label.filter(|_| !is_in_op);
            if let Some(label) = label {
                node = tree.child(node, label);
                tree.node_mut(node).usage.calls += u64::from(site.calls != Some(0));
            }
            nodes.push(node);
            is_call.push(label.is_some() && site.calls != Some(0));
        }

        for (&node, own_ns) in nodes.iter().zip(own_ns) {
            let node = tree.node_mut(node);
            match labels.clock {
                Some(Clock::Host) => node.usage.time_ns += own_ns as f64,
                _ => node.spare_host_ns += own_ns as f64,
            }
        }
        Self {
            nesting,
            nodes,
            is_call,
        }
    }

    /// Each span that is open at `point`, innermost first.
    pub fn around(&self, point: Point) -> impl Iterator<Item = Placed> {
        self.nesting.at(point).map(|index| self.placed(index))
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = Placed> {
        (0..self.nodes.len()).map(|index| self.placed(index))
    }

    fn placed(&self, index: usize) -> Placed {
        Placed {
            index,
            site: self.nesting.spans[index].site,
            node: self.nodes[index],
            is_call: self.is_call[index],
        }
    }
}

/// For each span, the op that it is, if it is a PyTorch operator.
fn ops_of(nesting: &Nesting, labels: &mut Labels<'_>, tree: &mut CallTree) -> Vec<Option<LabelId>> {
    let sites = labels.sites;
    let name = |index: usize| &*sites[nesting.spans[index].site as usize].name;
    let mut ops = vec![None; nesting.spans.len()];
    for (index, span) in nesting.spans.iter().enumerate() {
        if labels.of_op(span.site, false, tree).is_none() {
            continue;
        }
        let is_in_linear = nesting
            .ancestors(index)
            .any(|outer| name(outer) == "aten::linear");
        ops[index] = labels.of_op(span.site, is_in_linear, tree);
        // Under autocast an operator calls itself, with the dtypes that it really runs in.
        for outer in nesting.ancestors(index) {
            if is_wrapper(name(outer)) || name(outer) == name(index) {
                ops[outer] = None;
            }
        }
    }
    ops
}
