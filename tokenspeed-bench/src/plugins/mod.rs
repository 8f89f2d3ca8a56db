//! The built-in features. Each is a function that takes an [`App`], so a program may pick its own set.

mod compare;
mod cycle_trace;
mod device;
mod doctor;
mod exit_status;
mod explain;
mod files;
mod inputs;
mod list;
mod merge;
mod plan;
mod profile;
mod replay;
mod report;
mod roofline;
mod shard;
mod summary;
mod tables;
mod timing;
mod tune;
mod verify;

pub use self::{
    compare::compare,
    cycle_trace::cycle_trace,
    device::device,
    doctor::doctor,
    exit_status::exit_status,
    explain::explain,
    files::result_files,
    inputs::inputs,
    list::list,
    merge::merge,
    plan::plan,
    profile::profile,
    replay::replay,
    report::report,
    roofline::roofline,
    shard::shard,
    summary::summary,
    tables::tables,
    timing::timing,
    tune::tune,
    verify::{recheck, verify},
};
use crate::{App, CaseResult, Plugin, Result, World};

/// Every built-in plugin, in the order that they rely on.
#[derive(Clone, Copy, Debug, Default)]
pub struct DefaultPlugins;

impl Plugin for DefaultPlugins {
    fn build(&self, app: &mut App) {
        let running = [
            device,
            plan,
            inputs,
            verify,
            timing,
            recheck,
            roofline,
            tables,
            replay,
            tune,
            shard,
            result_files,
            cycle_trace,
            profile,
            exit_status,
        ];
        for plugin in running
            .into_iter()
            .chain([list, explain, compare, summary, report, merge, doctor])
        {
            app.add_plugins(plugin);
        }
    }
}

const VERIFY: &str = "verify";
const REPLAY: &str = "replay";
const TUNE: &str = "tune";

/// The results of the tasks that have been reported so far, which [`tables`] gathers.
#[derive(Debug, Default)]
pub struct Results(pub Vec<CaseResult>);

impl Results {
    fn of(world: &World) -> Result<&[CaseResult]> {
        Ok(&world.get::<Self>()?.0)
    }
}
