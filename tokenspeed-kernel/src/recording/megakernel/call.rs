//! The kernel's side: a private buffer for one launch.

use super::{
    Lanes, Tracer,
    lane::Slot,
    session::{self, Pending},
};
use crate::Device;

/// The kernel argument `tokenspeed::TraceBuffer`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceBuffer {
    lanes: u64,
    workers: u32,
    capacity: u32,
}

/// One launch. Dropping it without [`complete`](Self::complete) cancels it.
#[must_use = "dropping a call cancels it"]
pub struct Call {
    workers: u32,
    pub(super) traced: Option<Pending>,
}

/// Reserves a zeroed buffer if a profiler is tracing this step. `direction` labels the launch, such as `forward`.
///
/// It cannot fail: the launch then goes untraced, and the profiler's next step returns the error. A
/// launch that is being captured in a CUDA graph is not traced either, since its replays would share a buffer.
pub fn prepare_call(device: &Device, lanes: &Lanes, direction: &str) -> Call {
    Call {
        workers: lanes.workers,
        traced: session::reserve(device, lanes, direction),
    }
}

impl Call {
    /// Whether the launch is traced.
    pub fn is_traced(&self) -> bool {
        self.traced.is_some()
    }

    /// What to pass to a kernel on the call's GPU.
    pub fn buffer(&self) -> TraceBuffer {
        let on_gpu = |Pending {
                          buffer,
                          device,
                          lanes,
                          ..
                      }: &Pending| {
            Some(TraceBuffer {
                lanes: buffer.cuda_address(device).ok()?,
                workers: lanes.workers,
                capacity: lanes.capacity,
            })
        };
        self.traced.as_ref().and_then(on_gpu).unwrap_or_default()
    }

    /// A recorder for each worker of a kernel on the CPU.
    pub fn tracers(&mut self) -> Vec<Tracer<'_>> {
        let mut lanes = self
            .traced
            .as_mut()
            .and_then(|Pending { buffer, lanes, .. }| {
                let slots: &mut [Slot] =
                    bytemuck::try_cast_slice_mut(buffer.view_mut().into_slice::<i32>().ok()?)
                        .ok()?;
                Some(slots.chunks_exact_mut(lanes.slots_per_lane()))
            });
        (0..self.workers)
            .map(|_| Tracer::new(lanes.as_mut().and_then(Iterator::next)))
            .collect()
    }

    /// Hands the buffer to the profiler. Call it once the launch is queued on the device's stream.
    pub fn complete(mut self) {
        self.traced
            .take()
            .into_iter()
            .for_each(|pending| session::give_back(pending, true));
    }

    /// Frees the buffer of a launch that did not happen.
    pub fn cancel(self) {}
}

impl Drop for Call {
    fn drop(&mut self) {
        self.traced
            .take()
            .into_iter()
            .for_each(|pending| session::give_back(pending, false));
    }
}
