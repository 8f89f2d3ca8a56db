//! A finished window, and its Chrome trace.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::lane::{Record, Slot};
use crate::{DeviceId, Result, output};

/// One traced launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Invocation {
    /// Its number among the profiler's launches, from 0.
    pub id: u64,
    /// The step that launched it.
    pub step: u64,
    /// The caller's label.
    pub direction: String,
    /// The kernel's name.
    pub kernel_name: String,
    /// The names of its task types.
    pub task_types: Vec<String>,
    /// The process's rank in a launched job, or 0.
    pub rank: usize,
    /// Where it ran.
    pub device: DeviceId,
    /// Its lanes.
    pub workers: u32,
    /// The records that each has room for.
    pub capacity: u32,
    /// The start of its first record, or else the time of its launch.
    pub anchor_ns: u64,
    /// By worker, then by time.
    pub records: Vec<Record>,
    /// Those for which there was no room.
    pub dropped_records: u64,
    /// Whether something wrote just outside its buffer.
    pub is_guard_damaged: bool,
}

impl Invocation {
    /// The GPU's ordinal, or −1.
    fn device_number(&self) -> i64 {
        if let DeviceId::Cuda(ordinal) = self.device {
            ordinal as i64
        } else {
            -1
        }
    }

    fn pid(&self) -> i64 {
        self.device_number() + 1
    }

    fn describe(&self) -> Value {
        json!({
            "invocationId": self.id,
            "step": self.step,
            "direction": self.direction,
            "kernelName": self.kernel_name,
            "rank": self.rank,
            "deviceId": self.device_number(),
            "anchorCycle": self.anchor_ns,
            "recordCount": self.records.len(),
            "droppedRecordCount": self.dropped_records,
            "workerCapacities": vec![self.capacity; self.workers as usize],
            "profileBufferBytes": self.workers as usize * (1 + self.capacity as usize) * size_of::<Slot>(),
        })
    }
}

/// The launches of one window.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace {
    pub(super) window_index: u64,
    pub(super) detailed_task_names: bool,
    pub(super) invocations: Vec<Invocation>,
    pub(super) launches_in_graphs: u64,
}

impl Trace {
    /// The window's number, from 0.
    pub fn window_index(&self) -> u64 {
        self.window_index
    }

    /// Its launches, in order.
    pub fn invocations(&self) -> &[Invocation] {
        &self.invocations
    }

    /// Adds the launches of another trace, as further steps.
    pub fn append(&mut self, other: Self) {
        let (id, step) = self
            .invocations
            .last()
            .map_or((0, 0), |last| (last.id + 1, last.step + 1));
        let renumbered = |later: Invocation| Invocation {
            id: id + later.id,
            step: step + later.step,
            ..later
        };
        self.invocations
            .extend(other.invocations.into_iter().map(renumbered));
        self.launches_in_graphs += other.launches_in_graphs;
    }

    fn dropped_records(&self) -> u64 {
        self.invocations.iter().fold(0, |total, invocation| {
            total.saturating_add(invocation.dropped_records)
        })
    }

    /// What the trace lacks.
    pub fn warnings(&self) -> Vec<String> {
        let (dropped, in_graphs) = (self.dropped_records(), self.launches_in_graphs);
        let damaged = self
            .invocations
            .iter()
            .filter(|invocation| invocation.is_guard_damaged);
        (dropped > 0)
            .then(|| format!("Device dropped {dropped} cycle trace records"))
            .into_iter()
            .chain((in_graphs > 0).then(|| {
                format!("{in_graphs} launches were captured in a CUDA graph, and not traced")
            }))
            .chain(damaged.map(|invocation| {
                format!(
                    "Invocation {} wrote outside its trace buffer",
                    invocation.id
                )
            }))
            .collect()
    }

    /// Writes it for Perfetto, whole or not at all. In a launched job the name gets the rank, as a profile's does.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        output::write_whole(&output::path_for_process(path.as_ref(), false), |out| {
            self.write_chrome_trace(out)
        })
    }

    /// Writes the same JSON to `out`.
    pub fn write_chrome_trace(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut about = json!({
            "schemaVersion": 1,
            "windowIndex": self.window_index,
            "invocationCount": self.invocations.len(),
            "recordCount": self.invocations.iter().map(|invocation| invocation.records.len()).sum::<usize>(),
            "droppedRecordCount": self.dropped_records(),
            "detailedTaskNames": self.detailed_task_names,
            "invocations": Vec::from_iter(self.invocations.iter().map(Invocation::describe)),
            "warnings": self.warnings(),
        });
        let anchor_ns = self
            .invocations
            .iter()
            .map(|invocation| invocation.anchor_ns)
            .min();
        if let Some(anchor_ns) = anchor_ns {
            (about["anchorCycle"], about["cycleFrequencyMHz"]) = (anchor_ns.into(), 1000.into());
        }
        let mut records: Vec<_> = self
            .invocations
            .iter()
            .flat_map(|invocation| {
                invocation
                    .records
                    .iter()
                    .map(move |record| (invocation, record))
            })
            .collect();
        records
            .sort_by_key(|(invocation, record)| (record.start_ns, invocation.pid(), record.worker));

        let devices = BTreeSet::from_iter(
            self.invocations
                .iter()
                .map(|invocation| (invocation.pid(), invocation.device.to_string())),
        );
        let lanes = BTreeSet::from_iter(
            records
                .iter()
                .map(|(invocation, record)| (invocation.pid(), record.worker)),
        );
        let named = |event: &str, pid: i64, tid: u32, name: String| json!({"name": event, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}});
        let events = (devices
            .into_iter()
            .map(|(pid, device)| named("process_name", pid, 0, format!("Workers on {device}"))))
        .chain(
            lanes
                .into_iter()
                .map(|(pid, worker)| named("thread_name", pid, worker, format!("Worker {worker}"))),
        )
        .chain(
            records
                .iter()
                .map(|(invocation, record)| self.event(invocation, record, anchor_ns.unwrap_or(0))),
        );
        write!(out, r#"{{"megaKernelCycleTrace":{about},"traceEvents":["#)?;
        events.enumerate().try_for_each(|(index, event)| {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })
        })?;
        out.write_all(b"\n]}\n")
    }

    fn event(&self, invocation: &Invocation, record: &Record, anchor_ns: u64) -> Value {
        let &Record {
            worker,
            task_type,
            owner,
            task,
            is_wait,
            start_ns,
            end_ns,
        } = record;
        let task_type = invocation
            .task_types
            .get(task_type as usize)
            .cloned()
            .unwrap_or_else(|| format!("type {task_type}"));
        let details = if self.detailed_task_names {
            format!(" (owner {owner}, task {task})")
        } else {
            String::new()
        };
        json!({
            "name": format!("{}{task_type}{details}", if is_wait { "wait for " } else { "" }),
            "cat": if is_wait { "wait" } else { "task" },
            "ph": "X",
            "pid": invocation.pid(),
            "tid": worker,
            "ts": start_ns.saturating_sub(anchor_ns) as f64 / 1e3,
            "dur": end_ns.saturating_sub(start_ns) as f64 / 1e3,
            "args": {
                "task_type": task_type,
                "owner": owner,
                "task": task,
                "invocation_id": invocation.id,
                "step": invocation.step,
                "direction": invocation.direction,
            },
        })
    }
}
