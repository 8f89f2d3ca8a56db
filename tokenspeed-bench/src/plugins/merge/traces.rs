//! Joining traces on one time axis.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Write},
    path::Path,
};

use serde_json::{Value, json};

use super::placement::{self, Place};
use crate::{
    Error, Result,
    files::{
        Input,
        cycles::{Cycles, HEADER_KEY},
        trace::{self, Object},
    },
};

/// Workers' lanes get numbers from here on, above any thread's or stream's.
const FIRST_WORKER_LANE: u64 = 1 << 30;

struct Source<'a> {
    input: &'a Input,
    header: Value,
    base_ns: u64,
    cycles: Option<Cycles>,
}

impl<'a> Source<'a> {
    fn read(input: &'a Input) -> Result<Self> {
        let header = Value::Object(trace::read_header(input)?);
        let cycles = if header[HEADER_KEY].is_null() {
            None
        } else {
            Cycles::read(input)?
        };
        let stated = header["baseTimeNanoseconds"]
            .as_u64()
            .or(header["viztracer_metadata"]["baseTimeNanoseconds"].as_u64());
        let base_ns = match &cycles {
            Some(cycles) if cycles.launches.is_empty() => Some(u64::MAX),
            Some(cycles) => cycles.header.base_ns(),
            None => stated,
        };
        let base_ns = base_ns.ok_or_else(|| {
            input.error("it has no baseTimeNanoseconds, so its place in time is unknown")
        })?;
        Ok(Self {
            input,
            header,
            base_ns,
            cycles,
        })
    }
}

pub fn merge(inputs: &[Input], output: &Path) -> Result<()> {
    let mut sources = inputs
        .iter()
        .map(Source::read)
        .collect::<Result<Vec<_>>>()?;
    // Cycle traces go last, since they join the processes of the others.
    sources.sort_by_key(|source| source.cycles.is_some());
    let earliest = sources
        .iter()
        .map(|source| source.base_ns)
        .min()
        .unwrap_or(0);
    let dropped = |Source { header, .. }: &Source<'_>| {
        header["tokenspeed"]["dropped_records"]
            .as_u64()
            .or(header[HEADER_KEY]["droppedRecordCount"].as_u64())
    };
    let about = json!({"version": 1, "dropped_records": sources.iter().filter_map(dropped).fold(0, u64::saturating_add)});
    let places_of = |own: &Source<'_>| {
        let plain = sources
            .iter()
            .enumerate()
            .filter(|(_, other)| other.cycles.is_none());
        let others = plain.map(|(file, other)| {
            (
                file,
                other.input,
                (i128::from(other.base_ns) - i128::from(own.base_ns)) as f64 / 1e3,
            )
        });
        own.cycles
            .as_ref()
            .filter(|_| sources[0].cycles.is_none())
            .map_or(Ok(HashMap::new()), |cycles| placement::find(cycles, others))
    };
    let places = sources.iter().map(places_of).collect::<Result<Vec<_>>>()?;

    let mut bad_input = None;
    let written = tokenspeed_kernel::output::write_whole(output, |out| {
        write!(
            out,
            r#"{{"baseTimeNanoseconds":{earliest},"displayTimeUnit":"ns","tokenspeed":{about},"traceEvents":["#
        )?;
        let mut merger = Merger {
            out,
            is_first: true,
            pids: HashMap::new(),
            flows: 0,
            worker_lanes: BTreeMap::new(),
        };
        for (file, (source, places)) in sources.iter().zip(&places).enumerate() {
            merger
                .add(file, source, places, source.base_ns - earliest)?
                .map_err(|error| io::Error::other(bad_input.insert(error).to_string()))?;
        }
        merger.name_worker_lanes()?;
        merger.out.write_all(b"\n]}\n")
    });
    bad_input.map_or(written.map_err(Error::from), Err)
}

struct Merger<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
    /// By file, and the process's id there.
    pids: HashMap<(usize, Option<String>), usize>,
    /// How many flow ids earlier files have used.
    flows: u64,
    /// By process, the lane of their launch, and worker.
    worker_lanes: BTreeMap<(usize, u64, u64), u64>,
}

impl Merger<'_> {
    fn pid(&mut self, file: usize, own: Option<String>) -> usize {
        let next = self.pids.len();
        *self.pids.entry((file, own)).or_insert(next)
    }

    fn write(&mut self, event: &Value) -> io::Result<()> {
        write!(
            self.out,
            "{}\n{event}",
            if std::mem::take(&mut self.is_first) {
                ""
            } else {
                ","
            }
        )
    }

    /// Moves a worker's event to a lane under its launch's.
    fn place(&mut self, event: &mut Object, place: &Place) {
        let (pid, next) = (
            self.pid(place.file, place.pid.clone()),
            FIRST_WORKER_LANE + self.worker_lanes.len() as u64,
        );
        let worker = event.get("tid").and_then(Value::as_u64).unwrap_or(0);
        let lane = *self
            .worker_lanes
            .entry((pid, place.tid, worker))
            .or_insert(next);
        event.extend([("pid".into(), pid.into()), ("tid".into(), lane.into())]);
    }

    /// With its launch's sort index and a higher number, a lane comes right below it.
    fn name_worker_lanes(&mut self) -> io::Result<()> {
        for ((pid, above, worker), lane) in std::mem::take(&mut self.worker_lanes) {
            for (name, args) in [
                (
                    "thread_name",
                    json!({"name": format!("Worker {worker:03}")}),
                ),
                ("thread_sort_index", json!({"sort_index": above})),
            ] {
                self.write(
                    &json!({"args": args, "name": name, "ph": "M", "pid": pid, "tid": lane}),
                )?;
            }
        }
        Ok(())
    }

    /// The outer error is the output's, the inner one the input's.
    fn add(
        &mut self,
        file: usize,
        source: &Source<'_>,
        places: &HashMap<u64, Place>,
        shift_ns: u64,
    ) -> io::Result<Result<()>> {
        let name = source
            .input
            .name()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let label = source.header["tokenspeed"]["rank"]
            .as_u64()
            .map_or(name.into(), |rank| format!("rank {rank}"));
        let is_all_placed = source
            .cycles
            .as_ref()
            .is_some_and(|cycles| cycles.launches.len() == places.len());
        let (mut other_flows, mut highest_flow, mut write_error) =
            (HashMap::new(), self.flows, None);
        let read = trace::read_events(source.input, |mut event| {
            let place = event
                .get("args")
                .and_then(|args| places.get(&args["invocation_id"].as_u64()?));
            match place {
                Some(place) => self.place(&mut event, place),
                None if is_all_placed => return Ok(()),
                None => drop(
                    event.insert(
                        "pid".into(),
                        self.pid(file, event.get("pid").map(Value::to_string))
                            .into(),
                    ),
                ),
            }
            if event.get("ph").is_some_and(|phase| phase == "M") {
                let is_process_name = event.get("name").is_some_and(|name| name == "process_name");
                if let Some(Value::String(name)) = event
                    .get_mut("args")
                    .and_then(|args| args.get_mut("name"))
                    .filter(|_| is_process_name)
                {
                    *name = format!("{name} ({label})");
                }
            } else if let Some(time) = event.get_mut("ts") {
                let own_us = time.as_f64().ok_or("an event's ts must be a number")?
                    + place.map_or(0.0, |place| place.shift_us);
                *time = (((own_us * 1e3).round() + shift_ns as f64) / 1e3).into();
            }
            if let Some(id) = event.get_mut("id") {
                // Small numbers keep their order and need no table; any other id gets one beyond them.
                let spare = (1 << 32) + other_flows.len() as u64;
                let own = id
                    .as_u64()
                    .filter(|&id| id < 1 << 32)
                    .unwrap_or_else(|| *other_flows.entry(id.to_string()).or_insert(spare));
                highest_flow = highest_flow.max(self.flows + own + 1);
                *id = (self.flows + own).into();
            }
            self.write(&Value::Object(event))
                .map_err(|error| write_error.insert(error).to_string())
        });
        self.flows = highest_flow;
        write_error.map_or(Ok(read.map(drop)), Err)
    }
}
