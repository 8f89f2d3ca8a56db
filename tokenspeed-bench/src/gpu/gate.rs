//! Holding the device back until the host has queued a whole call.

use std::{
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tokenspeed_kernel::{
    Device,
    cuda::{
        Launch, Library, check,
        cudarc::driver::{CudaEvent, sys},
    },
};

use super::{PROBES, wait_for_all};
use crate::Result;

/// A call that waits for the device would wait for the gate for ever, so the gate gives up.
const PATIENCE: Duration = Duration::from_millis(50);

type ContextEventCall = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

/// `cuCtxWaitEvent` and `cuCtxRecordEvent`, which drivers have from CUDA 12.5 on.
fn context_event_calls() -> Option<[ContextEventCall; 2]> {
    static CALLS: OnceLock<Option<[ContextEventCall; 2]>> = OnceLock::new();
    *CALLS.get_or_init(|| {
        let driver = Library::open("libcuda.so.1".as_ref()).ok()?;
        // SAFETY: both have this signature in cuda.h.
        unsafe { Some([driver.function("cuCtxWaitEvent").ok()?, driver.function("cuCtxRecordEvent").ok()?]) }
    })
}

/// Records `event` after the work of every stream. Returns `false` if the driver can cover only the device's own.
pub fn record_after_all_streams(device: &Device, event: &CudaEvent) -> Result<bool> {
    let stream = device.stream()?;
    match context_event_calls() {
        // SAFETY: the context and the event are live.
        Some([_, record]) => check("cuCtxRecordEvent", unsafe { record(stream.context().cu_ctx(), event.cu_event()) })?,
        None => event.record(stream)?,
    }
    Ok(context_event_calls().is_some())
}

/// A kernel that spins on a flag in host memory.
pub struct Gate {
    device: Device,
    /// The ticket that the host has opened for, and the last at which the kernel gave up.
    flags: *const [AtomicU32; 2],
    ticket: u32,
    opened: CudaEvent,
}

impl Gate {
    pub fn new(device: &Device) -> Result<Self> {
        let opened = device.stream()?.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?;
        let mut flags = ptr::null_mut();
        // SAFETY: creating the event made the context current; the allocation has room for the flags.
        unsafe {
            check("cuMemHostAlloc", sys::cuMemHostAlloc(&mut flags, 8, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            flags.write_bytes(0, 8);
        }
        Ok(Self { device: device.clone(), flags: flags.cast(), ticket: 0, opened })
    }

    /// Recorded at the moment that the held work may start.
    pub fn opened(&self) -> &CudaEvent {
        &self.opened
    }

    /// Runs what `queue` queues, on any stream, and waits for it. With `hold`, none of it starts
    /// before `queue` returns. Returns `false` if the gate gave up before that.
    pub fn run(&mut self, hold: bool, queue: impl FnOnce() -> Result<()>) -> Result<bool> {
        let stream = self.device.stream()?;
        self.ticket += 1;
        // SAFETY: with unified addressing the device sees the flags, which outlive the kernel, at
        // their host address. The context and the event are live.
        unsafe {
            if hold {
                let gate = PROBES.function(stream, "tokenspeed_bench_gate")?;
                gate.launch(stream, Launch::new(1, 1), &[&self.flags, &self.ticket, &(PATIENCE.as_nanos() as u64)])?;
            }
            self.opened.record(stream)?;
            if let Some([wait, _]) = context_event_calls() {
                check("cuCtxWaitEvent", wait(stream.context().cu_ctx(), self.opened.cu_event()))?;
            }
        }
        let queued = queue();
        // SAFETY: the flags live as long as `self`.
        let [open_for, gave_up_at] = unsafe { &*self.flags };
        open_for.store(self.ticket, Ordering::SeqCst);
        queued.and(wait_for_all(&self.device))?;
        Ok(gave_up_at.load(Ordering::SeqCst) != self.ticket)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = wait_for_all(&self.device);
        // SAFETY: allocated in `new`, and no kernel reads it any more.
        unsafe { sys::cuMemFreeHost(self.flags.cast_mut().cast()) };
    }
}
