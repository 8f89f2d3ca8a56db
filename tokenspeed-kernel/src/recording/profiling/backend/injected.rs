//! The backend of a process that may or may not come to use a GPU.
//!
//! It never starts the CUDA driver, which a process that forks later could not use. It times the host
//! until the process first gives a GPU work, and the GPU from then on.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use super::cupti::Cupti;
use crate::{
    Backend, Result,
    recording::{
        core::signals,
        profiling::{recording::Recording, threads, tracer::Tracer, tree::Kind},
    },
    sync::lock,
};

pub struct Injected {
    pub recording: Arc<Recording>,
    cupti: Mutex<Option<Arc<Cupti>>>,
    is_on_gpu: AtomicBool,
}

impl Injected {
    pub fn new(recording: Arc<Recording>) -> Self {
        Self {
            recording,
            cupti: Mutex::default(),
            is_on_gpu: AtomicBool::new(false),
        }
    }

    /// Subscribes to CUPTI, which then calls `before_launch` on each thread that queues work.
    pub fn attach(&self, before_launch: fn()) -> Result<()> {
        let mut cupti = lock(&self.cupti);
        if cupti.is_none() && !self.recording.is_over() {
            let start = || Cupti::start(self.recording.clone(), false, Some(before_launch));
            // CUPTI starts threads of its own.
            *cupti = Some(Arc::new(signals::blocked(start)?));
        }
        Ok(())
    }

    pub fn is_attached(&self) -> bool {
        self.cupti().is_some()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu.load(Ordering::Relaxed)
    }

    /// Makes this a GPU's profile. Returns whether it was the host's until now.
    pub fn move_to_gpu(&self) -> bool {
        if self.is_on_gpu() || self.is_on_gpu.swap(true, Ordering::Relaxed) {
            return false;
        }
        // Those calls ran on the CPU, and would be counted with the GPU's calls of the same shape.
        threads::hand_in();
        let tree = lock(&self.recording.tree);
        let totals = &mut lock(&self.recording.part).totals;
        totals.retain(|&node, _| !matches!(tree.node(node).kind, Kind::Inputs));
        true
    }

    fn cupti(&self) -> Option<Arc<Cupti>> {
        lock(&self.cupti).clone()
    }
}

impl Tracer for Injected {
    fn backend(&self) -> Backend {
        match self.is_on_gpu() {
            true => Backend::Cupti,
            false => Backend::Host,
        }
    }

    fn wait_for_devices(&self) -> Result<()> {
        self.cupti()
            .map_or(Ok(()), |cupti| cupti.wait_for_devices())
    }

    fn flush(&self) -> Result<()> {
        self.cupti().map_or(Ok(()), |cupti| cupti.flush())
    }

    fn stop(&self) -> Result<()> {
        self.cupti().map_or(Ok(()), |cupti| cupti.stop())
    }
}
