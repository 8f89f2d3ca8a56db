//! The benchmark with the built-in kernels.

fn main() -> std::process::ExitCode {
    tokenspeed_bench::main()
}
