//! Small files in the layout of each generation of torch.profiler and of Proton.

use serde_json::json;

use super::{Kineto, frame, line, summary, tree, work};
use crate::support::Sandbox;

#[test]
fn the_autograd_profilers_nested_ranges_count_once() {
    let on_host = r#"{"name": "step", "ph": "X", "ts": 0, "dur": 99, "tid": 1, "pid": "CPU functions", "args": {}},
        {"name": "aten::linear", "ph": "X", "ts": 1.5, "dur": 50, "tid": 1, "pid": "CPU functions", "args": {}},
        {"name": "aten::mm", "ph": "X", "ts": 5, "dur": 30, "tid": 1, "pid": "CPU functions", "args": {}}"#;
    assert_eq!(
        summary(format!("[{on_host}]")),
        [
            line("aten::mm", "", 1, 30.0),
            line("aten::linear", "", 1, 20.0)
        ]
    );
    let on_gpu = r#"{"name": "aten::linear", "ph": "X", "ts": 10, "dur": 100, "tid": 0, "pid": "CUDA functions", "args": {}},
        {"name": "aten::mm", "ph": "X", "ts": 12, "dur": 90, "tid": 0, "pid": "CUDA functions", "args": {}}"#;
    assert_eq!(
        summary(format!("[{on_host}, {on_gpu}, ")),
        [
            line("aten::mm", "", 1, 90.0),
            line("aten::linear", "", 1, 10.0)
        ]
    );
}

/// Its categories have capitals, and its runtime calls are on a thread of another number.
#[test]
fn the_first_kineto_links_kernels_to_operators_by_external_id() {
    let trace = r#"{"schemaVersion": 1, "traceEvents": [
        {"ph": "X", "cat": "Operator", "name": "aten::mm", "pid": 5, "tid": "5", "ts": 1600000000000000, "dur": 9,
         "args": {"Input dims": [[8, 16], [16, 4]], "External id": 3}},
        {"ph": "X", "cat": "Runtime", "name": "cudaLaunchKernel", "pid": 5, "tid": "1402", "ts": 1600000000000002, "dur": 3,
         "args": {"correlation": 77, "external id": 3}},
        {"ph": "X", "cat": "Kernel", "name": "sgemm", "pid": 0, "tid": "stream 7", "ts": 1600000000000020, "dur": 40,
         "args": {"device": 0, "correlation": 77, "external id": 3, "blocks per SM": inf, "Trace name": N/A}},
        {"ph": "X", "cat": "Memcpy", "name": "Memcpy HtoD", "pid": 0, "tid": "stream 7", "ts": 1600000000000070, "dur": 2, "args": {}}
    ]}"#;
    assert_eq!(
        summary(trace),
        [
            line(
                "gemm.mm[sgemm]",
                "K=16, M=8, N=4, b_transposed=true",
                1,
                40.0
            ),
            line("Memcpy HtoD", "", 1, 2.0),
        ]
    );
}

#[test]
fn an_odd_event_of_the_host_loses_nothing_else() {
    for odd in [
        r#""cat": "cpu_op", "name": "still_open", "pid": 1, "tid": 1, "ts": 1, "dur": -1"#,
        r#""cat": "cpu_op", "name": "still_open", "pid": 1, "tid": 1, "ts": 1"#,
        r#""cat": "gpu_user_annotation", "name": "step", "pid": 0, "tid": 7, "ts": 5, "dur": 40"#,
        r#""cat": "Trace", "name": "PyTorch Profiler (0)", "pid": "Spans", "tid": "PyTorch Profiler", "ts": 0, "dur": 99"#,
        r#""cat": "python_function", "name": "torch\cuda\utils.py(9): f", "pid": 1, "tid": 1, "ts": 1, "dur": 1"#,
        r#""cat": "python_function", "name": "{"a": "b"}(12): run", "pid": 1, "tid": 1, "ts": 1, "dur": 1"#,
        r#""cat": "user_annotation", "name": "5" tiles", "pid": 1, "tid": 1, "ts": 1, "dur": 1"#,
        "\"cat\": \"cpu_op\", \"name\": \"a\x01b\", \"pid\": 1, \"tid\": 1, \"ts\": 1, \"dur\": 1",
        r#""cat": "cpu_op", "name": "a", "pid": 1, "tid": 1, "ts": 1, "dur": 1, "args": {"Group": , "x": 1,}"#,
    ] {
        let kernel = r#""cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 5, "dur": 40"#;
        let trace = format!(
            "{{\"traceEvents\": [{{\"ph\": \"X\", {odd}\n}}, {{\"ph\": \"X\", {kernel}}}]}}"
        );
        assert_eq!(summary(trace), [line("gemm", "", 1, 40.0)], "{odd}");
    }
}

#[test]
fn rocms_symbols_are_demangled_and_its_negative_times_left_out() {
    let mut trace = Kineto::default();
    trace.launch("_ZN5aiter4gemmILi64EEEvPf.kd", 7);
    trace.events.push(
        json!({"ph": "X", "cat": "kernel", "name": "bad", "pid": 2, "tid": 0, "ts": 9, "dur": -3}),
    );
    assert_eq!(
        summary(trace.text()),
        [line("void aiter::gemm<64>(float*)", "", 1, 7.0)]
    );
    let sandbox = Sandbox::new();
    sandbox.write("p", trace.text());
    sandbox
        .run("plain-bench summary p")
        .says("1 device event(s) end before they start");
}

#[test]
fn a_trace_of_the_cpu_has_each_operators_own_time() {
    let mut trace = Kineto::default();
    let inputs = json!([[[2, 8], [8, 1]], [[8, 4], [1, 8]]]);
    trace.host("user_annotation", "decode", json!({}), |trace| {
        trace.operator("aten::matmul", "float", inputs.clone(), |trace| {
            trace.operator("aten::mm", "float", inputs.clone(), |trace| {
                trace.host("cpu_op", "aten::resolve_conj", json!({}), |_| {});
            });
        });
    });
    assert_eq!(
        summary(trace.text()),
        [
            line("gemm.mm[aten::mm]", "fp32: K=8, M=2, N=4", 1, 5.0),
            line("aten::matmul", "[2,8], [8,4]", 1, 3.0),
        ]
    );
}

#[test]
fn protons_first_tree_has_capitals_and_no_devices() {
    let metrics = json!({"Count": 4, "Time (ns)": 8000, "DeviceId": "0", "DeviceType": "CUDA"});
    let kernel = frame("matmul_kernel", metrics, json!([]));
    let root = frame("ROOT", json!({"Count": 0, "Time (ns)": 0}), json!([kernel]));
    assert_eq!(
        summary(json!([root]).to_string()),
        [line("matmul_kernel", "", 4, 8.0)]
    );
}

#[test]
fn protons_scopes_with_sizes_keep_one_kernel_apart() {
    let scope = |name, time_ns| {
        frame(
            name,
            json!({}),
            json!([work("_ZN3lib4gemmEv", 10, time_ns)]),
        )
    };
    let scopes = json!([
        scope("lib [M=64]", 1000),
        scope("lib [M=512]", 9000),
        scope("layers.all[3]", 500)
    ]);
    assert_eq!(
        summary(tree(scopes)),
        [
            line("lib::gemm()", "lib [M=512]", 10, 9.0),
            line("lib::gemm()", "lib [M=64]", 10, 1.0),
            line("lib::gemm()", "", 10, 0.5),
        ]
    );
}

#[test]
fn a_sampled_kernel_with_source_lines_keeps_its_time() {
    let mut kernel = work("softmax", 2, 6000);
    kernel["children"] = json!([frame(
        "a.py:7@softmax",
        json!({"num_samples": 9}),
        json!([])
    )]);
    assert_eq!(
        summary(tree(json!([kernel]))),
        [line("softmax", "", 2, 6.0)]
    );
}

#[test]
fn protons_first_trace_has_one_document_for_each_stream() {
    let stream = |stream: u64| {
        let args = json!({"call_stack": ["ROOT", "gemm.mm[torch_mm]", "nvjet"]});
        let event = json!({"ph": "X", "cat": "kernel", "name": "nvjet", "tid": stream, "ts": 0.0, "dur": 2.5, "args": args});
        json!({"displayTimeUnit": "us", "traceEvents": [event]})
    };
    let trace = format!("{}\n{}\n", stream(7), stream(8));
    assert_eq!(summary(trace), [line("gemm.mm[torch_mm]", "", 2, 5.0)]);
}

#[test]
fn protons_flows_give_each_kernel_the_sizes_of_its_scope() {
    let mut events = Vec::new();
    for (id, rows) in [(1, "32"), (2, "64")] {
        let (launch, start) = (10 * id, 100 * id);
        let args =
            json!({"call_stack": ["ROOT", "gemm.mm[k]"], "metrics": {"M": rows, "bytes": "9"}});
        let name = format!("gemm.mm[k]: <M, {rows}>, <bytes, 9>");
        let stack = json!({"call_stack": ["ROOT", "gemm.mm[k]", "nvjet"]});
        events.extend([
            json!({"ph": "X", "cat": "metric", "name": name, "pid": 0, "tid": 0, "ts": launch, "dur": 5, "args": args}),
            json!({"ph": "s", "cat": "flow", "id": id, "pid": 0, "tid": 0, "ts": launch}),
            json!({"ph": "f", "cat": "flow", "id": id, "pid": 0, "tid": 200007, "ts": start}),
            json!({"ph": "X", "cat": "kernel", "name": "nvjet", "pid": 0, "tid": 200007, "ts": start, "dur": id, "args": stack}),
        ]);
    }
    assert_eq!(
        summary(json!({"baseTimeNanoseconds": 5, "traceEvents": events}).to_string()),
        [
            line("gemm.mm[k]", "M=64", 1, 2.0),
            line("gemm.mm[k]", "M=32", 1, 1.0)
        ]
    );
}

#[test]
fn a_graphs_replays_are_calls_and_its_capture_is_none() {
    let call = |stack| json!({"call_stack": stack, "dtype": "torch.bfloat16", "shape": {"M": 1}});
    let scope = call(json!(["ROOT", "a.b[k]"]));
    let mut events = vec![
        json!({"ph": "X", "cat": "scope", "name": "a.b[k]", "pid": 0, "tid": 0, "ts": 0, "dur": 5, "args": scope}),
    ];
    for replay in 1..=3 {
        let start = 100 * replay;
        let args = call(json!(["ROOT", "a.b[k]", "inner"]));
        events.extend([
            json!({"ph": "X", "cat": "kernel", "name": "inner", "pid": 0, "tid": 200007, "ts": start, "dur": 2, "args": args}),
            json!({"ph": "s", "cat": "flow", "id": replay, "pid": 0, "tid": 0, "ts": start - 9}),
            json!({"ph": "f", "cat": "flow", "id": replay, "pid": 0, "tid": 200007, "ts": start}),
        ]);
    }
    let trace = json!({"baseTimeNanoseconds": 5, "tokenspeed": {"backend": "cupti"}, "traceEvents": events});
    assert_eq!(
        summary(trace.to_string()),
        [line("a.b[k]", "bf16: M=1", 3, 6.0)]
    );
}

#[test]
fn calls_that_our_trace_states_are_taken_as_they_are() {
    let event = |category: &str, stack: &[&str], start: u64, calls: Option<u64>| {
        let args = json!({"call_stack": stack, "dtype": "torch.bfloat16", "shape": {"M": 1}, "calls": calls});
        let lane = if category == "scope" { 0 } else { 200007 };
        json!({"ph": "X", "cat": category, "name": stack.last(), "pid": 0, "tid": lane, "ts": start, "dur": 2, "args": args})
    };
    let traced = |events| json!({"baseTimeNanoseconds": 5, "traceEvents": events}).to_string();
    let scope = ["ROOT", "a.b[k]"];
    let polled_twice = vec![
        event("scope", &scope, 0, None),
        event("scope", &scope, 9, Some(0)),
    ];
    assert_eq!(
        summary(traced(polled_twice)),
        [line("a.b[k]", "bf16: M=1", 1, 4.0)]
    );

    // One replay of one call, which launches a kernel twice.
    let inner = ["ROOT", "a.b[k]", "inner"];
    let replayed = vec![
        event("scope", &scope, 0, Some(0)),
        event("kernel", &inner, 10, Some(1)),
        event("kernel", &inner, 20, None),
    ];
    assert_eq!(
        summary(traced(replayed)),
        [line("a.b[k]", "bf16: M=1", 1, 4.0)]
    );
}

#[test]
fn ids_and_sizes_may_have_become_floats_or_text() {
    let mut trace = Kineto::default();
    trace.simple(
        "aten::mm",
        json!([[[8.0, "32"], [32.0, 1]], [[32, 16], [1, 32]]]),
    );
    let text = trace
        .text()
        .replacen(r#""correlation":1"#, r#""correlation":1.0"#, 1);
    assert_eq!(
        summary(text),
        [line("gemm.mm[k]", "bf16: K=32, M=8, N=16", 1, 5.0)]
    );
}

#[test]
fn a_long_name_fits_the_terminal_and_stays_whole_for_programs() {
    let name = format!("void ns::wide<{}float>(int)", "Tile<64>, ".repeat(100));
    let mut trace = Kineto::default();
    trace.launch(&name, 40);
    assert_eq!(summary(trace.text()), [line(&name, "", 1, 40.0)]);
    let sandbox = Sandbox::new();
    sandbox.write("p", trace.text());
    sandbox
        .run("COLUMNS=80 plain-bench summary p --format csv")
        .says(&name);
    for (variable, width) in [("COLUMNS=80", 80), ("COLUMNS=200", 200), ("COLUMNS=", 120)] {
        let run = sandbox
            .run(&format!("{variable} plain-bench summary p"))
            .says("| wide<Tile<64>");
        let rows = run.out.lines().filter(|line| line.starts_with('|'));
        assert_eq!(rows.map(str::len).max(), Some(width), "{}", run.out);
    }
}

#[test]
fn a_shape_that_cannot_be_parsed_keeps_its_calls() {
    let shape = |name| frame(name, json!({"calls": 2}), json!([work("k", 4, 1000)]));
    let shapes = json!([shape("<bf16: mode=a, b>"), shape("<other shapes>")]);
    assert_eq!(
        summary(tree(json!([frame("a.b", json!({}), shapes)]))),
        [
            line("a.b", "bf16: mode=a, b", 2, 1.0),
            line("a.b", "other shapes", 2, 1.0)
        ]
    );
}

#[test]
fn a_trace_of_other_events_is_not_passed_off_as_empty() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "p",
        r#"[{"ph": "X", "cat": "fee", "name": "f", "pid": 1, "tid": 1, "ts": 0, "dur": 1}]"#,
    );
    sandbox
        .run("plain-bench summary p")
        .expect(0)
        .says(r#"other categories such as "fee""#);
}

#[test]
fn templates_as_deep_as_cutlasss_are_demangled() {
    let symbol = |depth: usize| {
        let opening = "N4cute5tupleIJ".repeat(depth);
        format!("_Z6kernelI{opening}i{}Evv", "EEE".repeat(depth))
    };
    let name_of = |symbol: &str| summary(tree(json!([work(symbol, 1, 1000)]))).remove(0).0;
    let nested = format!("{}int>{}", "cute::tuple<".repeat(30), " >".repeat(30));
    assert_eq!(name_of(&symbol(30)), format!("void kernel<{nested}()"));
    for unreadable in [&symbol(30)[..400], &symbol(5000)] {
        assert_eq!(name_of(unreadable), unreadable);
    }
}

#[test]
fn a_tree_of_cycles_or_of_impossible_times_says_so() {
    let run = |metrics| {
        let sandbox = Sandbox::new();
        sandbox.write("p", tree(json!([frame("load", metrics, json!([]))])));
        sandbox.run("plain-bench summary p")
    };
    let cycles = json!({"cycles": 900, "device_type": "CUDA"});
    run(cycles).expect(0).says("has no times, only cycles");
    let endless = json!({"count": 1, "time (ns)": 1e308});
    run(endless).expect(2).says("time (ns) of load is not");
}
