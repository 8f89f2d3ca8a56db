//! A thread's cache of the operators' calls that it has seen.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::tree::NodeId;

/// A thread forgets the calls that it knows once they are this many, since pooled ones have no bound.
const MAX_KNOWN_CALLS: usize = 1 << 16;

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
