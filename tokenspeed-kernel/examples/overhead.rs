//! Measures what recording adds to a call, beside a bare call in the same run.
//!
//! `overhead host`, `overhead memory [CALLS]` or `overhead gpu`. Build it in release.

use std::{hint::black_box, path::Path, sync::Barrier, time::Instant};

use tokenspeed_kernel::{
    Backend, CaptureMode, DType, Data, Device, Mode, OutputFormat, ProfilingConfig, Result,
    ShapeCapture, View, ViewMut,
    cuda::{Function, Launch, Module, cupti::ActivityLog},
    kernel,
    ops::gemm::{Mm, mm},
    profiling, registry, scope, selection, shape,
};

#[inline(never)]
fn bare(m: usize, n: usize, k: usize) -> usize {
    black_box(m ^ n ^ k)
}

#[kernel(family = "gemm", mode = "mm", dtype = DType::BF16)]
#[inline(never)]
fn annotated(m: usize, n: usize, k: usize) -> usize {
    black_box(m ^ n ^ k)
}

#[kernel(family = "gemm", mode = "mm", dtype = DType::BF16)]
fn launch(device: &Device, function: Function, _m: usize, _n: usize, _k: usize) -> Result<()> {
    // SAFETY: the kernel is empty.
    unsafe { function.launch(device.stream()?, Launch::new(1, 1), &[]) }
}

#[kernel(
    family = "gemm",
    mode = "mm",
    device = "cpu",
    dtypes(fp32),
    priority = 19
)]
fn empty_mm(_: &Device, _: Mm<'_>) -> Result<()> {
    Ok(())
}

const MODES: [&str; 6] = ["tree", "trace", "capture", "counts", "msgpack", "periodic"];

/// Records in `mode` until the result is dropped.
fn record(mode: &str, backend: Backend, folder: &Path) -> Result<Box<dyn std::any::Any>> {
    let config = ProfilingConfig::new(folder.join("profile")).backend(backend);
    let capture =
        |mode| Box::new(ShapeCapture::get().start_in_mode(folder.join("shapes.json"), mode));
    Ok(match mode {
        "tree" => Box::new(profiling(config)?),
        "trace" => Box::new(profiling(config.data(Data::Trace))?),
        "msgpack" => Box::new(profiling(
            config.output_format(OutputFormat::HatchetMsgpack),
        )?),
        "periodic" => Box::new(profiling(
            config.data(Data::Trace).mode(Mode::PeriodicFlushing),
        )?),
        "capture" => capture(CaptureMode::Calls),
        "counts" => capture(CaptureMode::Counts),
        "detach" => Box::new(profiling(config.detach(true))?),
        "floor" => Box::new(ActivityLog::start()?),
        _ => Box::new(()),
    })
}

/// Short rounds keep most of them clear of a shared host's pauses.
const ROUNDS: usize = 201;

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn ns_per_call(calls: usize, round: impl FnOnce()) -> f64 {
    let start = Instant::now();
    round();
    start.elapsed().as_secs_f64() * 1e9 / calls as f64
}

fn time_calls(calls: usize, function: fn(usize, usize, usize) -> usize) -> f64 {
    let function = black_box(function);
    ns_per_call(calls, || {
        (0..calls).for_each(|call| _ = function(black_box(1 + call % 8), 4096, 4096))
    })
}

/// For each of two threads: its median time alone, that while both call, their ratio, and the ratio of bare
/// calls, which shows whether the cores share hardware. The rounds take turns, because a shared host changes
/// each core's speed from one second to the next.
fn alone_and_together() -> Vec<[f64; 4]> {
    let turn = Barrier::new(2);
    let work = |thread: usize| {
        let time_if = |takes_part: bool| {
            turn.wait();
            takes_part.then(|| [time_calls(5_000, annotated), time_calls(100_000, bare)])
        };
        let round = |_| {
            let (alone, together) = (
                time_if(thread == 0).or(time_if(thread == 1))?,
                time_if(true)?,
            );
            Some([
                alone[0],
                together[0],
                together[0] / alone[0],
                together[1] / alone[1],
            ])
        };
        let rounds = Vec::from_iter((0..ROUNDS).filter_map(round));
        std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure])))
    };
    std::thread::scope(|scope| {
        [0, 1]
            .map(|thread| scope.spawn(move || work(thread)))
            .into_iter()
            .flat_map(|thread| thread.join())
            .collect()
    })
}

/// A whole call of `mm` with an empty kernel, and what a capture adds, which holds it until it has not declined.
fn through_selection(folder: &Path) -> Result<[f64; 2]> {
    let (cpu, one, mut out) = (Device::cpu(), [1.0f32], [0.0f32]);
    let mut call = || {
        let (a, b) = (
            View::from_slice(&one, &[1, 1])?,
            View::from_slice(&one, &[1, 1])?,
        );
        mm(
            &cpu,
            Mm::new(a, b, ViewMut::from_slice(&mut out, &[1, 1])?)?,
        )
    };
    let mut time = |mode| {
        let _recording = record(mode, Backend::Host, folder)?;
        call().map(|()| ns_per_call(5_000, || (0..5_000).for_each(|_| _ = black_box(call()))))
    };
    let rounds = (0..ROUNDS)
        .map(|_| Ok([time("off")?, time("capture")?]))
        .collect::<Result<Vec<_>>>()?;
    Ok([
        median(rounds.iter().map(|[off, _]| *off)),
        median(rounds.iter().map(|[off, on]| on - off)),
    ])
}

fn host(folder: &Path) -> Result<()> {
    let off = Vec::from_iter(
        (0..ROUNDS).map(|_| [bare, annotated].map(|function| time_calls(500_000, function))),
    );
    println!(
        "bare     {:6.2} ns",
        median(off.iter().map(|[bare, _]| *bare))
    );
    println!(
        "off      {:+6.2} ns",
        median(off.iter().map(|[bare, annotated]| annotated - bare))
    );
    let (op, cpu) = (registry()?.op("gemm.mm")?, Device::cpu());
    let problems = (1..=8)
        .map(|m| op.problem(DType::BF16, &shape!(M = m, N = 4096, K = 4096)))
        .collect::<Result<Vec<_>>>()?;
    let choose = |call: usize| {
        _ = black_box(selection::dispatch(
            op,
            &cpu,
            &problems[call % 8],
            |_, _| Ok(()),
        ))
    };
    println!(
        "select   {:6.1} ns",
        median((0..ROUNDS).map(|_| ns_per_call(10_000, || (0..10_000).for_each(choose))))
    );
    let [whole, captured] = through_selection(folder)?;
    println!("mm       {whole:6.1} ns, {captured:+.1} ns captured");
    for mode in &MODES[..4] {
        let (_recording, threads) = (record(mode, Backend::Host, folder)?, alone_and_together());
        let [alone, together, ratio, of_bare] =
            [0, 1, 2, 3].map(|figure| threads[0][figure].max(threads[1][figure]));
        println!(
            "{mode:8} {alone:6.1} ns alone, {together:6.1} ns on each of 2 threads ({ratio:.2}x, bare {of_bare:.2}x)"
        );
    }
    Ok(())
}

fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .trim_end_matches("kB")
            .trim()
            .parse::<f64>()
            .ok()
    });
    kib.unwrap_or(f64::NAN) / 1024.0
}

/// The calls that the files in `folder` hold: lines that give a count, or else one per call.
fn calls_in(folder: &Path) -> std::io::Result<u64> {
    use std::io::BufRead;
    let mut calls = 0;
    for path in folder.read_dir()?.flatten().map(|entry| entry.path()) {
        let file = std::io::BufReader::new(std::fs::File::open(&path)?);
        if path
            .extension()
            .is_some_and(|extension| extension == "hatchet_msgpack")
        {
            let tree: serde_json::Value =
                rmp_serde::from_read(file).map_err(std::io::Error::other)?;
            calls += tree[0]["children"][0]["children"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|shape| shape["metrics"]["count"].as_u64())
                .sum::<u64>();
        } else {
            let (mut counted, mut listed) = (0, 0);
            for line in file.lines() {
                let line = line?;
                counted += line
                    .trim()
                    .strip_prefix("\"count\": ")
                    .and_then(|count| count.trim_end_matches(',').parse().ok())
                    .unwrap_or(0);
                listed +=
                    u64::from(line.contains("\"timestamp_ns\"") || line.contains("\"scope_id\""));
            }
            calls += if counted > 0 { counted } else { listed };
        }
        std::fs::remove_file(path)?;
    }
    Ok(calls)
}

/// Every call has a shape of its own, except for counts, whose memory grows with each distinct call.
fn memory(folder: &Path, calls: usize) -> Result<()> {
    const NAMES: usize = 200_000;
    let before = peak_mib();
    for mode in MODES {
        let recording = record(mode, Backend::Host, folder)?;
        (0..calls).for_each(|call| {
            _ = annotated(
                if mode == "counts" {
                    call % 10_000
                } else {
                    call
                },
                4096,
                4096,
            )
        });
        drop(recording);
        let (grown, found) = (
            peak_mib() - before,
            calls_in(folder).map_err(|error| tokenspeed_kernel::Error::io(folder, error))?,
        );
        println!("{mode:8} {found} of {calls} calls in the output, peak memory {grown:+.1} MiB");
    }

    let recording = record("tree", Backend::Host, folder)?;
    for name in 0..NAMES {
        drop(scope(&format!("request {name}")));
    }
    drop(recording);
    let grown = peak_mib() - before;
    println!("names    {NAMES} distinct scopes, peak memory {grown:+.1} MiB");
    Ok(())
}

fn gpu(folder: &Path) -> Result<()> {
    const LAUNCHES: usize = 20_000;
    static EMPTY: Module = Module::new(
        ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }",
    );
    let device = Device::cuda(0)?;
    let function = EMPTY.function(device.stream()?, "empty")?;
    let measure = |mode| -> Result<f64> {
        let (_recording, mut outcome) = (record(mode, Backend::Cupti, folder)?, Ok(()));
        let mut round = || {
            let launched = (0..LAUNCHES)
                .try_for_each(|call| launch(&device, function, 1 + call % 8, 4096, 4096));
            outcome = std::mem::replace(&mut outcome, Ok(()))
                .and(launched)
                .and(device.synchronize());
        };
        let time = median((0..7).map(|_| ns_per_call(LAUNCHES, &mut round))) / 1e3;
        outcome.map(|()| time)
    };
    let bare_us = measure("off")?;
    println!(
        "{}\nbare     {bare_us:5.2} us per launch",
        device.info().name
    );
    for mode in ["floor", "tree", "trace"] {
        println!("{mode:8} {:+5.2} us", measure(mode)? - bare_us);
    }
    println!("stopped  {:+5.2} us", measure("off")? - bare_us);
    measure("detach")?;
    println!("detached {:+5.2} us", measure("off")? - bare_us);
    Ok(())
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()
        .map_err(|error| tokenspeed_kernel::Error::io(std::env::temp_dir(), error))?;
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.first().map(String::as_str) {
        Some("memory") => memory(
            folder.path(),
            args.get(1)
                .and_then(|calls| calls.parse().ok())
                .unwrap_or(10_000_000),
        ),
        Some("gpu") => gpu(folder.path()),
        _ => host(folder.path()),
    }
}
