//! CUDA graphs whose replays shape capture can see.

use std::ptr;

use cudarc::driver::sys;

use super::held::HeldCalls;
use crate::{Device, Result, Value, cuda::check};

/// Work that was captured once, and is launched as a whole.
///
/// Shape capture counts its annotated calls at each replay, and not when they were captured.
///
/// ```no_run
/// use tokenspeed_kernel::{DType, Device, Graph, Tensor, ops::sampling::{Argmax, argmax}};
/// let device = Device::cuda(0)?;
/// let (logits, mut next) = (Tensor::zeros(&device, DType::BF16, &[1, 1000])?, Tensor::zeros(&device, DType::I32, &[1])?);
/// // SAFETY: both tensors outlive the replays.
/// let graph = unsafe { Graph::capture(&device, || argmax(&device, Argmax::new(logits.view(), next.view_mut())?)) }?;
/// graph.replay()?;
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
pub struct Graph {
    executable: sys::CUgraphExec,
    calls: HeldCalls,
    device: Device,
}

// SAFETY: an executable graph is not tied to a thread, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Captures what `work` queues on the device's stream. Nothing runs until a replay.
    ///
    /// # Safety
    /// The graph keeps the addresses that `work` used. That memory must be valid at each replay.
    pub unsafe fn capture(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let capturing = Capturing::begin(device)?;
        let (calls, outcome) = HeldCalls::of_graph(work);
        let graph = capturing.end();
        let executable = graph.and_then(|graph| {
            let mut executable = ptr::null_mut();
            // SAFETY: the graph was just made, and an executable does not need its source.
            unsafe {
                let status = outcome
                    .is_ok()
                    .then(|| sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                sys::cuGraphDestroy(graph);
                status
                    .map_or(Ok(()), |status| check("cuGraphInstantiate", status))
                    .map(|()| executable)
            }
        });
        outcome?;
        Ok(Self {
            executable: executable?,
            calls,
            device: device.clone(),
        })
    }

    /// Queues the graph on its device's stream.
    pub fn replay(&self) -> Result<()> {
        let stream = self.device.stream()?;
        stream.context().bind_to_thread()?;
        // SAFETY: the executable is live, and whoever captured it vouched for its memory.
        check("cuGraphLaunch", unsafe {
            sys::cuGraphLaunch(self.executable, stream.cu_stream())
        })?;
        self.calls.record();
        Ok(())
    }

    /// Changes what shape capture records for `key` in the calls of `op` (`family.mode`), such as a
    /// sequence length that the kernels read from device memory. The graph's work is unchanged.
    pub fn set_shape_value(
        &mut self,
        op: &str,
        key: &'static str,
        value: impl Into<Value>,
    ) -> Result<()> {
        self.calls.set(op, key, value.into())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the executable is live; the driver lets launches that are in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

/// A stream in capture mode. It leaves that mode on a panic too.
struct Capturing(sys::CUstream);

impl Capturing {
    fn begin(device: &Device) -> Result<Self> {
        let stream = device.stream()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        Ok(Self(stream.cu_stream()))
    }

    fn end(self) -> Result<sys::CUgraph> {
        std::mem::ManuallyDrop::new(self).take_graph()
    }

    fn take_graph(&self) -> Result<sys::CUgraph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the device outlives this value, and so does its stream.
        check("cuStreamEndCapture", unsafe {
            sys::cuStreamEndCapture(self.0, &mut graph)
        })
        .map(|()| graph)
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        // SAFETY: the graph was just made, and nothing else has it.
        let _ = self
            .take_graph()
            .map(|graph| unsafe { sys::cuGraphDestroy(graph) });
    }
}
