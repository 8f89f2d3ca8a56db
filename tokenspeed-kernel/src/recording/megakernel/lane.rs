//! One worker's part of a buffer, in the layout of cycle_trace.cuh: writing it on the host, and reading it.

use serde::{Deserialize, Serialize};

use crate::recording::core::clock::Clock;

/// What a kernel records in one launch.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub(super) kernel_name: &'static str,
    pub(super) task_types: &'static [&'static str],
    pub(super) workers: u32,
    pub(super) capacity: u32,
}

impl Lanes {
    /// `workers` lanes of `capacity` records each, whose types are indices of `task_types`.
    pub const fn new(
        kernel_name: &'static str,
        task_types: &'static [&'static str],
        workers: u32,
        capacity: u32,
    ) -> Self {
        Self {
            kernel_name,
            task_types,
            workers,
            capacity,
        }
    }

    pub(super) fn slots_per_lane(&self) -> usize {
        1 + self.capacity as usize
    }
}

/// One task or wait of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The lane.
    pub worker: u32,
    /// An index of [`Invocation::task_types`](super::Invocation::task_types).
    pub task_type: u32,
    /// What the task belongs to.
    pub owner: u32,
    /// Its number there.
    pub task: u32,
    /// Whether the worker was waiting for the task, and not working on it.
    pub is_wait: bool,
    /// Unix time in nanoseconds.
    pub start_ns: u64,
    /// The same, and never earlier.
    pub end_ns: u64,
}

/// The header or a record: two stamps of cycles and nanoseconds, and two more words.
pub(super) type Slot = [[u64; 2]; 3];

/// The recorder of a worker on a CPU thread. Its records count once it is dropped.
pub struct Tracer<'a> {
    /// `None` while nothing is traced.
    lane: Option<(&'a mut [Slot], Clock)>,
    count: usize,
    is_open: bool,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(lane: Option<&'a mut [Slot]>) -> Self {
        let mut tracer = Self {
            lane: lane.map(|lane| (lane, Clock::get())),
            count: 0,
            is_open: false,
        };
        tracer.stamp(0, 0);
        tracer
    }

    fn stamp(&mut self, slot: usize, which: usize) -> Option<&mut Slot> {
        let (lane, clock) = self.lane.as_mut()?;
        let slot = lane.get_mut(slot)?;
        slot[which] = [clock.now_ns(); 2];
        Some(slot)
    }

    /// Starts a task, which ends any that is open. `task_type` indexes the names in [`Lanes`].
    /// `owner` is what the task belongs to, such as a layer, and `task` its number there.
    pub fn begin(&mut self, task_type: u32, owner: u32, task: u32) {
        self.open([task_type, 0, owner, task]);
    }

    /// The same for the time spent waiting before that task can start.
    pub fn begin_wait(&mut self, task_type: u32, owner: u32, task: u32) {
        self.open([task_type, 1, owner, task]);
    }

    fn open(&mut self, what: [u32; 4]) {
        self.end();
        self.count += 1;
        self.is_open = self
            .stamp(self.count, 0)
            .map(|slot| slot[2] = bytemuck::cast(what))
            .is_some();
    }

    /// Ends the open task or wait. Call it before signalling the tasks that depend on this one.
    pub fn end(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.stamp(self.count, 1);
        }
    }
}

impl Drop for Tracer<'_> {
    fn drop(&mut self) {
        self.end();
        let count = self.count as u64;
        if let Some(header) = self.stamp(0, 1) {
            header[2] = [count, 0];
        }
    }
}

/// Appends a lane's records, with `offset_ns` added to their times. Returns how many it had no room for.
///
/// Between the lane's two calibrations, cycles give the time. The multiprocessor's clock may change
/// meanwhile, so each time is then kept within the timer step in which it was stamped.
pub(super) fn read(lane: &[Slot], worker: u32, offset_ns: i64, records: &mut Vec<Record>) -> u64 {
    let Some((
        &[
            [first_cycle, first_ns],
            [last_cycle, last_ns],
            [count, step_ns],
        ],
        slots,
    )) = lane.split_first()
    else {
        return 0;
    };
    let ns_per_cycle = last_ns.saturating_sub(first_ns) as f64
        / last_cycle.saturating_sub(first_cycle).max(1) as f64;
    let time_of = |[cycle, ns]: [u64; 2]| {
        let by_cycles = first_ns.saturating_add(
            (cycle.saturating_sub(first_cycle) as f64 * ns_per_cycle).round() as u64,
        );
        by_cycles
            .clamp(ns, ns.saturating_add(step_ns))
            .saturating_add_signed(offset_ns)
    };
    let record = |&[begin, end, what]: &Slot| {
        let ([task_type, is_wait, owner, task], start_ns): ([u32; 4], _) =
            (bytemuck::cast(what), time_of(begin));
        Record {
            worker,
            task_type,
            owner,
            task,
            is_wait: is_wait != 0,
            start_ns,
            end_ns: time_of(end).max(start_ns),
        }
    };
    records.extend(slots.iter().take(count as usize).map(record));
    count.saturating_sub(slots.len() as u64)
}
