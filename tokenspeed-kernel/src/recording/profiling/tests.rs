//! The profiler with a fake backend. `tests/` has those that need a process of their own.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{
    CONTROL,
    backend::Tracer,
    recording::{GraphOrigin, Launch, Recording},
};
use crate::{
    Backend, DType, Data, Hook, Mode, OutputFormat, ProfilingConfig, ProfilingState, Result,
    cuda::cupti::{Activity, ActivityKind},
    kernel_scope,
    recording::{
        signature::Signature,
        testing::{exclusive, read_json},
    },
    scope, shape, start_profiling, stop_profiling,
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

    fn follows_scopes(&self) -> bool {
        true
    }

    fn enter(&self, signature: &Signature, numbers: &[u64]) {
        let dtype = signature.dtype.map_or("-", DType::torch_name);
        lock(&self.log).push(format!(
            "enter {} {dtype} {}",
            signature.scope_name,
            signature.shape(numbers)
        ));
    }

    fn exit(&self) {
        lock(&self.log).push("exit".into());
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
        let (session, _) = lock(CONTROL.get()).start(config, &start).unwrap();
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
        self.recording
            .add_work([(&activity, launch, origin)].into_iter(), 0);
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
fn a_kernel_scope_reaches_the_backend_only_while_profiling() {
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
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    assert!(open("triton_mm_fp8_scaled").is_recorded() && open("").is_recorded());
    stop_profiling().unwrap();
    let entered = |name| format!("enter {name} torch.float16 K=128, M=32, N=64");
    assert_eq!(
        *lock(&fake.log),
        [
            &entered("gemm.mm[triton_mm_fp8_scaled]"),
            "exit",
            &entered("gemm.mm"),
            "exit",
            "stop"
        ]
    );
}

#[test]
fn device_work_lands_under_its_launch_and_drops_are_counted() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    let launch = {
        let _call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = 1));
        fake.recording.launch()
    };
    (0..3).for_each(|_| fake.ran("tile", 0, Some(launch), None));
    fake.recording.add_dropped(2);
    let root = &read_json(&stop_profiling().unwrap().unwrap())[0];
    let leaf = descend(root, &["gemm.mm[k]", "<bf16: M=1>", "tile"]);
    assert_eq!(
        leaf["metrics"],
        json!({"count": 3, "time (ns)": 300, "device_id": "0", "device_type": "CUDA"})
    );
    assert_eq!(root["metrics"]["dropped_records"], 2);
}

#[test]
fn replays_count_where_they_were_captured_or_under_a_graph_frame() {
    let folder = exclusive();
    let (_, fake) = Fake::start(ProfilingConfig::new(folder.path().join("p")));
    let origins = {
        let _call = kernel_scope("gemm", "mm", DType::BF16, "k", &shape!(M = 1));
        [fake.recording.graph_origin(), fake.recording.graph_origin()]
    };
    for _ in 0..5 {
        let _step = scope("step");
        let launch = Some(fake.recording.launch());
        origins
            .iter()
            .for_each(|origin| fake.ran("known", 1, launch, Some(origin)));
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
    fake.ran("tile", 0, Some(fake.recording.launch()), None);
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
                ..fake.recording.launch()
            },
        );
        fake.recording
            .add_work([(&work, Some(launch), None)].into_iter(), 0);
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
