//! Checking that a kernel works on the stream that it is given.

use tokenspeed_kernel::{Device, Kernel};

use super::{Checker, Judged, is_right, some_passed};
use crate::{
    App, Plugin, Result, Stage, Workbench, World,
    ecs::{IntoSystems, ResMut},
    gpu::Gate,
};

const CHECK: &str = "a call that counts only work in the order of the kernel's own stream";

/// Fails those of the picked kernels whose work on another stream does not wait for the device's
/// stream, or is not waited for by it.
pub fn stream_order(picks: fn(&Kernel) -> bool) -> impl Plugin {
    let check = move |world: &mut World,
                      device: Device,
                      mut workbench: ResMut<Workbench>,
                      cases: Judged|
          -> Result<()> {
        if !device.id().is_cuda() {
            return Ok(());
        }
        let mut checker = Checker::new(world, &device, workbench.seed());
        for (entity, case, verdict) in &cases {
            if !picks(case.kernel) || !is_right(checker.world, entity)? {
                continue;
            }
            let mut gate = Gate::new(&device)?;
            workbench.set_tolerance(verdict.tolerance);
            workbench.prepare_check()?;
            let call =
                |_: &mut World| workbench.call_in_stream_order(&mut gate, case.caller(&device));
            if checker.world.attempt_on(entity, call).is_some() {
                let mut verdict = workbench.judge()?;
                verdict.check = CHECK.into();
                checker.record(entity, verdict)?;
            }
        }
        Ok(())
    };
    move |app: &mut App| {
        app.add_systems(Stage::Verify, check.run_if(some_passed));
    }
}
