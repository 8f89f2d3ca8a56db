//! A bench plugin: `--spread` prints each kernel's slowest call over its fastest.

use tokenspeed_bench::{
    App, Case, Stage, Timing, clap,
    ecs::{IntoSystems, Query, Res},
};

#[derive(clap::Args)]
#[group(id = "my-flags")]
struct Flags {
    /// Print each kernel's slowest call over its fastest
    #[arg(long)]
    spread: bool,
}

pub fn plugin(app: &mut App) {
    let is_wanted = |flags: Res<Flags>| flags.spread;
    app.add_flags::<Flags>()
        .add_systems(Stage::Report, print_spreads.run_if(is_wanted));
}

pub fn print_spreads(timed: Query<(&Case, &Timing)>) {
    for (case, timing) in &timed {
        let spread = timing.percentile(100.0) / timing.percentile(0.0);
        println!("spread of {}: {spread:.2}", case.label());
    }
}
