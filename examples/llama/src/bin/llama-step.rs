//! Times one decode step of Llama-3.2-1B's geometry at a context of about 1,024, with and without profiling.

use std::{any::Any, time::Instant};

use anyhow::Result;
use llama::{Config, Decoder, Source, Weights};
use tokenspeed_kernel::{
    DType, Data, Device, ProfilingConfig, cuda::cupti::ActivityLog, profiling,
};

const CONTEXT: usize = 1024;
const ROUNDS: usize = 9;
const STEPS: usize = 20;

fn main() -> Result<()> {
    let (device, output) = (
        Device::cuda(0)?,
        std::env::temp_dir().join(format!("llama-step-{}", std::process::id())),
    );
    let weights = Weights::load(
        Config::named("llama-3.2-1b")?,
        &Source::Random,
        &device,
        DType::BF16,
    )?;
    let (prompt, profile) = (
        Vec::from_iter(0..(CONTEXT - ROUNDS * STEPS / 2) as i32),
        ProfilingConfig::new(output.join("p")),
    );
    let mut plain_us = f64::NAN;
    for mode in ["plain", "overlapping", "bare CUPTI", "tree", "trace"] {
        let _recording: Box<dyn Any> = match mode {
            "bare CUPTI" => Box::new(ActivityLog::start()?),
            "tree" => Box::new(profiling(profile.clone())?),
            "trace" => Box::new(profiling(profile.clone().data(Data::Trace))?),
            _ => Box::new(()),
        };
        let decoder = Decoder::new(
            &device.with_overlap(mode == "overlapping"),
            &weights,
            prompt.len() + ROUNDS * STEPS,
        )?;
        let mut generator = decoder.prefill(&prompt)?;
        let time = |_| {
            let start = Instant::now();
            generator
                .generate(STEPS)
                .map(|_| start.elapsed().as_secs_f64() * 1e6 / STEPS as f64)
        };
        let mut times = (0..ROUNDS).map(time).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let step_us = times[ROUNDS / 2];
        plain_us = if mode == "plain" { step_us } else { plain_us };
        let (gb_s, change) = (
            weights.bytes_per_token() as f64 / step_us / 1e3,
            100.0 * (step_us / plain_us - 1.0),
        );
        println!("{mode:12} {step_us:7.1} us {change:+5.1}%, weights at {gb_s:.0} GB/s");
    }
    Ok(std::fs::remove_dir_all(output)?)
}
