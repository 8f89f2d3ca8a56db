//! `cargo xtask ci`.

use anyhow::Result;

use crate::{cargo, ptx, run as run_command};

const OUTSIDE: &str = "--manifest-path examples/outside-crate/Cargo.toml";

pub fn run() -> Result<()> {
    ptx::run(&ptx::Args { check: true, folder: None })?;
    for step in [
        "fmt --all --check",
        &format!("fmt --check {OUTSIDE}"),
        "clippy --workspace --all-targets --locked -- -D warnings",
        "clippy --package tokenspeed-kernel --no-default-features --features cuda-13000 -- -D warnings",
        &format!("clippy --all-targets {OUTSIDE} -- -D warnings"),
        "doc --workspace --no-deps --lib",
        "test --workspace",
        "test --workspace --test cpu -- --ignored",
    ] {
        eprintln!("$ cargo {step}");
        run_command(cargo(step).env("RUSTDOCFLAGS", "-D warnings"))?;
    }
    Ok(())
}
