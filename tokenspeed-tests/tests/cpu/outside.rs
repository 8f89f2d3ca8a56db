//! A user's crate outside the workspace: its own binary, and `cargo xtask bench --with`.

use std::process::Command;

use crate::support::{Finished, finish};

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

#[test]
fn its_own_binary_runs_its_kernel_its_op_and_its_plugin() {
    // The workspace's versions, so that what it has built is reused.
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    std::fs::copy(
        root.join("Cargo.lock"),
        root.join(OUTSIDE).join("Cargo.lock"),
    )
    .unwrap();
    let run = |flags| {
        cargo(&format!(
            "run --quiet --manifest-path {OUTSIDE}/Cargo.toml -- {QUICK} {flags}"
        ))
        .expect(0)
    };
    let both = run("--shapes M=2,N=3,K=4;n=100 --spread")
        .says("| naive_mm ")
        .says("| cpu_dot_mm ")
        .says("Op: vector.scale");
    assert_eq!(both.out.matches("PASS").count(), 4);
    both.says("spread of scale: ");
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
    cargo("xtask bench --with nowhere")
        .expect(2)
        .says("cannot read nowhere/Cargo.toml");
}
