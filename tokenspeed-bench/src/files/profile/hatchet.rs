//! Telling a tree's scopes, kernels, shapes and device work apart.

use super::{
    About, Call, Clock, Usage,
    call::{is_kernel_scope, names_sizes, parse_shape_text},
    call_tree::{CallTree, Label, NodeId, ROOT},
};
use crate::{
    Result,
    files::{
        Input,
        tree::{Frame, HOST_TIME, IDLE, OVERLAP, START_UP, TIME, Tree},
    },
    terminal,
};

pub fn read(input: &Input, tree: &mut CallTree) -> Result<About> {
    let Tree(root, devices) = Tree::read(input)?;
    for frame in &root.children {
        frame.add_to(tree, ROOT, "");
    }
    let has_work = root.children.iter().any(|top| top.any(Frame::is_work));
    let clock = match (has_work, root.any(Frame::is_host)) {
        (true, true) => Some(Clock::Both),
        (true, false) => Some(Clock::Gpu),
        (false, true) => Some(Clock::Host),
        (false, false) => None,
    };
    if clock.is_none() && root.any(|frame| frame.number("cycles") > 0.0) {
        let name = input.name().display();
        let cause = "has no times, only cycles from Proton's backend `instrumentation`";
        terminal::remark(
            "warning",
            format!("{name} {cause}; proton-viewer shows those"),
        );
    }
    Ok(About {
        tells_idle: root.tells_gaps(),
        tells_overlap: root.tells_gaps(),
        cards: super::cards::of_tree(&devices),
        clock,
        dropped_records: root.number("dropped_records") as u64,
    })
}

impl Frame {
    pub(super) fn is_host(&self) -> bool {
        self.metrics
            .get("device_type")
            .is_some_and(|kind| kind == "CPU")
    }

    /// With PC sampling, a GPU kernel has its source lines as children.
    pub(super) fn is_work(&self) -> bool {
        let is_timed = self.metrics.contains_key(TIME) && !self.is_host();
        is_timed && self.number(TIME) + self.number("count") > 0.0
    }

    /// Proton does not count scopes.
    fn calls(&self) -> Option<u64> {
        let metric = if self.is_host() || self.is_work() {
            "count"
        } else {
            "calls"
        };
        let is_counted = self.metrics.contains_key(metric);
        is_counted.then(|| self.number(metric) as u64)
    }

    /// The label of a child of the kernel's scope `scope`, if this is one of its shapes.
    fn shape_label(&self, scope: &str) -> Option<Label> {
        let text = self.frame.name.strip_prefix('<')?.strip_suffix('>')?;
        let mut call = Call::of_scope(scope);
        match parse_shape_text(text) {
            Some((dtype, shape)) => {
                call.dtype = dtype;
                call.shape = Some(shape);
            }
            None if text == "other shapes" => {}
            // A shape with a comma in one of its texts.
            None if self.calls().is_some() && text.contains('=') => {}
            None => return None,
        }
        Some(Label {
            shape: text.into(),
            ..Label::kernel(scope, call)
        })
    }

    /// Whether this scope stands for one problem, so that its work is kept apart from other scopes'.
    fn is_problem(&self) -> bool {
        let is_cost = |name: &String| name == "bytes" || name.starts_with("flops");
        names_sizes(&self.frame.name) || self.metrics.keys().any(is_cost)
    }

    /// `problem` names the innermost scope around this frame that [is one](Self::is_problem).
    pub(super) fn add_to(&self, tree: &mut CallTree, parent: NodeId, problem: &str) {
        if self.is_operator() {
            return self.add_operator_to(tree, parent);
        }
        let name = self.frame.name.as_str();
        let may_be_kernel = self.calls().is_none();
        let mut others = Vec::new();
        for child in &self.children {
            match child.shape_label(name).filter(|_| name.contains('.')) {
                Some(label) => {
                    let node = child.add_own(tree, parent, label);
                    for inner in &child.children {
                        inner.add_to(tree, node, problem);
                    }
                }
                None => others.push(child),
            }
        }

        let is_kernel = may_be_kernel && is_kernel_scope(name);
        let label = if self.is_work() {
            Label::work(name, problem)
        } else if is_kernel {
            Label::kernel(name, Call::of_scope(name))
        } else {
            Label::scope(name)
        };
        let node = self.add_own(tree, parent, label);
        if is_kernel {
            // The GPU kernel that ran most often inside stands for the calls.
            let counts = others.iter().filter_map(|child| child.calls());
            let calls = &mut tree.node_mut(node).usage.calls;
            *calls = calls.saturating_add(counts.max().unwrap_or(0));
        }
        let problem = if self.is_problem() { name } else { problem };
        for child in others {
            child.add_to(tree, node, problem);
        }
    }

    /// Without the children's.
    pub(super) fn usage(&self) -> Usage {
        Usage {
            calls: self.calls().unwrap_or(0),
            time_ns: self.number(TIME),
            idle_ns: self.number(IDLE),
            start_up_ns: self.number(START_UP).min(self.number(IDLE)),
            overlap_ns: self.number(OVERLAP),
        }
    }

    pub(super) fn add_own(&self, tree: &mut CallTree, parent: NodeId, label: Label) -> NodeId {
        let id = tree.labelled_child(parent, label);
        let node = tree.node_mut(id);
        node.usage.add(self.usage());
        // Proton's has the children's time in it, and comes without calls.
        if self.calls().is_some() {
            node.spare_host_ns += self.number(HOST_TIME);
        }
        id
    }
}
