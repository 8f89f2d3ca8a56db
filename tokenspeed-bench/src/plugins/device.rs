//! `--device`.

use tokenspeed_kernel::{DeviceId, DeviceInfo, Rank, cuda};

use crate::{
    App, Error, Result, Stage,
    ecs::{Commands, Res},
};

#[derive(clap::Args)]
#[group(id = "device-choice")]
pub(super) struct Flags {
    /// auto, cpu, cuda or cuda:N. In a sharded job, auto and cuda take the local rank's GPU
    #[arg(long, default_value = "auto")]
    device: String,
}

impl Flags {
    /// `rank` chooses among the GPUs, unless the flag names one.
    pub(super) fn query(&self, rank: Option<Rank>) -> Result<DeviceInfo> {
        let id = match self.device.as_str() {
            "auto" => DeviceId::auto(),
            name => name.parse().map_err(|_| {
                Error::usage(format!(
                    "unknown device {name:?}; expected auto, cpu, cuda or cuda:N"
                ))
            })?,
        };
        let local = rank
            .filter(|_| id.is_cuda() && !self.device.contains(':'))
            .map(|rank| rank.local.unwrap_or(rank.index));
        // A launcher may show each rank only its own GPU, as number 0.
        let id = local.map_or(id, |local| {
            DeviceId::Cuda(local % cuda::device_count().unwrap_or(1).max(1))
        });
        DeviceInfo::query(id).map_err(|error| Error::usage(format!("cannot use {id}: {error}")))
    }
}

/// Inserts the [`DeviceInfo`] of the chosen device.
pub fn device(app: &mut App) {
    app.add_flags::<Flags>()
        .add_systems(Stage::Startup, choose_device);
}

fn choose_device(flags: Res<Flags>, mut commands: Commands) -> Result<()> {
    commands.insert_resource(flags.query(None)?);
    Ok(())
}
