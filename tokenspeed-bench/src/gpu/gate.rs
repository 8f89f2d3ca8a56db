//! Holding the device back until the host has queued a whole call.

use std::{
    ptr,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use tokenspeed_kernel::{
    Device,
    cuda::{
        Launch, Library, check,
        cudarc::driver::{CudaEvent, CudaStream, sys},
    },
};

use super::{PROBES, wait_for_all};
use crate::Result;

/// A call that waits for the device would wait for the gate for ever, so the gate gives up.
const PATIENCE: Duration = Duration::from_millis(50);

type ContextEventCall = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

/// `cuCtxWaitEvent` and `cuCtxRecordEvent`, if the driver has them (from CUDA 12.5 on) and can time with them.
fn context_event_calls(
    stream: &CudaStream,
    [first, second]: &[CudaEvent; 2],
) -> Option<[ContextEventCall; 2]> {
    let (driver, context) = (
        Library::open("libcuda.so.1".as_ref()).ok()?,
        stream.context().cu_ctx(),
    );
    // SAFETY: both have this signature in cuda.h, and the context and the events are live.
    unsafe {
        let [wait, record]: [ContextEventCall; 2] = [
            driver.function("cuCtxWaitEvent").ok()?,
            driver.function("cuCtxRecordEvent").ok()?,
        ];
        first
            .record(stream)
            .and(wait(context, first.cu_event()).result())
            .and(record(context, second.cu_event()).result())
            .ok()?;
        first.elapsed_ms(second).ok().map(|_| [wait, record])
    }
}

/// A kernel that spins on a flag in host memory.
pub struct Gate {
    device: Device,
    /// The ticket that the host has opened for, and the last at which the kernel gave up.
    flags: *const [AtomicU32; 2],
    ticket: u32,
    /// Recorded when the held work may start, and when it has ended.
    events: [CudaEvent; 2],
    context_calls: Option<[ContextEventCall; 2]>,
}

impl Gate {
    /// The name of its kernel.
    pub const KERNEL: &str = "tokenspeed_bench_gate";

    pub fn new(device: &Device) -> Result<Self> {
        let new_event = || {
            device
                .stream()?
                .context()
                .new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
                .map_err(crate::Error::from)
        };
        let events = [new_event()?, new_event()?];
        let context_calls = context_event_calls(device.stream()?, &events);
        let mut flags = ptr::null_mut();
        // SAFETY: creating the event made the context current; the allocation has room for the flags.
        unsafe {
            check(
                "cuMemHostAlloc",
                sys::cuMemHostAlloc(&mut flags, 8, sys::CU_MEMHOSTALLOC_DEVICEMAP),
            )?;
            flags.write_bytes(0, 8);
        }
        Ok(Self {
            device: device.clone(),
            flags: flags.cast(),
            ticket: 0,
            events,
            context_calls,
        })
    }

    /// Whether it holds and times every stream, and not only the device's own.
    pub fn covers_all_streams(&self) -> bool {
        self.context_calls.is_some()
    }

    /// The time between the events of the last run.
    pub fn elapsed_us(&self) -> Result<f64> {
        Ok(f64::from(self.events[0].elapsed_ms(&self.events[1])?) * 1e3)
    }

    /// Runs what `queue` queues, on any stream, and waits for it. With `hold`, none of it starts
    /// before `queue` returns. Returns `false` if the gate gave up before that.
    pub fn run(&mut self, hold: bool, queue: impl FnOnce() -> Result<()>) -> Result<bool> {
        let stream = self.device.stream()?;
        self.ticket += 1;
        if hold {
            self.close()?;
        }
        self.events[0].record(stream)?;
        if let Some([wait, _]) = self.context_calls {
            // SAFETY: the context and the event are live.
            let status = unsafe { wait(stream.context().cu_ctx(), self.events[0].cu_event()) };
            check("cuCtxWaitEvent", status)?;
        }
        let queued = queue().and_then(|()| match self.context_calls {
            Some([_, record]) => {
                // SAFETY: the context and the event are live.
                let status =
                    unsafe { record(stream.context().cu_ctx(), self.events[1].cu_event()) };
                Ok(check("cuCtxRecordEvent", status)?)
            }
            None => Ok(self.events[1].record(stream)?),
        });
        self.open(queued)
    }

    /// As [`run`](Self::run), but it holds only the device's own stream, and times nothing.
    pub fn run_on_own_stream(&mut self, queue: impl FnOnce() -> Result<()>) -> Result<bool> {
        self.ticket += 1;
        self.close()?;
        self.open(queue())
    }

    fn close(&self) -> Result<()> {
        let stream = self.device.stream()?;
        let gate = PROBES.function(stream, Self::KERNEL)?;
        // SAFETY: with unified addressing the device sees the flags, which outlive the kernel, at
        // their host address.
        unsafe {
            gate.launch(
                stream,
                Launch::new(1, 1),
                &[&self.flags, &self.ticket, &(PATIENCE.as_nanos() as u64)],
            )?;
        }
        Ok(())
    }

    /// Lets the work start and waits for it, also if queueing it failed.
    fn open(&self, queued: Result<()>) -> Result<bool> {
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
