//! The calls of kernels that ran in a CUDA graph.
//!
//! A trace has the events of their scopes from the capture, when nothing ran. Of each replay it has
//! only the device work. Our traces say which calls begin with that work; Proton's, and ours from
//! the first release, leave that to be inferred.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    host::{Host, Placed},
    labels::Labels,
};
use crate::files::profile::{
    Clock,
    call_tree::{CallTree, NodeId, ROOT, Role},
};

/// How often one kind of work ran in one scope.
#[derive(Default)]
struct Launches {
    /// While an event of that scope was open.
    direct: u64,
    replayed: u64,
    /// The trace does not tell.
    unlinked: u64,
}

pub struct Replays {
    launches: FxHashMap<NodeId, Launches>,
    replayed_sites: FxHashSet<u32>,
    /// For each of the host's spans, whether work was launched in it.
    has_work: Vec<bool>,
}

impl Replays {
    pub fn new(host: &Host) -> Self {
        Self {
            launches: FxHashMap::default(),
            replayed_sites: FxHashSet::default(),
            has_work: vec![false; host.all().len()],
        }
    }

    pub fn add_direct(&mut self, work: NodeId, around: impl Iterator<Item = Placed>) {
        self.launches.entry(work).or_default().direct += 1;
        self.add_launch_in(around);
    }

    pub fn add_launch_in(&mut self, around: impl Iterator<Item = Placed>) {
        for span in around {
            self.has_work[span.index] = true;
        }
    }

    pub fn add_replayed(&mut self, work: NodeId, site: u32) {
        self.launches.entry(work).or_default().replayed += 1;
        self.replayed_sites.insert(site);
    }

    pub fn add_unlinked(&mut self, work: NodeId) {
        self.launches.entry(work).or_default().unlinked += 1;
    }

    /// Counts a call of each of the `calls` innermost kernels around the work.
    pub fn add_stated_calls(work: NodeId, calls: u64, tree: &mut CallTree) {
        let mut node = work;
        let mut left = calls;
        while left > 0 && node != ROOT {
            node = tree.node(node).parent;
            if tree.label_of(node).role == Role::Kernel {
                tree.node_mut(node).usage.calls += 1;
                left -= 1;
            }
        }
    }

    /// Takes the captures out of the kernels' calls, and puts the replays in.
    pub fn correct_calls(&self, host: &Host, labels: &Labels<'_>, tree: &mut CallTree) {
        if labels.sites.iter().any(|site| site.calls.is_some()) {
            return;
        }
        let mut captured_stacks = FxHashSet::default();
        for &site in &self.replayed_sites {
            let stack = labels.site(site).stack.as_deref().unwrap_or_default();
            captured_stacks.extend((0..stack.len()).map(|depth| (&stack[..depth], &stack[depth])));
        }
        for span in host
            .all()
            .filter(|span| span.is_call && !self.has_work[span.index])
        {
            let site = labels.site(span.site);
            let stack = site.stack.as_deref().unwrap_or_default();
            let did_not_run = match tree.label_of(span.node).role {
                Role::Kernel => captured_stacks.contains(&(stack, &site.name)),
                // It was captured, or ran on the CPU.
                Role::Operator => labels.clock == Some(Clock::Gpu),
                Role::Scope | Role::Work => false,
            };
            if did_not_run {
                let calls = &mut tree.node_mut(span.node).usage.calls;
                *calls = calls.saturating_sub(1);
            }
        }

        // The work that ran most often stands for the calls. Direct calls show how often each runs it.
        let mut unseen = FxHashMap::<NodeId, u64>::default();
        for (&work, counts) in &self.launches {
            let kernel = tree.node(work).parent;
            if tree.label_of(kernel).role != Role::Kernel {
                continue;
            }
            let calls = match tree.node(kernel).usage.calls {
                0 => counts.replayed + counts.unlinked,
                seen => counts.replayed / (counts.direct / seen).max(1),
            };
            let most = unseen.entry(kernel).or_default();
            *most = calls.max(*most);
        }
        for (kernel, calls) in unseen {
            tree.node_mut(kernel).usage.calls += calls;
        }
    }
}
