//! The benchmark with kernels that are wrong, crash, misbehave, or take a known time.

mod flawed;
mod known_time;
mod ranged;
mod unruly;

use tokenspeed_kernel::cuda::{Module, embed_ptx};

static MODULE: Module = embed_ptx!("fixtures", sm_80);

fn main() -> std::process::ExitCode {
    tokenspeed_bench::main()
}
