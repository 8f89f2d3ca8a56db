//! The built-in features. Each is a function that takes an [`App`], so a program may pick its own set.

mod compare;
mod cycle_trace;
mod device;
mod doctor;
mod draw;
mod exit_status;
mod explain;
mod files;
mod inputs;
mod list;
mod merge;
mod plan;
mod profile;
pub(crate) mod record;
mod replay;
mod report;
mod results;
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
    draw::draw,
    exit_status::exit_status,
    explain::explain,
    files::result_files,
    inputs::inputs,
    list::list,
    merge::merge,
    plan::{plan, plan_for},
    profile::profile,
    record::record,
    replay::replay,
    report::report,
    results::{Results, results},
    roofline::roofline,
    shard::shard,
    summary::summary,
    tables::tables,
    timing::{timing, timing_for},
    tune::tune,
    verify::{recheck, stream_order, verify},
};
use crate::{App, Plugin, PluginGroup};

/// Every built-in plugin, in the order that they rely on. Its methods give an edited list:
///
/// ```
/// use tokenspeed_bench::{App, DefaultPlugins, plugins};
/// # fn my_tables(_: &mut App) {}
/// let edited = DefaultPlugins.disable(plugins::roofline).replace(plugins::tables, my_tables);
/// App::new().add_plugins(edited);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct DefaultPlugins;

impl DefaultPlugins {
    /// See [`PluginGroup::disable`].
    pub fn disable(self, plugin: impl Plugin + 'static) -> PluginGroup {
        default_group().disable(plugin)
    }

    /// See [`PluginGroup::add_before`].
    pub fn add_before(
        self,
        next: impl Plugin + 'static,
        plugin: impl Plugin + 'static,
    ) -> PluginGroup {
        default_group().add_before(next, plugin)
    }

    /// See [`PluginGroup::add_after`].
    pub fn add_after(
        self,
        previous: impl Plugin + 'static,
        plugin: impl Plugin + 'static,
    ) -> PluginGroup {
        default_group().add_after(previous, plugin)
    }

    /// See [`PluginGroup::replace`].
    pub fn replace(self, old: impl Plugin + 'static, plugin: impl Plugin + 'static) -> PluginGroup {
        default_group().replace(old, plugin)
    }
}

impl Plugin for DefaultPlugins {
    fn build(&self, app: &mut App) {
        app.add_plugins(default_group());
    }
}

fn default_group() -> PluginGroup {
    PluginGroup::new()
        .then(device)
        .then(plan)
        .then(inputs)
        .then(verify)
        .then(timing)
        .then(recheck)
        .then(roofline)
        .then(results)
        .then(tables)
        .then(replay)
        .then(tune)
        .then(shard)
        .then(result_files)
        .then(cycle_trace)
        .then(profile)
        .then(exit_status)
        .then(list)
        .then(explain)
        .then(draw)
        .then(compare)
        .then(record)
        .then(summary)
        .then(report)
        .then(merge)
        .then(doctor)
}

const VERIFY: &str = "verify";
const REPLAY: &str = "replay";
const TUNE: &str = "tune";
