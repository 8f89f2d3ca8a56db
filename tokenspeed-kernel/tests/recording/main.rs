//! Profiling and capture through the API.

mod bounds;
mod futures;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use serde_json::{Value, json};
use tokenspeed_kernel::{
    Backend, CaptureMode, DType, Data, Device, Error, Mode, ProfilingConfig, ProfilingState,
    ShapeCapture, Tensor, bootstrap_profiling_from_env, flush_profile, kernel, ops::gemm::Mm,
    profiling, registry, scope, scope_with_metrics, shape, shape_capture, start_profiling,
    start_shape_capture, stop_profiling, stop_shape_capture, write_unsaved_profiles,
};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[kernel(family = "test", mode = "call", dtype = DType::F16)]
fn call(_n: i64) {}

#[kernel(family = "test", mode = "recurse", shape())]
fn recurse(depth: u32) {
    if depth > 1 {
        recurse(depth - 1);
    }
}

/// A folder, and the process's recording state to oneself.
struct Turn(
    tempfile::TempDir,
    #[allow(dead_code)] MutexGuard<'static, ()>,
);

impl Turn {
    fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self(
            tempfile::tempdir().unwrap(),
            TURN.lock().unwrap_or_else(PoisonError::into_inner),
        )
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn config(&self) -> ProfilingConfig {
        ProfilingConfig::new(self.path("p")).backend(Backend::Host)
    }

    fn profile(&self, data: Data, work: impl FnOnce()) -> Value {
        let guard = profiling(self.config().data(data)).unwrap();
        work();
        read(&guard.finish().unwrap().unwrap())
    }
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn total(frame: &Value, metric: &str) -> u64 {
    frame["metrics"][metric].as_u64().unwrap_or(0)
        + list(&frame["children"])
            .iter()
            .map(|child| total(child, metric))
            .sum::<u64>()
}

#[test]
fn a_call_allocates_nothing_off_or_once_its_shape_is_known() {
    let turn = Turn::take();
    let allocations = || {
        call(1);
        let before = ALLOCATIONS.get();
        (0..1000).for_each(|_| call(1));
        ALLOCATIONS.get() - before
    };
    assert_eq!(allocations(), 0);
    turn.profile(Data::Tree, || assert_eq!(allocations(), 0));
}

#[test]
fn three_rounds_each_have_exact_counts() {
    let turn = Turn::take();
    for round in 1..=3 {
        let tree = turn.profile(Data::Tree, || (0..round).for_each(|_| call(0)));
        assert_eq!(total(&tree[0], "count"), round);
        call(0);
    }
}

#[test]
fn an_inner_guard_leaves_the_outer_profile_and_capture_running() {
    let turn = Turn::take();
    let tree = turn.profile(Data::Tree, || {
        let _capture = shape_capture(turn.path("outer.json"));
        drop((
            profiling(ProfilingConfig::new(turn.path("inner"))).unwrap(),
            shape_capture(turn.path("inner.json")),
        ));
        bootstrap_profiling_from_env();
        assert!(ProfilingState::get().active() && ShapeCapture::get().enabled());
        call(0);
    });
    assert_eq!(
        (
            total(&tree[0], "count"),
            list(&read(&turn.path("outer.json"))).len()
        ),
        (1, 1)
    );
    assert_eq!(turn.0.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_missing_backend_is_an_error_and_leaves_profiling_off() {
    let turn = Turn::take();
    let refusal = start_profiling(turn.config().mode(Mode::PcSampling)).unwrap_err();
    assert!(matches!(refusal, Error::Unavailable(_)) && !ProfilingState::get().active());
    if !Path::new("/opt/rocm").exists() {
        assert!(
            start_profiling(turn.config().backend(Backend::Roctracer))
                .unwrap_err()
                .to_string()
                .contains("roctracer was not found")
        );
    }
}

#[test]
fn a_failed_write_keeps_the_data_and_profiling_can_start_again() {
    let turn = Turn::take();
    start_profiling(ProfilingConfig::new("/proc/nowhere/p").backend(Backend::Host)).unwrap();
    let capture = shape_capture(turn.path("unused.json"));
    (0..5).for_each(call);
    assert!(
        stop_profiling()
            .unwrap_err()
            .to_string()
            .contains("/proc/nowhere/p.hatchet")
            && stop_shape_capture("/dev/full").is_err()
    );
    assert_eq!(total(&turn.profile(Data::Tree, || call(0))[0], "count"), 1);

    assert!(write_unsaved_profiles(None).is_err());
    assert_eq!(
        write_unsaved_profiles(Some(&turn.path("retry"))).unwrap(),
        [turn.path("retry.hatchet")]
    );
    stop_shape_capture(turn.path("retry.json")).unwrap();
    drop(capture);
    assert_eq!(
        (
            total(&read(&turn.path("retry.hatchet"))[0], "count"),
            list(&read(&turn.path("retry.json"))).len()
        ),
        (5, 5)
    );
}

#[test]
fn a_capture_that_failed_stays_apart_from_other_files_and_goes_on_in_its_own() {
    let turn = Turn::take();
    let (blocked, other) = (turn.path("blocked.json"), turn.path("other.json"));
    let capture = |path, mode, calls| {
        let guard = ShapeCapture::get().start_in_mode(path, mode);
        (0..calls).for_each(|_| call(1));
        guard.finish()
    };
    std::fs::create_dir(&blocked).unwrap();
    assert!(capture(&blocked, CaptureMode::Calls, 2).is_err());
    capture(&other, CaptureMode::Counts, 5).unwrap();
    assert_eq!(
        Vec::from_iter(list(&read(&other)).iter().map(|record| &record["count"])),
        [5]
    );

    std::fs::remove_dir(&blocked).unwrap();
    capture(&blocked, CaptureMode::Calls, 1).unwrap();
    stop_shape_capture(turn.path("rest.json")).unwrap();
    assert!(list(&read(&blocked)).len() == 3 && !turn.path("rest.json").exists());
}

#[test]
fn arguments_and_metrics_of_one_name_lose_no_value() {
    #[allow(clippy::duplicate_underscore_argument)]
    #[kernel(family = "test", mode = "namesakes")]
    fn namesakes(n: i64, _n: i64, _k: i64) {
        std::hint::black_box(n);
    }
    let turn = Turn::take();
    let work = || {
        let _step = scope_with_metrics("step", &[("x", 1.0), ("x", 2.0)]);
        namesakes(1, 2, 3);
    };
    assert_eq!(total(&turn.profile(Data::Tree, work)[0], "x"), 3);
    let trace = turn.profile(Data::Trace, work);
    let args = |key| {
        list(&trace["traceEvents"])
            .iter()
            .find_map(|event| event["args"].get(key))
    };
    assert_eq!(
        [args("metrics"), args("shape")],
        [
            Some(&json!({"x": 3})),
            Some(&json!({"n": 1, "_n": 2, "k": 3}))
        ]
    );
}

#[test]
fn shapes_beyond_the_bound_are_pooled_in_a_tree_and_kept_in_a_trace() {
    let turn = Turn::take();
    let work = || {
        (-500..500).for_each(call);
        std::thread::spawn(|| (-500..500).rev().for_each(call))
            .join()
            .unwrap();
    };
    let tree = turn.profile(Data::Tree, work);
    let [shapes @ .., pool] = list(&tree[0]["children"][0]["children"]) else {
        panic!()
    };
    assert!(shapes.len() == 256 && shapes.iter().all(|shape| shape["metrics"]["count"] == 2));
    assert_eq!(
        (&pool["frame"]["name"], total(pool, "count")),
        (&json!("<other shapes>"), 2 * (1000 - 256))
    );
    let trace = turn.profile(Data::Trace, work);
    let sizes: Vec<_> = list(&trace["traceEvents"])
        .iter()
        .filter_map(|event| event["args"]["shape"]["n"].as_i64())
        .collect();
    assert_eq!((sizes.len(), sizes.iter().sum::<i64>()), (2000, -1000));
}

#[test]
fn scopes_nest_close_in_any_order_and_may_be_very_deep() {
    let turn = Turn::take();
    let tree = turn.profile(Data::Tree, || {
        let (outer, inner) = (
            scope("outer"),
            scope_with_metrics("inner", &[("count", 9.0), ("loss", f64::NAN), ("x", 0.5)]),
        );
        drop(outer);
        call(0);
        drop(inner);
    });
    let inner = &tree[0]["children"][0]["children"][0];
    assert_eq!(
        ["count", "user count", "loss", "x"].map(|name| inner["metrics"][name].as_f64()),
        [Some(1.0), Some(9.0), None, Some(0.5)]
    );
    assert_eq!(inner["children"][0]["frame"]["name"], "test.call[call]");

    let trace = turn.profile(Data::Trace, || recurse(1000));
    let depths: Vec<_> = list(&trace["traceEvents"])
        .iter()
        .filter_map(|event| event["args"]["call_stack"].as_array().map(Vec::len))
        .collect();
    assert_eq!((depths.len(), depths.iter().max()), (1000, Some(&65)));
}

#[test]
fn a_kernel_that_calls_a_kernel_counts_its_work_once_and_captures_its_options() {
    #[kernel(family = "gemm", mode = "mm")]
    fn dispatch(device: &Device, op: Mm<'_>) -> tokenspeed_kernel::Result<()> {
        registry()?.kernel("cpu_dot_mm")?.run(device, op)
    }
    let (turn, cpu) = (Turn::take(), Device::cpu());
    let tensor = |dtype, dims: &[usize]| Tensor::zeros(&cpu, dtype, dims).unwrap();
    let (input, scales, bias) = (
        tensor(DType::F8E4M3, &[2, 4]),
        tensor(DType::F32, &[2]),
        tensor(DType::BF16, &[2]),
    );
    let mut out = tensor(DType::BF16, &[2, 2]);
    let op = Mm::scaled(
        input.view(),
        scales.view(),
        input.view(),
        scales.view(),
        out.view_mut(),
    )
    .unwrap()
    .with_bias(bias.view())
    .unwrap();
    let capture = shape_capture(turn.path("shapes.json"));
    let tree = turn.profile(Data::Tree, || dispatch(&cpu, op).unwrap());
    capture.finish().unwrap();
    assert_eq!(
        (total(&tree[0], "count"), total(&tree[0], "flops8")),
        (2, 32)
    );
    assert_eq!(
        read(&turn.path("shapes.json"))[0]["shape_params"],
        json!({"M": 2, "N": 2, "K": 4, "bias": true, "scales": "channel"})
    );
    let records = read(&turn.path("shapes.json"));
    assert!(records[0].get("inside").is_none());
    assert_eq!(records[1]["inside"], "gemm.mm");
}

#[test]
fn a_capture_marks_the_calls_inside_one_that_has_a_dtype() {
    #[kernel(family = "test", mode = "wrap", dtype = DType::F16)]
    fn wrap(_n: i64) {
        call(1);
    }
    #[kernel(family = "test", mode = "forward")]
    fn forward() {
        wrap(1);
        call(1);
    }
    let turn = Turn::take();
    for mode in [CaptureMode::Calls, CaptureMode::Counts] {
        let capture = ShapeCapture::get().start_in_mode(turn.path("shapes.json"), mode);
        forward();
        drop(capture);
        let records = read(&turn.path("shapes.json"));
        let callers = list(&records).iter().map(|call| call["inside"].as_str());
        assert_eq!(
            Vec::from_iter(callers),
            [None, None, Some("test.wrap"), None]
        );
    }
}

#[test]
fn parts_on_request_hold_each_call_once() {
    let turn = Turn::take();
    assert!(flush_profile().is_err());
    start_profiling(
        turn.config()
            .mode(Mode::PeriodicFlushing)
            .flush_interval(std::time::Duration::MAX),
    )
    .unwrap();
    (0..2).for_each(call);
    assert_eq!(flush_profile().unwrap(), turn.path("p.part_0.hatchet"));
    call(0);
    assert_eq!(
        stop_profiling().unwrap(),
        Some(turn.path("p.part_1.hatchet"))
    );
    assert_eq!(
        [0, 1].map(|part| total(
            &read(&turn.path(&format!("p.part_{part}.hatchet")))[0],
            "count"
        )),
        [2, 1]
    );
}

#[test]
fn a_traces_times_keep_their_order_across_buffers_and_parts() {
    let (turn, before) = (Turn::take(), std::time::Instant::now());
    let guard = profiling(turn.config().data(Data::Trace).mode(Mode::PeriodicFlushing)).unwrap();
    let outer = scope("outer");
    (0..10_000).for_each(|_| call(1));
    flush_profile().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(30));
    (0..10_000).for_each(|_| call(1));
    drop((outer, guard));
    let elapsed_ns = before.elapsed().as_nanos() as u64;

    let parts = (0..)
        .map(|part| turn.path(&format!("p.part_{part}.chrome_trace")))
        .take_while(|path| path.exists());
    let events = Vec::from_iter(parts.flat_map(|path| list(&read(&path)["traceEvents"]).to_vec()));
    let ns = |event: &Value, key| (1e3 * event[key].as_f64().unwrap()).round() as u64;
    let spans = events.iter().filter(|event| event["ph"] == "X");
    let mut edges = Vec::from_iter(
        spans.flat_map(|event| [ns(event, "ts"), ns(event, "ts") + ns(event, "dur")]),
    );
    // The outer scope ends last, and starts first.
    let outer_start = edges.remove(40_000);
    edges.insert(0, outer_start);
    assert!(edges.len() == 40_002 && edges.is_sorted() && edges[40_001] <= elapsed_ns);
    assert!(edges[20_001] - edges[20_000] > 29_000_000);
}

#[test]
fn a_capture_records_dumps_and_clears() {
    let (turn, capture) = (Turn::take(), ShapeCapture::get());
    let record = || {
        capture.record(
            "gemm",
            "mm",
            "k1",
            DType::F16,
            &shape!(M = 16, N = 32, K = 64),
        )
    };
    record();
    start_shape_capture();
    record();
    capture.dump(turn.path("first.json")).unwrap();
    capture.clear();
    record();
    capture.record(
        "attention",
        "decode",
        "k2",
        DType::BF16,
        &shape!(batch = 2, seq_len = 128),
    );
    stop_shape_capture(turn.path("second.json")).unwrap();
    stop_shape_capture(turn.path("third.json")).unwrap();

    let (first, second) = (
        read(&turn.path("first.json")),
        read(&turn.path("second.json")),
    );
    assert_eq!((list(&first).len(), list(&second).len()), (1, 2));
    assert_eq!(
        (&second[0]["kernel_name"], &second[0]["shape_params"]),
        (&json!("k1"), &json!({"K": 64, "M": 16, "N": 32}))
    );
    assert_eq!(
        (&second[1]["family"], &second[1]["shape_params"]["batch"]),
        (&json!("attention"), &json!(2))
    );
    assert!(!capture.enabled() && !turn.path("third.json").exists());
}

#[test]
fn a_capture_of_many_threads_is_complete_and_in_order() {
    let turn = Turn::take();
    let capture = shape_capture(turn.path("shapes.json"));
    std::thread::scope(|threads| {
        (0..4).for_each(|thread| {
            _ = threads.spawn(move || (0..20_000).for_each(|n| call(4 * n + thread)))
        })
    });
    drop(capture);
    let (records, mut next) = (read(&turn.path("shapes.json")), [0, 1, 2, 3]);
    assert!(list(&records).is_sorted_by_key(|record| record["timestamp_ns"].as_u64()));
    for n in list(&records)
        .iter()
        .map(|record| record["shape_params"]["n"].as_u64().unwrap() as usize)
    {
        assert_eq!(std::mem::replace(&mut next[n % 4], n + 4), n);
    }
    assert_eq!(next, [80_000, 80_001, 80_002, 80_003]);
}

#[test]
fn starting_and_stopping_race_with_calls_and_lose_none_of_ones_own() {
    let (turn, is_over) = (Turn::take(), AtomicBool::new(false));
    let mut own_calls = Vec::new();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    call(1);
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
            });
        }
        for _ in 0..50 {
            let capture = shape_capture(turn.path("shapes.json"));
            let trace = turn.profile(Data::Trace, || (0..10).for_each(|_| call(2)));
            drop(capture);
            own_calls.push(
                list(&trace["traceEvents"])
                    .iter()
                    .filter(|event| event["args"]["shape"]["n"] == 2)
                    .count(),
            );
            own_calls.push(
                list(&read(&turn.path("shapes.json")))
                    .iter()
                    .filter(|record| record["shape_params"]["n"] == 2)
                    .count(),
            );
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(own_calls, [10; 100]);
}
