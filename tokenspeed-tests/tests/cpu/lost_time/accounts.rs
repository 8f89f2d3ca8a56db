//! Each cause gets its time, and the parts add up.

use serde_json::{Value, json};

use super::made_up::{
    CARD, Report, case, mm, mm_of, node, on_host, save, scope, shape_name, tree, with, work,
};

#[test]
fn a_slow_kernel_a_slow_workload_and_an_idle_gpu_are_told_apart_and_add_up() {
    let decode = vec![
        mm("old", 1, 42.0),
        mm("crowded", 2, 31.0),
        mm_of("starved", 3, work("launch", 1000, 10.0, 15.0, 0.0)),
        work("memcpy", 10, 50.0, 0.0, 0.0),
    ];
    let results = [
        case("old", 1, 42.0),
        case("new", 1, 12.0),
        case("crowded", 2, 11.0),
        case("starved", 3, 10.0),
    ];
    Report::of_run(&tree(vec![scope("decode", 1, decode)]), &results)
        .concludes("The profile holds 98.500 ms, of which up to 68.000 ms (69.0%) could be won.")
        .concludes("That is 83.500 ms of kernels, and 15.000 ms of idle GPU.")
        .concludes("30.000 ms (30.5%), slow kernel, behind the best: gemm.mm[old].")
        .concludes("42.00 us in the workload and 42.00 us alone; new takes 12.00 us; the floor is 10.00 us.")
        .concludes("20.000 ms (20.3%), slower in the workload: gemm.mm[crowded].")
        .concludes("15.000 ms (15.2%), idle GPU: decode. All of it is before gemm.mm[starved] in decode")
        .concludes(
            "98.500 ms = 30.000 + 20.000 + 15.000 + 3.000 (smaller losses) + 30.000 (hardware's floor) \
             + 0.500 (not replayed)",
        )
        .says(
            "gemm.mm[old] bf16: K=64, M=1, N=64 32.000 behind the best 1000 42.00 42.00 12.00 10.00 new \
             gemm.mm[crowded] bf16: K=64, M=2, N=64 21.000 slower in the workload 1000 31.00 11.00",
        )
        .says("memcpy 10 50.00 0.500 0.5% the profile names no op for it");
}

#[test]
fn a_loss_that_is_spread_over_shapes_ranks_by_its_sum() {
    let mut kernels = vec![mm("single", 9, 13.0)];
    let mut results = vec![case("single", 9, 13.0)];
    for (m, us) in [(1, 11.0), (2, 12.0), (3, 11.0)] {
        kernels.push(mm("spread", m, us));
        results.push(case("spread", m, us));
    }
    Report::of_run(&tree(kernels), &results)
        .concludes("above the floor: gemm.mm[spread]. 2.000 ms of it is at bf16: K=64, M=2, N=64 (one of 3")
        .concludes("47.000 ms = 4.000 + 3.000 + 40.000 (hardware's floor)");
}

#[test]
fn neither_a_scope_per_request_nor_a_librarys_many_kernels_hide_a_loss() {
    let mut frames = Vec::new();
    let mut results = Vec::new();
    for m in 1..=8 {
        let launch = work("launch", 1000, 11.0, 2.0, 0.0);
        let kernel = mm_of(&format!("nvjet_{m}"), m, launch);
        frames.push(scope(&format!("request {m}"), 1, vec![kernel]));
        results.push(case("ours", m, 10.0));
    }
    Report::of_run(&tree(frames), &results)
        .concludes("16.000 ms (15.4%), idle GPU: 8 scopes.")
        .concludes("8.000 ms (7.7%), kernel not timed alone: 8 kernels of gemm.mm.")
        .concludes("104.000 ms = 16.000 + 8.000 + 80.000 (hardware's floor)");
}

#[test]
fn the_printed_figures_add_up_although_each_is_rounded() {
    let mut kernels = Vec::new();
    let mut results = Vec::new();
    for (m, us) in [(1, 14.0004), (2, 13.0004), (3, 12.0004), (4, 11.0004)] {
        kernels.push(mm(&format!("k{m}"), m, us));
        results.push(case(&format!("k{m}"), m, us));
    }
    Report::of_run(&tree(kernels), &results)
        .concludes("50.002 ms = 4.000 + 3.000 + 2.000 + 1.002 (smaller losses) + 40.000");
}

#[test]
fn no_more_is_won_than_the_workload_spent() {
    // A quarter faster than alone, as on a warm cache: the best would take 15 µs, not 20.
    let results = [case("k", 1, 40.0), case("best", 1, 20.0)];
    Report::of_run(&tree(vec![mm("k", 1, 30.0)]), &results)
        .concludes("15.000 ms (50.0%), slow kernel, behind the best")
        .concludes("30.000 ms = 15.000 + 5.000 + 10.000 (hardware's floor)")
        .says("On 1 shape, the kernel is faster in the workload than alone");
    Report::of_run(&tree(vec![mm("k", 1, 6.0)]), &results)
        .concludes("shows no loss")
        .concludes("6.000 ms = 6.000 (hardware's floor)");
}

#[test]
fn differences_within_the_noise_are_no_loss() {
    let results = [case("k", 1, 100.0), case("lucky", 1, 99.0)];
    Report::of_run(&tree(vec![mm("k", 1, 101.0)]), &results)
        .concludes("101.000 ms = 89.000 + 10.000 (hardware's floor) + 2.000 (noise)");

    // The same 10% is a loss between steady kernels, and noise beside a scattered one.
    let profile = tree(vec![mm("k", 1, 110.0)]);
    let steady = case("k", 1, 100.0);
    let scattered = with(
        steady.clone(),
        "/timing/samples_us",
        json!([80.0, 100.0, 120.0]),
    );
    Report::of_run(&profile, &[steady]).concludes("10.000 ms (9.1%), slower in the workload");
    Report::of_run(&profile, &[scattered]).concludes("+ 10.000 (noise)");
}

#[test]
fn time_in_which_kernels_overlap_counts_once() {
    let early = mm_of("k", 1, work("launch", 1000, 30.0, 0.0, 18.0));
    Report::of_run(&tree(vec![early]), &[case("k", 1, 12.0)])
        .concludes("That is 30.000 ms of kernels, less 18.000 ms in which they overlap.")
        .concludes("12.000 ms = 2.000 + 10.000 (hardware's floor)")
        .says("the time counts for the one that started first");
}

/// A trace of the product `k` in the scope `serve`: a copy, then a launch of 12 µs after each gap.
fn trace_with_gaps(gaps_us: &[f64]) -> String {
    let copy = json!({
        "ph": "X", "cat": "memcpy", "name": "copy", "pid": 0, "tid": 7, "ts": 100, "dur": 1,
        "args": {"call_stack": ["ROOT", "copy"]},
    });
    let mut events = vec![copy];
    let mut end_us = 101.0;
    for gap_us in gaps_us {
        let args = json!({
            "call_stack": ["ROOT", "serve", "gemm.mm[k]", "launch"],
            "dtype": "torch.bfloat16", "shape": {"K": 64, "M": 1, "N": 64},
        });
        events.push(json!({
            "ph": "X", "cat": "kernel", "name": "launch", "pid": 0, "tid": 7,
            "ts": end_us + gap_us, "dur": 12, "args": args,
        }));
        end_us += gap_us + 12.0;
    }
    json!({"traceEvents": events}).to_string()
}

#[test]
fn a_wait_before_the_first_launch_is_start_up_unless_it_recurs() {
    let results = [case("k", 1, 12.0)];
    Report::of_run(&trace_with_gaps(&[805.0, 5.0, 3.0]), &results)
        .concludes("813.000 us of idle GPU, of which 800.000 us is start-up")
        .concludes("13.000 us (1.5%), idle GPU: serve")
        .concludes(
            "850.000 us = 13.000 + 6.000 + 30.000 (hardware's floor) + 800.000 (start-up) + 1.000",
        )
        .says("whole profile 50.000 us")
        .omits("A tree cannot tell");
    Report::of_run(&trace_with_gaps(&[300.0, 5.0, 300.0]), &results)
        .concludes("605.000 us (94.2%), idle GPU: serve")
        .omits("start-up");
}

#[test]
fn a_kernel_that_is_not_ours_is_set_against_the_best_alone() {
    Report::of_run(&tree(vec![mm("nvjet", 1, 20.0)]), &[case("ours", 1, 13.0)])
        .concludes("7.000 ms (35.0%), kernel not timed alone: gemm.mm[nvjet]")
        .concludes("20.00 us in the workload; ours takes 13.00 us")
        .concludes("20.000 ms = 7.000 + 3.000 + 10.000");
}

#[test]
fn a_kernel_takes_the_time_of_the_kernels_that_it_calls() {
    let inside = vec![work("pack", 1000, 4.0, 0.0, 0.0), mm("inner", 2, 11.0)];
    let shape = scope(&shape_name(1), 1000, inside);
    let outer = node("gemm.mm[outer]", json!({}), vec![shape]);
    let results = [case("outer", 1, 15.0), case("inner", 2, 11.0)];
    Report::of_run(&tree(vec![outer]), &results)
        .concludes("15.00 us in the workload and 15.00 us alone")
        .concludes("15.000 ms = 5.000 + 10.000 (hardware's floor)");
}

#[test]
fn results_of_an_op_that_this_program_lacks_count_too() {
    let mut kernel = mm("k", 1, 12.0);
    kernel["frame"]["name"] = "theirs.mm[k]".into();
    Report::of_run(
        &tree(vec![kernel]),
        &[with(case("k", 1, 12.0), "/family", "theirs")],
    )
    .concludes("2.000 ms (16.7%), slow kernel, above the floor: theirs.mm[k]");
}

fn host_tree() -> String {
    let shape = on_host(&shape_name(1), 1000, 12.0, vec![]);
    let kernel = node("gemm.mm[k]", json!({}), vec![shape]);
    tree(vec![on_host("tokenize", 10, 700.0, vec![kernel])])
}

fn on_cpu(case: Value) -> Value {
    with(
        case,
        "/environment",
        json!({"device": "EPYC", "platform": "cpu:x86_64"}),
    )
}

#[test]
fn the_hosts_time_outside_kernels_is_a_part() {
    Report::of_run(&host_tree(), &[on_cpu(case("k", 1, 12.0))])
        .concludes("7.000 ms (36.8%), outside kernels: tokenize")
        .concludes("19.000 ms = 7.000 + 2.000 + 10.000 (hardware's floor)");
}

#[test]
fn ranks_add_up_and_each_kind_of_hardware_has_its_own_conclusion() {
    let results = save(&[case("k", 1, 12.0), on_cpu(case("k", 1, 12.0))]);
    Report::of(&[
        ("rank1", &tree(vec![mm("k", 1, 20.0)])),
        ("host", &host_tree()),
        ("rank0", &tree(vec![mm("k", 1, 12.0)])),
        ("run.json", &results),
    ])
    .concludes("32.000 ms = 8.000 + 4.000 + 20.000 (hardware's floor)")
    .concludes(&format!(
        "From rank0, rank1, added up, against results from {CARD}."
    ))
    .concludes("19.000 ms = 7.000")
    .concludes("From host, against results from EPYC.")
    .says("rank0 12.000 0.000 rank1 20.000 0.000");
}

#[test]
fn a_hosts_profile_is_not_compared_with_a_gpus_results() {
    Report::of_run(&host_tree(), &[case("k", 1, 12.0)])
        .concludes(
            "The profile timed the host and the results are from NVIDIA H100, so they are not",
        )
        .omits("could be won");
}
