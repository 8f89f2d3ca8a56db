//! Finds, verifies and times every kernel that is linked into the program.
//!
//! A benchmark of your own kernels is three lines:
//!
//! ```no_run
//! # use tokenspeed_kernel as my_kernels;
//! use my_kernels as _;
//! fn main() -> std::process::ExitCode { tokenspeed_bench::main() }
//! ```
//!
//! Every feature is a [`Plugin`] of an [`App`], and yours can stand beside them:
//!
//! ```no_run
//! use tokenspeed_bench::{App, DefaultPlugins, Stage, Timing, World};
//!
//! fn slowest_call(app: &mut App) {
//!     app.add_system(Stage::Report, |world: &mut World| {
//!         for case in &world.task()?.cases {
//!             if let Some(timing) = case.components.get::<Timing>() {
//!                 println!("{}: {} us", case.label(), timing.percentile(100.0));
//!             }
//!         }
//!         Ok(())
//!     });
//! }
//!
//! App::new().add_plugins(DefaultPlugins).add_plugins(slowest_call).run();
//! ```

mod app;
mod check;
mod error;
mod files;
mod flag_values;
mod gpu;
pub mod plugins;
mod results;
mod roofline;
mod stats;
mod stdio;
mod table;
mod terminal;
mod timer;

pub use app::{App, Case, Components, InProcess, Plugin, Stage, Status, Task, World};
pub use check::{Mismatch, Verdict, Workbench};
pub use clap;
pub use error::{Error, Result};
pub use plugins::DefaultPlugins;
pub use results::{CaseResult, Environment, Outcome};
pub use roofline::{Bound, Roofline};
pub use timer::{Cache, Clocks, Timer, Timing};

/// Runs the command line with the default plugins.
pub fn main() -> std::process::ExitCode {
    App::new().add_plugins(DefaultPlugins).run()
}
