//! CUDA graphs whose replays captures and profiles can see.

use std::{ptr, sync::Arc};

use cudarc::driver::sys;

use super::bootstrap::current_switches;
use crate::{
    Device, Result, Value,
    cuda::check,
    device::stream::{GraphUses, Stream},
    recording::{capture::held::GraphCalls, core::owned_call::ShapeValue, profiling::threads},
};

/// Work that was captured once, and is launched as a whole.
///
/// Captures and profiles count its annotated calls at each replay, and not when they were captured.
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
    calls: GraphCalls,
    /// What has changed in the calls' shapes since the capture.
    shape_values: Arc<[ShapeValue]>,
    uses: GraphUses,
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
        let (calls, outcome) = GraphCalls::of(work);
        let (graph, uses) = capturing.end();
        // The work's own error says more than the broken capture that follows from it.
        outcome?;
        let mut executable = ptr::null_mut();
        let graph = graph?;
        // SAFETY: the graph is live, and the executable does not need it afterwards.
        let status = unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph.0, 0) };
        check("cuGraphInstantiate", status)?;
        Ok(Self {
            executable,
            calls,
            shape_values: Arc::default(),
            uses,
            device: device.clone(),
        })
    }

    /// Queues the graph on its device's stream, after other streams' work on its tensors.
    pub fn replay(&self) -> Result<()> {
        let stream = self.device.ordered_stream()?;
        for (usage, access) in &self.uses {
            usage.claim(stream, *access)?;
        }
        let stream = &stream.cuda;
        stream.context().bind_to_thread()?;
        current_switches();
        let status = threads::with_shape_values(&self.shape_values, || {
            // SAFETY: the executable is live, and whoever captured it vouched for its memory.
            unsafe { sys::cuGraphLaunch(self.executable, stream.cu_stream()) }
        });
        check("cuGraphLaunch", status)?;
        self.calls.record();
        Ok(())
    }

    /// Changes what later replays record for `key` in the calls of `op` (`family.mode`), such as a
    /// sequence length that the kernels read from device memory. The graph's work is unchanged.
    pub fn set_shape_value(
        &mut self,
        op: &str,
        key: &'static str,
        value: impl Into<Value>,
    ) -> Result<()> {
        let new = ShapeValue {
            op: op.into(),
            key,
            value: value.into(),
        };
        self.calls.set(&new)?;
        let others = self.shape_values.iter();
        let others = others.filter(|old| old.op != op || old.key != key);
        self.shape_values = others.cloned().chain([new]).collect();
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the executable is live; the driver lets launches that are in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

/// What a capture gives, before it is made executable.
struct Captured(sys::CUgraph);

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: nothing else has the graph.
        unsafe { sys::cuGraphDestroy(self.0) };
    }
}

/// A stream in capture mode. It leaves that mode on a panic too.
struct Capturing<'a>(&'a Stream);

impl<'a> Capturing<'a> {
    fn begin(device: &'a Device) -> Result<Self> {
        let stream = device.ordered_stream()?;
        stream.begin_capture()?;
        Ok(Self(stream))
    }

    fn end(self) -> (Result<Captured>, GraphUses) {
        std::mem::ManuallyDrop::new(self).leave_capture_mode()
    }

    fn leave_capture_mode(&self) -> (Result<Captured>, GraphUses) {
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is live, and the pointer is to a live value.
        let status = unsafe { sys::cuStreamEndCapture(self.0.cuda.cu_stream(), &mut graph) };
        let graph = check("cuStreamEndCapture", status).map(|()| Captured(graph));
        (graph, self.0.take_graph_uses())
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        drop(self.leave_capture_mode());
    }
}
