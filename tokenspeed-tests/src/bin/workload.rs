//! An annotated program with no profiling code of its own. Its argument picks how it lives and dies.

use std::{path::Path, sync::mpsc, thread, time::Duration};

use tokenspeed_kernel::{
    DType, Device, FutureScope, Graph, Mode, NvtxRange, ProfilingConfig, ProfilingState, Result,
    Tensor, bootstrap_profiling_from_env,
    cuda::{Library, source},
    kernel,
    megakernel::{Lanes, mega_kernel_profile, prepare_call, schedule},
    nvtx_range,
    ops::gemm::Mm,
    profiling, registry, scope, scope_with_metrics, set_nvtx_enabled, stop_profiling,
};

#[kernel(family = "norm", mode = "rms", dtype = DType::F32)]
fn rms(rows: usize, step: u64) {
    std::hint::black_box((rows, step));
}

#[kernel(family = "sampling", mode = "exit")]
fn exit_inside() {
    std::process::exit(3);
}

#[kernel(family = "gemm", mode = "hip")]
fn hip_launch(launch: unsafe extern "C" fn(u64), ns: u64) {
    // SAFETY: the stand-in library's function takes any duration.
    unsafe { launch(ns) }
}

#[nvtx_range("forward", color = "green", category = "model")]
fn forward(work: impl FnOnce()) {
    work();
}

fn three_calls() {
    [1, 2, 1].into_iter().for_each(|rows| rms(rows, 0));
}

/// A small GEMM to call again and again.
fn gemm(device: &Device) -> Result<impl FnMut() -> Result<()>> {
    gemm_of(device, DType::BF16, 8, 64)
}

fn gemm_of(
    device: &Device,
    dtype: DType,
    m: usize,
    width: usize,
) -> Result<impl FnMut() -> Result<()>> {
    let matrix = |rows| Tensor::zeros(device, dtype, &[rows, width]);
    let (a, b, mut out) = (matrix(m)?, matrix(width)?, matrix(m)?);
    let mm = registry()?.kernel(if device.id().is_cuda() {
        "mma_mm"
    } else {
        "cpu_packed_mm"
    })?;
    Ok(move || mm.run(device, Mm::new(a.view(), b.view(), out.view_mut())?))
}

fn layers() -> Result<()> {
    let device = Device::auto()?;
    let mut multiply = gemm(&device)?;
    for _ in 0..2 {
        let _layer = scope_with_metrics("layer", &[("tokens", 8.0)]);
        rms(8, 0);
        multiply()?;
    }
    Ok(())
}

fn graph() -> Result<()> {
    let device = Device::cuda(0)?;
    let (mut multiply, capturing) = (gemm(&device)?, scope("captured"));
    // SAFETY: `multiply` owns the matrices, and outlives the graph.
    let graph = unsafe { Graph::capture(&device, || (0..3).try_for_each(|_| multiply())) }?;
    drop(capturing);
    (0..100).try_for_each(|_| graph.replay())
}

/// Each profile samples a kernel that was first used just before it.
fn sample_twice() -> Result<()> {
    let device = Device::cuda(0)?;
    for dtype in [DType::BF16, DType::F16] {
        let mut multiply = gemm_of(&device, dtype, 2048, 2048)?;
        multiply()?;
        let _profile = profiling(ProfilingConfig::new(dtype.name()).mode(Mode::PcSampling))?;
        (0..3).try_for_each(|_| multiply())?;
    }
    Ok(())
}

/// Prints a file's machine code. The arguments after its path are `-IFOLDER` and `-DNAME=VALUE`.
fn compile(path: &Path) -> Result<()> {
    let mut options = source::Options::default();
    for argument in std::env::args().skip(3) {
        if let Some(folder) = argument.strip_prefix("-I") {
            options.include_paths.push(folder.into());
        } else if let Some((name, value)) = argument.trim_start_matches("-D").split_once('=') {
            options.defines.insert(name.into(), value.into());
        }
    }
    let code = source::compile_cached_with(path, &source::read(path)?, 90, &options)?;
    println!("{code:?}");
    Ok(())
}

/// Prints the bytes in use after 1,000 and after 10,000 steps.
fn windows() -> Result<()> {
    let (device, lanes) = (Device::auto()?, Lanes::new("toy", &["step"], 4, 100));
    let mut profiler = mega_kernel_profile()
        .schedule(schedule(1, 1, 3, 0, 0)?)
        .start()?;
    while profiler.step_num() <= 10_000 {
        let mut call = prepare_call(&device, &lanes, "forward");
        call.tracers()
            .iter_mut()
            .for_each(|tracer| (0..20).for_each(|task| tracer.begin(0, 0, task)));
        call.complete();
        if [1000, 10_000].contains(&profiler.step_num()) {
            // SAFETY: it only reads the allocator's counters.
            let counters = unsafe { libc::mallinfo2() };
            println!("{}", counters.uordblks + counters.hblkhd);
        }
        profiler.step()?;
    }
    profiler.finish().map(drop)
}

fn bootstrap_twice() -> Result<()> {
    bootstrap_profiling_from_env();
    println!("active: {}", ProfilingState::get().active());
    stop_profiling()?;
    bootstrap_profiling_from_env();
    println!("active: {}", ProfilingState::get().active());
    Ok(())
}

fn fork(calls_first: bool) {
    if calls_first {
        three_calls();
    }
    // SAFETY: the child only records and exits, and the parent waits for it.
    unsafe {
        if libc::fork() == 0 {
            rms(99, 0);
            std::process::exit(0);
        }
        libc::wait(std::ptr::null_mut());
    }
    rms(7, 0);
}

/// Both processes multiply on all cores. Prints the child's wait status.
fn fork_between_gemms() -> Result<()> {
    let device = Device::cpu();
    let (mut multiply, tensor) = (
        gemm_of(&device, DType::F32, 256, 256)?,
        Tensor::zeros(&device, DType::F32, &[4096])?,
    );
    multiply()?;
    for work in [&mut multiply as &mut dyn FnMut() -> Result<()>, &mut || {
        tensor.to_f32().map(drop)
    }] {
        let mut status = -1;
        // SAFETY: the child only computes and exits, by an alarm if it hangs, and the parent waits for it.
        unsafe {
            if libc::fork() == 0 {
                libc::alarm(20);
                std::process::exit(work().is_err().into());
            }
            libc::wait(&mut status);
        }
        println!("{status}");
    }
    Ok(())
}

fn ranges() {
    forward(three_calls);
    drop(NvtxRange::new("odd").color("mauve").enter());
    forward(|| set_nvtx_enabled(false));
    let unseen = nvtx_range("opened while off");
    set_nvtx_enabled(true);
    drop(unseen);
    let _ = std::panic::catch_unwind(|| forward(|| panic!("on purpose")));
}

#[nvtx_range(color = "red")]
async fn wait() {
    tokio::task::yield_now().await;
}

fn async_range() {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(wait().in_scope("request"));
}

/// As two requests do that hold their guards across an `await`.
fn cross_guards() {
    for _ in 0..3 {
        let first = scope("first");
        let _second = scope("second");
        drop(first);
    }
}

fn main() -> Result<()> {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "layers" => layers()?,
        "graph" => graph()?,
        "samples" => sample_twice()?,
        "windows" => windows()?,
        "compile" => compile(std::env::args().nth(2).unwrap_or_default().as_ref())?,
        "bootstrap" => bootstrap_twice()?,
        "ranges" => ranges(),
        "async-range" => async_range(),
        "crossed" => cross_guards(),
        "fork" => fork(true),
        "fork-gemm" => fork_between_gemms()?,
        "fork-first" => fork(false),
        "exit" => {
            three_calls();
            exit_inside();
        }
        "panic" => {
            let _open = scope("doomed");
            three_calls();
            panic!("on purpose");
        }
        "threads" => {
            let (done, all_done) = mpsc::channel();
            for done in vec![done; 4] {
                thread::spawn(move || {
                    three_calls();
                    let _ = done.send(());
                    loop {
                        drop(scope("still running"));
                    }
                });
            }
            all_done.iter().take(4).count();
        }
        "hang" => {
            three_calls();
            thread::sleep(Duration::from_secs(600));
        }
        "hip" => {
            let library = Library::open(
                std::env::var("TOKENSPEED_KERNEL_ROCTRACER_PATH")
                    .unwrap_or_default()
                    .as_ref(),
            )?;
            // SAFETY: the stand-in library declares it so.
            let launch = unsafe { library.function("stand_in_launch") }?;
            [1000, 1000, 0]
                .into_iter()
                .for_each(|ns| hip_launch(launch, ns));
        }
        _ => three_calls(),
    }
    Ok(())
}
