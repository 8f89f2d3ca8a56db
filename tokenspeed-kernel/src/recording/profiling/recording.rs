//! Everything that one profile has collected from threads and devices.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    config::{Hook, OutputFormat, ProfilingConfig},
    timeline::Timeline,
    tree::{TotalsByNode, Tree},
};
use crate::{
    recording::core::{clock::Clock, spool::Spool},
    sync::lock,
};

/// What was collected since the last file was cut.
pub struct Part {
    pub totals: TotalsByNode,
    pub spool: Spool,
    pub dropped: u64,
    /// By device, the most that its work has seemed to start before its launch. A tracing library maps a
    /// device's clock to the host's only to some microseconds, so a trace moves all of that work later by this.
    pub leads_ns: BTreeMap<u32, u64>,
    /// By device.
    pub timelines: BTreeMap<u32, Timeline>,
}

impl Part {
    fn new(spool_folder: PathBuf) -> Self {
        Self {
            totals: TotalsByNode::default(),
            spool: Spool::unnamed_in(spool_folder),
            dropped: 0,
            leads_ns: BTreeMap::new(),
            timelines: BTreeMap::new(),
        }
    }

    /// It grows with each record.
    pub fn record_count(&self) -> u64 {
        let counts = self.totals.values().map(|each| each.calls + each.launches);
        counts.sum::<u64>() + self.dropped
    }
}

pub struct Recording {
    /// The session's number.
    pub id: u64,
    pub clock: Clock,
    /// Times in the spool count from here.
    pub start_ns: u64,
    pub is_trace: bool,
    pub wants_costs: bool,
    pub tree: Mutex<Tree>,
    pub part: Mutex<Part>,
    pub spool_folder: PathBuf,
    is_early: AtomicBool,
    is_over: AtomicBool,
}

impl Recording {
    pub fn new(id: u64, config: &ProfilingConfig, spool_folder: PathBuf) -> Self {
        let clock = Clock::get();
        Self {
            id,
            clock,
            start_ns: clock.now_ns(),
            is_trace: config.format() == OutputFormat::ChromeTrace,
            wants_costs: config.hook == Hook::Triton,
            tree: Mutex::default(),
            part: Mutex::new(Part::new(spool_folder.clone())),
            spool_folder,
            is_early: AtomicBool::new(false),
            is_over: AtomicBool::new(false),
        }
    }

    /// While it is early, nothing counts. Graphs that are captured meanwhile still keep their scopes.
    pub fn set_early(&self, is_early: bool) {
        self.is_early.store(is_early, Ordering::SeqCst);
    }

    pub fn is_early(&self) -> bool {
        self.is_early.load(Ordering::SeqCst)
    }

    /// Work that is launched from now on is left out, since its scopes are no longer recorded.
    pub fn end(&self) {
        self.is_over.store(true, Ordering::SeqCst);
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::SeqCst)
    }

    /// Starts the next part, and returns the one before.
    pub fn take_part(&self) -> Part {
        let mut current = lock(&self.part);
        let mut taken = std::mem::replace(&mut *current, Part::new(self.spool_folder.clone()));
        // The leads stay, or a part's work could overlap that of the one before.
        current.leads_ns = taken.leads_ns.clone();
        for (device, timeline) in std::mem::take(&mut taken.timelines) {
            timeline.charge_open_gaps(&mut taken.totals);
            current.timelines.insert(device, timeline.continued());
        }
        taken
    }

    /// The totals so far. The recording goes on.
    pub fn copy_totals(&self) -> Part {
        let current = lock(&self.part);
        let mut copy = Part {
            totals: current.totals.clone(),
            dropped: current.dropped,
            ..Part::new(self.spool_folder.clone())
        };
        for timeline in current.timelines.values() {
            timeline.charge_open_gaps(&mut copy.totals);
        }
        copy
    }
}
