//! One thread's open scopes, and its totals or records since it last handed in.

use std::{
    hash::Hasher,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rustc_hash::{FxHashMap, FxHasher};

use super::{
    backend::Tracer,
    recording::{DeferredCall, Recording},
    tree::{Kind, NodeId, ROOT, Tree},
};
use crate::{
    Cost,
    recording::{clock::Clock, signature::Signature, spool::Encoder},
    sync::lock,
};

/// Scopes nested deeper become siblings, which bounds the depth of the files.
const MAX_DEPTH: usize = 64;

/// The thread's copy of one node of the tree.
struct Entry {
    parent: NodeId,
    signature: &'static Signature,
    /// `None` where calls with different numbers share the node.
    numbers: Option<Box<[u64]>>,
    node: NodeId,
    /// Of one call, where `numbers` fixes it.
    cost: Option<(&'static str, Cost)>,
    calls: u64,
    host_ns: u64,
    /// Of all calls, where it does not.
    total_cost: Option<(&'static str, Cost)>,
    metrics: Vec<(&'static str, f64)>,
}

struct Frame {
    ticket: u64,
    entry: usize,
    node: NodeId,
    start_ns: u64,
    children_ns: u64,
    /// Kept only if the entry does not have them.
    numbers: Option<Box<[u64]>>,
    /// Its work went into a graph instead of running.
    is_deferred: bool,
}

/// Dropping it closes the open scopes and hands everything in.
///
/// A trace's record is the node, the signature, the time from the end of the chunk's previous record
/// (or the profile's start) to its own end, the duration, and the call's numbers unless the node is that
/// of one shape.
pub struct ThreadProfile {
    recording: Arc<Recording>,
    /// Only if it follows scopes.
    tracer: Option<Arc<dyn Tracer>>,
    is_trace: bool,
    clock: Clock,
    thread: u32,
    next_ticket: u64,
    frames: Vec<Frame>,
    entries: Vec<Entry>,
    by_hash: FxHashMap<u64, usize>,
    /// By parent and signature: a user's scope, or the pool of a kernel that has too many shapes.
    shared: FxHashMap<(NodeId, u32), usize>,
    encoder: Encoder,
    previous_end_ns: u64,
}

#[inline]
fn hash(parent: NodeId, signature: &Signature, numbers: &[u64]) -> u64 {
    let mut hasher = FxHasher::default();
    hasher.write_u64(u64::from(parent) << 32 | u64::from(signature.id));
    numbers.iter().for_each(|&number| hasher.write_u64(number));
    hasher.finish()
}

impl ThreadProfile {
    pub(super) fn new(recording: Arc<Recording>, tracer: Arc<dyn Tracer>, thread: u32) -> Self {
        // Each takes its own range of tickets, so that a guard from an earlier profile closes nothing.
        static RANGES: AtomicU64 = AtomicU64::new(0);
        Self {
            clock: recording.clock,
            previous_end_ns: recording.start_ns,
            is_trace: recording.is_trace,
            recording,
            tracer: Some(tracer).filter(|tracer| tracer.follows_scopes()),
            thread,
            next_ticket: (RANGES.fetch_add(1, Ordering::Relaxed) % (1 << 20)) << 42,
            frames: Vec::new(),
            entries: Vec::new(),
            by_hash: FxHashMap::default(),
            shared: FxHashMap::default(),
            encoder: Encoder::default(),
        }
    }

    pub(super) fn feeds(&self, recording: &Arc<Recording>) -> bool {
        Arc::ptr_eq(&self.recording, recording)
    }

    /// The node of the innermost open scope.
    pub(super) fn node(&self) -> NodeId {
        self.frames.last().map_or(ROOT, |frame| frame.node)
    }

    /// Returns the ticket that closes the scope. It is never 0.
    #[inline(always)]
    pub(super) fn open(&mut self, signature: &'static Signature, numbers: &[u64]) -> u64 {
        let parent = self.frames[..self.frames.len().min(MAX_DEPTH - 1)]
            .last()
            .map_or(ROOT, |frame| frame.node);
        let is_this_call = |&index: &usize| {
            let entry = &self.entries[index];
            entry.parent == parent
                && entry.signature.id == signature.id
                && entry
                    .numbers
                    .as_ref()
                    .is_some_and(|known| known.iter().eq(numbers))
        };
        let entry = match self
            .by_hash
            .get(&hash(parent, signature, numbers))
            .copied()
            .filter(is_this_call)
        {
            Some(entry) => entry,
            None => self
                .shared
                .get(&(parent, signature.id))
                .copied()
                .unwrap_or_else(|| self.learn(parent, signature, numbers)),
        };
        self.tracer
            .iter()
            .for_each(|tracer| tracer.enter(signature, numbers));
        self.next_ticket += 1;
        let Entry {
            node,
            numbers: known,
            ..
        } = &self.entries[entry];
        let numbers = known.is_none().then(|| numbers.into());
        let start_ns = self.clock.now_ns();
        self.frames.push(Frame {
            ticket: self.next_ticket,
            entry,
            node: *node,
            start_ns,
            children_ns: 0,
            numbers,
            is_deferred: false,
        });
        self.next_ticket
    }

    #[cold]
    fn learn(&mut self, parent: NodeId, signature: &'static Signature, numbers: &[u64]) -> usize {
        let recording = self.recording.clone();
        let mut tree = lock(&recording.tree);
        let scope = tree.child(parent, &signature.scope_name, Kind::Scope);
        if signature.site.is_none() {
            return self.add_entry(parent, signature, None, scope);
        }
        match tree.shape(scope, signature, numbers) {
            Some(node) => self.add_entry(parent, signature, Some(numbers.into()), node),
            None => self.add_pool(&mut tree, parent, signature, scope),
        }
    }

    /// The scope's shapes are final now. Knowing them all, the thread can pool any other by itself.
    fn add_pool(
        &mut self,
        tree: &mut Tree,
        parent: NodeId,
        signature: &'static Signature,
        scope: NodeId,
    ) -> usize {
        for &node in &tree.nodes[scope as usize].children {
            if let Kind::Shape(known, numbers) = &tree.nodes[node as usize].kind
                && (known.dtype, &known.fields) == (signature.dtype, &signature.fields)
                && !self.by_hash.contains_key(&hash(parent, signature, numbers))
            {
                self.add_entry(parent, signature, Some(numbers[..].into()), node);
            }
        }
        self.add_entry(
            parent,
            signature,
            None,
            tree.child(scope, "<other shapes>", Kind::PooledShapes),
        )
    }

    fn add_entry(
        &mut self,
        parent: NodeId,
        signature: &'static Signature,
        numbers: Option<Box<[u64]>>,
        node: NodeId,
    ) -> usize {
        let index = self.entries.len();
        match &numbers {
            Some(numbers) => self.by_hash.insert(hash(parent, signature, numbers), index),
            None => self.shared.insert((parent, signature.id), index),
        };
        let cost = numbers
            .as_ref()
            .filter(|_| self.recording.wants_costs)
            .and_then(|numbers| signature.cost(numbers));
        self.entries.push(Entry {
            parent,
            signature,
            numbers,
            node,
            cost,
            calls: 0,
            host_ns: 0,
            total_cost: None,
            metrics: Vec::new(),
        });
        index
    }

    #[inline]
    fn cost_of(&self, frame: &Frame) -> Option<(&'static str, Cost)> {
        let entry = &self.entries[frame.entry];
        match &frame.numbers {
            Some(numbers) if self.recording.wants_costs => entry.signature.cost(numbers),
            _ => entry.cost,
        }
    }

    /// Guards may be dropped in any order.
    #[inline(always)]
    pub fn close(&mut self, ticket: u64) {
        let end_ns = self.clock.now_ns().max(self.previous_end_ns);
        let Some(position) = self.frames.iter().rposition(|frame| frame.ticket == ticket) else {
            return;
        };
        self.tracer.iter().for_each(|tracer| tracer.exit());
        if self.frames[position].numbers.is_some() {
            self.add_own_numbers(position);
        }
        let frame = &self.frames[position];
        let (duration, entry) = (
            end_ns.saturating_sub(frame.start_ns),
            &mut self.entries[frame.entry],
        );
        entry.host_ns += duration.saturating_sub(frame.children_ns);
        entry.calls += u64::from(!frame.is_deferred);
        if self.is_trace {
            let later = end_ns - std::mem::replace(&mut self.previous_end_ns, end_ns);
            self.encoder.put(&[
                frame.node.into(),
                entry.signature.id.into(),
                later,
                duration,
            ]);
            frame
                .numbers
                .iter()
                .for_each(|numbers| self.encoder.put(numbers));
            if self.encoder.is_full() {
                lock(&self.recording.part)
                    .spool
                    .append(self.thread, &mut self.encoder);
                self.previous_end_ns = self.recording.start_ns;
            }
        }
        if let Some(outer) = self.frames[..position].last_mut() {
            outer.children_ns += duration;
        }
        if position + 1 == self.frames.len() {
            self.frames.pop();
        } else {
            self.frames.remove(position);
        }
    }

    /// Adds the cost and metrics of a call whose entry is shared.
    #[inline(never)]
    fn add_own_numbers(&mut self, position: usize) {
        let frame = &self.frames[position];
        let (cost, entry) = (
            self.cost_of(frame).filter(|_| !frame.is_deferred),
            &mut self.entries[frame.entry],
        );
        if let Some((name, cost)) = cost {
            let total = &mut entry.total_cost.get_or_insert((name, Cost::default())).1;
            *total = Cost::new(total.flops + cost.flops, total.bytes + cost.bytes);
        }
        for (key, value) in entry
            .signature
            .metrics(frame.numbers.as_deref().unwrap_or_default())
        {
            match entry.metrics.iter_mut().find(|(known, _)| *known == key) {
                Some((_, total)) => *total += value,
                None => entry.metrics.push((key, value)),
            }
        }
    }

    /// Marks the open kernel calls as captured into a graph, and returns those not marked before.
    pub(super) fn defer_open_calls(&mut self) -> Vec<DeferredCall> {
        let mut calls = Vec::new();
        for position in 0..self.frames.len() {
            let frame = &self.frames[position];
            if !frame.is_deferred && self.entries[frame.entry].signature.site.is_some() {
                calls.push(DeferredCall {
                    node: frame.node,
                    cost: self.cost_of(frame),
                });
                self.frames[position].is_deferred = true;
            }
        }
        calls
    }

    /// Scopes that are open stay so, and count towards the part in which they close.
    pub(super) fn hand_in(&mut self) {
        let mut part = lock(&self.recording.part);
        part.spool.append(self.thread, &mut self.encoder);
        self.previous_end_ns = self.recording.start_ns;
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.calls > 0 || entry.host_ns > 0)
        {
            let totals = part.totals.entry(entry.node).or_default();
            let times = entry.calls as f64;
            let known_cost = entry
                .cost
                .map(|(name, each)| (name, Cost::new(times * each.flops, times * each.bytes)));
            totals.calls += std::mem::take(&mut entry.calls);
            totals.host_ns += std::mem::take(&mut entry.host_ns);
            entry
                .total_cost
                .take()
                .or(known_cost)
                .into_iter()
                .for_each(|(name, cost)| totals.add_cost(name, cost));
            entry
                .metrics
                .drain(..)
                .for_each(|(key, value)| *totals.metrics.entry(key.into()).or_default() += value);
        }
    }
}

impl Drop for ThreadProfile {
    fn drop(&mut self) {
        while let Some(frame) = self.frames.last() {
            self.close(frame.ticket);
        }
        self.hand_in();
    }
}
