//! Annotated servers with no profiling code of their own. The argument picks how one treats signals.
//!
//! Each prints `ready` once it has made its calls, and `shutdown` if it hears of a signal itself.

use std::{
    ffi::c_int,
    io::Read,
    os::fd::FromRawFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use tokenspeed_kernel::{
    DType, Device, FutureScope, Result, Tensor, current_scope, kernel,
    ops::gemm::{Mm, mm},
    scope, stop_profiling,
};
use tokio::signal::unix::{SignalKind, signal};

const REQUESTS: usize = 24;
const STEPS: usize = 5;
/// The exit status of a server that has shut down by itself.
const SHUT_DOWN: i32 = 7;

#[kernel(family = "server", mode = "step", dtype = DType::F32)]
fn step(_request: usize) {}

#[kernel(family = "server", mode = "sample", dtype = DType::F32)]
async fn sample(request: usize) {
    tokio::task::yield_now().await;
    step(request);
}

fn three_calls() {
    for _ in 0..3 {
        step(0);
    }
}

fn shut_down() -> ! {
    println!("shutdown");
    // A library that still meant to end the process would do so by now.
    thread::sleep(Duration::from_millis(700));
    step(1);
    std::process::exit(SHUT_DOWN)
}

/// A product with `rows` rows, by which a test tells whose it is.
fn multiply(device: &Device, rows: usize, width: usize) -> Result<()> {
    let matrix = |rows| Tensor::zeros(device, DType::BF16, &[rows, width]);
    let a = matrix(rows)?;
    let b = matrix(width)?;
    let mut out = matrix(rows)?;
    mm(device, Mm::new(a.view(), b.view(), out.view_mut())?)
}

/// Each step calls `step` four times, in each way that a request can hand work on.
async fn handle(request: usize, device: Device) {
    for _ in 0..STEPS {
        step(request);
        tokio::time::sleep(Duration::from_millis(1)).await;
        sample(request).await;

        let spawned = tokio::spawn(async move { step(request) }.in_current_scope());
        spawned.await.unwrap();

        let outer = current_scope();
        let blocking = tokio::task::spawn_blocking(move || outer.run(|| step(request)));
        blocking.await.unwrap();

        multiply(&device, request, 64).unwrap();
    }
}

async fn serve(has_own_handler: bool) -> Result<()> {
    let device = Device::auto()?;
    let mut requests = Vec::new();
    for request in 1..=REQUESTS {
        let work = handle(request, device.clone()).in_scope(format!("request {request}"));
        requests.push(tokio::spawn(work));
    }
    for request in requests {
        request.await.unwrap();
    }
    tokio::spawn(std::future::pending::<()>().in_scope("unanswered"));
    tokio::time::sleep(Duration::from_millis(50)).await;

    let terminate = has_own_handler.then(|| signal(SignalKind::terminate()).unwrap());
    println!("ready");
    match terminate {
        Some(mut terminate) => terminate.recv().await,
        None => std::future::pending().await,
    };
    shut_down()
}

fn run_tokio(has_own_handler: bool) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(4).enable_all().build().unwrap();
    runtime.block_on(serve(has_own_handler))
}

static IS_SIGNALLED: AtomicBool = AtomicBool::new(false);

fn set_own_handler() {
    extern "C" fn on_signal(_: c_int) {
        IS_SIGNALLED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGTERM, on_signal as *const () as _) };
}

fn wait_for_own_handler() {
    println!("ready");
    while !IS_SIGNALLED.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(10));
    }
    shut_down()
}

fn read_signalfd() {
    // SAFETY: the set is plain data, and the new descriptor has no other owner.
    let mut signals = unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGTERM);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        std::fs::File::from_raw_fd(libc::signalfd(-1, &set, 0))
    };
    println!("ready");
    // Any thread that can take the signal gets it first.
    thread::sleep(Duration::from_millis(300));
    let mut description = [0; size_of::<libc::signalfd_siginfo>()];
    signals.read_exact(&mut description).unwrap();
    shut_down()
}

/// Ends with status 0 if it sees any signal.
fn pause() {
    println!("ready");
    // SAFETY: no preconditions.
    unsafe { libc::pause() };
    println!("interrupted");
}

/// Signals come in the middle of recording a call.
fn stay_busy() {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let work = || {
        loop {
            let _request = scope("request");
            step(0);
            if CALLS.fetch_add(1, Ordering::Relaxed) == 1000 {
                println!("ready");
            }
            std::hint::black_box(vec![0u8; 5000]);
        }
    };
    thread::spawn(work);
    work()
}

/// As many C programs do, though `exit` is not safe in a handler.
fn exit_in_handler() {
    extern "C" fn on_signal(_: c_int) {
        // SAFETY: the loop below takes no lock of its own.
        unsafe { libc::exit(SHUT_DOWN) }
    }
    // SAFETY: as above.
    unsafe { libc::signal(libc::SIGTERM, on_signal as *const () as _) };
    println!("ready");
    loop {
        step(0);
    }
}

/// Keeps the GPU's queue full of slow kernels, and prints how many have run.
fn keep_multiplying() -> Result<()> {
    const WIDTH: usize = 16384;
    let device = Device::cuda(0)?;
    let a = Tensor::zeros(&device, DType::BF16, &[WIDTH, WIDTH])?;
    let mut out = Tensor::zeros(&device, DType::BF16, &[WIDTH, WIDTH])?;
    let start = Instant::now();
    for round in 1.. {
        for _ in 0..20 {
            mm(&device, Mm::new(a.view(), a.view(), out.view_mut())?)?;
        }
        if round == 1 {
            println!("ready");
        }
        device.synchronize()?;
        println!("{} {}", 20 * round, start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// A child that inherits the handler, and records nothing.
fn signal_a_child() {
    let mut status = 0;
    // SAFETY: the child only waits, and the parent waits for it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(20);
            libc::_exit(0);
        }
        libc::kill(child, libc::SIGTERM);
        libc::wait(&mut status);
    }
    println!("{status}");
}

fn print_whether_handled() {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    let handler = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    println!("{}", handler != libc::SIG_DFL);
}

fn main() -> Result<()> {
    let kind = std::env::args().nth(1).unwrap_or_default();
    match kind.as_str() {
        "tokio" => return run_tokio(false),
        "tokio-with-handler" => return run_tokio(true),
        "slow-kernels" => return keep_multiplying(),
        "handler-before" => set_own_handler(),
        _ => {}
    }
    three_calls();
    match kind.as_str() {
        "handler-before" => wait_for_own_handler(),
        "handler-after" => {
            set_own_handler();
            wait_for_own_handler();
        }
        "signalfd" => read_signalfd(),
        "exit-in-handler" => exit_in_handler(),
        "busy" => stay_busy(),
        "sleep" => {
            println!("ready");
            thread::sleep(Duration::MAX);
        }
        "child" => signal_a_child(),
        "stop" => {
            print_whether_handled();
            stop_profiling()?;
            print_whether_handled();
        }
        "gpu" => {
            multiply(&Device::cuda(0)?, 8, 64)?;
            pause();
        }
        _ => pause(),
    }
    Ok(())
}
