//! One thread's open scopes, and its records since it last handed in.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering},
};

use rustc_hash::FxHashMap;

pub use super::entries::Label;
use super::{
    device_work::{DeferredCall, GraphOrigin},
    entries::{Entries, EntryId},
    operators::OperatorCall,
    recording::Recording,
    tree::{NodeId, ROOT, TotalsByNode},
};
use crate::{
    recording::core::{
        clock::Clock, owned_call::OwnedCall, per_thread::unshared_vec, signature::Numbers,
        spool::Encoder, warning::warn_of_guard_order,
    },
    sync::lock,
};

/// Closes one open scope. It is never 0, and has at most 55 bits.
pub type Ticket = u64;

/// A node of one profile's tree, which any thread can record under.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    recording: u64,
    node: NodeId,
}

/// What a future keeps between its polls, which may be on different threads.
#[derive(Debug, Default)]
pub struct Task {
    /// The scope that was open where the future was made.
    origin: Option<Place>,
    /// The scope around it, once that is settled.
    outer: Option<Place>,
    /// The ticket of its first poll, which also identifies it.
    id: Option<Ticket>,
    is_waiting: bool,
}

impl Task {
    /// It nests in the scoped future that first polls it. A spawned one has none, and nests in `origin`.
    pub fn made_in(origin: Option<Place>) -> Self {
        Self {
            origin: origin.filter(|origin| origin.node != ROOT),
            ..Self::default()
        }
    }

    /// It is in `place`, whoever polls it.
    pub fn inside(place: Option<Place>) -> Self {
        Self {
            outer: place,
            ..Self::default()
        }
    }

    /// Whether a profile saw its last poll, and it was pending.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }
}

struct Frame {
    ticket: Ticket,
    /// `None` if it only carries on a scope of another thread or task, and records nothing itself.
    entry: Option<EntryId>,
    node: NodeId,
    start_ns: u64,
    children_ns: u64,
    /// Only if the entry is shared with calls that differ.
    own: Option<Box<Particulars>>,
    /// Not so a future's later polls, nor a call whose work went into a graph instead of running.
    counts_as_call: bool,
}

struct Particulars {
    numbers: Numbers,
    /// Only if a trace needs it, and the node does not have it.
    name: Option<Box<str>>,
}

impl Particulars {
    #[inline(never)]
    fn of(label: Label<'_>, with_name: bool) -> Box<Self> {
        Box::new(Self {
            numbers: label.numbers.into(),
            name: with_name.then(|| label.name.into()),
        })
    }

    #[inline(never)]
    fn encode(&self, encoder: &mut Encoder) {
        encoder.put(&self.numbers);
        if let Some(name) = &self.name {
            encoder.put_text(name);
        }
    }
}

/// Dropping it closes the open scopes and hands everything in.
///
/// A trace's record is:
/// 1. the node, and the signature doubled, plus 1 if the record counts as a call;
/// 2. the time from the end of the chunk's previous record (or the profile's start) to its own end;
/// 3. the duration;
/// 4. the numbers, unless the node is that of one shape, and the name, if the node pools names.
pub struct ThreadProfile {
    recording: Arc<Recording>,
    is_trace: bool,
    clock: Clock,
    thread: u32,
    last_ticket: Ticket,
    frames: Vec<Frame>,
    entries: Entries,
    /// How many scoped futures are being polled.
    polls: usize,
    /// By task, the scopes whose guards it holds while it waits. Guards cannot leave their thread.
    suspended: FxHashMap<Ticket, Vec<Frame>>,
    encoder: Encoder,
    previous_end_ns: u64,
}

impl ThreadProfile {
    pub fn new(recording: Arc<Recording>, thread: u32) -> Self {
        // Each takes its own range of tickets, so that a guard from an earlier profile closes nothing.
        const RANGE_BITS: u32 = 39;
        static RANGES: AtomicU16 = AtomicU16::new(0);
        Self {
            clock: recording.clock,
            previous_end_ns: recording.start_ns,
            is_trace: recording.is_trace,
            recording,
            thread,
            last_ticket: u64::from(RANGES.fetch_add(1, Ordering::Relaxed)) << RANGE_BITS,
            frames: unshared_vec(),
            entries: Entries::new(),
            polls: 0,
            suspended: FxHashMap::default(),
            encoder: Encoder::default(),
        }
    }

    pub fn feeds(&self, recording: &Recording) -> bool {
        self.recording.id == recording.id
    }

    /// The node of the innermost open scope.
    #[inline(always)]
    pub fn node(&self) -> NodeId {
        self.frames.last().map_or(ROOT, |frame| frame.node)
    }

    pub fn place(&self) -> Place {
        Place {
            recording: self.recording.id,
            node: self.node(),
        }
    }

    #[inline(always)]
    pub fn open(&mut self, label: Label<'_>) -> Ticket {
        self.open_in(self.node(), label, true)
    }

    #[inline(always)]
    fn open_in(&mut self, outer: NodeId, label: Label<'_>, counts_as_call: bool) -> Ticket {
        let id = self.entries.find(outer, label, &self.recording);
        let entry = &self.entries[id];
        let needs_name = || entry.pools_names && self.is_trace;
        let own = (entry.numbers.is_none()).then(|| Particulars::of(label, needs_name()));
        self.push_frame(id, own, counts_as_call)
    }

    #[inline(always)]
    fn push_frame(
        &mut self,
        id: EntryId,
        own: Option<Box<Particulars>>,
        counts_as_call: bool,
    ) -> Ticket {
        self.last_ticket += 1;
        let frame = self.frames.push_mut(Frame {
            ticket: self.last_ticket,
            entry: Some(id),
            node: self.entries[id].node,
            own,
            counts_as_call,
            children_ns: 0,
            start_ns: 0,
        });
        // The clock comes last, so that the frame is not part of the scope's time.
        frame.start_ns = self.clock.now_ns();
        self.last_ticket
    }

    /// A trace could not name the call, so only a tree takes operators.
    pub fn open_operator(&mut self, call: OperatorCall<'_>) -> Ticket {
        if self.is_trace {
            return 0;
        }
        let id = self
            .entries
            .find_operator(self.node(), call, &self.recording);
        self.push_frame(id, None, true)
    }

    pub fn depth(&self) -> usize {
        self.frames.len()
    }

    /// Guards may be dropped in any order, but that is seldom meant.
    #[inline(always)]
    pub fn close(&mut self, ticket: Ticket) {
        let now_ns = self.clock.now_ns();
        match self.frames.last() {
            Some(innermost) if innermost.ticket == ticket => {
                self.record_until(self.frames.len() - 1, now_ns);
                self.frames.pop();
            }
            _ => self.close_out_of_order(ticket),
        }
    }

    #[cold]
    fn close_out_of_order(&mut self, ticket: Ticket) {
        let Some(position) = self.position_of(ticket) else {
            for frames in self.suspended.values_mut() {
                frames.retain(|frame| frame.ticket != ticket);
            }
            return self.suspended.retain(|_, frames| !frames.is_empty());
        };
        self.record(position);
        let node = self.frames.remove(position).node;
        let tree = lock(&self.recording.tree);
        warn_of_guard_order(format_args!("the scope {:?}", tree.node(node).name));
    }

    fn position_of(&self, ticket: Ticket) -> Option<usize> {
        self.frames.iter().rposition(|frame| frame.ticket == ticket)
    }

    /// Adds the time from the frame's start until now.
    fn record(&mut self, position: usize) {
        self.record_until(position, self.clock.now_ns());
    }

    #[inline(always)]
    fn record_until(&mut self, position: usize, now_ns: u64) {
        let end_ns = now_ns.max(self.previous_end_ns);
        let frame = &self.frames[position];
        let mut accounted_ns = frame.children_ns;
        if let Some(id) = frame.entry {
            let duration = end_ns.saturating_sub(frame.start_ns);
            accounted_ns = duration;
            let entry = &mut self.entries[id];
            entry.host_ns += duration.saturating_sub(frame.children_ns);
            entry.calls += u64::from(frame.counts_as_call);
            if let Some(own) = frame.own.as_ref().filter(|_| frame.counts_as_call) {
                entry.add_numbers(&own.numbers, self.recording.wants_costs);
            }
            if self.is_trace {
                let signature =
                    u64::from(entry.signature.id) << 1 | u64::from(frame.counts_as_call);
                let later = end_ns - std::mem::replace(&mut self.previous_end_ns, end_ns);
                self.encoder
                    .put(&[frame.node.into(), signature, later, duration]);
                if let Some(own) = &frame.own {
                    own.encode(&mut self.encoder);
                }
                if self.encoder.is_full() {
                    self.spool();
                }
            }
        }
        if let Some(outer) = self.frames[..position].last_mut() {
            outer.children_ns += accounted_ns;
        }
    }

    /// Opens a future's scope for one poll. With no label, the poll is in the scope around the future.
    pub fn begin_poll(&mut self, task: &mut Task, label: Option<Label<'_>>) -> Ticket {
        let is_of_this_profile = |place: &Place| place.recording == self.recording.id;
        let settled = task.outer.filter(is_of_this_profile);
        let origin = task.origin.filter(is_of_this_profile);
        let outer = settled
            .or(origin.filter(|_| self.polls == 0))
            .unwrap_or(self.place());
        task.outer = Some(outer);

        let ticket = match label {
            Some(label) => self.open_in(outer.node, label, settled.is_none()),
            None => self.carry_on(outer.node),
        };
        self.polls += 1;

        let id = *task.id.get_or_insert(ticket);
        for frame in self.suspended.remove(&id).into_iter().flatten() {
            self.frames.push(Frame {
                start_ns: self.clock.now_ns(),
                children_ns: 0,
                counts_as_call: false,
                ..frame
            });
        }
        ticket
    }

    fn carry_on(&mut self, node: NodeId) -> Ticket {
        self.last_ticket += 1;
        self.frames.push(Frame {
            ticket: self.last_ticket,
            entry: None,
            node,
            start_ns: 0,
            children_ns: 0,
            own: None,
            counts_as_call: false,
        });
        self.last_ticket
    }

    /// If the future is pending, the scopes that it left open wait with it.
    pub fn end_poll(&mut self, ticket: Ticket, task: &mut Task, is_pending: bool) {
        task.is_waiting = is_pending;
        let Some(position) = self.position_of(ticket) else {
            return;
        };
        self.polls -= 1;
        if let Some(id) = task.id.filter(|_| is_pending)
            && position + 1 < self.frames.len()
        {
            for inner in (position + 1..self.frames.len()).rev() {
                self.record(inner);
            }
            let left_open = self.frames.split_off(position + 1);
            self.suspended.insert(id, left_open);
        }
        self.record(position);
        self.frames.remove(position);
    }

    /// The frame's call, if it is a kernel's.
    fn call_of(&self, frame: &Frame) -> Option<OwnedCall> {
        let entry = &self.entries[frame.entry?];
        let numbers = match &frame.own {
            Some(own) => &own.numbers[..],
            None => entry.numbers.as_ref()?,
        };
        (entry.signature.site).map(|_| OwnedCall::new(entry.signature, numbers))
    }

    fn innermost_kernel(&self) -> Option<&Frame> {
        let is_kernel = |id| self.entries[id].signature.site.is_some();
        let mut frames = self.frames.iter();
        frames.rfind(|frame| frame.entry.is_some_and(is_kernel))
    }

    /// The innermost kernel call, if this is a trace and the call's shape has no node of its own.
    pub fn pooled_call(&self) -> Option<OwnedCall> {
        let frame = self.is_trace.then(|| self.innermost_kernel())??;
        frame.own.as_ref().and_then(|_| self.call_of(frame))
    }

    /// Work is being captured into a graph. The open calls of kernels and operators now count at its replays instead.
    pub fn graph_origin(&mut self) -> GraphOrigin {
        let mut calls = Vec::new();
        for position in 0..self.frames.len() {
            let frame = &self.frames[position];
            let call = self.call_of(frame);
            let is_operator = frame.entry.is_some_and(|id| self.entries[id].is_operator);
            if !frame.counts_as_call || (call.is_none() && !is_operator) {
                continue;
            }
            let cost = call
                .as_ref()
                .and_then(|call| call.signature.cost(&call.numbers));
            calls.push(DeferredCall {
                node: frame.node,
                cost: cost.filter(|_| self.recording.wants_costs),
                call,
            });
            self.frames[position].counts_as_call = false;
        }
        GraphOrigin {
            node: self.node(),
            innermost_call: self
                .innermost_kernel()
                .and_then(|frame| self.call_of(frame)),
            calls,
        }
    }

    #[cold]
    fn spool(&mut self) {
        let mut part = lock(&self.recording.part);
        part.spool.append(self.thread, &mut self.encoder);
        self.previous_end_ns = self.recording.start_ns;
    }

    /// Scopes that are open stay so, and count towards the part in which they close.
    pub fn hand_in(&mut self) {
        self.spool();
        if self.recording.is_early() {
            return self.entries.hand_in(&mut TotalsByNode::default());
        }
        self.entries.hand_in(&mut lock(&self.recording.part).totals);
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
