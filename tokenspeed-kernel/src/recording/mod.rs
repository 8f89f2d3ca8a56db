//! Recording calls: profiles, shape captures and NVTX ranges.
//!
//! It sees only descriptions of calls. The three recorders each depend on [`core`] alone, and [`api`]
//! joins them.

mod api;
mod capture;
mod core;
pub mod megakernel;
mod nvtx;
mod profiling;
#[cfg(test)]
mod tests;

pub use self::{
    api::{
        bootstrap::{bootstrap_profiling_from_env, capture_file_from_env, profile_file_from_env},
        capture::{
            ShapeCapture, ShapeCaptureGuard, record_call, shape_capture, start_shape_capture,
            stop_shape_capture,
        },
        future::{AsyncCall, Coroutine, FutureScope, InScope, ScopeHandle, current_scope},
        graph::Graph,
        nvtx::{NvtxGuard, NvtxRange, nvtx_enabled, nvtx_range, set_nvtx_enabled},
        profile::{
            ProfilingGuard, ProfilingState, flush_profile, profiling, start_profiling,
            stop_profiling, write_unsaved_profiles,
        },
        record_request::RecordRequest,
        recorded::{
            OperatorTiming, attach_to_driver, call_before_launches, give_up_cupti, operator_scope,
            operator_timing, scope_depth,
        },
        scope::{
            Scope, call_scope, enter, kernel_scope, scope, scope_with_metrics, unless_declined,
            unlikely,
        },
    },
    capture::{calls::read_partial_capture, record::CapturedShape, store::CaptureMode},
    core::{
        process::finish_files,
        signals::{change_mask, set_of},
        signature_cache::site as named_site,
        switches::is_recording,
        warning::warn,
    },
    profiling::{
        config::{Backend, Data, Hook, Mode, OutputFormat, ProfilingConfig, profile_file},
        operators::OperatorCall,
    },
};

#[cfg(test)]
mod testing {
    use std::sync::{Mutex, MutexGuard};

    /// A folder, and the process's recording state to oneself.
    pub struct Exclusive {
        folder: tempfile::TempDir,
        _turn: MutexGuard<'static, ()>,
    }

    impl Exclusive {
        pub fn path(&self) -> &std::path::Path {
            self.folder.path()
        }
    }

    pub fn exclusive() -> Exclusive {
        static TURN: Mutex<()> = Mutex::new(());
        Exclusive {
            folder: tempfile::tempdir().unwrap(),
            _turn: crate::sync::lock(&TURN),
        }
    }

    pub fn read_json(path: &std::path::Path) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }
}
