//! `--regimes`: checking each case on its op's hard inputs.

use std::collections::BTreeSet;

use tokenspeed_kernel::{Device, DeviceId, DeviceInfo, Error as KernelError, Regime, registry};

use super::{Checker, Judged, check_again, is_right, some_passed};
use crate::{
    App, Error, Result, Stage, Task, Workbench, World,
    ecs::{IntoSystems, Res, Single},
    plugins::{TUNE, VERIFY},
};

const ALL: &str = "all";
const NONE: &str = "none";

#[derive(clap::Args)]
#[group(id = "regime-choice")]
#[command(next_help_heading = "Verification")]
struct Flags {
    /// The ops' hard inputs to check: all, none, or names [default: all for verify and tune, else none]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    regimes: Vec<String>,
}

impl Flags {
    fn wants(&self, regime: &Regime, command: &str) -> bool {
        let is_named = |name: &String| name == ALL || name == regime.name();
        match self.regimes.is_empty() {
            true => [VERIFY, TUNE].contains(&command),
            false => self.regimes.iter().any(is_named),
        }
    }
}

pub(super) fn plugin(app: &mut App) {
    app.add_flags::<Flags>()
        .add_systems(Stage::Plan, check_names)
        .add_systems(Stage::Verify, check_in_regimes.run_if(some_passed));
}

fn check_names(flags: Res<Flags>) -> Result<()> {
    let ops = registry()?.ops();
    let regimes = ops.iter().flat_map(|op| op.regimes());
    let known = BTreeSet::from_iter(regimes.map(Regime::name));
    for name in flags.regimes.iter().map(String::as_str) {
        if ![ALL, NONE].contains(&name) && !known.contains(name) {
            return Err(Error::usage(format!(
                "--regimes: no op has a regime {name:?}; give all, none, or some of {}",
                Vec::from_iter(known).join(", ")
            )));
        }
    }
    Ok(())
}

fn check_in_regimes(
    world: &mut World,
    flags: Res<Flags>,
    device: Device,
    usual: Res<Workbench>,
    task: Single<&Task>,
    cases: Judged,
) -> Result<()> {
    for regime in task.op.regimes() {
        if !flags.wants(regime, world.command()) {
            continue;
        }
        let mut some_are_right = false;
        for (entity, ..) in &cases {
            some_are_right |= is_right(world, entity)?;
        }
        if !some_are_right {
            break;
        }
        let mut checker = Checker::new(world, &device, usual.seed()).in_regime(regime.name());
        match check_host_memory(&task).and_then(|()| usual.in_regime(regime)) {
            Ok(Some(mut workbench)) => {
                let check = format!("a call in the regime {}", regime.name());
                check_again(checker, &mut workbench, &cases, &check)?;
            }
            Ok(None) => {}
            Err(Error::Kernel(error @ KernelError::OutOfMemory { .. })) => {
                checker.skip_all(&cases, &error.to_string())?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// A regime's operands come on top of the usual ones. The host would not refuse them, but end the
/// process.
fn check_host_memory(task: &Task) -> Result<()> {
    /// A regime drafts inputs in f64. A reference holds an f64 and two f32 for each output.
    const BYTES_PER_ELEMENT: usize = 16;
    let specs = task.op.operands(&task.problem)?;
    let elements = specs.iter().map(|spec| spec.dims.iter().product::<usize>());
    let bytes = elements.sum::<usize>().saturating_mul(BYTES_PER_ELEMENT);
    if bytes as u64 <= DeviceInfo::query(DeviceId::Cpu)?.memory_bytes / 2 {
        return Ok(());
    }
    let device = DeviceId::Cpu.to_string();
    Err(KernelError::OutOfMemory { bytes, device }.into())
}
