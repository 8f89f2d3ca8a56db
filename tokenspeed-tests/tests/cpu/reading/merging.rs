//! `merge` on traces that do not state the time that they count from.

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, list};

fn kernel_at(time: &str, header: &str) -> String {
    let event = format!(
        r#"{{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": {time}, "dur": 40}}"#
    );
    format!(r#"{{{header} "traceEvents": [{event}]}}"#)
}

/// The merged trace, and the start and process of each kernel in it.
fn merged(first: String, second: String) -> (Finished, Value, Vec<(f64, Value)>) {
    let sandbox = Sandbox::new();
    sandbox.write("a", first);
    sandbox.write("b", second);
    let run = sandbox.run("plain-bench merge a b -o m").expect(0);
    let trace = sandbox.json("m");
    let events = list(&trace["traceEvents"]);
    let process_of = |kernel: &Value| {
        let is_its_name =
            |event: &&Value| event["name"] == "process_name" && event["pid"] == kernel["pid"];
        events.iter().find(is_its_name).unwrap()["args"]["name"].clone()
    };
    let kernels = events.iter().filter(|event| event["ph"] == "X");
    let kernels = kernels
        .map(|kernel| (kernel["ts"].as_f64().unwrap(), process_of(kernel)))
        .collect();
    (run, trace, kernels)
}

#[test]
fn unix_times_need_no_base_and_keep_their_nanoseconds() {
    let rank = |rank: u64| format!(r#""distributedInfo": {{"rank": {rank}}},"#);
    let first = kernel_at("1740000000000000", &rank(0));
    let (run, trace, kernels) = merged(first.clone(), kernel_at("1740000000000001.001", &rank(1)));
    assert_eq!(kernels, [(0.0, json!("rank 0")), (1.001, json!("rank 1"))]);
    assert_eq!(trace["baseTimeNanoseconds"], 1_740_000_000_000_000_000u64);
    assert_eq!(run.warnings(), 0);

    let (_, _, kernels) = merged(
        first,
        kernel_at("5", r#""baseTimeNanoseconds": 1739999999999998000,"#),
    );
    assert_eq!(kernels, [(2.0, json!("rank 0")), (5.0, json!("b"))]);
}

#[test]
fn a_trace_of_unknown_date_starts_with_the_others_and_says_so() {
    let dated = kernel_at("900", r#""baseTimeNanoseconds": 1740000000000000000,"#);
    let (run, _, kernels) = merged(dated, kernel_at("12.5", ""));
    run.says("b has no baseTimeNanoseconds");
    assert_eq!(kernels, [(900.0, json!("a")), (900.0, json!("b"))]);
}

#[test]
fn the_gpus_are_named_if_every_trace_names_its_own() {
    const BASE: &str = r#""baseTimeNanoseconds": 1740000000000000000,"#;
    let named = kernel_at(
        "1",
        &format!(r#"{BASE} "deviceProperties": [{{"name": "H200"}}],"#),
    );
    let (_, trace, _) = merged(named.clone(), named.clone());
    let gpu = json!({"name": "H200"});
    assert_eq!(trace["deviceProperties"], json!([gpu, gpu]));
    let (_, trace, _) = merged(named, kernel_at("1", BASE));
    assert_eq!(trace["deviceProperties"], Value::Null);
}

/// Launches follow each other far more closely than the clocks of two traces need agree.
#[test]
fn each_of_many_traced_launches_goes_under_its_own_call() {
    const LAUNCHES: u64 = 300;
    const BASE_NS: u64 = 1_800_000_000_000_000_000;
    let mut calls = Vec::new();
    let mut tasks = Vec::new();
    let mut invocations = Vec::new();
    for launch in (0..LAUNCHES).rev() {
        calls.push(json!({"ph": "X", "cat": "kernel", "name": "mega", "pid": 0, "tid": 7, "ts": 20 * launch + 3, "dur": 10}));
        let args = json!({"invocation_id": launch, "task_type": "t"});
        tasks.push(json!({"ph": "X", "cat": "task", "name": "t", "pid": 1, "tid": 0, "ts": 20 * launch, "dur": 8, "args": args}));
        invocations.push(json!({"invocationId": launch, "kernelName": "mega", "deviceId": 0}));
    }
    let header = json!({"schemaVersion": 1, "anchorCycle": BASE_NS, "cycleFrequencyMHz": 1000, "invocations": invocations, "warnings": []});
    let (run, trace, _) = merged(
        json!({"baseTimeNanoseconds": BASE_NS, "traceEvents": calls}).to_string(),
        json!({"megaKernelCycleTrace": header, "traceEvents": tasks}).to_string(),
    );
    assert_eq!(run.warnings(), 0);
    let tasks = list(&trace["traceEvents"])
        .iter()
        .filter(|event| event["cat"] == "task");
    let starts = Vec::from_iter(tasks.map(|task| task["ts"].as_f64().unwrap()));
    assert_eq!(
        starts,
        Vec::from_iter((0..LAUNCHES).rev().map(|launch| (20 * launch + 3) as f64))
    );
}
