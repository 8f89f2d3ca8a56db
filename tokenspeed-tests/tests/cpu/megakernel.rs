//! Cycle traces, from the CPU's megakernel to summary, report and merge.

use serde_json::json;
use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{DType, Device, bf16, registry, shape};

use crate::support::{self, Sandbox, ops::op};

#[test]
fn the_twins_trace_is_ordered_and_merges_under_its_launch() {
    support::check_cycle_trace("cpu", "M=2,hidden=256,intermediate=512", 3);
}

#[test]
fn a_stack_that_skips_one_task_is_caught() {
    let (device, op) = (Device::cpu(), op("mlp.decode"));
    let problem = op
        .problem(
            DType::BF16,
            &shape!(M = 1, hidden = 576, intermediate = 1536, blocks = 2),
        )
        .unwrap();
    let verdict = Workbench::new(&device, op, problem, 1)
        .unwrap()
        .check(|operands| {
            operands.get_mut("gate_up")?.view_mut().into_slice()?[..8 * 576].fill(bf16::ZERO);
            registry()?
                .kernel("cpu_mega_mlp")?
                .run_on(&device, operands)
        });
    assert!(verdict.unwrap().mismatches > 0);
}

#[test]
fn memory_is_flat_over_10000_steps() {
    let bytes: Vec<u64> = Sandbox::new()
        .run("workload windows")
        .expect(0)
        .out
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    assert!(bytes[1] < bytes[0] + 8192, "{bytes:?}");
}

#[test]
fn a_summary_is_that_worked_by_hand() {
    let sandbox = Sandbox::new();
    let event = |(worker, kind, start, length): (u32, &str, u32, u32)| json!({"ph": "X", "name": "<b>", "cat": kind, "pid": 0, "tid": worker, "ts": start, "dur": length, "args": {"invocation_id": 4}});
    let events = [
        (0, "task", 0, 2),
        (1, "task", 0, 4),
        (2, "wait", 0, 1),
        (2, "task", 1, 9),
    ]
    .map(event);
    let invocation = json!({"invocationId": 4, "kernelName": "k", "deviceId": 0});
    let mut trace = json!({"traceEvents": events, "megaKernelCycleTrace": {"schemaVersion": 1, "invocations": [invocation], "warnings": ["lost"]}});
    sandbox.write("t.json", trace.to_string());
    let usage = &sandbox
        .run("plain-bench summary t.json --format json")
        .expect(0)
        .says("warning: lost")
        .json()["k"];
    assert_eq!(
        usage["task_types"]["<b>"],
        json!({"count": 3, "total_us": 15.0, "median_us": 4.0, "longest_us": 9.0, "waited_us": 1.0})
    );
    assert_eq!(
        usage["workers"]["2"],
        json!({"tasks": 1, "busy_us": 9.0, "waiting_us": 1.0, "phases_finished_last": 1, "lag_us": 6.0})
    );
    sandbox
        .run("plain-bench summary t.json")
        .expect(0)
        .says("90.0%");
    sandbox.run("plain-bench report t.json").expect(0);
    let page = std::fs::read_to_string(sandbox.path("report.html")).unwrap();
    assert!(
        page.matches("<rect").count() == 4 && page.contains("worker 2") && !page.contains("<b>")
    );

    trace["megaKernelCycleTrace"]["schemaVersion"] = 2.into();
    sandbox.write("t.json", trace.to_string());
    sandbox
        .run("plain-bench summary t.json")
        .expect(2)
        .says("schemaVersion is 2");
}

#[test]
fn a_run_with_no_megakernel_or_no_place_to_write_says_so() {
    let (sandbox, line) = (
        Sandbox::new(),
        "plain-bench cpu_rmsnorm --shapes M=1,N=8 --cache warm --bench-iters 3",
    );
    sandbox
        .run(&format!("{line} --cycle-trace t.json"))
        .expect(1)
        .says("no kernel that ran records its workers");
    sandbox
        .run(&format!("{line} --cycle-trace t.json --save t.json"))
        .expect(2)
        .says("would overwrite");
    assert!(sandbox.files().is_empty());
}
