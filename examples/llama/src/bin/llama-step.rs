//! Times one decode step at a context of about 1,024: in each way that it can run, and with profiling.
//!
//! Usage: llama-step [GEOMETRY], by default llama-3.2-1b

use std::{any::Any, time::Instant};

use anyhow::Result;
use llama::{Decoder, Generator, Model, Source, Weights};
use tokenspeed_kernel::{
    DType, Data, Device, ProfilingConfig, cuda::cupti::ActivityLog, ops::step::Schedule, profiling,
};

const CONTEXT: usize = 1024;
const ROUNDS: usize = 9;
const STEPS: usize = 20;
/// All but "fused" and "persistent" run one op at a time.
const MODES: [&str; 7] = [
    "plain",
    "overlapping",
    "fused",
    "persistent",
    "bare CUPTI",
    "tree",
    "trace",
];

fn median_step_us(generator: &mut Generator<'_>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        generator.generate(STEPS)?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / STEPS as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}

fn main() -> Result<()> {
    let geometry = std::env::args().nth(1).unwrap_or("llama-3.2-1b".into());
    let device = Device::cuda(0)?;
    let weights = Weights::load_model(
        Model::named(&geometry)?,
        &Source::Random,
        &device,
        DType::BF16,
    )?;
    let prompt = Vec::from_iter(0..(CONTEXT - ROUNDS * STEPS / 2) as i32);
    let output = std::env::temp_dir().join(format!("llama-step-{}", std::process::id()));
    let profile = ProfilingConfig::new(output.join("p"));

    let mut plain_us = None;
    for mode in MODES {
        let _recording: Box<dyn Any> = match mode {
            "bare CUPTI" => Box::new(ActivityLog::start()?),
            "tree" => Box::new(profiling(profile.clone())?),
            "trace" => Box::new(profiling(profile.clone().data(Data::Trace))?),
            _ => Box::new(()),
        };
        let device = device.with_overlap(matches!(mode, "persistent" | "fused" | "overlapping"));
        let decoder = Decoder::new(&device, &weights, prompt.len() + ROUNDS * STEPS)?;
        let mut generator = decoder.prefill(&prompt)?;
        match mode {
            "persistent" => generator.set_schedule(Schedule::Persistent)?,
            "fused" => generator.set_schedule(Schedule::Fused)?,
            _ => {}
        }
        let step_us = median_step_us(&mut generator)?;
        let gb_s = weights.bytes_per_token() as f64 / step_us / 1e3;
        let change = 100.0 * (step_us / *plain_us.get_or_insert(step_us) - 1.0);
        println!("{mode:12} {step_us:7.1} us {change:+5.1}%, weights at {gb_s:.0} GB/s");
    }
    Ok(std::fs::remove_dir_all(output)?)
}
