//! One thread's copies of the tree's nodes, which let it record without the tree's lock.

use std::{
    hash::Hasher,
    ops::{Index, IndexMut},
    sync::Arc,
};

use rustc_hash::{FxHashMap, FxHasher};

use super::{
    known_calls::KnownCalls,
    operators::OperatorCall,
    recording::Recording,
    tree::{Kind, NodeId, TotalsByNode},
};
use crate::{
    Cost,
    recording::core::{
        owned_call::OwnedCall, per_thread::unshared_vec, signature::Signature, signature_cache,
    },
    sync::lock,
};

/// What a scope stands for: a kernel's call, or a user's name and metrics.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub signature: &'static Signature,
    pub numbers: &'a [u64],
    /// Of a user's scope.
    pub name: &'a str,
}

impl<'a> Label<'a> {
    #[inline(always)]
    pub fn of_call(signature: &'static Signature, numbers: &'a [u64]) -> Self {
        Self {
            signature,
            numbers,
            name: "",
        }
    }
}

pub type EntryId = u32;

/// A node as one thread knows it, with that thread's totals since it last handed in.
pub struct Entry {
    outer: NodeId,
    pub signature: &'static Signature,
    /// `None` where calls with different numbers share the node.
    pub numbers: Option<Box<[u64]>>,
    pub node: NodeId,
    /// Scopes with different names share the node.
    pub pools_names: bool,
    pub is_operator: bool,
    /// Of one call, where `numbers` fixes it.
    cost: Option<(&'static str, Cost)>,
    pub calls: u64,
    pub host_ns: u64,
    /// Of all calls, where it does not.
    total_cost: Option<(&'static str, Cost)>,
    metrics: Vec<(&'static str, f64)>,
}

impl Entry {
    #[inline(always)]
    fn is_for(&self, outer: NodeId, signature: &Signature, numbers: &[u64]) -> bool {
        // One signature has one count of numbers. A call of `memcmp` would cost more than this loop.
        let has_numbers = |own: &[u64]| own.iter().zip(numbers).all(|(own, given)| own == given);
        self.outer == outer
            && std::ptr::eq(self.signature, signature)
            && self.numbers.as_deref().is_some_and(has_numbers)
    }

    /// Adds the cost and metrics of a call whose numbers are its own.
    #[inline(never)]
    pub fn add_numbers(&mut self, numbers: &[u64], wants_costs: bool) {
        if wants_costs && let Some((name, cost)) = self.signature.cost(numbers) {
            let (_, total) = self.total_cost.get_or_insert((name, Cost::default()));
            *total = Cost::new(total.flops + cost.flops, total.bytes + cost.bytes);
        }
        for (key, value) in self.signature.metrics(numbers) {
            match self.metrics.iter_mut().find(|(known, _)| *known == key) {
                Some((_, total)) => *total += value,
                None => self.metrics.push((key, value)),
            }
        }
    }
}

/// An enclosing node and a signature's id.
type Slot = (NodeId, u32);

/// The entry last found for some bits of a call's hash. It spares most calls a search of the map.
struct Guesses([EntryId; Self::COUNT]);

impl Guesses {
    const COUNT: usize = 1024;

    #[inline(always)]
    fn slot(hash: u64) -> usize {
        hash as usize % Self::COUNT
    }
}

impl Default for Guesses {
    fn default() -> Self {
        Self([0; Self::COUNT])
    }
}

#[derive(Default)]
pub struct Entries {
    all: Vec<Entry>,
    guesses: Guesses,
    shapes_by_hash: FxHashMap<u64, EntryId>,
    names: FxHashMap<Slot, FxHashMap<Arc<str>, EntryId>>,
    pools: FxHashMap<Slot, EntryId>,
    operator_calls: KnownCalls<EntryId>,
    operators_by_node: FxHashMap<NodeId, EntryId>,
}

#[inline]
fn hash(outer: NodeId, signature: &Signature, numbers: &[u64]) -> u64 {
    let mut hasher = FxHasher::default();
    hasher.write_u64(u64::from(outer) << 32 | u64::from(signature.id));
    for &number in numbers {
        hasher.write_u64(number);
    }
    hasher.finish()
}

impl Entries {
    pub fn new() -> Self {
        Self {
            all: unshared_vec(),
            ..Self::default()
        }
    }

    /// The entry for a scope that opens inside the node `outer`.
    #[inline(always)]
    pub fn find(&mut self, outer: NodeId, label: Label<'_>, recording: &Recording) -> EntryId {
        let Label {
            signature,
            numbers,
            name,
        } = label;
        if signature.site.is_none() {
            return self.find_user_scope(outer, signature, name, recording);
        }
        let hash = hash(outer, signature, numbers);
        let guess = self.guesses.0[Guesses::slot(hash)];
        let guessed = self.all.get(guess as usize);
        if guessed.is_some_and(|entry| entry.is_for(outer, signature, numbers)) {
            return guess;
        }
        self.find_call(outer, label, hash, recording)
    }

    #[inline(never)]
    fn find_call(
        &mut self,
        outer: NodeId,
        label: Label<'_>,
        hash: u64,
        recording: &Recording,
    ) -> EntryId {
        let Label {
            signature, numbers, ..
        } = label;
        if let Some(&id) = self.shapes_by_hash.get(&hash)
            && self[id].is_for(outer, signature, numbers)
        {
            self.guesses.0[Guesses::slot(hash)] = id;
            return id;
        }
        match self.pools.get(&(outer, signature.id)) {
            Some(&pool) => pool,
            None => self.learn_call(outer, signature, numbers, recording),
        }
    }

    /// The entry for an operator's call inside the node `outer`.
    pub fn find_operator(
        &mut self,
        outer: NodeId,
        call: OperatorCall<'_>,
        recording: &Recording,
    ) -> EntryId {
        if let Some(id) = self.operator_calls.get(outer, call.key) {
            return id;
        }
        let node = lock(&recording.tree).operator_call(outer, call);
        let known = self.operators_by_node.get(&node).copied();
        let id = known.unwrap_or_else(|| {
            let signature = signature_cache::split_metrics(&[], |signature, _| signature);
            let id = self.add(outer, signature, node);
            self[id].is_operator = true;
            self.operators_by_node.insert(node, id);
            id
        });
        self.operator_calls.insert(outer, call.key, id);
        id
    }

    fn find_user_scope(
        &mut self,
        outer: NodeId,
        signature: &'static Signature,
        name: &str,
        recording: &Recording,
    ) -> EntryId {
        let slot = (outer, signature.id);
        if let Some(&id) = self.names.get(&slot).and_then(|ids| ids.get(name)) {
            return id;
        }
        let mut tree = lock(&recording.tree);
        let node = tree.user_scope(outer, name);
        if let Kind::PooledScopes = tree.node(node).kind {
            return self.pool(outer, signature, node);
        }
        let id = self.add(outer, signature, node);
        if signature.fields.is_empty() {
            self[id].numbers = Some(Box::default());
        }
        let name = tree.node(node).name.clone();
        self.names.entry(slot).or_default().insert(name, id);
        id
    }

    #[cold]
    fn learn_call(
        &mut self,
        outer: NodeId,
        signature: &'static Signature,
        numbers: &[u64],
        recording: &Recording,
    ) -> EntryId {
        let mut tree = lock(&recording.tree);
        let scope = tree.kernel_scope(outer, &signature.scope_name);
        let node = tree.shape(scope, OwnedCall::new(signature, numbers));
        if !matches!(tree.node(node).kind, Kind::PooledShapes) {
            return self.add_shape(outer, signature, numbers, node, recording);
        }

        // The scope's shapes are final now. Knowing them all, the thread can pool any other by itself.
        for &sibling in &tree.node(scope).children {
            if let Kind::Shape(known) = &tree.node(sibling).kind
                && known.signature.dtype == signature.dtype
                && known.signature.fields == signature.fields
                && !(self.shapes_by_hash).contains_key(&hash(outer, signature, &known.numbers))
            {
                self.add_shape(outer, signature, &known.numbers, sibling, recording);
            }
        }
        self.pool(outer, signature, node)
    }

    fn add_shape(
        &mut self,
        outer: NodeId,
        signature: &'static Signature,
        numbers: &[u64],
        node: NodeId,
        recording: &Recording,
    ) -> EntryId {
        let id = self.add(outer, signature, node);
        self[id].numbers = Some(numbers.into());
        if recording.wants_costs {
            self[id].cost = signature.cost(numbers);
        }
        self.shapes_by_hash
            .insert(hash(outer, signature, numbers), id);
        id
    }

    fn pool(&mut self, outer: NodeId, signature: &'static Signature, node: NodeId) -> EntryId {
        let slot = (outer, signature.id);
        if let Some(&id) = self.pools.get(&slot) {
            return id;
        }
        let id = self.add(outer, signature, node);
        self[id].pools_names = signature.site.is_none();
        self.pools.insert(slot, id);
        id
    }

    fn add(&mut self, outer: NodeId, signature: &'static Signature, node: NodeId) -> EntryId {
        let id = self.all.len() as EntryId;
        self.all.push(Entry {
            outer,
            signature,
            numbers: None,
            node,
            pools_names: false,
            is_operator: false,
            cost: None,
            calls: 0,
            host_ns: 0,
            total_cost: None,
            metrics: Vec::new(),
        });
        id
    }

    /// Moves the thread's totals to the profile's.
    pub fn hand_in(&mut self, all_totals: &mut TotalsByNode) {
        for entry in &mut self.all {
            if entry.calls == 0 && entry.host_ns == 0 {
                continue;
            }
            let totals = all_totals.entry(entry.node).or_default();
            let calls = std::mem::take(&mut entry.calls);
            totals.calls += calls;
            totals.host_ns += std::mem::take(&mut entry.host_ns);
            if let Some((name, each)) = entry.cost {
                let times = calls as f64;
                totals.add_cost(name, Cost::new(times * each.flops, times * each.bytes));
            }
            if let Some((name, total)) = entry.total_cost.take() {
                totals.add_cost(name, total);
            }
            for (key, value) in entry.metrics.drain(..) {
                *totals.metrics.entry(key.into()).or_default() += value;
            }
        }
    }
}

impl Index<EntryId> for Entries {
    type Output = Entry;

    #[inline(always)]
    fn index(&self, id: EntryId) -> &Entry {
        &self.all[id as usize]
    }
}

impl IndexMut<EntryId> for Entries {
    #[inline(always)]
    fn index_mut(&mut self, id: EntryId) -> &mut Entry {
        &mut self.all[id as usize]
    }
}
