//! Times the megakernel by CUPTI with and without its cycle trace, in turns.

use tokenspeed_bench::{Result, Workbench};
use tokenspeed_kernel::{
    DType, Device, Purpose,
    cuda::cupti::ActivityLog,
    megakernel::{mega_kernel_profile, schedule},
    registry,
};

fn main() -> Result<()> {
    let (device, op, kernel) = (
        Device::cuda(0)?,
        registry()?.op("mlp.decode")?,
        registry()?.kernel("mega_mlp")?,
    );
    let problem = op.problem(
        DType::BF16,
        &op.shapes(Purpose::Bench, DType::BF16, device.info())[0],
    )?;
    let (mut workbench, log) = (
        Workbench::new(&device, op, problem, 1)?,
        ActivityLog::start()?,
    );
    let mut profiler = mega_kernel_profile()
        .schedule(schedule(1, 0, 1, 0, 0)?)
        .start()?;
    let mut times = [Vec::new(), Vec::new()];
    for step in 0..100 {
        kernel.run_on(&device, workbench.operands())?;
        device.synchronize()?;
        profiler.step()?;
        let launches = log
            .take()?
            .into_iter()
            .filter(|activity| &*activity.name == "mega_mlp");
        times[step % 2].extend(launches.map(|launch| launch.end_ns - launch.start_ns));
    }
    let [untraced, traced] = times.map(|mut times| *times.select_nth_unstable(25).1 as f64 / 1e3);
    println!(
        "untraced {untraced:.1} us, traced {traced:.1} us: {:+.2}%",
        100.0 * (traced / untraced - 1.0)
    );
    Ok(())
}
