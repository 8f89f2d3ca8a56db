//! The benchmark with kernels that are wrong, crash, or take a known time.

mod flawed;
mod known_time;

use tokenspeed_kernel::cuda::Module;

static MODULE: Module = Module::new(include_str!("ptx/fixtures.ptx"));

fn main() -> std::process::ExitCode {
    tokenspeed_bench::main()
}
