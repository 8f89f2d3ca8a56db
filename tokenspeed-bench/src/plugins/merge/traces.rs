//! Joining traces on one time axis.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, BufWriter, Write},
    path::Path,
};

use flate2::{Compression, write::GzEncoder};
use serde::{Serialize, de::Error as _};
use serde_json::{json, value::to_raw_value};

use super::{
    event::Fields,
    placement::{self, Place},
    source::Source,
};
use crate::{
    Error, Result,
    files::{Input, trace},
};

/// Workers' lanes get numbers from here on, above any thread's or stream's.
const FIRST_WORKER_LANE: u64 = 1 << 30;
/// Flow ids below this keep their order and need no table.
const FIRST_SPARE_FLOW: u64 = 1 << 32;
/// The ids by which PyTorch links a kernel to its launch. Each file's are raised by its number
/// times this, which leaves them readable.
const LINKING_ARGS: [&str; 3] = ["correlation", "External id", "external id"];
const LINKS_PER_FILE: u64 = 10_000_000_000;

pub fn merge(inputs: &[Input], output: &Path) -> Result<()> {
    let (sources, base_ns) = Source::read_all(inputs)?;
    let places = sources
        .iter()
        .map(|source| placement::find(source, &sources));
    let places = places.collect::<Result<Vec<_>>>()?;

    let mut bad_input = None;
    let mut write = |out: &mut dyn Write| {
        out.write_all(b"{")?;
        for (key, value) in header(&sources, base_ns) {
            write!(out, r#""{key}":{value},"#)?;
        }
        out.write_all(br#""traceEvents":["#)?;
        let mut merger = Merger {
            out,
            is_first: true,
            base_ns: base_ns.unwrap_or(0),
            processes: Vec::new(),
            pids: HashMap::new(),
            flows: 0,
            worker_lanes: BTreeMap::new(),
        };
        for (file, (source, places)) in sources.iter().zip(&places).enumerate() {
            if let Err(error) = merger.add(file, source, places)? {
                return Err(io::Error::other(bad_input.insert(error).to_string()));
            }
        }
        merger.name_lanes(&sources)?;
        merger.out.write_all(b"\n]}\n")
    };
    let written = tokenspeed_kernel::output::write_whole(output, |out| {
        if output.extension().is_none_or(|extension| extension != "gz") {
            return write(out);
        }
        let mut packed = BufWriter::new(GzEncoder::new(out, Compression::fast()));
        write(&mut packed)?;
        packed
            .into_inner()
            .map_err(|error| error.into_error())?
            .try_finish()
    });
    bad_input.map_or(written.map_err(Error::from), Err)
}

/// The top-level keys other than the events.
fn header(sources: &[Source<'_>], base_ns: Option<i128>) -> Vec<(&'static str, String)> {
    let mut header = Vec::new();
    if let Some(base_ns) = base_ns {
        header.push(("baseTimeNanoseconds", base_ns.to_string()));
    }
    // The GPUs of only some of the files would pass for those of all.
    let profiles = sources.iter().filter(|source| source.cycles.is_none());
    let gpus = profiles.map(|source| source.header["deviceProperties"].as_array());
    if let Some(gpus) = gpus.collect::<Option<Vec<_>>>() {
        let all = Vec::from_iter(gpus.into_iter().flatten());
        header.push(("deviceProperties", json!(all).to_string()));
    }
    header.push(("displayTimeUnit", json!("ns").to_string()));
    let dropped = sources.iter().map(Source::dropped_records);
    let about = json!({"version": 1, "dropped_records": dropped.fold(0, u64::saturating_add)});
    header.push(("tokenspeed", about.to_string()));
    header
}

struct Process {
    file: usize,
    /// Its number. PyTorch also has names in their place, which stay names.
    pid: serde_json::Value,
    is_named: bool,
}

struct Merger<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
    base_ns: i128,
    processes: Vec<Process>,
    /// Indices of `processes`, by file and the process's id there.
    pids: HashMap<(usize, String), usize>,
    /// How many flow ids earlier files have used.
    flows: u64,
    /// By process, the lane of their launch, and worker.
    worker_lanes: BTreeMap<(usize, u64, u64), u64>,
}

/// What is kept while one file is copied.
struct Copying<'a> {
    file: usize,
    label: String,
    shift_ns: i128,
    places: &'a HashMap<u64, Place>,
    /// Whether it is a cycle trace that leaves no lanes of its own.
    is_all_placed: bool,
    spare_flows: HashMap<String, u64>,
    highest_flow: u64,
}

impl Merger<'_> {
    /// `own` is the process's id in its file, as JSON.
    fn process(&mut self, file: usize, own: &str) -> usize {
        let next = self.processes.len();
        let index = *self.pids.entry((file, own.into())).or_insert(next);
        if index == next {
            self.processes.push(Process {
                file,
                pid: index.into(),
                is_named: false,
            });
        }
        index
    }

    fn write(&mut self, event: &impl Serialize) -> io::Result<()> {
        let is_first = std::mem::take(&mut self.is_first);
        self.out.write_all(if is_first { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut *self.out, event)?)
    }

    /// Names the processes that their files did not, and the workers' lanes. With its launch's sort
    /// index and a higher number, such a lane comes right below the launch.
    fn name_lanes(&mut self, sources: &[Source<'_>]) -> io::Result<()> {
        let processes = std::mem::take(&mut self.processes);
        for process in processes.iter().filter(|process| !process.is_named) {
            let args = json!({"name": sources[process.file].label()});
            self.write(
                &json!({"args": args, "name": "process_name", "ph": "M", "pid": process.pid}),
            )?;
        }
        for ((process, above, worker), lane) in std::mem::take(&mut self.worker_lanes) {
            let pid = &processes[process].pid;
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
    ) -> io::Result<Result<()>> {
        let launches = source.cycles.as_ref().map(|cycles| cycles.launches.len());
        let mut copying = Copying {
            file,
            label: source.label(),
            shift_ns: source.zero_ns - self.base_ns,
            places,
            is_all_placed: launches == Some(places.len()),
            spare_flows: HashMap::new(),
            highest_flow: self.flows,
        };
        let mut write_error = None;
        let read = trace::read_texts(source.input, |text| {
            let mut event = Fields::parse(text)?;
            if self.adapt(&mut event, &mut copying)? {
                let written = self.write(&event);
                written.map_err(|error| serde_json::Error::custom(write_error.insert(error)))?;
            }
            Ok(())
        });
        self.flows = copying.highest_flow;
        write_error.map_or(Ok(read.map(drop)), Err)
    }

    /// Returns whether the event is kept.
    fn adapt(
        &mut self,
        event: &mut Fields<'_>,
        from: &mut Copying<'_>,
    ) -> serde_json::Result<bool> {
        let launch = || event.args().get::<u64>("invocation_id");
        let place = (!from.places.is_empty()).then(launch).flatten();
        let place = place.and_then(|launch| from.places.get(&launch));
        let process = match place {
            Some(place) => self.move_below_launch(event, place)?,
            None if from.is_all_placed => return Ok(false),
            None => self.own_process(event, from),
        };
        event.set("pid", &self.processes[process].pid)?;

        if event.is("ph", "M") {
            if event.is("name", "process_name") {
                self.processes[process].is_named = true;
                let name = event.args().get::<String>("name").unwrap_or_default();
                event.set("args", json!({"name": format!("{name} ({})", from.label)}))?;
            }
        } else if event.text("ts").is_some() {
            let own_ns = event.time("ts");
            let own_ns = own_ns
                .ok_or_else(|| serde_json::Error::custom("an event's ts must be a number"))?;
            let moved_ns = place.map_or(0, |place| place.shift_ns);
            event.set_time("ts", i128::from(own_ns) + moved_ns + from.shift_ns)?;
        }

        if let Some(id) = event.text("id") {
            let spare = FIRST_SPARE_FLOW + from.spare_flows.len() as u64;
            let small = trace::whole_number(id).filter(|&id| id < FIRST_SPARE_FLOW);
            let own = small.unwrap_or_else(|| *from.spare_flows.entry(id.into()).or_insert(spare));
            from.highest_flow = from.highest_flow.max(self.flows + own + 1);
            event.set("id", self.flows + own)?;
        }
        raise_links(event, from.file)?;
        Ok(true)
    }

    fn own_process(&mut self, event: &Fields<'_>, from: &Copying<'_>) -> usize {
        let index = self.process(from.file, event.text("pid").unwrap_or_default());
        let name = event
            .get::<&str>("pid")
            .filter(|name| name.contains(char::is_alphabetic));
        if let Some(name) = name.filter(|_| !self.processes[index].is_named) {
            self.processes[index].pid = format!("{name} ({}, {index})", from.label).into();
            self.processes[index].is_named = true;
        }
        index
    }

    /// Gives a worker's event a lane under its launch's, and returns the process of both.
    fn move_below_launch(
        &mut self,
        event: &mut Fields<'_>,
        place: &Place,
    ) -> serde_json::Result<usize> {
        let process = self.process(place.file, &place.pid);
        let worker = event.get("tid").unwrap_or(0);
        let next = FIRST_WORKER_LANE + self.worker_lanes.len() as u64;
        let lane = self
            .worker_lanes
            .entry((process, place.tid, worker))
            .or_insert(next);
        event.set("tid", *lane)?;
        Ok(process)
    }
}

/// Every rank numbers its launches from 1, so in one trace they would be taken for each other.
fn raise_links(event: &mut Fields<'_>, file: usize) -> serde_json::Result<()> {
    let text = event.text("args").unwrap_or_default();
    if file == 0 || !LINKING_ARGS.iter().any(|key| text.contains(key)) {
        return Ok(());
    }
    let mut args = event.args();
    for key in LINKING_ARGS {
        if let Some(id @ 1..) = args.text(key).and_then(trace::whole_number) {
            args.set(key, id.saturating_add(file as u64 * LINKS_PER_FILE))?;
        }
    }
    let args = to_raw_value(&args)?;
    event.set("args", args)
}
