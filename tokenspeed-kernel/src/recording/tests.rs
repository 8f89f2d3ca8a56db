//! The profiler with a fake backend. `tests/` has those that need a process of their own.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{
    core::owned_call::ShapeValue,
    profiling::{
        control::control,
        device_work::{GraphOrigin, Launch, Work},
        recording::Recording,
        threads::{self, graph_origin, launch},
        tracer::Tracer,
    },
    testing::{exclusive, read_json},
};
use crate::{
    Backend, DType, Data, Hook, Mode, OutputFormat, ProfilingConfig, ProfilingState, Result,
    cuda::cupti::{Activity, ActivityKind},
    kernel_scope, scope, shape, start_profiling, stop_profiling,
    sync::lock,
};

struct Fake {
    config: ProfilingConfig,
    recording: Arc<Recording>,
    log: Mutex<Vec<String>>,
}

impl Tracer for Fake {
    fn backend(&self) -> Backend {
        Backend::Cupti
    }

    fn detach(&self) -> Result<()> {
        lock(&self.log).push("detach".into());
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        lock(&self.log).push("stop".into());
        Ok(())
    }
}

impl Fake {
    fn start(config: ProfilingConfig) -> (u64, Arc<Self>) {
        let made = Mutex::new(None);
        let start = |config: &ProfilingConfig, recording| {
            let fake = Arc::new(Fake {
                config: config.clone(),
                recording,
                log: Mutex::default(),
            });
            Ok(lock(&made).insert(fake).clone() as Arc<dyn Tracer>)
        };
        let session = control().start_with(config, &start).unwrap();
        (session, lock(&made).take().unwrap())
    }

    /// Reports 100 ns of a kernel.
    fn ran(
        &self,
        name: &str,
        graph_node: u64,
        launch: Option<Launch>,
        origin: Option<&GraphOrigin>,
    ) {
        let activity = Activity {
            graph_node,
            ..activity(name, self.recording.clock.now_ns())
        };
        self.add(&activity, launch, origin);
    }

    fn add(&self, activity: &Activity, launch: Option<Launch>, origin: Option<&GraphOrigin>) {
        let work = Work {
            activity,
            launch,
            origin,
        };
        self.recording.add_work([work].into_iter(), 0);
    }
}

fn activity(name: &str, start_ns: u64) -> Activity {
    let (kind, name, end_ns) = (ActivityKind::Kernel, name.into(), start_ns + 100);
    Activity {
        kind,
        name,
        start_ns,
        end_ns,
        device: 0,
        stream: 7,
        correlation: 0,
        graph_node: 0,
    }
}

fn descend<'a>(frame: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().fold(frame, |frame, name| {
        let found = frame["children"]
            .as_array()
            .unwrap()
            .iter()
            .find(|child| child["frame"]["name"] == *name);
        found.unwrap_or_else(|| panic!("no {name} in {frame:#}"))
    })
}

#[test]
fn the_backend_gets_the_config_and_one_stop() {
    let folder = exclusive();
    let config = ProfilingConfig::new(folder.path().join("run_profile"))
        .data(Data::Trace)
        .backend(Backend::Cupti)
        .mode(Mode::PcSampling)
        .hook(Hook::Triton)
        .output_format(OutputFormat::ChromeTrace);
    let (session, fake) = Fake::start(config.clone());
    assert!(ProfilingState::get().active());
    assert_eq!(
        start_profiling(ProfilingConfig::default()).unwrap(),
        session
    );
    assert_eq!(
        stop_profiling().unwrap(),
        Some(folder.path().join("run_profile.chrome_trace"))
    );
    assert!(!ProfilingState::get().active());
    assert_eq!(stop_profiling().unwrap(), None);
    assert_eq!(fake.config, config);
    assert_eq!(*lock(&fake.log), ["stop"]);
}

#[test]
fn a_kernel_scope_is_recorded_only_while_profiling() {
    let folder = exclusive();
    let open = |name| {
        kernel_scope(
            "gemm",
            "mm",
            DType::F16,
            name,
            &shape!(M = 32, N = 64, K = 128),
        )
    };
    assert!(!open("triton_mm_fp8_scaled").is_recorded());
    Fake::start(ProfilingConfig::new(folder.path().join("p")));
    assert!(open("triton_mm_fp8_scaled").is_recorded());
    assert!(open("").is_recorded());
    let root = &read_json(&stop_profiling().unwrap().unwrap())[0];
    for name in ["gemm.mm[triton_mm_fp8_scaled]", "gemm.mm"] {
        let call = descend(root, &[name, "<fp16: K=128, M=32, N=64>"]);
        assert_eq!(call["metrics"]["calls"], 1);
    }
}

#[test]
fn the_backend_is_detached_after_its_stop_if_asked() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")).detach(true));
    stop_profiling().unwrap();
    assert_eq!(*lock(&fake.log), ["stop", "detach"]);
}

#[test]
fn device_work_lands_under_its_launch_and_drops_are_counted() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    let launch = {
        let _call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = 1));
        launch(&fake.recording)
    };
    for start_ns in [1000, 1150, 1230] {
        fake.add(&activity("tile", start_ns), Some(launch.clone()), None);
    }
    fake.recording.add_dropped(2);
    let root = &read_json(&stop_profiling().unwrap().unwrap())[0];
    let leaf = descend(root, &["gemm.mm[k]", "<bf16: M=1>", "tile"]);
    assert_eq!(
        leaf["metrics"],
        json!({"count": 3, "time (ns)": 300, "device_id": "0", "device_type": "CUDA",
               "idle_before (ns)": 50, "overlap (ns)": 20})
    );
    assert_eq!(root["metrics"]["dropped_records"], 2);
}

#[test]
fn replays_count_where_they_were_captured_or_under_a_graph_frame() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    let origins = {
        let _call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = 1));
        [graph_origin(&fake.recording), graph_origin(&fake.recording)]
    };
    for _ in 0..5 {
        let _step = scope("step");
        let launch = Some(launch(&fake.recording));
        origins
            .iter()
            .for_each(|origin| fake.ran("known", 1, launch.clone(), Some(origin)));
        fake.ran("earlier", 2, launch, None);
    }
    let root = &read_json(&stop_profiling().unwrap().unwrap())[0];
    assert_eq!(
        descend(root, &["gemm.mm[k]", "<bf16: M=1>"])["metrics"]["calls"],
        5
    );
    assert_eq!(
        descend(root, &["gemm.mm[k]", "<bf16: M=1>", "known"])["metrics"]["count"],
        10
    );
    assert_eq!(
        descend(root, &["step", "<graph>", "earlier"])["metrics"]["count"],
        5
    );
}

#[test]
fn a_trace_links_each_launch_to_its_kernel() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")).data(Data::Trace));
    let call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = 1));
    fake.ran("tile", 0, Some(launch(&fake.recording)), None);
    drop(call);
    let trace = read_json(&stop_profiling().unwrap().unwrap());
    let find = |key: &str, value: &str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .find(|event| event[key] == value)
            .unwrap()
    };
    let (host, kernel, from, to) = (
        find("cat", "scope"),
        find("cat", "kernel"),
        find("ph", "s"),
        find("ph", "f"),
    );
    assert_eq!(
        kernel["args"],
        json!({"call_stack": ["ROOT", "gemm.mm[k]", "tile"], "dtype": "torch.bfloat16", "shape": {"M": 1}})
    );
    assert_eq!(
        (&kernel["tid"], &kernel["dur"]),
        (&json!(200007), &json!(0.1))
    );
    assert_eq!(
        (&from["id"], &from["tid"], &to["tid"], &to["ts"]),
        (&to["id"], &host["tid"], &kernel["tid"], &kernel["ts"])
    );
}

#[test]
fn a_device_whose_clock_is_early_is_moved_as_a_whole_behind_its_launches() {
    let folder = exclusive();
    let config = ProfilingConfig::new(folder.path().join("p"))
        .data(Data::Trace)
        .mode(Mode::PeriodicFlushing);
    let (_, fake) = Fake::start(ProfilingConfig {
        flush_interval: std::time::Duration::from_secs(3600),
        ..config
    });
    let ran = |device, launched_us: u64, start_us: u64| {
        let [time_ns, start_ns] =
            [launched_us, start_us].map(|us| fake.recording.start_ns + 1000 * us);
        let (work, launch) = (
            Activity {
                device,
                ..activity("tile", start_ns)
            },
            Launch {
                time_ns,
                ..launch(&fake.recording)
            },
        );
        fake.add(&work, Some(launch), None);
    };
    let starts = |trace: &Value, phase: &str| {
        let events = trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == phase);
        Vec::from_iter(events.map(|event| event["ts"].as_f64().unwrap()))
    };
    // Late, 7 µs early, 3 µs early, on a device that is right, and early by a step of the system's clock.
    for (device, launched, start) in [
        (0, 100, 130),
        (0, 200, 193),
        (0, 300, 297),
        (1, 400, 404),
        (0, 9000, 500),
    ] {
        ran(device, launched, start);
    }
    let first = read_json(&crate::flush_profile().unwrap());
    assert_eq!(starts(&first, "X"), [137.0, 200.0, 304.0, 404.0, 507.0]);
    assert_eq!(
        (starts(&first, "f"), starts(&first, "s")[1]),
        (starts(&first, "X"), 200.0)
    );
    assert_eq!(first["tokenspeed"]["device_shifts_ns"], json!({"0": 7000}));
    ran(0, 500, 501);
    assert_eq!(
        starts(&read_json(&stop_profiling().unwrap().unwrap()), "X"),
        [508.0]
    );
}

fn kernels_in(trace: &Value) -> Vec<&Value> {
    let events = trace["traceEvents"].as_array().unwrap().iter();
    events.filter(|event| event["cat"] == "kernel").collect()
}

#[test]
fn kernels_that_overlap_in_one_stream_get_lanes_of_their_own() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")).data(Data::Trace));
    for start_ns in [0, 40, 80, 100, 300] {
        let work = activity("tile", fake.recording.start_ns + start_ns);
        fake.add(&work, Some(launch(&fake.recording)), None);
    }
    let trace = read_json(&stop_profiling().unwrap().unwrap());
    let lanes = Vec::from_iter(kernels_in(&trace).iter().map(|kernel| &kernel["tid"]));
    assert_eq!(lanes, [200_007, 1_199_999, 1_199_998, 200_007, 200_007]);

    let events = trace["traceEvents"].as_array().unwrap();
    let flow_ends = events.iter().filter(|event| event["ph"] == "f");
    assert_eq!(Vec::from_iter(flow_ends.map(|end| &end["tid"])), lanes);
    let is_named = |event: &Value| {
        event["tid"] == 1_199_998 && event["args"]["name"] == "GPU Stream 7 (overlap 2)"
    };
    assert!(events.iter().any(is_named));
}

/// Captures one call of two kernels, and replays it with each length from 1 to `steps`.
fn replay_growing_call(config: ProfilingConfig, steps: u64) -> Value {
    let (_, fake) = Fake::start(config);
    let call = kernel_scope(
        "attention",
        "decode",
        DType::BF16,
        "k",
        &shape!(seq_len = 0),
    );
    let origins = [(); 2].map(|()| graph_origin(&fake.recording));
    drop(call);
    for step in 1..=steps {
        let length = ShapeValue {
            op: "attention.decode".into(),
            key: "seq_len",
            value: step.into(),
        };
        let replay = threads::with_shape_values(&[length].into(), || launch(&fake.recording));
        for origin in &origins {
            fake.ran("tile", 1, Some(replay.clone()), Some(origin));
        }
    }
    read_json(&stop_profiling().unwrap().unwrap())
}

#[test]
fn a_replay_has_its_current_shape() {
    let folder = exclusive();
    let config = ProfilingConfig::new(folder.path().join("p"));

    let tree = replay_growing_call(config.clone(), 300);
    let scope = descend(&tree[0], &["attention.decode[k]"]);
    for (shape, calls) in [
        ("<bf16: seq_len=0>", 0),
        ("<bf16: seq_len=7>", 1),
        ("<other shapes>", 45),
    ] {
        assert_eq!(descend(scope, &[shape])["metrics"]["calls"], calls);
    }
    let work = descend(scope, &["<bf16: seq_len=7>", "tile"]);
    assert_eq!(work["metrics"]["count"], 2);

    let trace = replay_growing_call(config.data(Data::Trace), 300);
    let kernels = kernels_in(&trace);
    assert_eq!(kernels.len(), 600);
    for (step, [first, second]) in (1..).zip(kernels.as_chunks().0) {
        assert_eq!(first["args"]["shape"]["seq_len"], step);
        assert_eq!(second["args"]["shape"]["seq_len"], step);
        assert_eq!(first["args"]["calls"], 1);
        assert!(second["args"]["calls"].is_null());
    }
}

#[test]
fn a_trace_has_the_shape_of_work_whose_call_was_pooled() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")).data(Data::Trace));
    for m in 0..300usize {
        let _call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = m));
        fake.ran("tile", 0, Some(launch(&fake.recording)), None);
    }
    let trace = read_json(&stop_profiling().unwrap().unwrap());
    let kernels = kernels_in(&trace).into_iter();
    let sizes = kernels.map(|kernel| kernel["args"]["shape"]["M"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(sizes), Vec::from_iter(0..300));
}

#[test]
fn start_up_is_what_the_gap_before_a_first_launch_has_above_all_later_ones() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    for (outer, kernel, start_ns) in [
        ("prefill", "memset", 1000),
        ("prefill", "tile", 9100),
        ("decode", "tile", 9500),
        ("decode", "tile", 9700),
        ("decode", "once", 20_000),
    ] {
        let _outer = scope(outer);
        let launch = launch(&fake.recording);
        fake.add(&activity(kernel, start_ns), Some(launch), None);
    }
    let root = &read_json(&stop_profiling().unwrap().unwrap())[0];
    for (path, idle, start_up) in [
        (["prefill", "tile"], 8000, Some(7700)),
        (["decode", "tile"], 400, None),
        (["decode", "once"], 10_200, None),
    ] {
        let metrics = &descend(root, &path)["metrics"];
        assert_eq!(metrics["idle_before (ns)"], idle);
        assert_eq!(metrics["start_up (ns)"].as_u64(), start_up);
    }
}
