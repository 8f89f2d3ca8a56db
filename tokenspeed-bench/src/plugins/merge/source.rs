//! The traces to be merged, and where each lies in time.

use serde_json::Value;

use super::event::Fields;
use crate::{
    Result,
    files::{
        Input,
        cycles::{Cycles, HEADER_KEY},
        trace,
    },
    terminal,
};

/// September 2001. A time that counts from a profile's start, or from a boot, is far less.
const LEAST_UNIX_NS: i64 = 1_000_000_000_000_000_000;

pub struct Source<'a> {
    pub input: &'a Input,
    pub header: Value,
    /// The Unix time that its events count from.
    pub zero_ns: i128,
    pub cycles: Option<Cycles>,
}

impl<'a> Source<'a> {
    /// The sources, with cycle traces last, and the Unix time that the merged trace counts from,
    /// if any of them tells one.
    pub fn read_all(inputs: &'a [Input]) -> Result<(Vec<Self>, Option<i128>)> {
        let sources = inputs.iter().map(Self::read);
        let mut sources = sources.collect::<Result<Vec<_>>>()?;
        sources.sort_by_key(|source| source.cycles.is_some());

        let mut bases = Vec::new();
        let mut undated = Vec::new();
        for (index, source) in sources.iter_mut().enumerate() {
            if let Some(base_ns) = source.stated_base_ns() {
                source.zero_ns = base_ns.into();
                bases.push(source.zero_ns);
                continue;
            }
            // Before PyTorch stated a base, its events had Unix times.
            match source.first_ns()? {
                Some(first_ns @ LEAST_UNIX_NS..) => bases.push(first_ns.into()),
                Some(first_ns) => undated.push((index, first_ns)),
                None => {}
            }
        }
        align_undated(&mut sources, &undated)?;
        Ok((sources, bases.into_iter().min()))
    }

    fn read(input: &'a Input) -> Result<Self> {
        let header = Value::Object(trace::read_header(input)?);
        let cycles = match header[HEADER_KEY] {
            Value::Null => None,
            _ => Cycles::read(input)?,
        };
        Ok(Self {
            input,
            header,
            zero_ns: 0,
            cycles,
        })
    }

    fn stated_base_ns(&self) -> Option<u64> {
        if let Some(cycles) = &self.cycles {
            return cycles
                .header
                .base_ns()
                .filter(|_| !cycles.launches.is_empty());
        }
        let viztracers = &self.header["viztracer_metadata"]["baseTimeNanoseconds"];
        self.header["baseTimeNanoseconds"]
            .as_u64()
            .or(viztracers.as_u64())
    }

    /// The time of its earliest event. Among Unix times, a 0 stands for one that is unknown.
    fn first_ns(&self) -> Result<Option<i64>> {
        let mut first = None;
        trace::read_texts(self.input, |text| {
            let event = Fields::parse(text)?;
            if let Some(time) = event.time("ts").filter(|_| !event.is("ph", "M")) {
                let ranked = (time < LEAST_UNIX_NS, time);
                first = Some(ranked.min(first.unwrap_or(ranked)));
            }
            Ok(())
        })?;
        Ok(first.map(|(_, time)| time))
    }

    /// What tells its processes from those of the other files.
    pub fn label(&self) -> String {
        let rank = self.header["tokenspeed"]["rank"].as_u64();
        match rank.or(self.header["distributedInfo"]["rank"].as_u64()) {
            Some(rank) => format!("rank {rank}"),
            None => {
                let name = self.input.name().file_name().unwrap_or_default();
                name.to_string_lossy().into()
            }
        }
    }

    pub fn dropped_records(&self) -> u64 {
        let ours = self.header["tokenspeed"]["dropped_records"].as_u64();
        ours.or(self.header[HEADER_KEY]["droppedRecordCount"].as_u64())
            .unwrap_or(0)
    }
}

/// Moves the sources whose clock is unknown together, so that they start with the others. `undated`
/// has the index and first time of each.
fn align_undated(sources: &mut [Source<'_>], undated: &[(usize, i64)]) -> Result<()> {
    let Some(undated_first_ns) = undated.iter().map(|&(_, first_ns)| first_ns).min() else {
        return Ok(());
    };
    let mut starts = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        if undated.iter().all(|&(other, _)| other != index) {
            starts.extend(
                source
                    .first_ns()?
                    .map(|first_ns| source.zero_ns + i128::from(first_ns)),
            );
        }
    }
    let start_ns = starts.into_iter().min();
    for &(index, _) in undated {
        if sources.len() > 1 {
            let name = sources[index].input.name().display();
            let placed = match start_ns {
                Some(_) => "it is drawn from the start of the others",
                None => "its times stay as they are",
            };
            let cause = "has no baseTimeNanoseconds, so its place in time is unknown";
            terminal::remark("warning", format!("{name} {cause}; {placed}"));
        }
        sources[index].zero_ns =
            start_ns.map_or(0, |start_ns| start_ns - i128::from(undated_first_ns));
    }
    Ok(())
}
