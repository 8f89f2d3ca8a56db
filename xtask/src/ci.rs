//! `cargo xtask ci`.

use anyhow::Result;

use crate::{cargo, compat, ptx, run as run_command, toolchain::Toolchain};

const OUTSIDE: &str = "--manifest-path examples/outside-crate/Cargo.toml";

pub fn run() -> Result<()> {
    ptx::regenerate_and_compare()?;
    for step in [
        "fmt --all --check",
        &format!("fmt --check {OUTSIDE}"),
        "clippy --workspace --all-targets --locked -- -D warnings",
        "clippy --package tokenspeed-kernel --no-default-features --features cuda-13000 -- -D warnings",
        &format!("clippy --all-targets {OUTSIDE} -- -D warnings"),
        "clippy --package llama --features text -- -D warnings",
        "doc --workspace --no-deps --lib",
        "test --workspace",
    ] {
        eprintln!("$ cargo {step}");
        run_command(cargo(step).env("RUSTDOCFLAGS", "-D warnings"))?;
    }

    // These need NVRTC or MPI, or take long. `--workspace` reuses the build of the tests above.
    let nvrtc = Toolchain::find()?.library;
    run_command(
        cargo("test --workspace --lib --test cpu -- --ignored")
            .env("TOKENSPEED_KERNEL_NVRTC_PATH", nvrtc),
    )?;

    compat::run()
}
