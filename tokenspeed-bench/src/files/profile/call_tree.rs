//! The tree of scopes, kernel calls and device work that every format is read into.

use rustc_hash::FxHashMap;

use super::{About, Call, Clock, Entries, Usage};
use crate::names::demangled;

pub type NodeId = u32;
pub type LabelId = u32;
pub const ROOT: NodeId = 0;

/// Deeper nodes become siblings, so that a walk of the tree may recurse.
const MAX_DEPTH: u16 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A user's scope.
    Scope,
    /// A kernel's scope at one shape. All device work in it is that kernel's.
    Kernel,
    /// A PyTorch operator that is one of our ops. Everything in it is that op's.
    Operator,
    /// A GPU kernel, copy or memset.
    Work,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub role: Role,
    pub name: String,
    /// What tells calls of one name apart.
    pub shape: String,
    pub call: Option<Call>,
}

impl Label {
    pub fn scope(name: &str) -> Self {
        Self {
            role: Role::Scope,
            name: name.into(),
            shape: String::new(),
            call: None,
        }
    }

    pub fn kernel(name: &str, call: Call) -> Self {
        Self {
            role: Role::Kernel,
            name: name.into(),
            shape: call.shape_text(),
            call: Some(call),
        }
    }

    /// Of a PyTorch operator that is of the kind of one of our ops. `inputs` are its inputs as text.
    pub fn op(call: Call, inputs: &str) -> Self {
        let (name, shape) = match call.refusal {
            Some(_) => (call.kernel.clone(), inputs.into()),
            None => (format!("{}[{}]", call.op, call.kernel), call.shape_text()),
        };
        Self {
            role: Role::Operator,
            name,
            shape,
            call: Some(call),
        }
    }

    pub fn work(name: &str, shape: &str) -> Self {
        Self {
            role: Role::Work,
            name: demangled(name).into(),
            shape: shape.into(),
            call: None,
        }
    }
}

#[derive(Default)]
pub struct Node {
    pub parent: NodeId,
    pub label: LabelId,
    depth: u16,
    /// Without the children's.
    pub usage: Usage,
    /// The host's time in a GPU's profile. It counts only if no file has any other.
    pub spare_host_ns: f64,
}

pub struct CallTree {
    /// A parent comes before its children.
    pub nodes: Vec<Node>,
    pub files: Vec<About>,
    labels: Vec<Label>,
    label_ids: FxHashMap<Label, LabelId>,
    node_ids: FxHashMap<(NodeId, LabelId), NodeId>,
}

impl Default for CallTree {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            files: Vec::new(),
            labels: vec![Label::scope("ROOT")],
            label_ids: FxHashMap::default(),
            node_ids: FxHashMap::default(),
        }
    }
}

impl CallTree {
    pub fn intern(&mut self, label: Label) -> LabelId {
        *self.label_ids.entry(label).or_insert_with_key(|label| {
            self.labels.push(label.clone());
            (self.labels.len() - 1) as LabelId
        })
    }

    pub fn child(&mut self, mut parent: NodeId, label: LabelId) -> NodeId {
        if self.node(parent).depth == MAX_DEPTH {
            parent = self.node(parent).parent;
        }
        let depth = self.node(parent).depth + 1;
        *self.node_ids.entry((parent, label)).or_insert_with(|| {
            self.nodes.push(Node {
                parent,
                label,
                depth,
                ..Node::default()
            });
            (self.nodes.len() - 1) as NodeId
        })
    }

    pub fn labelled_child(&mut self, parent: NodeId, label: Label) -> NodeId {
        let label = self.intern(label);
        self.child(parent, label)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    pub fn label_of(&self, id: NodeId) -> &Label {
        &self.labels[self.node(id).label as usize]
    }

    pub fn clock(&self) -> Clock {
        let has = |clock| {
            self.files
                .iter()
                .any(|file| file.clock == Some(clock) || file.clock == Some(Clock::Both))
        };
        match (has(Clock::Gpu), has(Clock::Host)) {
            (true, true) => Clock::Both,
            (true, false) => Clock::Gpu,
            (false, _) => Clock::Host,
        }
    }

    /// Each node's own usage, by the profile's clock.
    pub fn usages(&self) -> impl Iterator<Item = Usage> {
        let is_host = self.clock() == Clock::Host;
        self.nodes.iter().map(move |node| Usage {
            time_ns: node.usage.time_ns + if is_host { node.spare_host_ns } else { 0.0 },
            ..node.usage
        })
    }

    /// The labels, with each operator named for the work that takes most of its time, if any does:
    /// `gemm.mm[nvjet_tst_64x8]`.
    pub fn final_labels(&self) -> Vec<Label> {
        let mut by_operator = FxHashMap::<LabelId, f64>::default();
        let mut by_work = FxHashMap::<(LabelId, &str), f64>::default();
        for node in &self.nodes {
            let label = &self.labels[node.label as usize];
            if label.role == Role::Work && self.label_of(node.parent).role == Role::Operator {
                let operator = self.node(node.parent).label;
                *by_operator.entry(operator).or_default() += node.usage.time_ns;
                *by_work.entry((operator, &label.name)).or_default() += node.usage.time_ns;
            }
        }

        let mut labels = self.labels.clone();
        for ((operator, work), time_ns) in by_work {
            let is_most = time_ns > by_operator[&operator] / 2.0;
            let label = &mut labels[operator as usize];
            if let Some(call) = label.call.as_mut().filter(|_| is_most) {
                call.kernel = work.into();
                label.name = format!("{}[{work}]", call.op);
            }
        }
        labels
    }

    /// For each node, the one that its time is listed under: the outermost call that `is_whole`,
    /// else the innermost kernel, else device work itself. A scope outside all kernels has none.
    pub fn owners(&self, mut is_whole: impl FnMut(&Call) -> bool) -> Vec<Option<NodeId>> {
        let mut owners = vec![None];
        let mut is_taken = vec![false];
        for id in 1..self.nodes.len() as NodeId {
            let parent = self.node(id).parent as usize;
            let label = self.label_of(id);
            let is_own = match label.role {
                Role::Scope => false,
                Role::Kernel | Role::Operator => !is_taken[parent],
                Role::Work => owners[parent].is_none_or(|id| self.label_of(id).role == Role::Work),
            };
            owners.push(if is_own { Some(id) } else { owners[parent] });
            is_taken.push(is_taken[parent] || label.call.as_ref().is_some_and(&mut is_whole));
        }
        owners
    }

    pub fn entries(&self, is_whole: impl FnMut(&Call) -> bool) -> Entries {
        let labels = self.final_labels();
        let mut by_label = vec![Usage::default(); labels.len()];
        for ((id, mut usage), owner) in (0..).zip(self.usages()).zip(self.owners(is_whole)) {
            let Some(owner) = owner else { continue };
            if owner != id {
                usage.calls = 0;
            }
            by_label[self.node(owner).label as usize].add(usage);
        }

        let mut entries = Entries::new();
        for (label, usage) in labels.into_iter().zip(by_label) {
            if usage.calls > 0 || usage.time_ns > 0.0 {
                let entry = entries.entry((label.name, label.shape)).or_default();
                entry.usage.add(usage);
                match (&mut entry.call, label.call) {
                    (Some(known), Some(call)) => known.assumptions.extend(call.assumptions),
                    (known, call) => *known = known.take().or(call),
                }
            }
        }
        entries
    }
}
