//! A CUDA stream that other streams can wait for.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, Ordering},
};

use cudarc::driver::{CudaEvent, CudaStream, sys};

use super::usage::{Access, Usage};
use crate::{Result, cuda::RelaxedCapture, sync::lock};

/// The allocations that a graph touches.
pub(crate) type GraphUses = Vec<(Arc<Usage>, Access)>;

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) cuda: Arc<CudaStream>,
    marker: Mutex<Marker>,
    /// Whether one of our graphs is being captured on it.
    is_capturing: AtomicBool,
    graph_uses: Mutex<GraphUses>,
}

/// The event that others wait for. It is recorded only when someone is about to wait, so that a
/// program with one stream pays nothing.
#[derive(Debug, Default)]
struct Marker {
    event: Option<CudaEvent>,
    state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Open,
    /// Its device is gone, so no more kernels will come.
    Closed,
    /// Also, whoever lent it may have destroyed it.
    Returned,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.cuda == other.cuda
    }
}

impl Stream {
    pub(super) fn new(cuda: Arc<CudaStream>) -> Self {
        Self {
            cuda,
            marker: Mutex::default(),
            is_capturing: AtomicBool::new(false),
            graph_uses: Mutex::default(),
        }
    }

    /// Makes all later work on this stream wait for what `other` has queued.
    pub(super) fn wait_for(&self, other: &Self) -> Result<()> {
        if self.is_captured_by_anyone()? {
            // A graph cannot depend on work outside it.
            return other.wait_on_host();
        }
        match &other.mark()?.event {
            Some(event) => Ok(self.cuda.wait(event)?),
            None => Ok(()),
        }
    }

    /// Blocks until what it has queued has run. Unlike synchronising, this is safe during a capture.
    pub(super) fn wait_on_host(&self) -> Result<()> {
        let _relaxed = RelaxedCapture::enter();
        match &self.mark()?.event {
            Some(event) => Ok(event.synchronize()?),
            None => Ok(()),
        }
    }

    /// Whether it has run all the work that it will ever get.
    pub(super) fn is_finished(&self) -> bool {
        if lock(&self.marker).state == State::Open {
            return false;
        }
        let _relaxed = RelaxedCapture::enter();
        let is_reached = |marker: MutexGuard<'_, Marker>| {
            marker.event.as_ref().is_none_or(CudaEvent::is_complete)
        };
        self.mark().is_ok_and(is_reached)
    }

    /// Moves the marker behind the queued work. During a capture it stays where it is, since
    /// recording it would make it part of the graph.
    fn mark(&self) -> Result<MutexGuard<'_, Marker>> {
        let mut marker = lock(&self.marker);
        if marker.state != State::Returned && !self.is_captured_by_anyone()? {
            self.record(&mut marker)?;
        }
        Ok(marker)
    }

    fn record(&self, marker: &mut Marker) -> Result<()> {
        let _relaxed = RelaxedCapture::enter();
        let event = match &mut marker.event {
            Some(event) => event,
            none => none.insert(self.cuda.context().new_event(None)?),
        };
        Ok(event.record(&self.cuda)?)
    }

    /// Call it after queueing work without the device, which may be gone.
    pub(super) fn note_late_work(&self) -> Result<()> {
        let mut marker = lock(&self.marker);
        if marker.state == State::Returned {
            self.record(&mut marker)?;
        }
        Ok(())
    }

    /// Called when its device is dropped. A borrowed stream is not touched for ordering afterwards.
    pub(super) fn close(&self, is_borrowed: bool) {
        if is_borrowed {
            // If this fails, the stream is broken and has nothing left to wait for.
            drop(self.mark());
        }
        lock(&self.marker).state = if is_borrowed {
            State::Returned
        } else {
            State::Closed
        };
    }

    /// Whether it is in capture mode, for a graph of ours or of another library.
    pub(crate) fn is_captured_by_anyone(&self) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        Ok(self.is_capturing() || self.cuda.capture_status()? != none)
    }

    #[inline]
    pub(super) fn is_capturing(&self) -> bool {
        self.is_capturing.load(Ordering::Relaxed)
    }

    /// Enters capture mode, with the marker behind all earlier work.
    pub(crate) fn begin_capture(&self) -> Result<()> {
        let mut marker = lock(&self.marker);
        if !self.is_capturing() {
            self.record(&mut marker)?;
        }
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        self.cuda.begin_capture(mode)?;
        self.is_capturing.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn note_graph_use(&self, usage: &Arc<Usage>, access: Access) {
        let mut uses = lock(&self.graph_uses);
        let is_same =
            |known: &(Arc<Usage>, Access)| Arc::ptr_eq(&known.0, usage) && known.1 == access;
        if !uses.iter().any(is_same) {
            uses.push((usage.clone(), access));
        }
    }

    /// Call it once the stream has left capture mode.
    pub(crate) fn take_graph_uses(&self) -> GraphUses {
        self.is_capturing.store(false, Ordering::Relaxed);
        std::mem::take(&mut lock(&self.graph_uses))
    }
}
