//! The same program as `tokenspeed-bench`, which the tests of this package cannot name.

fn main() -> std::process::ExitCode {
    tokenspeed_bench::main()
}
