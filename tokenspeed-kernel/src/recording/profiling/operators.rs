//! The operators of a framework, such as PyTorch's, as nodes of the tree.
//!
//! An operator is a scope with its name, which has one child for each list of inputs.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::tree::NodeId;

/// A thread forgets the calls that it knows once they are this many, since pooled ones have no bound.
const MAX_KNOWN_CALLS: usize = 1 << 16;

/// One call of an operator.
#[derive(Clone, Copy)]
pub struct OperatorCall<'a> {
    /// Such as `aten::mm`.
    pub name: &'a str,
    /// Equal for two calls only if their names and inputs are.
    pub key: &'a [u64],
    /// Gives the inputs as text. It is called only for a key that is new, and must record nothing.
    pub describe: &'a dyn Fn() -> String,
    /// Whether the call may be one that the bench can replay. A tree keeps more of those apart.
    pub may_be_op: bool,
}

struct Known<T> {
    outer: NodeId,
    key: Box<[u64]>,
    value: T,
}

/// A value for each call that one thread has seen, by the node that it was made in.
#[derive(Default)]
pub struct KnownCalls<T>(FxHashMap<u64, Known<T>>);

impl<T: Copy> KnownCalls<T> {
    pub fn get(&self, outer: NodeId, key: &[u64]) -> Option<T> {
        let known = self.0.get(&FxBuildHasher.hash_one((outer, key)))?;
        (known.outer == outer && *known.key == *key).then_some(known.value)
    }

    pub fn insert(&mut self, outer: NodeId, key: &[u64], value: T) {
        if self.0.len() >= MAX_KNOWN_CALLS {
            self.0.clear();
        }
        let hash = FxBuildHasher.hash_one((outer, key));
        let key = key.into();
        self.0.insert(hash, Known { outer, key, value });
    }
}
