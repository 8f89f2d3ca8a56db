//! The process's one active profiler, as kernels on any thread see it.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use cudarc::driver::sys::CUstreamCaptureStatus;

use super::{
    Action, Invocation, Lanes, host_time,
    lane::{self, Slot},
};
use crate::{
    DType, Device, DeviceId, Error, Rank, Result, Tensor, fork::PerProcess, recording::scope,
    sync::lock,
};

/// Lets an untraced launch go without the lock.
static IS_TRACING: AtomicBool = AtomicBool::new(false);
static SESSION: PerProcess<Mutex<Option<Session>>> = PerProcess::new(Mutex::default);

/// A launch that has a buffer.
pub(super) struct Pending {
    pub buffer: Tensor,
    pub device: Device,
    pub lanes: Lanes,
    session: u64,
    invocation: Invocation,
}

/// A device, its stream, and a size in slots.
type PoolKey = (DeviceId, usize, usize);

fn pool_key(device: &Device, lanes: &Lanes) -> PoolKey {
    let stream = device
        .stream()
        .map_or(0, |stream| stream.cu_stream() as usize);
    (
        device.id(),
        stream,
        lanes.workers as usize * lanes.slots_per_lane(),
    )
}

pub(super) struct Session {
    id: u64,
    step: u64,
    action: Action,
    max_pending_calls: usize,
    next_invocation: u64,
    /// Calls that have a buffer, and are neither completed nor cancelled.
    unfinished: usize,
    pub completed: Vec<Pending>,
    pub pool: HashMap<PoolKey, Vec<Tensor>>,
    /// One per window and device, so that the gaps between launches are exact.
    offsets_ns: HashMap<DeviceId, i64>,
    window: Vec<Invocation>,
    launches_in_graphs: u64,
    /// Why a launch went untraced.
    failure: Option<Error>,
}

pub(super) fn activate(action: Action, max_pending_calls: usize) -> Result<()> {
    static SESSIONS: AtomicU64 = AtomicU64::new(0);
    let mut active = lock(SESSION.get());
    if active.is_some() {
        return Err(Error::invalid(
            "a megakernel profiler is already active in this process",
        ));
    }
    let session = active.insert(Session {
        id: SESSIONS.fetch_add(1, Ordering::Relaxed),
        step: 0,
        action,
        max_pending_calls,
        next_invocation: 0,
        unfinished: 0,
        completed: Vec::new(),
        pool: HashMap::new(),
        offsets_ns: HashMap::new(),
        window: Vec::new(),
        launches_in_graphs: 0,
        failure: None,
    });
    session.advance(0, action);
    Ok(())
}

/// Dropping the result frees every buffer, after the launches that use it.
pub(super) fn deactivate() -> Option<Session> {
    let mut active = lock(SESSION.get());
    IS_TRACING.store(false, Ordering::Relaxed);
    active.take()
}

pub(super) fn with_active<R>(work: impl FnOnce(&mut Session) -> Result<R>) -> Result<R> {
    work(
        lock(SESSION.get())
            .as_mut()
            .ok_or_else(|| Error::invalid("the profiler belongs to another process"))?,
    )
}

pub(super) fn reserve(device: &Device, lanes: &Lanes, direction: &str) -> Option<Pending> {
    if !IS_TRACING.load(Ordering::Relaxed) {
        return None;
    }
    let mut active = lock(SESSION.get());
    let session = active
        .as_mut()
        .filter(|session| session.action != Action::None)?;
    session
        .reserve(device, lanes, direction)
        .unwrap_or_else(|error| {
            session.failure.get_or_insert(error);
            None
        })
}

pub(super) fn give_back(pending: Pending, was_launched: bool) {
    if let Some(session) = lock(SESSION.get())
        .as_mut()
        .filter(|session| session.id == pending.session)
    {
        session.unfinished -= 1;
        session.completed.extend(was_launched.then_some(pending));
    }
}

impl Session {
    pub fn advance(&mut self, step: u64, action: Action) {
        (self.step, self.action) = (step, action);
        IS_TRACING.store(action != Action::None, Ordering::Relaxed);
    }

    fn reserve(
        &mut self,
        device: &Device,
        lanes: &Lanes,
        direction: &str,
    ) -> Result<Option<Pending>> {
        let capture = device
            .stream()
            .ok()
            .map(|stream| stream.capture_status())
            .transpose()?;
        if capture
            .is_some_and(|status| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
        {
            self.launches_in_graphs += u64::from(self.action.records());
            return Ok(None);
        }
        if self.completed.len() + self.unfinished >= self.max_pending_calls {
            self.drain()?;
        }
        let (_scope, key) = (scope("cycle_trace"), pool_key(device, lanes));
        let buffer = match self.pool.get_mut(&key).and_then(Vec::pop) {
            Some(mut used) => used.fill_bytes(0).map(|()| used)?,
            None => Tensor::guarded(device, DType::I32, &[key.2, size_of::<Slot>() / 4], 1024)?,
        };
        let invocation = Invocation {
            id: self.next_invocation,
            step: self.step,
            direction: direction.into(),
            kernel_name: lanes.kernel_name.into(),
            task_types: lanes.task_types.iter().map(ToString::to_string).collect(),
            rank: Rank::from_env().map_or(0, |rank| rank.index),
            device: device.id(),
            workers: lanes.workers,
            capacity: lanes.capacity,
            anchor_ns: crate::recording::core::clock::Clock::get().now_ns(),
            records: Vec::new(),
            dropped_records: 0,
            is_guard_damaged: false,
        };
        self.next_invocation += 1;
        self.unfinished += 1;
        Ok(Some(Pending {
            buffer,
            device: device.clone(),
            lanes: *lanes,
            session: self.id,
            invocation,
        }))
    }

    /// Why the step cannot end yet, or why one of its launches went untraced. The latter is told once.
    pub fn check(&mut self) -> Result<()> {
        match self.unfinished {
            0 => self.failure.take().map_or(Ok(()), Err),
            count => Err(Error::invalid(format!(
                "{count} traced launches are neither completed nor cancelled"
            ))),
        }
    }

    /// Waits for the completed launches, keeps their records unless warming up, and pools their buffers.
    pub fn drain(&mut self) -> Result<()> {
        let _scope = scope("cycle_trace");
        while let Some(Pending {
            mut buffer,
            device,
            lanes,
            mut invocation,
            ..
        }) = self.completed.pop()
        {
            device.synchronize()?;
            if self.action.records() {
                let known = self.offsets_ns.get(&device.id()).copied();
                let offset_ns = known.map_or_else(|| host_time::offset_ns(&device), Ok)?;
                self.offsets_ns.insert(device.id(), offset_ns);
                let mut slots = vec![Slot::default(); buffer.dims()[0]];
                buffer.read_bytes(0, bytemuck::cast_slice_mut(&mut slots))?;
                for (worker, lane) in (0..).zip(slots.chunks_exact(lanes.slots_per_lane())) {
                    let dropped = lane::read(lane, worker, offset_ns, &mut invocation.records);
                    invocation.dropped_records = invocation.dropped_records.saturating_add(dropped);
                }
                invocation.anchor_ns = invocation
                    .records
                    .iter()
                    .map(|record| record.start_ns)
                    .min()
                    .unwrap_or(invocation.anchor_ns);
                invocation.is_guard_damaged = buffer.damaged_guard()?.is_some();
                if invocation.is_guard_damaged {
                    buffer.restore_guards()?;
                }
                self.window.push(invocation);
            }
            self.pool
                .entry(pool_key(&device, &lanes))
                .or_default()
                .push(buffer);
        }
        Ok(())
    }

    pub fn has_open_window(&self) -> bool {
        self.action.records()
            && !(self.window.is_empty()
                && self.completed.is_empty()
                && self.launches_in_graphs == 0)
    }

    /// Its invocations in order, and how many launches it could not trace.
    pub fn take_window(&mut self) -> Result<(Vec<Invocation>, u64)> {
        self.drain()?;
        self.offsets_ns.clear();
        self.window.sort_by_key(|invocation| invocation.id);
        Ok((
            std::mem::take(&mut self.window),
            std::mem::take(&mut self.launches_in_graphs),
        ))
    }
}
