//! Profiles of an unchanged program, however it ends.

use serde_json::{Value, json};

use crate::{
    build_stand_in,
    support::{Sandbox, frame, list, total},
    wait_until,
};

const HOST: &str = "@PROFILE=1 @PROFILE_BACKEND=host";
const RMS: &str = "norm.rms[rms]";

fn scopes(trace: &Value) -> Vec<&Value> {
    list(&trace["traceEvents"])
        .iter()
        .filter(|event| event["cat"] == "scope")
        .collect()
}

#[test]
fn nothing_is_written_unless_asked_for() {
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox
            .run("@PROFILE=off @CAPTURE_SHAPES= workload")
            .expect(0)
            .err,
        ""
    );
    assert_eq!(sandbox.files(), [""; 0]);
}

#[test]
fn the_environment_is_read_only_once() {
    assert_eq!(
        Sandbox::new()
            .run(&format!("{HOST} workload bootstrap"))
            .expect(0)
            .out,
        "active: true\nactive: false\n"
    );
}

#[test]
fn a_tree_has_time_by_shape_with_costs_and_metrics() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!("{HOST} CUDA_VISIBLE_DEVICES= workload layers"))
        .expect(0);
    let tree = sandbox.json("profile.hatchet");
    let metrics = &frame(
        &tree,
        &["layer", "gemm.mm[cpu_packed_mm]", "<bf16: K=64, M=8, N=64>"],
    )["metrics"];
    assert_eq!(
        ["count", "flops16", "bytes"].map(|name| &metrics[name]),
        [2, 2 * 2 * 8 * 64 * 64, 2 * 2 * (512 + 4096 + 512)]
    );
    assert!(
        metrics["time (ns)"].as_u64() > Some(0)
            && metrics["M"].is_null()
            && metrics["dtype"].is_null()
    );
    assert_eq!(frame(&tree, &["layer"])["metrics"]["tokens"], 16);

    sandbox
        .run(&format!(
            "{HOST} CUDA_VISIBLE_DEVICES= @PROFILE_HOOK=none @PROFILE_OUTPUT_FORMAT=hatchet_msgpack workload layers"
        ))
        .expect(0);
    let packed: Value =
        rmp_serde::from_slice(&std::fs::read(sandbox.path("profile.hatchet_msgpack")).unwrap())
            .unwrap();
    assert_eq!(
        (
            total(frame(&packed, &["layer", RMS]), "count"),
            total(&packed[0], "flops16")
        ),
        (2, 0)
    );
}

#[test]
fn a_trace_has_dtype_and_shape_in_its_args() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@PROFILE=Yes @PROFILE_BACKEND=host @PROFILE_DATA=trace @PROFILE_OUTPUT=new/env_profile workload")
        .expect(0);
    let trace = sandbox.json("new/env_profile.chrome_trace");
    let expected = json!({"call_stack": ["ROOT", RMS], "dtype": "torch.float32", "shape": {"rows": 2, "step": 0}, "scope_id": 2});
    assert_eq!(
        (scopes(&trace).len(), &scopes(&trace)[1]["args"]),
        (3, &expected)
    );
    let age = std::time::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_secs()
        .abs_diff(trace["baseTimeNanoseconds"].as_u64().unwrap() / 1_000_000_000);
    assert!(age < 600);
}

#[test]
fn exit_a_panic_and_running_threads_leave_complete_files() {
    for (ending, status, calls, open_scope) in [
        ("exit", 3, 3, "sampling.exit[exit_inside]"),
        ("panic", 101, 3, "doomed"),
        ("threads", 0, 12, RMS),
    ] {
        for data in ["tree", "trace"] {
            let sandbox = Sandbox::new();
            assert_eq!(
                sandbox
                    .run(&format!(
                        "{HOST} @PROFILE_DATA={data} @CAPTURE_SHAPES=1 workload {ending}"
                    ))
                    .expect(status)
                    .warnings(),
                0
            );
            assert_eq!(
                list(&sandbox.json("shapes.json"))
                    .iter()
                    .filter(|record| record["kernel_name"] == "rms")
                    .count(),
                calls
            );
            assert_eq!(sandbox.files().len(), 2);
            if data == "tree" {
                let tree = sandbox.json("profile.hatchet");
                let outer = frame(&tree, &[open_scope]);
                assert!(total(outer, "count") > 0 && total(&tree[0], "count") >= calls as u64);
            } else {
                let trace = sandbox.json("profile.chrome_trace");
                let lanes: Vec<_> = scopes(&trace)
                    .iter()
                    .filter(|event| event["name"] == RMS)
                    .map(|event| event["tid"].as_u64())
                    .collect();
                assert_eq!(
                    (
                        lanes.len(),
                        std::collections::BTreeSet::from_iter(lanes).len()
                    ),
                    (calls, calls / 3)
                );
            }
        }
    }
}

#[test]
fn a_bad_setting_is_one_warning_and_the_program_goes_on() {
    for (settings, cause, files) in [
        ("@PROFILE=banana", "TOKENSPEED_KERNEL_PROFILE is ignored", 0),
        (
            "@PROFILE=1 @PROFILE_BACKEND=host @PROFILE_DATA=forest",
            "unknown profile data \"forest\"; expected tree, trace",
            1,
        ),
        (
            "@PROFILE=1 @PROFILE_BACKEND=host @PROFILE_FLUSH_INTERVAL=-1",
            "not a positive number",
            1,
        ),
        (
            "@PROFILE=1 @PROFILE_BACKEND=cupti @CUPTI_PATH=./absent.so",
            "profiling is off: CUPTI from TOKENSPEED_KERNEL_CUPTI_PATH",
            0,
        ),
        (
            "@PROFILE=1 @PROFILE_BACKEND=roctracer @ROCTRACER_PATH=./absent.so",
            "absent.so",
            0,
        ),
        (
            "@CAPTURE_SHAPES=1 @CAPTURE_SHAPES_MODE=some",
            "unknown capture mode",
            1,
        ),
        (
            "TOKENSPEED_NVTX=1 NVTX_INJECTION64_PATH=./absent.so",
            "NVTX is off",
            0,
        ),
    ] {
        let sandbox = Sandbox::new();
        assert_eq!(
            sandbox
                .run(&format!("{settings} workload"))
                .expect(0)
                .says(cause)
                .warnings(),
            1,
            "{settings}"
        );
        assert_eq!(sandbox.files().len(), files, "{settings}");
    }
}

#[test]
fn an_unwritable_output_is_rescued_at_exit() {
    let sandbox = Sandbox::new();
    let run = sandbox
        .run(&format!("{HOST} @PROFILE_OUTPUT=/proc/nowhere/p workload"))
        .expect(0)
        .says("/proc/nowhere/p.hatchet");
    let rescued = run
        .err
        .split_once("is in ")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap();
    assert_eq!(
        total(&crate::support::read_json(rescued.as_ref())[0], "count"),
        3
    );
}

#[test]
fn ranks_and_forked_children_have_files_of_their_own() {
    for launcher in [
        "RANK=2 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=1",
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4",
        "SLURM_PROCID=2 SLURM_NTASKS=4",
    ] {
        let sandbox = Sandbox::new();
        sandbox
            .run(&format!(
                "{launcher} {HOST} @PROFILE_OUTPUT=v1.2 @CAPTURE_SHAPES=1 workload"
            ))
            .expect(0);
        sandbox
            .run(&format!(
                "{launcher} {HOST} @PROFILE_OUTPUT=own{{rank}} workload"
            ))
            .expect(0);
        assert_eq!(
            sandbox.files(),
            ["own2.hatchet", "shapes-rank2.json", "v1.2-rank2.hatchet"]
        );
    }
    for (scenario, parent_calls) in [("fork", 4), ("fork-first", 1)] {
        let sandbox = Sandbox::new();
        sandbox
            .run(&format!("{HOST} @CAPTURE_SHAPES=1 workload {scenario}"))
            .expect(0);
        let [child_tree, tree, child_shapes, shapes] = &sandbox.files()[..] else {
            panic!("{:?}", sandbox.files())
        };
        assert!(child_tree.starts_with("profile-pid") && child_shapes.starts_with("shapes-pid"));
        assert_eq!(
            [tree, child_tree].map(|file| total(&sandbox.json(file)[0], "count")),
            [parent_calls, 1]
        );
        assert_eq!(
            [shapes, child_shapes].map(|file| list(&sandbox.json(file)).len() as u64),
            [parent_calls, 1]
        );
    }
}

#[test]
fn a_forked_child_can_work_on_all_cores() {
    assert_eq!(
        Sandbox::new().run("workload fork-gemm").expect(0).out,
        "0\n0\n"
    );
}

#[test]
fn two_live_processes_keep_their_files_apart_and_a_later_one_takes_the_name() {
    let (sandbox, both) = (Sandbox::new(), format!("{HOST} @CAPTURE_SHAPES=1 workload"));
    let mut first = sandbox.command(&format!("{both} hang")).spawn().unwrap();
    wait_until("a partial capture", || {
        sandbox.path("shapes.json.partial").exists()
    });
    let second = sandbox.run(&both);
    let mut files = sandbox.files();
    // The first one's locks and partial tree.
    files.retain(|name| !name.starts_with('.') && name != "profile.hatchet.partial");
    first.kill().and(first.wait()).unwrap();
    assert_eq!(
        second
            .expect(0)
            .says("another process records to")
            .warnings(),
        2
    );
    let [tree, shapes, partial] = &files[..] else {
        panic!("{files:?}")
    };
    assert!(
        tree.starts_with("profile-pid")
            && shapes.starts_with("shapes-pid")
            && partial == "shapes.json.partial"
    );

    sandbox.run(&both).expect(0);
    assert_eq!(
        (
            total(&sandbox.json("profile.hatchet")[0], "count"),
            list(&sandbox.json("shapes.json")).len()
        ),
        (3, 3)
    );
}

#[test]
fn an_output_that_ends_in_a_slash_is_a_folder() {
    let sandbox = Sandbox::new();
    let line = format!(
        "{HOST} @PROFILE_OUTPUT=out/ @CAPTURE_SHAPES=1 @CAPTURE_SHAPES_OUTPUT=out/ workload"
    );
    assert_eq!(sandbox.run(&line).expect(0).warnings(), 0);
    assert_eq!(total(&sandbox.json("out/profile.hatchet")[0], "count"), 3);
    assert_eq!(list(&sandbox.json("out/shapes.json")).len(), 3);
}

#[test]
fn parts_go_on_after_those_of_an_earlier_profile() {
    let (sandbox, line) = (
        Sandbox::new(),
        format!("{HOST} @PROFILE_MODE=periodic_flushing workload"),
    );
    assert_eq!(sandbox.run(&line).expect(0).warnings(), 0);
    assert_eq!(
        sandbox
            .run(&line)
            .expect(0)
            .says("starts at part_1")
            .warnings(),
        1
    );
    assert_eq!(
        sandbox.files(),
        ["profile.part_0.hatchet", "profile.part_1.hatchet"]
    );
}

#[test]
fn variables_left_exported_do_not_make_a_replay_replace_its_input() {
    let (sandbox, exported) = (
        Sandbox::new(),
        format!("{HOST} @CAPTURE_SHAPES=1 CUDA_VISIBLE_DEVICES="),
    );
    sandbox
        .run(&format!("{exported} workload layers"))
        .expect(0);
    let read = || ["shapes.json", "profile.hatchet"].map(|file| sandbox.json(file));
    let before = read();
    sandbox
        .run(&format!("{exported} plain-bench replay shapes.json"))
        .expect(2)
        .says("unset TOKENSPEED_KERNEL_CAPTURE_SHAPES");
    sandbox
        .run(&format!("{exported} plain-bench summary profile.hatchet"))
        .expect(0);
    assert_eq!(read(), before);
}

#[test]
fn finished_parts_survive_a_kill() {
    let sandbox = Sandbox::new();
    let mut child = sandbox
        .command(&format!(
            "{HOST} @PROFILE_MODE=periodic_flushing @PROFILE_FLUSH_INTERVAL=1 workload hang"
        ))
        .spawn()
        .unwrap();
    wait_until("a part", || sandbox.path("profile.part_0.hatchet").exists());
    child.kill().and(child.wait()).unwrap();
    assert_eq!(
        total(
            frame(&sandbox.json("profile.part_0.hatchet"), &[RMS]),
            "count"
        ),
        3
    );
}

#[test]
fn roctracer_puts_device_time_under_the_scope_and_counts_what_it_lost() {
    let sandbox = Sandbox::new();
    let line = format!(
        "@PROFILE=1 @PROFILE_BACKEND=roctracer @ROCTRACER_PATH={} workload hip",
        build_stand_in(&sandbox, "roctracer")
    );
    sandbox.run(&line).expect(0).says("dropped 1 of 3 records");
    let tree = sandbox.json("profile.hatchet");
    let kernel = frame(
        &tree,
        &["gemm.hip[hip_launch]", "<ns=1000>", "stand_in_kernel"],
    );
    assert_eq!(
        kernel["metrics"],
        json!({"count": 2, "time (ns)": 2000, "device_id": "2", "device_type": "HIP"})
    );
    assert_eq!(tree[0]["metrics"]["dropped_records"], 1);
}

#[test]
fn roctracer_says_when_it_has_recorded_nothing() {
    let sandbox = Sandbox::new();
    let library = build_stand_in(&sandbox, "roctracer");
    let line = format!("@PROFILE=1 @PROFILE_BACKEND=roctracer @ROCTRACER_PATH={library} workload");
    let run = sandbox.run(&line).expect(0);
    assert_eq!(run.says("after the profile started").warnings(), 1);
}

#[test]
fn guards_that_close_out_of_order_give_one_warning_with_the_remedy() {
    let run = Sandbox::new().run(&format!("{HOST} workload crossed"));
    let run = run.expect(0).says("the scope \"first\" closed before");
    assert_eq!(run.says("in_scope").warnings(), 1);
}
