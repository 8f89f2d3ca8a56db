fn main() -> std::process::ExitCode {
    tokenspeed_bench::App::new()
        .add_plugins(tokenspeed_bench::DefaultPlugins)
        .add_plugins(my_kernels::spread::plugin)
        .run()
}
