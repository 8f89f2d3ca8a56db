//! The call tree that all threads of a profile share, and the totals of its nodes.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{
    Cost,
    recording::signature::{Numbers, Signature},
};

pub type NodeId = u32;
pub const ROOT: NodeId = 0;

/// A scope keeps this many shapes apart, and pools the rest.
const SHAPES_PER_SCOPE: usize = 256;
/// So does the whole tree, once it is this large.
const NODES_WITH_SHAPES: usize = 1 << 15;

#[derive(Clone)]
pub enum Kind {
    Scope,
    Shape(&'static Signature, Numbers),
    PooledShapes,
    /// A kernel, copy or memset on the device of this ordinal.
    Work(crate::cuda::cupti::ActivityKind, u32),
}

#[derive(Clone)]
pub struct Node {
    pub parent: NodeId,
    pub name: Arc<str>,
    pub kind: Kind,
    pub children: Vec<NodeId>,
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
    pub fn child(&mut self, parent: NodeId, name: &str, kind: Kind) -> NodeId {
        let device = if let Kind::Work(_, device) = kind {
            Some(device)
        } else {
            None
        };
        let siblings = self.index.entry((parent, device)).or_default();
        if let Some(&known) = siblings.get(name) {
            return known;
        }
        let (id, name) = (self.nodes.len() as NodeId, Arc::<str>::from(name));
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

    /// The child of a kernel's scope for one dtype and shape; `None` if it has no room for a new one.
    pub fn shape(
        &mut self,
        scope: NodeId,
        signature: &'static Signature,
        numbers: &[u64],
    ) -> Option<NodeId> {
        let shape = signature.shape(numbers);
        let name = match (signature.dtype, shape.is_empty()) {
            (Some(dtype), false) => format!("<{dtype}: {shape}>"),
            (Some(dtype), true) => format!("<{dtype}>"),
            (None, false) => format!("<{shape}>"),
            (None, true) => "<no shape>".into(),
        };
        let is_known = self
            .index
            .get(&(scope, None))
            .is_some_and(|siblings| siblings.contains_key(&*name));
        let has_room = self.nodes[scope as usize].children.len() < SHAPES_PER_SCOPE
            && self.nodes.len() < NODES_WITH_SHAPES;
        (is_known || has_room)
            .then(|| self.child(scope, &name, Kind::Shape(signature, numbers.into())))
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
    /// FLOPs by width, and bytes.
    pub costs: BTreeMap<&'static str, f64>,
    /// A user's metrics, or samples.
    pub metrics: BTreeMap<Cow<'static, str>, f64>,
}

impl Totals {
    pub fn add_cost(&mut self, flops_name: &'static str, cost: Cost) {
        *self.costs.entry(flops_name).or_default() += cost.flops;
        *self.costs.entry("bytes").or_default() += cost.bytes;
    }
}
