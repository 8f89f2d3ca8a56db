//! Results that cannot be trusted, or do not fit the profile, are not used in silence.

use serde_json::{Value, json};

use super::made_up::{Report, case, mm, mm_of, node, save, scope, tree, tree_on, with, work};

#[test]
fn only_a_kernel_that_passed_is_the_best() {
    let results = [
        case("k", 1, 30.0),
        with(case("wrong", 1, 11.0), "/outcome", "wrong"),
        with(case("unchecked", 1, 12.0), "/outcome", "unverified"),
        case("impossible", 1, 1.0),
        case("flaky", 1, 13.0),
        with(case("flaky", 1, 13.0), "/outcome", "wrong"),
        case("right", 1, 25.0),
    ];
    Report::of_run(&tree(vec![mm("k", 1, 30.0)]), &results)
        .concludes("right takes 25.00 us")
        .concludes("30.000 ms = 15.000 + 5.000 + 10.000")
        .concludes("wrong gives a wrong result on 1 shape")
        .concludes("impossible is faster than the hardware allows")
        .says("kernels were timed without a check");
}

#[test]
fn a_wrong_kernel_in_the_workload_is_named_and_has_no_time_alone() {
    let profile = tree(vec![mm("k", 1, 30.0)]);
    let wrong = with(case("k", 1, 30.0), "/outcome", "wrong");
    let warning = "The workload ran gemm.mm[k], which gives a wrong result on 1 shape.";
    Report::of_run(&profile, &[wrong.clone(), case("right", 1, 12.0)])
        .concludes(warning)
        .concludes("18.000 ms (60.0%), kernel not timed alone");
    Report::of_run(&profile, &[wrong])
        .concludes(warning)
        .says("no kernel was both verified and timed on it");
}

#[test]
fn the_newest_run_of_the_workloads_kernel_counts() {
    let on_day = |day: u8, case| with(case, "/timestamp", format!("2026-01-0{day}T00:00:00"));
    Report::of(&[
        ("c.json", &save(&[on_day(1, case("k", 1, 50.0))])),
        ("b.json", &save(&[on_day(2, case("k", 1, 20.0))])),
        ("a.json", &save(&[on_day(3, case("other", 1, 11.0))])),
        ("profile", &tree(vec![mm("k", 1, 20.0)])),
    ])
    .concludes("20.00 us in the workload and 20.00 us alone; the floor");
}

#[test]
fn work_without_a_result_keeps_its_time_and_its_reason() {
    let pooled = scope(
        "<other shapes>",
        1000,
        vec![work("launch", 1000, 7.0, 0.0, 0.0)],
    );
    let kernels = vec![
        mm("k", 1, 12.0),
        mm("k", 2, 31.0),
        node("gemm.mm[k]", json!({}), vec![pooled]),
    ];
    Report::of_run(&tree(kernels), &[case("k", 1, 12.0)])
        .concludes("50.000 ms = 2.000 + 10.000 (hardware's floor) + 38.000 (not replayed)")
        .concludes("38.000 ms (76.0%) was not replayed or has no known floor, and may hold larger")
        .says("M=2, N=64 1000 31.00 31.000 62.0% the results lack this shape")
        .says("other shapes 1000 7.00 7.000 14.0% the tree has pooled these shapes");
}

#[test]
fn results_of_other_shapes_are_said_to_be_so() {
    Report::of_run(&tree(vec![mm("k", 1, 12.0)]), &[case("k", 2, 12.0)])
        .concludes("The results have a usable time for none of the profile's shapes.")
        .concludes("tokenspeed-bench replay profile --save run.json");
}

#[test]
fn a_profile_says_what_it_lacks() {
    let metrics = json!({"count": 1000, "device_type": "CUDA", "time (ns)": 12e6});
    let kernel = mm_of("k", 1, node("launch", metrics, vec![]));
    let root = node("ROOT", json!({"dropped_records": 7}), vec![kernel]);
    Report::of_run(&json!([root, {}]).to_string(), &[case("k", 1, 12.0)])
        .concludes("The profile lacks 7 records that its backend dropped")
        .concludes("All of it is the kernels' time, as it does not tell when the GPU was idle.");
}

#[test]
fn without_a_ceiling_no_floor_is_made_up() {
    let results = [("k", 20.0), ("best", 15.0)];
    let results = results.map(|(kernel, us)| with(case(kernel, 1, us), "/roofline", Value::Null));
    Report::of_run(&tree(vec![mm("k", 1, 20.0)]), &results)
        .concludes("20.000 ms = 5.000 + 15.000 (floor unknown)");
}

#[test]
fn another_timer_and_a_warm_cache_are_pointed_out() {
    let profile = tree(vec![mm("k", 1, 20.0)]);
    let result = case("k", 1, 12.0);
    Report::of_run(&profile, &[with(result.clone(), "/timing/timer", "events")])
        .concludes("not from the timer cupti");
    Report::of_run(&profile, &[with(result.clone(), "/timing/cache", "warm")])
        .says("the times alone are on a warm cache");
    Report::of_run(&profile, &[result])
        .omits("timer cupti")
        .omits("warm cache");
}

#[test]
fn results_from_another_card_are_refused_or_doubted() {
    let report_on = |arch: &str, bus_width: u64| {
        let card = json!({"arch": arch, "bus_width": bus_width, "memory_clock_rate": 2_619_000});
        let profile = tree_on(json!({"CUDA": {"0": card}}), vec![mm("k", 1, 20.0)]);
        Report::of_run(&profile, &[case("k", 1, 12.0)])
    };
    report_on("90", 5120)
        .concludes("could be won")
        .omits("another card");
    report_on("90", 7680).concludes("probably from another card: its memory bus carries 5028 GB/s");
    report_on("80", 5120)
        .concludes("The profile timed a GPU of nvidia:8.0 and the results are from NVIDIA H100")
        .omits("could be won");

    let kernel =
        json!({"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1, "dur": 5});
    let trace = json!({"deviceProperties": [{"name": "NVIDIA H200"}], "traceEvents": [kernel]});
    Report::of_run(&trace.to_string(), &[case("k", 1, 12.0)])
        .concludes("The profile timed NVIDIA H200 and the results are from NVIDIA H100");
}
