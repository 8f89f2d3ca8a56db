//! `summary`, `merge` and `report`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Sandbox, list};

#[test]
fn summary_reads_a_gpu_tree_of_ours_and_one_of_protons() {
    let sandbox = Sandbox::new();
    let node = |name: &str, metrics: Value, children: Value| json!({"frame": {"name": name}, "metrics": metrics, "children": children});
    let work = |name, count, time| {
        node(
            name,
            json!({"count": count, "time (ns)": time, "device_type": "CUDA"}),
            json!([]),
        )
    };
    let shape = node(
        "<bf16: M=1>",
        json!({"calls": 2, "cpu_time (ns)": 9}),
        json!([work("split", 2, 5000), work("reduce", 2, 1000)]),
    );
    let ours = node("gemm.mm[ours]", json!({}), json!([shape]));
    let protons = node(
        "gemm.mm[protons]",
        json!({"M": 64}),
        json!([work("nvjet", 3, 3000)]),
    );
    let root = node(
        "ROOT",
        json!({}),
        json!([node(
            "forward",
            json!({}),
            json!([ours, protons, work("bare", 1, 1000)])
        )]),
    );
    sandbox.write("p.hatchet", json!([root, {}]).to_string());
    let expected = "Kernel,Shape,Calls,Total (ms),Mean (us),Share\ngemm.mm[ours],bf16: M=1,2,0.006,3.00,60.0%\n\
                    gemm.mm[protons],,3,0.003,1.00,30.0%\nbare,,1,0.001,1.00,10.0%\n";
    assert_eq!(
        sandbox
            .run("plain-bench summary p.hatchet --format csv")
            .expect(0)
            .out,
        expected
    );
    sandbox
        .run("plain-bench summary p.hatchet p.hatchet --top 1")
        .expect(0)
        .says("Top 1 of 3 kernels, 0.020 ms in all");

    sandbox.write(
        "text.hatchet",
        json!([node("ROOT", json!({"count": "n/a"}), json!([])), {}]).to_string(),
    );
    sandbox
        .run("plain-bench summary text.hatchet")
        .expect(2)
        .says("the count of ROOT is not a number");
    sandbox.write("deep.hatchet", "[{\"children\":".repeat(100_000));
    sandbox
        .run("plain-bench summary deep.hatchet")
        .expect(2)
        .says("nested deeper than the limit");
}

#[test]
fn traces_merge_on_one_axis_with_distinct_pids_and_flows() {
    let sandbox = Sandbox::new();
    for (rank, base) in [
        (0, 1_800_000_000_000_002_500u64),
        (1, 1_800_000_000_000_000_000),
    ] {
        let events = json!([
            {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "Trace"}},
            {"ph": "s", "id": 1, "pid": 0, "ts": 1.0},
            {"ph": "f", "id": 1, "pid": 0, "ts": 2.0},
        ]);
        sandbox.write(
            &format!("{rank}.json"),
            json!({"traceEvents": events, "baseTimeNanoseconds": base, "tokenspeed": {"rank": rank}}).to_string(),
        );
    }
    sandbox
        .run("plain-bench merge 0.json 1.json -o all.json")
        .expect(0);
    let merged = sandbox.json("all.json");
    let events = list(&merged["traceEvents"]);
    assert_eq!(
        (&merged["baseTimeNanoseconds"], &events[3]["args"]["name"]),
        (
            &json!(1_800_000_000_000_000_000u64),
            &json!("Trace (rank 1)")
        )
    );
    assert_eq!(
        [1, 2, 4, 5].map(|index| &events[index]["ts"]),
        [3.5, 4.5, 1.0, 2.0]
    );
    for key in ["pid", "id"] {
        assert_eq!(
            BTreeSet::from([1, 2, 4, 5].map(|index| (index / 3, events[index][key].as_u64())))
                .len(),
            2
        );
        assert_ne!(events[1][key], events[4][key]);
    }

    sandbox.write(
        "cut.json",
        r#"{"baseTimeNanoseconds": 1, "traceEvents": [{"ts": "soon"}]}"#,
    );
    sandbox.write("empty.json", "[]");
    for (files, message) in [
        ("cut.json", "ts must be a number"),
        ("empty.json", "either results, tuning tables or traces"),
    ] {
        sandbox
            .run(&format!("plain-bench merge 0.json {files} -o all.json"))
            .expect(2)
            .says(message);
    }
    assert_eq!(sandbox.json("all.json"), merged);
}

#[test]
fn a_report_is_one_offline_page_in_which_names_stay_text() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!(
            "{} --shapes M=1,N=2,K=3;M=4,N=5,K=6 --save s.json --proton-data tree",
            crate::BENCH
        ))
        .expect(0);
    for file in ["s.json", "profile.hatchet"] {
        sandbox.write(
            file,
            std::fs::read_to_string(sandbox.path(file))
                .unwrap()
                .replace("cpu_dot_mm", "<script>alert(1)</script>"),
        );
    }
    sandbox
        .run("plain-bench report s.json profile.hatchet -o out.html")
        .expect(0);
    let page = std::fs::read_to_string(sandbox.path("out.html")).unwrap();
    for part in [
        "Roofline.",
        "Latency by shape",
        "Distribution of",
        "Time by kernel",
        "&lt;script&gt;alert(1)",
    ] {
        assert!(page.contains(part), "no {part}");
    }
    for forbidden in ["<script", "http:", "https:", "src=", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
}
