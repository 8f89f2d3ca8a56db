//! The call tree that all threads of a profile share, and the totals of its nodes.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use super::operators::OperatorCall;
use crate::{
    Cost,
    cuda::cupti::ActivityKind,
    recording::core::owned_call::{OwnedCall, ShapeValue},
};

pub type NodeId = u32;
pub const ROOT: NodeId = 0;

/// A kernel's scope keeps this many shapes apart, and pools the rest.
const SHAPES_PER_SCOPE: usize = 256;
/// The same for an operator that may be one of our ops. All layers of a model share its scope.
const SHAPES_PER_OP: usize = 4096;
/// A scope keeps this many of the user's names apart, and pools the rest.
const NAMES_PER_SCOPE: usize = 4096;
/// The whole tree pools new names once it is this large. That leaves room for the shapes in their pools.
const NODES_WITH_NAMES: usize = 1 << 15;
const NODES_WITH_SHAPES: usize = 1 << 16;
/// Scopes nested deeper become siblings, which bounds the depth of the files.
const MAX_DEPTH: usize = 64;

#[derive(Clone)]
pub enum Kind {
    Scope,
    PooledScopes,
    Shape(OwnedCall),
    PooledShapes,
    /// An operator's calls with one list of inputs, or their pool.
    Inputs,
    /// A kernel, copy or memset on the device of this ordinal.
    Work(ActivityKind, u32),
}

impl Kind {
    pub fn is_scope(&self) -> bool {
        matches!(self, Self::Scope | Self::PooledScopes)
    }

    pub fn device(&self) -> Option<u32> {
        match self {
            Self::Work(_, device) => Some(*device),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Node {
    pub parent: NodeId,
    pub name: Arc<str>,
    pub kind: Kind,
    pub children: Vec<NodeId>,
}

/// The node, its parent, and so on up to the root.
pub fn lineage(nodes: &[Node], node: NodeId) -> impl Iterator<Item = &Node> {
    let parent = |&node: &NodeId| (node != ROOT).then(|| nodes[node as usize].parent);
    std::iter::successors(Some(node), parent).map(|node| &nodes[node as usize])
}

pub struct Tree {
    /// A parent comes before its children.
    pub nodes: Vec<Node>,
    /// By parent and device, then by name.
    index: FxHashMap<(NodeId, Option<u32>), FxHashMap<Arc<str>, NodeId>>,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: vec![Node {
                parent: ROOT,
                name: "ROOT".into(),
                kind: Kind::Scope,
                children: Vec::new(),
            }],
            index: FxHashMap::default(),
        }
    }
}

impl Tree {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn child(&mut self, parent: NodeId, name: &str, kind: Kind) -> NodeId {
        let siblings = self.index.entry((parent, kind.device())).or_default();
        if let Some(&known) = siblings.get(name) {
            return known;
        }
        let id = self.nodes.len() as NodeId;
        let name = Arc::<str>::from(name);
        siblings.insert(name.clone(), id);
        self.nodes[parent as usize].children.push(id);
        self.nodes.push(Node {
            parent,
            name,
            kind,
            children: Vec::new(),
        });
        id
    }

    /// The node for the calls of a kernel in `outer`. Their shapes are its children.
    pub fn kernel_scope(&mut self, outer: NodeId, name: &str) -> NodeId {
        self.child(self.within_depth(outer), name, Kind::Scope)
    }

    /// The node for a user's scope in `outer`: its own, or the pool.
    pub fn user_scope(&mut self, outer: NodeId, name: &str) -> NodeId {
        let parent = self.within_depth(outer);
        if self.has_room(parent, name, NAMES_PER_SCOPE, NODES_WITH_NAMES) {
            self.child(parent, name, Kind::Scope)
        } else {
            self.child(parent, "<other scopes>", Kind::PooledScopes)
        }
    }

    /// The child of a kernel's scope for one dtype and shape: its own, or the pool.
    pub fn shape(&mut self, scope: NodeId, call: OwnedCall) -> NodeId {
        let shape = call.signature.shape(&call.numbers);
        let name = match (call.signature.dtype, shape.is_empty()) {
            (Some(dtype), false) => format!("<{dtype}: {shape}>"),
            (Some(dtype), true) => format!("<{dtype}>"),
            (None, false) => format!("<{shape}>"),
            (None, true) => "<no shape>".into(),
        };
        if self.has_room(scope, &name, SHAPES_PER_SCOPE, NODES_WITH_SHAPES) {
            self.child(scope, &name, Kind::Shape(call))
        } else {
            self.child(scope, "<other shapes>", Kind::PooledShapes)
        }
    }

    /// The node for an operator's call in `outer`: that of its inputs, or the pool.
    pub fn operator_call(&mut self, outer: NodeId, call: OperatorCall<'_>) -> NodeId {
        let scope = self.kernel_scope(outer, call.name);
        let name = format!("<{}>", (call.describe)());
        let has_room = match call.may_be_op {
            true => self.has_room(scope, &name, SHAPES_PER_OP, NODES_WITH_SHAPES),
            false => self.has_room(scope, &name, SHAPES_PER_SCOPE, NODES_WITH_NAMES),
        };
        let name = if has_room { &name } else { "<other shapes>" };
        self.child(scope, name, Kind::Inputs)
    }

    /// The node like `id`, with `values` set in the shapes from it up to the root.
    pub fn reshaped(&mut self, id: NodeId, values: &[ShapeValue]) -> NodeId {
        if id == ROOT || values.is_empty() {
            return id;
        }
        let old_parent = self.node(id).parent;
        let parent = self.reshaped(old_parent, values);
        let has_moved = parent != old_parent;
        match self.node(id).kind.clone() {
            Kind::Shape(mut call) => match call.set_all(values) || has_moved {
                true => self.shape(parent, call),
                false => id,
            },
            kind if has_moved => self.child(parent, &self.node(id).name.clone(), kind),
            _ => id,
        }
    }

    fn has_room(&self, parent: NodeId, name: &str, max_siblings: usize, max_nodes: usize) -> bool {
        let siblings = self.index.get(&(parent, None));
        siblings.is_some_and(|siblings| siblings.contains_key(name))
            || (self.node(parent).children.len() < max_siblings && self.nodes.len() < max_nodes)
    }

    /// `outer`, or the parent of its scope if a scope inside it would be too deep.
    fn within_depth(&self, outer: NodeId) -> NodeId {
        let scopes = || lineage(&self.nodes, outer).filter(|node| node.kind.is_scope());
        // The root is among them.
        match scopes().next() {
            Some(innermost) if scopes().count() > MAX_DEPTH => innermost.parent,
            _ => outer,
        }
    }
}

/// What a node itself accounts for, without its children.
#[derive(Clone, Default)]
pub struct Totals {
    /// Times that a scope ran, and the host's time in it.
    pub calls: u64,
    pub host_ns: u64,
    /// Times that a piece of device work ran, and the device's time in it.
    pub launches: u64,
    pub device_ns: u64,
    pub gaps: Gaps,
    /// The part of `device_ns` in which other work ran too, and was counted first.
    pub overlap_ns: u64,
    /// FLOPs by width, and bytes.
    pub costs: BTreeMap<&'static str, f64>,
    /// A user's metrics, or samples.
    pub metrics: BTreeMap<Cow<'static, str>, f64>,
}

/// How long the device had been idle when a node's work began.
#[derive(Clone, Default)]
pub struct Gaps {
    pub total_ns: u64,
    /// When the earliest of that work began, and the gap before it.
    pub first_start_ns: Option<u64>,
    pub first_ns: u64,
    pub longest_later_ns: u64,
}

impl Totals {
    pub fn add_cost(&mut self, flops_name: &'static str, cost: Cost) {
        *self.costs.entry(flops_name).or_default() += cost.flops;
        *self.costs.entry("bytes").or_default() += cost.bytes;
    }
}

pub type TotalsByNode = FxHashMap<NodeId, Totals>;
