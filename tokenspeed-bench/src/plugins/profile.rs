//! `--proton*` and `--enable-nvtx`: profiling the benchmark itself.

use std::path::PathBuf;

use tokenspeed_kernel::{
    __private::{capture_file_from_env, profile_file, profile_file_from_env},
    Backend, Data, DeviceInfo, Hook, Mode, OutputFormat, ProfilingConfig, ProfilingState,
    ShapeCapture, set_nvtx_enabled, start_profiling, stop_profiling,
};

use super::files::{InputFiles, claim_output};
use crate::{
    App, Error, InProcess, Result, Stage, World,
    ecs::{IntoSystems, Res, resource_exists},
    files, terminal,
};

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

/// The resource of a run whose flags ask for a profile.
struct Request(ProfilingConfig);

/// Profiles the run if a flag asks for it. One that the environment asks for also stays in one process.
pub fn profile(app: &mut App) {
    let is_requested = resource_exists::<Request>;
    app.add_flags::<Flags>()
        .add_systems(Stage::Startup, read_flags)
        // After every other check, so that a mistyped flag does not replace an earlier profile.
        .add_systems(
            Stage::Plan,
            (
                claim_files_of_variables,
                start.run_if(is_requested),
                stay_in_process,
            ),
        )
        .add_systems(Stage::Finish, stop.run_if(is_requested));
}

fn read_flags(world: &mut World, flags: Res<Flags>, device: Res<DeviceInfo>) {
    if flags.enable_nvtx {
        set_nvtx_enabled(true);
    }
    if let Some(output) = flags.output(world) {
        world.insert(Request(flags.config(output, &device)));
    }
}

fn start(world: &mut World, request: Res<Request>) -> Result<()> {
    if ProfilingState::get().active() {
        return Err(Error::usage(
            "a profile is already running; unset TOKENSPEED_KERNEL_PROFILE to use --proton",
        ));
    }
    claim_output(world, profile_file(&request.0))?;
    start_profiling(request.0.clone())
        .map_err(|error| Error::usage(format!("cannot profile: {error}")))?;
    Ok(())
}

/// A profile or a capture sees only the calls of its own process.
fn stay_in_process(world: &mut World, request: Option<Res<Request>>) {
    if request.is_some() || ProfilingState::get().active() || ShapeCapture::get().enabled() {
        world.insert(InProcess);
    }
}

fn stop() -> Result<()> {
    if let Some(path) = stop_profiling()? {
        terminal::remark("profile", path.display());
    }
    Ok(())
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

impl Flags {
    /// `None` if no flag asks for a profile.
    fn output(&self, world: &World) -> Option<PathBuf> {
        if let Some(output) = &self.proton_output {
            return Some(super::files::with_shard(world, output));
        }
        if self.proton {
            let plan = world.flags::<super::plan::Flags>().ok();
            let chosen = plan.and_then(|plan| plan.kernel_name.or(plan.problems.op));
            let name = chosen.unwrap_or("all".into()).replace(['.', '/'], "_");
            return Some(format!("bench_{name}").into());
        }
        let is_tuned = self.proton_data.is_some()
            || self.proton_backend.is_some()
            || self.proton_mode.is_some()
            || self.proton_hook.is_some()
            || self.proton_output_format.is_some();
        is_tuned.then(|| ProfilingConfig::default().output)
    }

    fn config(&self, output: PathBuf, device: &DeviceInfo) -> ProfilingConfig {
        let by_device = match device.id.is_cuda() {
            true => Backend::Cupti,
            false => Backend::Host,
        };
        let mut config = ProfilingConfig::new(output)
            .data(self.proton_data.unwrap_or(Data::Trace))
            .backend(self.proton_backend.unwrap_or(by_device))
            .hook(self.proton_hook.unwrap_or(Hook::Triton));
        config.mode = self.proton_mode;
        config.output_format = self.proton_output_format;
        config
    }
}
