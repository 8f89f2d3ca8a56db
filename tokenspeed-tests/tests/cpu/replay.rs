//! `replay`.

use serde_json::{Value, json};

use crate::support::{Sandbox, list};

const QUICK: &str = "--device cpu --bench-iters 3 --warmup-iters 1 --cache warm";

fn record(op: &str, kernel: &str, dtype: &str, shape: Value, count: Option<u64>) -> Value {
    let (family, mode) = op.split_once('.').unwrap();
    let mut record = json!({"family": family, "mode": mode, "kernel_name": kernel, "dtype": dtype, "shape_params": shape, "timestamp_ns": 1});
    count
        .into_iter()
        .for_each(|count| record["count"] = count.into());
    record
}

fn mm(kernel: &str, m: u64, count: Option<u64>) -> Value {
    record(
        "gemm.mm",
        kernel,
        "torch.bfloat16",
        json!({"M": m, "N": 32, "K": 32}),
        count,
    )
}

#[test]
fn captures_merge_and_are_weighed_by_their_calls() {
    let sandbox = Sandbox::new();
    let python = json!([
        mm("torch_mm", 1, None),
        record(
            "gemm.mm",
            "torch_mm",
            "torch.bfloat16",
            json!({"K": 32, "M": 1, "N": 32, "has_out": true}),
            None
        ),
        record(
            "gemm.mm",
            "fp4_mm",
            "torch.float8_e5m2",
            json!({"K": 32, "M": 1, "N": 32}),
            None
        ),
        record(
            "moe.apply",
            "fused",
            "torch.bfloat16",
            json!({"shape": [2, 3]}),
            None
        ),
    ]);
    sandbox.write("rank0.json", format!("{python:#}"));
    sandbox.write(
        "rank1.json",
        json!([
            mm("cpu_packed_mm", 1, Some(6)),
            mm("cpu_dot_mm", 2, Some(90))
        ])
        .to_string(),
    );

    let line = format!("plain-bench replay rank0.json rank1.json {QUICK}");
    let output = sandbox
        .run(&format!("{line} --format json --export e.json"))
        .expect(0)
        .says("has_out of gemm.mm")
        .json();
    let (results, replay) = (list(&output["results"]), &output["replay"]);
    assert_eq!(
        results
            .iter()
            .map(|result| &result["shape"]["M"])
            .collect::<Vec<_>>(),
        [2, 2, 1, 1]
    );
    assert_eq!(
        (
            &replay["captured_calls"],
            &replay["replayed_calls"],
            list(&sandbox.json("e.json")).len()
        ),
        (&json!(100), &json!(98), 4)
    );
    let time = |kernel: &str, m| {
        results
            .iter()
            .find(|it| it["kernel"] == kernel && it["shape"]["M"] == m)
            .unwrap()["latency"]["p50"]
            .as_f64()
            .unwrap()
    };
    let best = |m| time("cpu_dot_mm", m).min(time("cpu_packed_mm", m));
    for (total, expected) in [
        (
            "recorded_us",
            8.0 * time("cpu_packed_mm", 1) + 90.0 * time("cpu_dot_mm", 2),
        ),
        ("best_us", 8.0 * best(1) + 90.0 * best(2)),
    ] {
        assert!(
            (replay[total].as_f64().unwrap() - expected).abs() < 1e-6,
            "{replay:#}"
        );
    }

    let text = sandbox
        .run(&line)
        .expect(0)
        .says("The baseline cpu_packed_mm stands in for \"torch_mm\"")
        .says("Replayed 98 of 100 calls (98.0%)");
    assert!(
        text.out
            .lines()
            .any(|line| line.contains("moe.apply") && line.contains("1.0%"))
    );
    text.says("no kernel here takes the dtype torch.float8_e5m2");
    sandbox
        .run(&format!("{line} --top 1"))
        .expect(0)
        .says("Replayed 90 of 100 calls");
}

#[test]
fn a_maximum_length_is_marked_as_a_bound() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "c.json",
        record(
            "test.first",
            "spin",
            "torch.float32",
            json!({"max_len": 8, "ns": 1}),
            None,
        )
        .to_string(),
    );
    sandbox
        .run(&format!("fixture-bench replay c.json {QUICK}"))
        .expect(0)
        .says("only a maximum length for 1 shape(s), such as test.first len=8, ns=1");
}

#[test]
fn our_own_capture_replays() {
    let sandbox = Sandbox::new();
    sandbox
        .run("CUDA_VISIBLE_DEVICES= @CAPTURE_SHAPES=1 workload layers")
        .expect(0);
    sandbox
        .run(&format!("plain-bench replay shapes.json {QUICK}"))
        .expect(0)
        .says("Shape: K=64, M=8, N=64")
        .says("Replayed 2 of 4 calls");
    sandbox
        .run(&format!(
            "plain-bench replay shapes.json {QUICK} --save shapes.json"
        ))
        .expect(2)
        .says("would overwrite");
}

#[test]
fn records_that_straddle_reads_all_count_and_a_cut_file_warns() {
    let sandbox = Sandbox::new();
    let other = |index: usize| {
        record(
            "a.b",
            &"k".repeat(index % 97),
            "x",
            json!({"scale": -1.5e-3}),
            None,
        )
    };
    let whole = format!("{:#}", Value::from_iter((0..20_000).map(other)));
    sandbox.write("whole.json", &whole);
    sandbox.write("cut.json", &whole[..whole.len() - 30]);
    assert_eq!(
        sandbox
            .run("plain-bench replay whole.json --device cpu")
            .expect(0)
            .says("0 of 20000 calls")
            .warnings(),
        0
    );
    sandbox
        .run("plain-bench replay cut.json --device cpu")
        .expect(0)
        .says("0 of 19999 calls")
        .says("cut.json is cut short");
}

#[test]
fn a_damaged_capture_is_refused_with_its_line() {
    let good = mm("k", 1, None);
    for (content, status, message) in [
        (
            format!("[\n{good},\n{{\"family\": \"gemm\"}}\n]"),
            2,
            "c.json: line 3: missing field `mode`",
        ),
        (format!("[{good},\n\n 7]"), 2, "line 3: expected a record"),
        (
            format!(
                "[{}]",
                good.to_string()
                    .replace("\"timestamp_ns\":1", "\"count\":-1")
            ),
            2,
            "line 1: invalid value",
        ),
        ("tokenspeed partial capture 2\n".into(), 2, "newer version"),
        (
            r#"{"format": "tokenspeed-bench"}"#.into(),
            2,
            "this is a save, not a shape capture",
        ),
        (r#"{"traceEvents": []}"#.into(), 1, "holds no calls"),
        (String::new(), 2, "the file is empty"),
        ("[]".into(), 1, "holds no calls"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("c.json", content);
        sandbox
            .run("plain-bench replay c.json --device cpu")
            .expect(status)
            .says(message);
    }
}

#[test]
fn pythons_decode_records_replay() {
    let sandbox = Sandbox::new();
    let decode = |queries: u64| {
        let shape = json!({
            "batch_size": 2, "total_q": 2 * queries, "num_pages": 900, "page_size": 16, "max_pages_per_seq": 8, "num_q_heads": 4,
            "num_kv_heads": 2, "head_dim": 64, "max_seqlen_q": queries, "max_seqlen_k": 100,
        });
        record(
            "attention.mha_decode_with_kvcache",
            "fa3",
            "torch.bfloat16",
            shape,
            None,
        )
    };
    let brief = json!({"batch": 2, "seq_len": 128, "num_q_heads": 8, "head_dim": 64});
    sandbox.write(
        "c.json",
        json!([
            decode(1),
            decode(4),
            record("attention.decode", "k2", "torch.bfloat16", brief, None)
        ])
        .to_string(),
    );
    let line = format!("plain-bench replay c.json {QUICK}");
    sandbox
        .run(&format!("{line} --save s.json"))
        .expect(0)
        .says("Replayed 3 of 3")
        .says("bound");
    let shape = |heads, kv_heads, page_size, len| json!({"batch": 2, "head_dim": 64, "num_q_heads": heads, "num_kv_heads": kv_heads, "page_size": page_size, "seq_len": len});
    let mut speculative = shape(4, 2, 16, 100);
    speculative["max_seqlen_q"] = 4.into();
    let save = sandbox.json("s.json");
    let replayed = list(&save["results"])
        .iter()
        .map(|result| result["shape"].clone());
    assert_eq!(
        Vec::from_iter(replayed),
        [shape(8, 8, 64, 128), speculative, shape(4, 2, 16, 100)]
    );
}

#[test]
fn a_captured_kernel_that_calls_kernels_counts_once() {
    let sandbox = Sandbox::new();
    let inside = |op: &str, m| {
        let mut call = mm("cpu_dot_mm", m, None);
        call["inside"] = op.into();
        call
    };
    let calls = [
        mm("wrapper", 1, None),
        inside("gemm.mm", 2),
        inside("gemm.mm", 2),
        inside("moe.elsewhere", 3),
    ];
    sandbox.write("shapes.json", json!(calls).to_string());
    let run = sandbox.run(&format!("plain-bench replay shapes.json {QUICK}"));
    let run = run.expect(0).says("2 of 2 calls").says("M=3");
    assert!(!run.out.contains("M=2"), "{}", run.out);
}
