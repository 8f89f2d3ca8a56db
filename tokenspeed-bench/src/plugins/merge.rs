//! `merge`: joining the files of several ranks or shards.

use std::{
    collections::HashMap,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::{
    App, Error, Result,
    files::{self, Input, Kind, export, save::Save, trace},
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports or Chrome traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write: a trace, an export if all inputs are exports, or else a save
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

/// Adds the command `merge`.
pub fn merge(app: &mut App) {
    app.add_command("merge", "Join results, or per-rank traces on one time axis", run);
}

fn run(Flags { files: paths, output }: Flags) -> Result<()> {
    files::check_output(&output, &paths)?;
    let inputs = paths.iter().map(|path| Input::open(path)).collect::<Result<Vec<_>>>()?;
    let kinds = inputs.iter().map(Kind::of).collect::<Result<Vec<_>>>()?;
    let fits = |kind: Kind| if kinds[0] == Kind::Trace { kind == Kind::Trace } else { kind.holds_results() };
    if let Some((input, kind)) = inputs.iter().zip(&kinds).find(|(_, kind)| !fits(**kind)) {
        return Err(input.error(format_args!("this is {}; merge takes either results or traces", kind.name())));
    }
    if kinds[0] == Kind::Trace {
        return merge_traces(&inputs, &output);
    }
    let results = inputs.iter().map(files::read_results).collect::<Result<Vec<_>>>()?.concat();
    if kinds.contains(&Kind::Save) {
        files::write_json(&output, &Save::of(&results))
    } else {
        files::write_json(&output, &export::of(&results))
    }
}

fn merge_traces(inputs: &[Input], output: &Path) -> Result<()> {
    let headers =
        inputs.iter().map(|input| trace::read_header(input).map(Value::Object)).collect::<Result<Vec<_>>>()?;
    let base_of = |(input, header): (&Input, &Value)| {
        let base =
            header["baseTimeNanoseconds"].as_u64().or(header["viztracer_metadata"]["baseTimeNanoseconds"].as_u64());
        base.ok_or_else(|| input.error("it has no baseTimeNanoseconds, so its place in time is unknown"))
    };
    let bases = inputs.iter().zip(&headers).map(base_of).collect::<Result<Vec<_>>>()?;
    let earliest = bases.iter().copied().min().unwrap_or(0);
    let dropped = headers
        .iter()
        .filter_map(|header| header["tokenspeed"]["dropped_records"].as_u64())
        .fold(0, u64::saturating_add);

    let mut bad_input = None;
    let written = tokenspeed_kernel::output::write_whole(output, |out| {
        let about = json!({"version": 1, "dropped_records": dropped});
        write!(
            out,
            r#"{{"baseTimeNanoseconds":{earliest},"displayTimeUnit":"ns","tokenspeed":{about},"traceEvents":["#
        )?;
        let mut merger = Merger { out, is_first: true, pids: 0, flows: 0 };
        for ((input, header), base) in inputs.iter().zip(&headers).zip(&bases) {
            let name = input.name().file_name().unwrap_or_default().to_string_lossy();
            let label = header["tokenspeed"]["rank"].as_u64().map_or(name.into(), |rank| format!("rank {rank}"));
            merger
                .add(input, &label, base - earliest)?
                .map_err(|error| io::Error::other(bad_input.insert(error).to_string()))?;
        }
        merger.out.write_all(b"\n]}\n")
    });
    bad_input.map_or(written.map_err(Error::from), Err)
}

struct Merger<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
    /// How many process and flow ids earlier files have used.
    pids: u64,
    flows: u64,
}

impl Merger<'_> {
    /// The outer error is the output's, the inner one the input's.
    fn add(&mut self, input: &Input, label: &str, shift_ns: u64) -> io::Result<Result<()>> {
        let (mut pids, mut other_flows, mut highest_flow, mut write_error) =
            (HashMap::new(), HashMap::new(), self.flows, None);
        let read = trace::read_events(input, |mut event| {
            let next_pid = self.pids + pids.len() as u64;
            event
                .insert("pid".into(), (*pids.entry(event.get("pid").map(Value::to_string)).or_insert(next_pid)).into());
            if event.get("ph").is_some_and(|phase| phase == "M") {
                let is_process_name = event.get("name").is_some_and(|name| name == "process_name");
                if let Some(Value::String(name)) =
                    event.get_mut("args").and_then(|args| args.get_mut("name")).filter(|_| is_process_name)
                {
                    *name = format!("{name} ({label})");
                }
            } else if let Some(time) = event.get_mut("ts") {
                *time = (((time.as_f64().ok_or("an event's ts must be a number")? * 1e3).round() + shift_ns as f64)
                    / 1e3)
                    .into();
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
            let separator = if std::mem::take(&mut self.is_first) { "\n" } else { ",\n" };
            write!(self.out, "{separator}{}", Value::Object(event))
                .map_err(|error| write_error.insert(error).to_string())
        });
        (self.pids, self.flows) = (self.pids + pids.len() as u64, highest_flow);
        write_error.map_or(Ok(read.map(drop)), Err)
    }
}
