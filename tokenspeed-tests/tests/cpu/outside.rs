//! A user's crate outside the workspace: its own binary, and `cargo xtask bench --with`.

use std::process::Command;

use crate::support::{Finished, Sandbox, finish};

const OUTSIDE: &str = "examples/outside-crate";
const QUICK: &str = "--device cpu --bench-iters 3 --dtype fp32";

fn cargo(args: &str) -> Finished {
    let (mut cargo, target) = (
        Command::new(env!("CARGO")),
        crate::support::program("").join(".."),
    );
    finish(
        cargo
            .args(args.split(' '))
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
            .env("CARGO_TARGET_DIR", target),
    )
}

/// Runs the crate's own binary on the CPU, which must succeed.
fn run_outside(args: &str) -> Finished {
    run_outside_target("", args)
}

/// `target` is empty, or cargo's flags for another program with a space before them.
fn run_outside_target(target: &str, args: &str) -> Finished {
    static COPY_LOCK_FILE: std::sync::Once = std::sync::Once::new();
    // The workspace's versions, so that what it has built is reused.
    COPY_LOCK_FILE.call_once(|| {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        std::fs::copy(
            root.join("Cargo.lock"),
            root.join(OUTSIDE).join("Cargo.lock"),
        )
        .unwrap();
    });
    cargo(&format!(
        "run --quiet --manifest-path {OUTSIDE}/Cargo.toml{target} -- {args} --device cpu --dtype fp32"
    ))
    .expect(0)
}

#[test]
fn its_own_binary_runs_its_kernel_its_op_and_its_plugin() {
    let both = run_outside("--bench-iters 3 --shapes M=2,N=3,K=4;n=100 --spread")
        .says("| naive_mm ")
        .says("| cpu_dot_mm ")
        .says("Op: vector.scale");
    assert_eq!(both.out.matches("PASS").count(), 4);
    both.says("spread of scale: ");
}

#[test]
fn its_plugin_can_take_the_place_of_the_tables() {
    let args = "--bench-iters 3 --shapes n=100";
    assert!(!run_outside(args).says("PASS").out.contains("spread of"));

    let replaced = run_outside_target(" --example spreads_only", args);
    assert_eq!(replaced.out.lines().count(), 1);
    replaced.says("spread of scale: ");
}

#[test]
fn its_run_time_kernel_is_verified_tuned_and_selected() {
    let sandbox = Sandbox::new();
    let verified = run_outside("verify --op moe.topk")
        .says("strided=true")
        .says("ids_dtype=int64");
    assert!(!verified.out.contains("FAIL") && verified.out.contains("topk_by_selection"));

    let table = sandbox.path("tuning.json");
    let problem = "--op moe.topk --shapes tokens=64,experts=256,k=2";
    run_outside(&format!(
        "tune {problem} --bench-iters 3 -o {}",
        table.display()
    ))
    .says("topk_by_selection@PARTIAL=false")
    .says("topk_by_selection@PARTIAL=true");
    assert_eq!(
        sandbox.json("tuning.json")["entries"][0]["kernel"],
        "topk_by_selection"
    );
    run_outside(&format!("explain {problem}")).says("SELECTED");
}

#[test]
#[ignore = "slow: builds in release; `cargo xtask ci` runs it"]
fn with_links_its_kernels_with_no_code_written() {
    cargo(&format!(
        "xtask bench --with {OUTSIDE} {QUICK} --shapes M=2,N=3,K=4;n=100"
    ))
    .expect(0)
    .says("| naive_mm ")
    .says("| scale ");
    cargo(&format!(
        "xtask bench --with {OUTSIDE} {QUICK} --op moe.topk"
    ))
    .expect(0)
    .says("| topk_by_selection ");
    cargo("xtask bench --with nowhere")
        .expect(2)
        .says("cannot read nowhere/Cargo.toml");
}
