//! A bench plugin: `--spread` prints each kernel's slowest call over its fastest.

use tokenspeed_bench::{App, Stage, Timing, World, clap};

#[derive(clap::Args)]
#[group(id = "my-flags")]
struct Flags {
    /// Print each kernel's slowest call over its fastest
    #[arg(long)]
    spread: bool,
}

pub fn plugin(app: &mut App) {
    app.add_flags::<Flags>()
        .add_system(Stage::Report, |world: &mut World| {
            let is_wanted = world.flags::<Flags>()?.spread;
            for case in world.task()?.cases.iter().filter(|_| is_wanted) {
                if let Some(timing) = case.components.get::<Timing>() {
                    println!(
                        "spread of {}: {:.2}",
                        case.label(),
                        timing.percentile(100.0) / timing.percentile(0.0)
                    );
                }
            }
            Ok(())
        });
}
