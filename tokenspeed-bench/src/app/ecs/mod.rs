//! Systems as plain functions of what they need.
//!
//! The entities are the run's [`Task`](crate::Task)s and their [`Case`](crate::Case)s. A component
//! is any serde type. A resource is any type, and so are the flags that were added to the command.
//!
//! | Parameter | What the system gets |
//! |---|---|
//! | [`Res<T>`], [`ResMut<T>`] | A resource. |
//! | [`Query<D, F>`] | The components `D` of each entity that passes the filter `F`. |
//! | [`Single<D, F>`] | The same of the only such entity. `Single<&Task>` is the current task. |
//! | [`Commands`] | Changes to entities and resources, made when the system returns. |
//! | [`Local<T>`] | A value that the system keeps between its runs. |
//! | `Device` | The device under test, opened on first use. |
//! | `Option<P>` | `None` where the resource or the single entity is absent, instead of an error. |
//! | `&mut World`, first | Everything. Only such a system can [call a kernel](crate::World::attempt_on). |
//!
//! A system returns nothing or a [`Result<()>`](crate::Result).
//!
//! ```
//! use tokenspeed_bench::ecs::{IntoSystems, Query, Res};
//! use tokenspeed_bench::{App, Case, DefaultPlugins, Stage, Timing, clap};
//!
//! #[derive(clap::Args)]
//! struct SlowFlags {
//!     /// List the kernels that have a call of more microseconds than this
//!     #[arg(long)]
//!     slower_than: Option<f64>,
//! }
//!
//! fn list_slow_kernels(flags: Res<SlowFlags>, timed: Query<(&Case, &Timing)>) {
//!     for (case, timing) in &timed {
//!         if Some(timing.percentile(100.0)) > flags.slower_than {
//!             println!("{} is slow", case.label());
//!         }
//!     }
//! }
//!
//! let is_wanted = |flags: Res<SlowFlags>| flags.slower_than.is_some();
//! let status = App::new()
//!     .add_plugins(DefaultPlugins)
//!     .add_flags::<SlowFlags>()
//!     .add_systems(Stage::Report, list_slow_kernels.run_if(is_wanted))
//!     .run_from(["bench", "--shapes", "M=2,N=3,K=8", "--slower-than", "5"]);
//! assert_eq!(status, 0);
//! ```

/// Calls a macro with each number of `(Type, OtherType, value)` names up to eight.
macro_rules! for_each_tuple {
    ($implement:ident) => {
        for_each_tuple!($implement:
            (T1, U1, v1), (T2, U2, v2), (T3, U3, v3), (T4, U4, v4),
            (T5, U5, v5), (T6, U6, v6), (T7, U7, v7), (T8, U8, v8));
    };
    ($implement:ident:) => {};
    ($implement:ident: $first:tt $(, $rest:tt)*) => {
        $implement!($first $(, $rest)*);
        for_each_tuple!($implement: $($rest),*);
    };
}

mod commands;
mod entity;
mod function;
mod params;
mod query;
mod query_data;
mod systems;

pub(super) use commands::Queue;
pub use commands::{Commands, EntityCommands};
pub use entity::Entity;
pub use params::{Local, Res, ResMut};
pub use query::{Query, Single};
pub use query_data::{Active, With, Without};
pub use systems::{IntoSystems, Systems, in_command, in_main_process, not, resource_exists};
