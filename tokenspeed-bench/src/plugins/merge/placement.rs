//! Finding each launch of a cycle trace in the other traces.

use std::collections::HashMap;

use super::{event::Fields, source::Source};
use crate::{Result, files::trace, terminal};

/// The clocks of two traces of one run agree far better than this.
const MAX_DISTANCE_NS: i128 = 1_000_000;

/// Where a launch's lanes go.
#[derive(Clone)]
pub struct Place {
    /// The file with its launch, and the launch's process (as JSON) and lane there.
    pub file: usize,
    pub pid: String,
    pub tid: u64,
    /// What moves it inside that launch.
    pub shift_ns: i128,
}

/// A launch in another trace. Its times are nanoseconds on the cycle trace's axis.
struct Candidate {
    start: i128,
    end: i128,
    /// Of this one and all that start before it.
    latest_end: i128,
    place: Place,
}

/// By kernel, and whether it ran on a GPU.
type Candidates<'a> = HashMap<(&'a str, bool), Vec<Candidate>>;

/// By invocation id. It is empty unless `own` is a cycle trace, and some other source is none.
pub fn find(own: &Source<'_>, sources: &[Source<'_>]) -> Result<HashMap<u64, Place>> {
    let mut places = HashMap::new();
    let (Some(cycles), None) = (&own.cycles, &sources[0].cycles) else {
        return Ok(places);
    };
    let mut candidates = Candidates::new();
    for launch in &cycles.launches {
        candidates.insert((&launch.kernel, launch.on_gpu), Vec::new());
    }
    for (file, other) in sources.iter().enumerate() {
        if other.cycles.is_none() {
            collect(file, other, other.zero_ns - own.zero_ns, &mut candidates)?;
        }
    }
    for of_kernel in candidates.values_mut() {
        of_kernel.sort_by_key(|candidate| candidate.start);
        for index in 1..of_kernel.len() {
            of_kernel[index].latest_end = of_kernel[index].end.max(of_kernel[index - 1].latest_end);
        }
    }

    for launch in &cycles.launches {
        let [start, end] = <[f64; 2]>::from(launch.extent()).map(|us| (us * 1e3).round() as i128);
        let of_kernel = &candidates[&(&*launch.kernel, launch.on_gpu)];
        let (earlier, later) = around(of_kernel, start);
        if let Some(found) = nearest(earlier, later, start, end) {
            // The least move that puts it inside.
            let shift_ns = (found.end - end).min(0).max(found.start - start);
            let place = Place {
                shift_ns,
                ..found.place.clone()
            };
            places.insert(launch.id, place);
        }
    }
    let missing = cycles.launches.len() - places.len();
    if missing > 0 {
        terminal::remark(
            "warning",
            format_args!(
                "{missing} traced launch(es) are in no other trace, and keep lanes of their own"
            ),
        );
    }
    Ok(places)
}

/// `later_ns` is how much later the source's times count from.
fn collect(
    file: usize,
    source: &Source<'_>,
    later_ns: i128,
    all: &mut Candidates<'_>,
) -> Result<()> {
    let visit = |text: &str| {
        let event = Fields::parse(text)?;
        let (Some(start), Some(length)) = (event.time("ts"), event.time("dur")) else {
            return Ok(());
        };
        let args = event.args();
        let on_gpu = event.is("cat", "kernel") || event.is("cat", "Kernel");
        if !on_gpu && args.text("dtype").is_none() {
            return Ok(());
        }
        // The event is named for the kernel, or lies directly in its scope.
        let stack = args.get::<Vec<String>>("call_stack").unwrap_or_default();
        let name = event.get::<String>("name");
        let names = || stack.iter().rev().take(2).chain(&name);
        for (&(kernel, is_gpus), found) in all.iter_mut() {
            let scope_end = format!("[{kernel}]");
            if is_gpus == on_gpu && names().any(|name| name == kernel || name.ends_with(&scope_end))
            {
                let start = i128::from(start) + later_ns;
                let end = start + i128::from(length);
                let place = Place {
                    file,
                    pid: event.text("pid").unwrap_or_default().into(),
                    tid: event.get("tid").unwrap_or(0),
                    shift_ns: 0,
                };
                found.push(Candidate {
                    start,
                    end,
                    latest_end: end,
                    place,
                });
            }
        }
        Ok(())
    };
    trace::read_texts(source.input, visit).map(drop)
}

/// The candidates that start before `start` and the others, each with the nearest first.
fn around(
    sorted: &[Candidate],
    start: i128,
) -> (
    impl Iterator<Item = &Candidate>,
    impl Iterator<Item = &Candidate>,
) {
    let (earlier, later) = sorted.split_at(sorted.partition_point(|found| found.start < start));
    (earlier.iter().rev(), later.iter())
}

/// Of the candidates that nearly hold the launch, the one whose ends differ least from its own.
/// The search goes outwards until no other can be better.
fn nearest<'a>(
    earlier: impl Iterator<Item = &'a Candidate>,
    later: impl Iterator<Item = &'a Candidate>,
    start: i128,
    end: i128,
) -> Option<&'a Candidate> {
    let mut earlier = earlier
        .take_while(|found| end - found.latest_end < MAX_DISTANCE_NS)
        .fuse();
    let mut later = later
        .take_while(|found| found.start - start < MAX_DISTANCE_NS)
        .fuse();
    let mut best = None::<(i128, &Candidate)>;
    loop {
        let least = best.map_or(i128::MAX, |(distance, _)| distance);
        let may_be_better = |found: &&Candidate| (found.start - start).abs() < least;
        let next = [earlier.next(), later.next()].map(|found| found.filter(may_be_better));
        if next.iter().all(Option::is_none) {
            return best.map(|(_, found)| found);
        }
        for found in next.into_iter().flatten() {
            let distance = (found.start - start).abs().max((found.end - end).abs());
            if end - found.end < MAX_DISTANCE_NS && best.is_none_or(|(least, _)| distance < least) {
                best = Some((distance, found));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_launch_is_compared_with_its_neighbours_alone() {
        const PERIOD_NS: i128 = 20_000;
        const LAUNCHES: u64 = 40_000;
        let candidate = |launch: u64| {
            let start = PERIOD_NS * i128::from(launch);
            let end = start + PERIOD_NS / 2;
            let place = Place {
                file: 0,
                pid: String::new(),
                tid: launch,
                shift_ns: 0,
            };
            Candidate {
                start,
                end,
                latest_end: end,
                place,
            }
        };
        let candidates = Vec::from_iter((0..LAUNCHES).map(candidate));

        let looks = Cell::new(0);
        let look = |_: &&Candidate| looks.set(looks.get() + 1);
        for own in &candidates {
            let start = own.start - 3000;
            let (earlier, later) = around(&candidates, start);
            let found = nearest(earlier.inspect(look), later.inspect(look), start, own.end);
            assert_eq!(found.unwrap().place.tid, own.place.tid);
        }
        assert!(looks.get() <= 4 * LAUNCHES, "{} looks", looks.get());
    }
}
