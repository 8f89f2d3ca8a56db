//! The part of a device's idle time that is paid once, such as for loading a kernel or building a graph.

use rustc_hash::FxHashMap;

use crate::files::profile::call_tree::{CallTree, NodeId};

/// The gaps before the launches of one kernel.
struct Gaps {
    first_node: NodeId,
    first_ns: f64,
    longest_later_ns: Option<f64>,
}

/// By the name of the work.
#[derive(Default)]
pub struct StartUp<'a>(FxHashMap<&'a str, Gaps>);

impl<'a> StartUp<'a> {
    /// Takes the work of one device in the order of time.
    pub fn add(&mut self, name: &'a str, node: NodeId, gap_ns: f64) {
        let first = Gaps {
            first_node: node,
            first_ns: gap_ns,
            longest_later_ns: None,
        };
        let add_later = |gaps: &mut Gaps| {
            gaps.longest_later_ns = Some(gap_ns.max(gaps.longest_later_ns.unwrap_or(0.0)));
        };
        self.0.entry(name).and_modify(add_later).or_insert(first);
    }

    /// Start-up is what the gap before a kernel's first launch has above every later one. So a gap
    /// that recurs is none, and a kernel that ran once shows none.
    pub fn charge(self, tree: &mut CallTree) {
        for gaps in self.0.into_values() {
            if let Some(later_ns) = gaps.longest_later_ns {
                let usage = &mut tree.node_mut(gaps.first_node).usage;
                usage.start_up_ns += (gaps.first_ns - later_ns).max(0.0);
            }
        }
    }
}
