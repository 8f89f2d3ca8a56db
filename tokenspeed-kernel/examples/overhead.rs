//! Measures what recording adds to a call, beside a bare call in the same run.
//!
//! `overhead host`, `overhead memory [CALLS]` or `overhead gpu`. Build it in release.

use std::{hint::black_box, path::Path, sync::Barrier, time::Instant};

use tokenspeed_kernel::{
    Backend, CaptureMode, DType, Data, Device, Mode, OutputFormat, ProfilingConfig, Result, ShapeCapture,
    cuda::{Function, Launch, Module, cupti::ActivityLog},
    kernel, profiling, registry, selection, shape,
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

const MODES: [&str; 6] = ["tree", "trace", "capture", "counts", "msgpack", "periodic"];

/// Records in `mode` until the result is dropped.
fn record(mode: &str, backend: Backend, folder: &Path) -> Result<Box<dyn std::any::Any>> {
    let config = ProfilingConfig::new(folder.join("profile")).backend(backend);
    let capture = |mode| Box::new(ShapeCapture::get().start_in_mode(folder.join("shapes.json"), mode));
    Ok(match mode {
        "tree" => Box::new(profiling(config)?),
        "trace" => Box::new(profiling(config.data(Data::Trace))?),
        "msgpack" => Box::new(profiling(config.output_format(OutputFormat::HatchetMsgpack))?),
        "periodic" => Box::new(profiling(config.data(Data::Trace).mode(Mode::PeriodicFlushing))?),
        "capture" => capture(CaptureMode::Calls),
        "counts" => capture(CaptureMode::Counts),
        "floor" => Box::new(ActivityLog::start()?),
        _ => Box::new(()),
    })
}

/// The median over the rounds, in nanoseconds per call. Short rounds keep most of them clear of a
/// shared host's pauses.
fn median_ns(rounds: usize, calls: usize, mut round: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        round();
        start.elapsed().as_secs_f64() * 1e9 / calls as f64
    };
    let mut times: Vec<_> = (0..rounds).map(time).collect();
    times.sort_by(f64::total_cmp);
    times[rounds / 2]
}

/// The slowest of `threads` threads that call at once.
fn per_call_ns(threads: usize, calls: usize, function: fn(usize, usize, usize) -> usize) -> f64 {
    let start = Barrier::new(threads);
    let work = || {
        start.wait();
        median_ns(201, calls, || (0..calls).for_each(|call| _ = function(black_box(1 + call % 8), 4096, 4096)))
    };
    std::thread::scope(|scope| {
        Vec::from_iter((0..threads).map(|_| scope.spawn(work)))
            .into_iter()
            .flat_map(|thread| thread.join())
            .fold(0.0, f64::max)
    })
}

fn host(folder: &Path) -> Result<()> {
    let bare_ns = per_call_ns(1, 500_000, bare);
    println!("bare     {bare_ns:6.2} ns\noff      {:+6.2} ns", per_call_ns(1, 500_000, annotated) - bare_ns);
    let (op, cpu) = (registry()?.op("gemm.mm")?, Device::cpu());
    let problems =
        (1..=8).map(|m| op.problem(DType::BF16, &shape!(M = m, N = 4096, K = 4096))).collect::<Result<Vec<_>>>()?;
    let choose = |call: usize| _ = black_box(selection::dispatch(op, &cpu, &problems[call % 8], |_, _| Ok(())));
    println!("select   {:6.1} ns", median_ns(201, 10_000, || (0..10_000).for_each(choose)));
    for mode in &MODES[..4] {
        let _recording = record(mode, Backend::Host, folder)?;
        let (alone, together) = (per_call_ns(1, 10_000, annotated), per_call_ns(2, 10_000, annotated));
        println!("{mode:8} {alone:6.1} ns alone, {together:6.1} ns on each of 2 threads ({:.2}x)", together / alone);
    }
    Ok(())
}

fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok());
    kib.unwrap_or(f64::NAN) / 1024.0
}

/// The calls that the files in `folder` hold: lines that give a count, or else one per call.
fn calls_in(folder: &Path) -> std::io::Result<u64> {
    use std::io::BufRead;
    let mut calls = 0;
    for path in folder.read_dir()?.flatten().map(|entry| entry.path()) {
        let file = std::io::BufReader::new(std::fs::File::open(&path)?);
        if path.extension().is_some_and(|extension| extension == "hatchet_msgpack") {
            let tree: serde_json::Value = rmp_serde::from_read(file).map_err(std::io::Error::other)?;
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
                listed += u64::from(line.contains("\"timestamp_ns\"") || line.contains("\"scope_id\""));
            }
            calls += if counted > 0 { counted } else { listed };
        }
        std::fs::remove_file(path)?;
    }
    Ok(calls)
}

/// Every call has a shape of its own, except for counts, whose memory grows with each distinct call.
fn memory(folder: &Path, calls: usize) -> Result<()> {
    let before = peak_mib();
    for mode in MODES {
        let recording = record(mode, Backend::Host, folder)?;
        (0..calls).for_each(|call| _ = annotated(if mode == "counts" { call % 10_000 } else { call }, 4096, 4096));
        drop(recording);
        let (grown, found) =
            (peak_mib() - before, calls_in(folder).map_err(|error| tokenspeed_kernel::Error::io(folder, error))?);
        println!("{mode:8} {found} of {calls} calls in the output, peak memory {grown:+.1} MiB");
    }
    Ok(())
}

fn gpu(folder: &Path) -> Result<()> {
    const LAUNCHES: usize = 20_000;
    static EMPTY: Module =
        Module::new(".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }");
    let device = Device::cuda(0)?;
    let function = EMPTY.function(device.stream()?, "empty")?;
    let measure = |mode| -> Result<f64> {
        let (_recording, mut outcome) = (record(mode, Backend::Cupti, folder)?, Ok(()));
        let round = || {
            let launched = (0..LAUNCHES).try_for_each(|call| launch(&device, function, 1 + call % 8, 4096, 4096));
            outcome = std::mem::replace(&mut outcome, Ok(())).and(launched).and(device.synchronize());
        };
        let time = median_ns(7, LAUNCHES, round) / 1e3;
        outcome.map(|()| time)
    };
    let bare_us = measure("off")?;
    println!("{}\nbare     {bare_us:5.2} us per launch", device.info().name);
    ["floor", "tree", "trace"]
        .into_iter()
        .try_for_each(|mode| measure(mode).map(|time| println!("{mode:8} {:+5.2} us", time - bare_us)))
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir().map_err(|error| tokenspeed_kernel::Error::io(std::env::temp_dir(), error))?;
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.first().map(String::as_str) {
        Some("memory") => memory(folder.path(), args.get(1).and_then(|calls| calls.parse().ok()).unwrap_or(10_000_000)),
        Some("gpu") => gpu(folder.path()),
        _ => host(folder.path()),
    }
}
