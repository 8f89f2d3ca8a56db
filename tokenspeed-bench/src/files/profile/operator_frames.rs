//! PyTorch's operators in the trees that `record` writes.
//!
//! An operator's frame has a child for each list of inputs, such as `<float32[8,64], _, 0.5>`. Those have
//! the calls, and hold what the operator called or launched.

use super::{
    Call,
    call_tree::{CallTree, Label, NodeId, Role},
    operators::{self, Inputs},
};
use crate::files::tree::Frame;

const POOLED: &str = "other shapes";

/// The calls of one operator with one list of inputs.
#[derive(Clone, Copy)]
struct Calls<'a> {
    operator: &'a str,
    inputs: &'a str,
    frame: &'a Frame,
}

impl Frame {
    pub(super) fn is_operator(&self) -> bool {
        let has_own_figures = !self.metrics.is_empty();
        let is_operators_name = self.frame.name.contains("::") && !self.frame.name.contains(' ');
        is_operators_name
            && !has_own_figures
            && !self.children.is_empty()
            && self.operator_calls().count() == self.children.len()
    }

    pub(super) fn add_operator_to(&self, tree: &mut CallTree, parent: NodeId) {
        // On a GPU, a call that launched nothing does not count.
        let is_timed = |frame: &Frame| frame.is_work() || frame.is_host();
        for calls in self.operator_calls() {
            if calls.frame.any(is_timed) {
                calls.add_to(tree, parent);
            }
        }
    }

    fn operator_calls(&self) -> impl Iterator<Item = Calls<'_>> {
        self.children.iter().filter_map(|frame| {
            Some(Calls {
                operator: &self.frame.name,
                inputs: frame.frame.name.strip_prefix('<')?.strip_suffix('>')?,
                frame,
            })
        })
    }

    /// Gives `op` all the time below this frame.
    fn add_contents_to(&self, tree: &mut CallTree, op: NodeId) {
        for child in &self.children {
            if child.is_work() {
                child.add_own(tree, op, Label::work(&child.frame.name, ""));
            } else {
                tree.node_mut(op).usage.time_ns += child.usage().time_ns;
                child.add_contents_to(tree, op);
            }
        }
    }
}

impl Calls<'_> {
    fn translate(self) -> Option<Call> {
        let inputs = (self.inputs != POOLED).then(|| Inputs::of_text(self.inputs))?;
        operators::translate(self.operator, &inputs, false)
    }

    /// `None` also where an operator inside tells more.
    fn as_op(self) -> Option<Call> {
        let is_wrapper = operators::is_wrapper(self.operator);
        // Under autocast an operator calls itself, with the dtypes that it really runs in.
        let tells_more = |inner: &Frame| {
            (is_wrapper || inner.frame.name == self.operator)
                && inner.is_operator()
                && inner.operator_calls().any(|it| it.translate().is_some())
        };
        self.translate().filter(|_| !self.frame.any(tells_more))
    }

    fn add_to(self, tree: &mut CallTree, parent: NodeId) {
        if let Some(call) = self.as_op() {
            let label = Label::op(call, self.inputs);
            let node = self.frame.add_own(tree, parent, label);
            return self.frame.add_contents_to(tree, node);
        }

        let node = match self.own_label() {
            Some(label) => self.frame.add_own(tree, parent, label),
            None => parent,
        };
        for child in &self.frame.children {
            if child.is_work() {
                let shape = format!("{} {}", self.operator, self.inputs);
                child.add_own(tree, node, self.label(&child.frame.name, shape.trim_end()));
            } else {
                child.add_to(tree, node, "");
            }
        }
    }

    /// On a GPU the work stands for its operator. A custom operator that calls others would vanish, so it
    /// is their scope.
    fn own_label(self) -> Option<Label> {
        if self.frame.is_host() {
            let label = self.label(self.operator, self.inputs);
            let role = Role::Kernel;
            return Some(Label { role, ..label });
        }
        let is_custom = !self.operator.starts_with("aten::");
        let calls_others = self.frame.children.iter().any(Frame::is_operator);
        let name = || format!("{} {}", self.operator, self.inputs);
        (is_custom && calls_others).then(|| Label::scope(name().trim_end()))
    }

    fn label(self, name: &str, shape: &str) -> Label {
        let mut label = Label::work(name, shape);
        let may_be_op = self.inputs == POOLED && operators::may_be_op(self.operator);
        label.call = Some(Call {
            op: self.operator.into(),
            kernel: label.name.clone(),
            refusal: may_be_op.then_some("the profile lacks its shapes"),
            ..Call::default()
        });
        label
    }
}
