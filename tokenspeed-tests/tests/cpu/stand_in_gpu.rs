//! The host's side of the GPU timers and the CUPTI backend, against a stand-in for the driver.

use serde_json::json;

use crate::{
    build_stand_in,
    support::{Finished, Sandbox, finish, frame, list, result_of, server::Server, total},
};

fn run(sandbox: &Sandbox, line: &str) -> Finished {
    finish(&mut command(sandbox, line))
}

fn command(sandbox: &Sandbox, line: &str) -> std::process::Command {
    let library = build_stand_in(sandbox, "cuda");
    for name in ["libcuda.so", "libcuda.so.1"] {
        let _ = std::os::unix::fs::symlink(&library, sandbox.path(name));
    }
    sandbox.command(&format!(
        "LD_LIBRARY_PATH={} @CUPTI_PATH={library} {line}",
        sandbox.path("").display()
    ))
}

#[test]
fn device_timers_leave_out_the_gate_the_cache_clear_and_host_gaps() {
    for timer in ["cupti", "events", "graph"] {
        for cache in ["cold", "warm"] {
            let line = format!(
                "fixture-bench --op test.first --shapes len=1,ns=5000 --timer {timer} --cache {cache} --bench-iters 3 --format json"
            );
            let save = run(&Sandbox::new(), &line).expect(0).json();
            let timing = |kernel| &result_of(&save, kernel)["timing"];
            for kernel in [
                "spin",
                "spin_after_host_delay",
                "spin_in_halves_with_host_gap",
                "spin_on_side_stream",
            ] {
                let is_five =
                    |time: &serde_json::Value| (time.as_f64().unwrap() - 5.0).abs() < 1e-3;
                assert!(
                    list(&timing(kernel)["samples_us"]).iter().all(is_five),
                    "{timer} {cache} {kernel}: {}",
                    timing(kernel)
                );
            }
            assert_eq!(timing("spin")["timer"], timer);
            let notes = list(&timing("spin")["notes"]);
            match (timer, cache) {
                ("graph", "warm") => assert!(notes[0].to_string().contains("share their values")),
                _ => assert!(notes.is_empty()),
            }
            assert!(
                timing("spin_and_synchronize")["notes"]
                    .to_string()
                    .contains("waits for the device")
            );
            assert_eq!(
                timing("spin_on_side_stream")["timer"],
                if timer == "graph" { "events" } else { timer }
            );
        }
    }
}

#[test]
fn a_held_cupti_is_named_and_the_work_goes_on() {
    let (sandbox, bench) = (
        Sandbox::new(),
        "STAND_IN_HELD=1 fixture-bench spin --shapes len=1,ns=5000 --bench-iters 3",
    );
    run(&sandbox, bench)
        .expect(0)
        .says("timed by events")
        .says("held by another tool");
    run(&sandbox, &format!("{bench} --timer cupti"))
        .expect(1)
        .says("held by another tool");
    assert_eq!(
        run(&sandbox, "STAND_IN_HELD=1 @PROFILE=1 workload layers")
            .expect(0)
            .says("Nsight")
            .warnings(),
        1
    );
}

#[test]
fn graph_replays_count_in_the_profile_and_the_capture() {
    let sandbox = Sandbox::new();
    assert_eq!(
        run(&sandbox, "@PROFILE=1 @CAPTURE_SHAPES=1 workload graph")
            .expect(0)
            .err,
        ""
    );
    let tree = sandbox.json("profile.hatchet");
    let captured = frame(&tree, &["captured", "gemm.mm[mma_mm]"]);
    assert_eq!(
        ["count", "time (ns)", "calls", "flops16"].map(|metric| total(captured, metric)),
        [300, 300_000, 300, 300 * 2 * 8 * 64 * 64]
    );
    assert_eq!(
        (
            total(&tree[0], "count"),
            list(&sandbox.json("shapes.json")).len()
        ),
        (300, 300)
    );
    assert_eq!(tree[1]["CUDA"]["0"]["arch"], "80");
    assert_eq!(tree[1]["CUDA"]["0"]["name"], "Stand-in");

    let line = "@PROFILE=1 @PROFILE_DATA=trace workload graph";
    run(&sandbox, line).expect(0);
    let trace = sandbox.json("profile.chrome_trace");
    assert_eq!(
        trace["deviceProperties"],
        json!([{"id": 0, "name": "Stand-in"}])
    );
    let summary = sandbox.run("plain-bench summary profile.chrome_trace --format json");
    assert_eq!(summary.expect(0).json()["kernels"][0]["calls"], 300);
}

#[test]
fn refused_pc_sampling_is_one_warning_and_kernels_are_still_timed() {
    let sandbox = Sandbox::new();
    assert_eq!(
        run(
            &sandbox,
            "@PROFILE=1 @PROFILE_MODE=pcsampling workload layers"
        )
        .expect(0)
        .says("only timed")
        .warnings(),
        1
    );
    assert_eq!(
        total(
            frame(
                &sandbox.json("profile.hatchet"),
                &["layer", "gemm.mm[mma_mm]"]
            ),
            "count"
        ),
        2
    );
}

#[test]
fn pc_sampling_refuses_a_cupti_whose_samples_have_another_size() {
    let old = "STAND_IN_CUPTI_12_3=1 @PROFILE=1";
    let sandbox = Sandbox::new();
    let line = format!("{old} @PROFILE_MODE=pcsampling workload layers");
    let refused = run(&sandbox, &line).expect(0);
    refused.says("pcsampling needs the CUPTI of CUDA 12.4 or later");
    assert!(!sandbox.path("profile.hatchet").exists());

    let timed = run(&sandbox, &format!("{old} workload layers"));
    assert_eq!(timed.expect(0).err, "");
}

#[test]
fn a_signal_ends_a_process_whose_gpu_hangs_and_leaves_its_profile() {
    let sandbox = Sandbox::new();
    let mut command = command(&sandbox, "STAND_IN_HANGS=1 @PROFILE=1 server gpu");
    let run = Server::start(&mut command).stop(libc::SIGINT);
    run.expect(-libc::SIGINT).says("the device is still busy");
    let tree = sandbox.json("profile.hatchet");
    assert_eq!(total(frame(&tree, &["server.step[step]"]), "calls"), 3);
    assert!(total(&tree[0], "time (ns)") > 0);
}

#[test]
fn lost_pc_samples_are_counted_in_a_warning() {
    run(
        &Sandbox::new(),
        "STAND_IN_LOSES_SAMPLES=1 @PROFILE=1 @PROFILE_MODE=pcsampling workload layers",
    )
    .expect(0)
    .says("no samples of 2 of 2 launches")
    .says("dropped 14 PC samples");
}

#[test]
fn the_profiler_and_the_timer_share_cupti() {
    let sandbox = Sandbox::new();
    let line = "fixture-bench spin --shapes len=1,ns=5000 --warmup-iters 1 --bench-iters 3 --proton --format json";
    assert_eq!(
        result_of(&run(&sandbox, line).expect(0).json(), "spin")["latency"]["p50"],
        5.0
    );
    let summary = sandbox
        .run("plain-bench summary bench_spin.chrome_trace --format csv")
        .expect(0);
    summary.says("test.first[spin],\"fp32: len=1, ns=5000\",8,0.040,5.00,");
}

#[test]
fn a_refused_nvml_query_loses_only_its_own_answer() {
    let sandbox = Sandbox::new();
    let nvml = build_stand_in(&sandbox, "nvml");
    std::os::unix::fs::symlink(nvml, sandbox.path("libnvidia-ml.so.1")).unwrap();
    let clocks = |sm: u32, memory: u32, throttling: &[&str]| json!({"lowest_sm_mhz": sm, "highest_sm_mhz": sm, "memory_mhz": memory, "throttling": throttling});
    let capped = ["power cap"];
    for (refused, driver, clocks, note) in [
        (
            "",
            Some("550.1"),
            clocks(1400, 1600, &capped),
            "to 1400 MHz: power cap",
        ),
        ("version", None, clocks(1400, 1600, &capped), ""),
        ("reasons", Some("550.1"), clocks(1400, 1600, &[]), ""),
        ("memory", Some("550.1"), clocks(1400, 0, &capped), ""),
        (
            "sm",
            Some("550.1"),
            clocks(0, 1600, &capped),
            "throttled: power cap",
        ),
        ("card", Some("550.1"), json!(null), ""),
    ] {
        let line = format!(
            "STAND_IN_REFUSES={refused} fixture-bench spin --shapes len=1,ns=5000 --bench-iters 3 --format json"
        );
        let save = run(&sandbox, &line).expect(0).says(note).json();
        let result = result_of(&save, "spin");
        assert_eq!(result["timing"]["clocks"], clocks, "{refused}");
        assert_eq!(result["environment"]["driver"], json!(driver), "{refused}");
    }
}

#[test]
fn an_arithmetic_ceiling_is_shown_only_for_the_dtypes_own_instruction() {
    for (arch, dtype, is_known) in [
        (80, "bf16", true),
        (80, "fp8", true),
        (89, "bf16", true),
        (89, "fp8", false),
        (90, "fp8", true),
        (100, "bf16", false),
        (120, "fp8", false),
    ] {
        let sandbox = Sandbox::new();
        let line = format!(
            "STAND_IN_ARCH={arch} plain-bench mma_mm --dtype {dtype} --shapes M=1,N=64,K=64;M=256,N=256,K=256 \
             --no-verify --bench-iters 3 --save s.json"
        );
        let text = run(&sandbox, &line).out;
        let conditions = text.lines().find(|line| line.contains("Ceilings")).unwrap();
        assert_eq!(conditions.contains("TFLOPs"), is_known, "{text}");
        let save = sandbox.json("s.json");
        let peak = &result_of(&save, "mma_mm")["roofline"]["peak_tflops"];
        assert_eq!(peak.is_null(), !is_known, "sm_{arch} {dtype}");

        // One row is bound by memory on any card.
        let rows = Vec::from_iter(text.lines().filter(|line| line.starts_with("| mma_mm")));
        assert!(rows[0].contains("% memory"), "{text}");
        assert_eq!(rows[1].contains('%'), is_known, "{text}");
        sandbox.run("plain-bench report s.json").expect(0);
    }
}
