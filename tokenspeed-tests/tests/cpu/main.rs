//! Everything that runs without a GPU, through the programs that users run.

mod attention;
mod bench;
mod capture;
mod compare;
mod doctor;
mod draw;
mod experts;
mod full_disk;
mod hosts;
mod kernels;
mod lost_time;
mod megakernel;
mod model;
mod nvrtc;
mod nvtx;
mod other_cards;
mod outside;
mod plugins;
mod profiles;
mod reading;
mod released_flags;
mod released_variables;
mod replay;
mod reports;
mod samples;
mod sampling;
mod shapes;
mod signals;
mod stand_in_gpu;
mod step;
#[path = "../support/mod.rs"]
mod support;
mod survival;
mod tuning;
mod verdicts;

use support::server::wait_until;

/// A quick run of the built-in kernels.
const BENCH: &str = "plain-bench --device cpu --bench-iters 3 --warmup-iters 1 --cache warm";

/// Compiles a stand-in for a vendor's library into the sandbox, and returns its path.
fn build_stand_in(sandbox: &support::Sandbox, name: &str) -> String {
    let (source, library) = (
        format!("{}/tests/data/{name}.c", env!("CARGO_MANIFEST_DIR")),
        sandbox.path(&format!("{name}.so")),
    );
    support::finish(
        std::process::Command::new("cc")
            .args(["-shared", "-fPIC", &source, "-o"])
            .arg(&library),
    )
    .expect(0);
    library.display().to_string()
}
