//! `--proton*` and `--enable-nvtx`: profiling the benchmark itself.

use std::path::PathBuf;

use tokenspeed_kernel::{
    __private::{capture_file_from_env, profile_file, profile_file_from_env},
    Backend, Data, DeviceInfo, Hook, Mode, OutputFormat, ProfilingConfig, ProfilingState,
    ShapeCapture, set_nvtx_enabled, start_profiling, stop_profiling,
};

use super::files::{InputFiles, claim_output};
use crate::{App, Error, InProcess, Result, Stage, World, files, terminal};

#[derive(clap::Args)]
#[group(id = "profiling")]
#[command(
    next_help_heading = "Profiling (any --proton-* flag turns it on, and keeps the run in one process)"
)]
struct Flags {
    /// Profile the run into bench_<kernel>, bench_<family>_<mode> or bench_all
    #[arg(long)]
    proton: bool,
    /// The profile's path without its extension [default: profile, or as --proton names it]
    #[arg(long, value_name = "PATH")]
    proton_output: Option<PathBuf>,
    /// tree or trace [default: trace]
    #[arg(long, value_name = "DATA")]
    proton_data: Option<Data>,
    /// host, cupti or roctracer [default: by the device]
    #[arg(long, value_name = "BACKEND")]
    proton_backend: Option<Backend>,
    /// pcsampling or periodic_flushing
    #[arg(long, value_name = "MODE")]
    proton_mode: Option<Mode>,
    /// triton, which attaches FLOPs and bytes, or none [default: triton]
    #[arg(long, value_name = "HOOK")]
    proton_hook: Option<Hook>,
    /// hatchet, hatchet_msgpack or chrome_trace [default: by the data]
    #[arg(long, value_name = "FORMAT")]
    proton_output_format: Option<OutputFormat>,
    /// Open an NVTX range around each call, for Nsight
    #[arg(long)]
    enable_nvtx: bool,
}

/// Profiles the run if a flag asks for it. One that the environment asks for also stays in one process.
pub fn profile(app: &mut App) {
    app.add_flags::<Flags>()
        .add_system(Stage::Startup, |world: &mut World| {
            if world.flags::<Flags>()?.enable_nvtx {
                set_nvtx_enabled(true);
            }
            config(world).map(drop)
        });
    // After every other check, so that a mistyped flag does not replace an earlier profile with an empty one.
    app.add_system(Stage::Plan, |world: &mut World| {
        claim_files_of_variables(world)?;
        let config = config(world)?;
        if config.is_some() || ProfilingState::get().active() || ShapeCapture::get().enabled() {
            world.insert(InProcess);
        }
        let Some(config) = config else { return Ok(()) };
        if ProfilingState::get().active() {
            return Err(Error::usage(
                "a profile is already running; unset TOKENSPEED_KERNEL_PROFILE to use --proton",
            ));
        }
        claim_output(world, profile_file(&config))?;
        start_profiling(config)
            .map(drop)
            .map_err(|error| Error::usage(format!("cannot profile: {error}")))
    });
    app.add_system(Stage::Finish, |world: &mut World| {
        if config(world)?.is_some() {
            stop_profiling()?.inspect(|path| terminal::remark("profile", path.display()));
        }
        Ok(())
    });
}

/// Variables that were exported for a workload reach the bench too.
fn claim_files_of_variables(world: &mut World) -> Result<()> {
    let refusal = |error, variable| Error::usage(format!("{error}; unset {variable}"));
    if let Some(file) = capture_file_from_env() {
        claim_output(world, file)
            .map_err(|error| refusal(error, "TOKENSPEED_KERNEL_CAPTURE_SHAPES"))?;
    }
    // A profile that cannot be written there goes to the temporary folder, so that is no error.
    if let Some(file) = profile_file_from_env()
        && let Ok(InputFiles(taken)) = world.get()
    {
        files::check_distinct(&file, taken)
            .map_err(|error| refusal(error, "TOKENSPEED_KERNEL_PROFILE"))?;
    }
    Ok(())
}

fn config(world: &World) -> Result<Option<ProfilingConfig>> {
    let flags = world.flags::<Flags>()?;
    let Flags {
        proton_data: data,
        proton_backend: backend,
        proton_mode: mode,
        proton_hook: hook,
        proton_output_format: format,
        ..
    } = flags;
    let is_tuned =
        data.is_some() || backend.is_some() || mode.is_some() || hook.is_some() || format.is_some();
    let output = match flags.proton_output {
        Some(output) => super::files::with_shard(world, &output),
        None if flags.proton => {
            let chosen = world
                .flags::<super::plan::Flags>()
                .ok()
                .and_then(|plan| plan.kernel_name.or(plan.problems.op));
            format!(
                "bench_{}",
                chosen.unwrap_or("all".into()).replace(['.', '/'], "_")
            )
            .into()
        }
        None if is_tuned => ProfilingConfig::default().output,
        None => return Ok(None),
    };
    let by_device = if world.get::<DeviceInfo>()?.id.is_cuda() {
        Backend::Cupti
    } else {
        Backend::Host
    };
    let mut config = ProfilingConfig::new(output)
        .data(data.unwrap_or(Data::Trace))
        .backend(backend.unwrap_or(by_device))
        .hook(hook.unwrap_or(Hook::Triton));
    (config.mode, config.output_format) = (mode, format);
    Ok(Some(config))
}
