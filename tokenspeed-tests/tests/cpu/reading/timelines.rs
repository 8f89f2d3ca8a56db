//! How a trace's events are paired, linked to their launches and put on devices.

use serde_json::{Value, json};

use super::{Kineto, line, summary};
use crate::support::{Finished, Sandbox, list};

fn summary_of(events: Value) -> Finished {
    let sandbox = Sandbox::new();
    sandbox.write("p", json!({"traceEvents": events}).to_string());
    sandbox.run("plain-bench summary p --format json").expect(0)
}

/// Each scope's path, with its kernels' and its idle microseconds.
fn scopes_of(events: Value) -> Vec<String> {
    let text = |scope: &Value| {
        let micros = |key: &str| scope[key].as_f64().unwrap() / 1e3;
        let path = scope["path"].to_string().replace('"', "");
        format!("{path} {} {}", micros("time_ns"), micros("idle_ns"))
    };
    let document = summary_of(events).json();
    list(&document["scopes"]).iter().map(text).collect()
}

fn on_host(category: &str, name: &str, thread: u64, [start, length]: [u64; 2], id: u64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": 99, "tid": thread, "ts": start, "dur": length, "args": {"correlation": id}})
}

fn on_gpu(device: u64, [start, length]: [u64; 2], id: u64) -> Value {
    let args = json!({"correlation": id, "device": device});
    json!({"ph": "X", "cat": "kernel", "name": "k", "pid": device, "tid": 7, "ts": start, "dur": length, "args": args})
}

#[test]
fn threads_keep_their_own_steps_and_gpus_their_own_gaps() {
    let events = json!([
        on_host("user_annotation", "ProfilerStep#3", 1, [0, 50], 0),
        on_host("user_annotation", "ProfilerStep#4", 1, [60, 50], 0),
        on_host("user_annotation", "loader", 2, [0, 200], 0),
        on_host("cuda_runtime", "hipLaunchKernel", 1, [10, 2], 1),
        on_host("cuda_runtime", "hipLaunchKernel", 2, [11, 2], 2),
        on_host("cuda_runtime", "hipLaunchKernel", 1, [70, 2], 3),
        on_gpu(2, [100, 30], 1),
        on_gpu(3, [120, 15], 2),
        on_gpu(2, [137, 20], 3),
        {"ph": "X", "cat": "gpu_user_annotation", "name": "ProfilerStep#3", "pid": 2, "tid": 7, "ts": 100, "dur": 30},
    ]);
    assert_eq!(scopes_of(events), ["[ProfilerStep] 50 7", "[loader] 15 0"]);
}

#[test]
fn a_copy_to_another_gpu_keeps_its_own_busy() {
    let args = json!({"fromDevice": 0, "inDevice": 0, "toDevice": 1});
    let events = json!([
        on_host("user_annotation", "step", 1, [0, 50], 0),
        on_host("cuda_runtime", "cudaLaunchKernel", 1, [10, 2], 2),
        on_gpu(0, [100, 10], 1),
        {"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy PtoP", "pid": 0, "tid": 7, "ts": 110, "dur": 80, "args": args},
        on_gpu(0, [191, 10], 2),
    ]);
    assert_eq!(scopes_of(events), ["[step] 10 1"]);
}

#[test]
fn a_runtime_call_may_share_its_id_with_the_driver_call_in_it() {
    let events = |drivers_thread| {
        json!([
            on_host("user_annotation", "step", 1, [0, 50], 0),
            on_host("cuda_runtime", "cudaLaunchKernel", 1, [10, 5], 1),
            on_host("cuda_driver", "cuLaunchKernel", drivers_thread, [11, 3], 1),
            on_gpu(0, [100, 10], 1),
        ])
    };
    assert_eq!(scopes_of(events(1)), ["[step] 10 0"]);
    assert_eq!(scopes_of(events(2)), ["[step] 0 0"]);
}

#[test]
fn a_begin_and_its_end_are_one_event() {
    let begin = |name: &str, stream: u64, time: u64| json!({"ph": "B", "cat": "kernel", "name": name, "pid": 0, "tid": stream, "ts": time});
    let end = |stream: u64, time: u64| json!({"ph": "E", "pid": 0, "tid": stream, "ts": time});
    let events = json!([
        end(7, 1),
        begin("a", 7, 10),
        begin("b", 8, 15),
        end(7, 40),
        end(8, 20),
        begin("open", 7, 50),
    ]);
    assert_eq!(
        summary(events.to_string()),
        [line("a", "", 1, 30.0), line("b", "", 1, 5.0)]
    );
    summary_of(events).says("1 device event(s) end before they start or never end");
}

#[test]
fn an_operator_without_a_namespace_is_a_scope_only_in_old_traces() {
    let traced = |args: Value| {
        let mut trace = Kineto::default();
        trace.host("cpu_op", "AddBackward0", args.clone(), |trace| {
            trace.host("cpu_op", "aten::sum", args.clone(), |_| {});
        });
        summary(trace.text())
    };
    let inner = line("aten::sum", "", 1, 2.0);
    assert_eq!(
        traced(json!({"Ev Idx": 0})),
        [line("AddBackward0", "", 1, 3.0), inner.clone()]
    );
    assert_eq!(traced(json!({})), [inner]);
}

#[test]
fn a_long_header_does_not_hide_a_trace() {
    let ranks = json!(Vec::from_iter(0..20_000));
    let events = json!([on_gpu(0, [0, 40], 1)]);
    let trace = format!(
        r#"{{"schemaVersion": 1, "distributedInfo": {{"ranks": {ranks}}}, "traceEvents": {events}}}"#
    );
    assert_eq!(summary(trace), [line("k", "", 1, 40.0)]);
}
