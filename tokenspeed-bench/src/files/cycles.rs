//! Reading a cycle trace, and adding up its tasks and workers.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Input, Kind, trace};
use crate::{Result, stats};

pub const HEADER_KEY: &str = "megaKernelCycleTrace";
const SCHEMA_VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    #[serde(default)]
    anchor_cycle: u64,
    #[serde(rename = "cycleFrequencyMHz")]
    cycle_frequency_mhz: Option<f64>,
    pub invocations: Vec<Invocation>,
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Invocation {
    pub invocation_id: u64,
    pub kernel_name: String,
    pub device_id: i64,
}

impl Header {
    /// That of a cycle trace; `None` for any other file.
    pub fn of(input: &Input) -> Result<Option<Self>> {
        // Looking for the key takes a pass over the whole file, which other traces are spared.
        let head = input.head()?;
        let has = |key: &str| memchr::memmem::find(&head, key.as_bytes()).is_some();
        let is_other = has("\"baseTimeNanoseconds\"") || has("\"schemaVersion\"");
        if Kind::of(input)? != Kind::Trace || (is_other && !has(HEADER_KEY)) {
            return Ok(None);
        }
        let keys = trace::read_header(input)?;
        let Some(header) = keys.get(HEADER_KEY) else {
            return Ok(None);
        };
        if header["schemaVersion"] != SCHEMA_VERSION {
            let found = &header["schemaVersion"];
            return Err(input.error(format_args!(
                "its schemaVersion is {found}, but this release reads {SCHEMA_VERSION}"
            )));
        }
        Self::deserialize(header)
            .map(Some)
            .map_err(|error| input.error(format_args!("{HEADER_KEY}: {error}")))
    }

    /// The Unix time of its first event, if its clock counts those nanoseconds, as ours does.
    pub fn base_ns(&self) -> Option<u64> {
        (self.cycle_frequency_mhz == Some(1000.0)).then_some(self.anchor_cycle)
    }
}

/// A task or a wait. Times are microseconds.
pub struct Span {
    pub worker: u64,
    /// An index of [`Cycles::task_types`].
    pub task_type: usize,
    pub owner: u64,
    pub is_wait: bool,
    pub start: f64,
    pub end: f64,
}

/// One launch, with at least one span.
pub struct Launch {
    pub kernel: String,
    pub id: u64,
    pub on_gpu: bool,
    pub spans: Vec<Span>,
}

impl Launch {
    /// Its first start and last end.
    pub fn extent(&self) -> (f64, f64) {
        self.spans
            .iter()
            .fold((f64::MAX, f64::MIN), |(start, end), span| {
                (start.min(span.start), end.max(span.end))
            })
    }
}

pub struct Cycles {
    pub header: Header,
    pub task_types: Vec<String>,
    pub launches: Vec<Launch>,
}

#[derive(Default, Serialize)]
pub struct TaskUsage {
    pub count: usize,
    pub total_us: f64,
    pub median_us: f64,
    pub longest_us: f64,
    pub waited_us: f64,
}

#[derive(Default, Serialize)]
pub struct WorkerUsage {
    pub tasks: usize,
    pub busy_us: f64,
    pub waiting_us: f64,
    /// A phase is the tasks of one type and owner in one launch.
    pub phases_finished_last: usize,
    /// How much later than the median worker it ended those phases, in all.
    pub lag_us: f64,
}

/// The launches of one kernel, added up.
#[derive(Default, Serialize)]
pub struct KernelUsage<'a> {
    pub launches: usize,
    pub total_us: f64,
    pub task_types: BTreeMap<&'a str, TaskUsage>,
    pub workers: BTreeMap<u64, WorkerUsage>,
}

impl Cycles {
    /// `None` if the file is no cycle trace.
    pub fn read(input: &Input) -> Result<Option<Self>> {
        let Some(header) = Header::of(input)? else {
            return Ok(None);
        };
        let (mut spans, mut type_indices) = (
            BTreeMap::<u64, Vec<Span>>::new(),
            HashMap::<String, usize>::new(),
        );
        trace::read_events(input, |event| {
            let event = Value::Object(event);
            if event["ph"] != "X" {
                return Ok(());
            }
            let time = |key: &str| {
                event[key]
                    .as_f64()
                    .filter(|time| (0.0..1e15).contains(time))
                    .ok_or(format!("an event's {key} must be a number from 0 up"))
            };
            let (args, start, count) = (&event["args"], time("ts")?, type_indices.len());
            let name = args["task_type"]
                .as_str()
                .or(event["name"].as_str())
                .ok_or("an event has no name")?;
            spans
                .entry(
                    args["invocation_id"]
                        .as_u64()
                        .ok_or("an event has no invocation_id")?,
                )
                .or_default()
                .push(Span {
                    worker: event["tid"]
                        .as_u64()
                        .ok_or("an event's tid must be an integer from 0 up")?,
                    task_type: *type_indices.entry(name.into()).or_insert(count),
                    owner: args["owner"].as_u64().unwrap_or(0),
                    is_wait: event["cat"] == "wait",
                    start,
                    end: start + time("dur")?,
                });
            Ok(())
        })?;
        let launch = |Invocation {
                          invocation_id: id,
                          kernel_name,
                          device_id,
                      }: &Invocation| {
            Some(Launch {
                kernel: kernel_name.clone(),
                id: *id,
                on_gpu: *device_id >= 0,
                spans: spans.remove(id)?,
            })
        };
        let launches = header.invocations.iter().filter_map(launch).collect();
        if let Some(id) = spans.keys().next() {
            return Err(input.error(format_args!(
                "an event has the invocation_id {id}, which {HEADER_KEY} does not list"
            )));
        }
        let task_types =
            BTreeMap::from_iter(type_indices.into_iter().map(|(name, index)| (index, name)))
                .into_values()
                .collect();
        Ok(Some(Self {
            header,
            task_types,
            launches,
        }))
    }

    /// Adds the launches of another trace.
    pub fn append(&mut self, mut other: Self) {
        other
            .launches
            .iter_mut()
            .flat_map(|launch| &mut launch.spans)
            .for_each(|span| span.task_type += self.task_types.len());
        self.task_types.append(&mut other.task_types);
        self.launches.append(&mut other.launches);
        self.header.warnings.append(&mut other.header.warnings);
    }

    pub fn by_kernel(&self) -> BTreeMap<&str, KernelUsage<'_>> {
        let (mut kernels, mut durations) = (
            BTreeMap::<_, KernelUsage<'_>>::new(),
            BTreeMap::<_, Vec<f64>>::new(),
        );
        for launch in &self.launches {
            let (kernel, (start, end)) = (
                kernels.entry(launch.kernel.as_str()).or_default(),
                launch.extent(),
            );
            (kernel.launches, kernel.total_us) =
                (kernel.launches + 1, kernel.total_us + end - start);
            let mut phase_ends = BTreeMap::<_, BTreeMap<u64, f64>>::new();
            for span in &launch.spans {
                let (name, time) = (
                    self.task_types[span.task_type].as_str(),
                    span.end - span.start,
                );
                let (task, worker) = (
                    kernel.task_types.entry(name).or_default(),
                    kernel.workers.entry(span.worker).or_default(),
                );
                if span.is_wait {
                    (task.waited_us, worker.waiting_us) =
                        (task.waited_us + time, worker.waiting_us + time);
                    continue;
                }
                (task.count, task.total_us, task.longest_us) = (
                    task.count + 1,
                    task.total_us + time,
                    task.longest_us.max(time),
                );
                (worker.tasks, worker.busy_us) = (worker.tasks + 1, worker.busy_us + time);
                durations
                    .entry((launch.kernel.as_str(), name))
                    .or_default()
                    .push(time);
                let end = phase_ends
                    .entry((name, span.owner))
                    .or_default()
                    .entry(span.worker)
                    .or_default();
                *end = end.max(span.end);
            }
            for ends in phase_ends.values().filter(|ends| ends.len() > 1) {
                let Some((&last, end)) = ends.iter().max_by(|a, b| a.1.total_cmp(b.1)) else {
                    continue;
                };
                let worker = kernel.workers.entry(last).or_default();
                worker.phases_finished_last += 1;
                worker.lag_us +=
                    end - stats::percentile(&Vec::from_iter(ends.values().copied()), 50.0);
            }
        }
        for ((kernel, name), times) in durations {
            kernels
                .entry(kernel)
                .or_default()
                .task_types
                .entry(name)
                .or_default()
                .median_us = stats::percentile(&times, 50.0);
        }
        kernels
    }
}
