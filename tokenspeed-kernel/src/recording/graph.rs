//! CUDA graphs whose replays shape capture can see.

use std::ptr;

use cudarc::driver::sys;

use super::{capture, lane, switches};
use crate::{
    Device, Error, Result, Value,
    call::{Call, Site},
    cuda::check,
};

pub struct CapturedCall {
    pub site: &'static Site,
    pub call: Call,
}

/// The annotated calls of a graph.
struct CallList(Vec<CapturedCall>);

impl CallList {
    /// Runs `work`, and keeps the calls that this thread makes in it out of shape capture.
    fn collect<R>(work: impl FnOnce() -> R) -> (Self, R) {
        struct Collecting(Option<Vec<CapturedCall>>);
        impl Drop for Collecting {
            fn drop(&mut self) {
                switches::count_graph(-1);
                lane::with_own(|lane| lane.graph_calls = self.0.take());
            }
        }
        let _collecting = Collecting(lane::with_own(|lane| lane.graph_calls.replace(Vec::new())));
        switches::count_graph(1);
        let outcome = work();
        (Self(lane::with_own(|lane| lane.graph_calls.take().unwrap_or_default())), outcome)
    }

    fn set(&mut self, op: &str, key: &'static str, value: Value) -> Result<()> {
        let has_key = |captured: &&mut CapturedCall| {
            op.split_once('.') == Some((captured.site.family, captured.site.mode))
                && captured.call.shape.get(key).is_some()
        };
        match self.0.iter_mut().filter(has_key).map(|captured| captured.call.shape.set(key, value)).count() {
            0 => Err(Error::invalid(format!("the graph has no call of {op} with the key {key:?}"))),
            _ => Ok(()),
        }
    }

    fn record(&self) {
        if switches::current() & switches::CAPTURE == 0 {
            return;
        }
        lane::with_own(|lane| {
            for CapturedCall { site, call } in &self.0 {
                let signature = lane.signatures.of_call(site, call, &mut lane.numbers);
                capture::record(lane, signature);
            }
        });
    }
}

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
    calls: CallList,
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
        let (calls, outcome) = CallList::collect(work);
        let graph = capturing.end();
        let executable = graph.and_then(|graph| {
            let mut executable = ptr::null_mut();
            // SAFETY: the graph was just made, and an executable does not need its source.
            unsafe {
                let status = outcome.is_ok().then(|| sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                sys::cuGraphDestroy(graph);
                status.map_or(Ok(()), |status| check("cuGraphInstantiate", status)).map(|()| executable)
            }
        });
        outcome?;
        Ok(Self { executable: executable?, calls, device: device.clone() })
    }

    /// Queues the graph on its device's stream.
    pub fn replay(&self) -> Result<()> {
        let stream = self.device.stream()?;
        stream.context().bind_to_thread()?;
        // SAFETY: the executable is live, and whoever captured it vouched for its memory.
        check("cuGraphLaunch", unsafe { sys::cuGraphLaunch(self.executable, stream.cu_stream()) })?;
        self.calls.record();
        Ok(())
    }

    /// Changes what shape capture records for `key` in the calls of `op` (`family.mode`), such as a
    /// sequence length that the kernels read from device memory. The graph's work is unchanged.
    pub fn set_shape_value(&mut self, op: &str, key: &'static str, value: impl Into<Value>) -> Result<()> {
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
        check("cuStreamEndCapture", unsafe { sys::cuStreamEndCapture(self.0, &mut graph) }).map(|()| graph)
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        // SAFETY: the graph was just made, and nothing else has it.
        let _ = self.take_graph().map(|graph| unsafe { sys::cuGraphDestroy(graph) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kernel, recording::testing};

    #[kernel(family = "attention", mode = "decode")]
    fn decode(_seq_len: usize) {}

    #[test]
    fn calls_count_once_per_replay_with_updated_values() {
        let folder = testing::exclusive();
        let (mut calls, ()) = CallList::collect(|| decode(1));
        let capture = crate::shape_capture(folder.path().join("shapes.json"));
        let (_never_replayed, ()) = CallList::collect(|| decode(99));
        calls.record();
        calls.set("attention.decode", "seq_len", 2.into()).unwrap();
        calls.record();
        assert!(calls.set("gemm.mm", "seq_len", 2.into()).unwrap_err().to_string().contains("gemm.mm"));
        drop(capture);
        let records = testing::read_json(&folder.path().join("shapes.json"));
        let lengths: Vec<_> =
            records.as_array().unwrap().iter().map(|record| &record["shape_params"]["seq_len"]).collect();
        assert_eq!(lengths, [1, 2]);
    }
}
