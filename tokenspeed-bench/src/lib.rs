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
//! use tokenspeed_bench::{App, Case, DefaultPlugins, Stage, Timing, ecs::Query};
//!
//! fn print_slowest_calls(timed: Query<(&Case, &Timing)>) {
//!     for (case, timing) in &timed {
//!         println!("{}: {} us", case.label(), timing.percentile(100.0));
//!     }
//! }
//!
//! fn slowest_calls(app: &mut App) {
//!     app.add_systems(Stage::Report, print_slowest_calls);
//! }
//!
//! App::new().add_plugins(DefaultPlugins).add_plugins(slowest_calls).run();
//! ```
//!
//! [`ecs`] lists what a system can ask for, and [`DefaultPlugins`] how to replace a built-in plugin.

mod app;
mod check;
mod error;
mod files;
mod flag_values;
mod gpu;
mod groups;
mod names;
mod noise;
pub mod plugins;
mod results;
mod roofline;
mod stats;
mod stdio;
mod table;
mod terminal;
mod timer;
mod words;

pub use app::{
    App, Case, Components, InProcess, Plugin, PluginGroup, Stage, Status, Task, World, ecs,
    restart_timeout,
};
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

/// What the Python module needs for `record`. Not for users.
#[doc(hidden)]
pub mod __private {
    pub use crate::{files::profile::may_be_op, plugins::record::provide_recorder};
}
