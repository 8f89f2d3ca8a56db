//! `--shard`: splitting a run among the processes of a launched job.

use tokenspeed_kernel::{DeviceInfo, Rank, cuda};

use super::tune::Probe;
use crate::{
    App, Error, Result, Stage, Task, World,
    ecs::{Commands, Entity, IntoSystems, Query, Res, ResMut, resource_exists},
    terminal,
};

#[derive(clap::Args)]
#[group(id = "sharding")]
struct Flags {
    /// Run only every Nth problem from the Ith, counted from 0. `auto` asks mpirun, srun or torchrun
    #[arg(long, value_name = "auto|I/N")]
    shard: Option<String>,
}

/// The resource of a process that runs a part of the problems.
#[derive(Clone, Copy)]
pub(super) struct Shard {
    pub index: usize,
    count: usize,
    is_idle: bool,
}

/// Whether the run has work, but none of it fell to this process. That is no failure.
pub(super) fn is_idle(world: &World) -> bool {
    world.get::<Shard>().is_ok_and(|shard| shard.is_idle)
}

/// Keeps this process's share of the tasks, and takes its local rank's GPU.
pub fn shard(app: &mut App) {
    app.add_flags::<Flags>()
        .add_systems(Stage::Startup, find_share)
        .add_systems(Stage::Plan, keep_share.run_if(resource_exists::<Shard>));
}

fn keep_share(mut shard: ResMut<Shard>, tasks: Query<(Entity, &Task)>, mut commands: Commands) {
    let mut run_has_work = false;
    let mut shard_has_work = false;
    let mut problems = 0;
    for (entity, task) in tasks.iter() {
        // A probe stays with the task before it.
        if !task.components.contains::<Probe>() {
            problems += 1;
        }
        let has_work = !task.active_cases().is_empty();
        run_has_work |= has_work;
        if (problems - 1) % shard.count == shard.index {
            shard_has_work |= has_work;
        } else {
            commands.entity(entity).despawn();
        }
    }
    shard.is_idle = run_has_work && !shard_has_work;
}

fn find_share(world: &mut World, flags: Res<Flags>) -> Result<()> {
    let Some(shard) = &flags.shard else {
        return Ok(());
    };
    let rank = Rank::from_env();
    let (index, count) = if shard == "auto" {
        let no_launcher = || {
            Error::usage(
                "--shard auto found no rank and size from mpirun, srun or torchrun; start the bench \
                 with one of them, in an sbatch script too, or give I/N",
            )
        };
        rank.map(|rank| (rank.index, rank.size))
            .ok_or_else(no_launcher)?
    } else {
        let numbers = shard
            .split_once('/')
            .and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        numbers
            .filter(|(index, count)| index < count)
            .ok_or_else(|| {
                Error::usage(format!(
                    "--shard {shard}: expected auto, or I/N with I from 0 to N-1"
                ))
            })?
    };
    let device = world.flags::<super::device::Flags>()?.query(rank)?;
    let gpus = cuda::device_count().unwrap_or(0);
    if device.id.is_cuda()
        && !world.is_worker()
        && rank
            .and_then(|rank| rank.local)
            .is_some_and(|local| local >= gpus)
    {
        terminal::remark(
            "warning",
            format_args!(
                "rank {index} sees {gpus} GPU(s) and takes {}; ranks that share a GPU disturb each other's times",
                device.id
            ),
        );
    }
    world.insert::<DeviceInfo>(device);
    world.insert(Shard {
        index,
        count,
        is_idle: false,
    });
    Ok(())
}
