//! The bench with our own report in place of the built-in tables.

use my_kernels::spread::print_spreads;
use tokenspeed_bench::{App, DefaultPlugins, Stage, plugins};

fn spreads(app: &mut App) {
    app.add_systems(Stage::Report, print_spreads);
}

fn main() -> std::process::ExitCode {
    App::new()
        .add_plugins(DefaultPlugins.replace(plugins::tables, spreads))
        .run()
}
