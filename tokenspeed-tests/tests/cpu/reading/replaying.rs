//! `replay` and `tune` on profiles.

use serde_json::{Value, json};

use super::{Kineto, QUICK, frame, replay, replayed, tree, work};
use crate::support::{Sandbox, list};

#[test]
fn our_tree_and_our_trace_replay_as_their_capture_does() {
    let sandbox = Sandbox::new();
    for data in ["tree", "trace"] {
        let recording =
            format!("@PROFILE=1 @PROFILE_BACKEND=host @PROFILE_DATA={data} @CAPTURE_SHAPES=1");
        sandbox
            .run(&format!(
                "CUDA_VISIBLE_DEVICES= {recording} workload layers"
            ))
            .expect(0);
    }
    for file in ["shapes.json", "profile.hatchet", "profile.chrome_trace"] {
        let run = sandbox.run(&format!("plain-bench replay {file} {QUICK} --format json"));
        assert_eq!(
            replayed(&run.expect(0)),
            ["gemm.mm bf16 {K:64,M:8,N:64} x2"],
            "{file}"
        );
    }
    sandbox
        .run(&format!("plain-bench tune profile.hatchet {QUICK}"))
        .expect(0);
    assert_eq!(
        sandbox.json("tuning.json")["entries"][0]["shape"],
        json!({"K": 64, "M": 8, "N": 64})
    );
    sandbox
        .run(&format!(
            "plain-bench replay shapes.json profile.hatchet {QUICK}"
        ))
        .expect(2)
        .says("cannot be added up");
}

fn call(scope: &str, shape: &str, calls: u64, inside: Value) -> Value {
    frame(
        scope,
        json!({}),
        json!([frame(shape, json!({"calls": calls}), inside)]),
    )
}

#[test]
fn nested_kernels_count_once() {
    let product = |calls| {
        call(
            "gemm.mm[a]",
            "<bf16: K=32, M=1, N=64>",
            calls,
            json!([work("mm", calls, 1000)]),
        )
    };
    let mlp = "<bf16: M=1, blocks=1, hidden=32, intermediate=32>";
    let profile = tree(json!([
        call("mlp.decode[separate_mlp]", mlp, 2, json!([product(4)])),
        call("model.layer[mine]", "<no shape>", 3, json!([product(3)])),
    ]));
    assert_eq!(
        replayed(&replay(profile).expect(0)),
        [
            "gemm.mm bf16 {K:32,M:1,N:64} x3",
            "mlp.decode bf16 {M:1,blocks:1,hidden:32,intermediate:32} x2",
        ]
    );
}

#[test]
fn the_top_shapes_of_a_profile_are_those_that_took_longest() {
    let product = |shape, calls, time_ns| {
        call(
            "gemm.mm[a]",
            shape,
            calls,
            json!([work("mm", calls, time_ns)]),
        )
    };
    let sandbox = Sandbox::new();
    let products = json!([
        product("<bf16: K=64, M=64, N=64>", 50, 1000),
        product("<bf16: K=8, M=1, N=8>", 1, 2000)
    ]);
    sandbox.write("p", tree(products));
    let run = sandbox.run(&format!(
        "plain-bench replay p {QUICK} --top 1 --format json"
    ));
    assert_eq!(replayed(&run.expect(0)), ["gemm.mm bf16 {K:8,M:1,N:8} x1"]);
}

#[test]
fn the_rest_of_a_trace_is_listed_by_operator() {
    let mut trace = Kineto::default();
    trace.simple("aten::mm", json!([[[8, 32], [32, 1]], [[32, 16], [1, 32]]]));
    trace.simple("aten::silu", json!([[[8, 16], [16, 1]]]));
    trace.simple("aten::silu", json!([[[1, 16], [16, 1]]]));
    let run = replay(trace.text()).expect(0);
    assert_eq!(replayed(&run), ["gemm.mm bf16 {K:32,M:8,N:16} x1"]);
    let document = run.json();
    let [rest] = list(&document["replay"]["not_run"]) else {
        panic!("{document}");
    };
    assert_eq!(
        (&rest["op"], &rest["calls"]),
        (&json!("aten::silu"), &json!(2))
    );
    assert!(!run.err.contains("--with"), "{}", run.err);
}

#[test]
fn tune_takes_the_products_of_a_pytorch_trace() {
    let mut trace = Kineto::default();
    trace.simple("aten::mm", json!([[[8, 32], [32, 1]], [[32, 16], [16, 1]]]));
    let sandbox = Sandbox::new();
    sandbox.write("p", trace.text());
    sandbox
        .run(&format!("plain-bench tune p {QUICK}"))
        .expect(0);
    assert_eq!(
        sandbox.json("tuning.json")["entries"][0]["shape"],
        json!({"K": 32, "M": 8, "N": 16, "b_transposed": true})
    );
}

#[test]
fn a_profile_without_shapes_is_refused_with_the_remedy() {
    let mut trace = Kineto::default();
    trace.host("cpu_op", "aten::mm", json!({}), |trace| {
        trace.launch("k", 5)
    });
    replay(trace.text()).expect(2).says("record_shapes=True");
}

#[test]
fn one_line_names_the_stand_in_for_all_of_an_ops_kernels() {
    let mut trace = Kineto::default();
    for kernel in ["a", "b", "c"] {
        let rows = trace.events.len() + 1;
        let inputs = json!([[[rows, 32], [32, 1]], [[32, 16], [1, 32]]]);
        trace.operator("aten::mm", "float", inputs, |trace| trace.launch(kernel, 5));
    }
    let sandbox = Sandbox::new();
    sandbox.write("p", trace.text());
    let run = sandbox.run(&format!("plain-bench replay p {QUICK}"));
    run.expect(0)
        .says("stands in for \"a\" and 2 other kernels");
}
