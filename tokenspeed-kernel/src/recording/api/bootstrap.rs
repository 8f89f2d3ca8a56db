//! Starting what the environment asks for.

use std::{path::PathBuf, sync::Once};

use super::record_request::RecordRequest;
use crate::{
    fork::PerProcess,
    recording::{
        capture,
        core::{settings::switch_setting, switches, warning::warn},
        profiling::{
            self,
            config::{ProfilingConfig, profile_file},
        },
    },
};

const PROFILE: &str = "TOKENSPEED_KERNEL_PROFILE";
const CAPTURE_SHAPES: &str = "TOKENSPEED_KERNEL_CAPTURE_SHAPES";

/// Reads the `TOKENSPEED_KERNEL_*` variables and `TOKENSPEED_NVTX`, once, and starts what they ask
/// for. Problems are warnings.
///
/// The first annotated call does this by itself. Call it earlier to also profile the GPU work
/// that comes before.
#[cold]
pub fn bootstrap_profiling_from_env() {
    static DONE: PerProcess<Once> = PerProcess::new(Once::new);
    DONE.get().call_once_force(|_| {
        if let Some(request) = RecordRequest::from_env() {
            request.start();
        } else if is_on(PROFILE)
            && let Err(error) = profiling::control::control().start(ProfilingConfig::from_env())
        {
            warn(format_args!("profiling is off: {error}"));
        }
        if is_on(CAPTURE_SHAPES) {
            capture::control::control().start(None, None);
        }
        switches::set(switches::NVTX, is_on("TOKENSPEED_NVTX"));
        switches::set(switches::UNREAD, false);
    });
}

/// The switches, after reading the environment if that is still to do.
#[inline]
pub(super) fn current_switches() -> u32 {
    if switches::get() & switches::UNREAD != 0 {
        bootstrap_profiling_from_env();
    }
    switches::get()
}

/// The file that the variables will have this process capture shapes to. It starts nothing.
pub fn capture_file_from_env() -> Option<PathBuf> {
    is_on(CAPTURE_SHAPES).then(capture::control::default_path)
}

/// The file that the variables will have this process write its profile to. It starts nothing.
pub fn profile_file_from_env() -> Option<PathBuf> {
    is_on(PROFILE).then(|| profile_file(&ProfilingConfig::from_env()))
}

fn is_on(variable: &str) -> bool {
    switch_setting(variable).unwrap_or(false)
}
