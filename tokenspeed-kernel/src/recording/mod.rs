//! Recording calls: profiles, shape captures and NVTX ranges.
//!
//! It sees only descriptions of calls. Each thread records into its own [`lane`], behind a
//! [`biased`] lock that others take only to collect.

mod biased;
mod bootstrap;
pub mod capture;
mod claim;
mod clock;
pub mod graph;
mod held;
mod lane;
pub mod megakernel;
pub mod nvtx;
mod process;
pub mod profiling;
mod scope;
mod signature;
mod spool;
mod switches;

pub use bootstrap::{
    bootstrap_profiling_from_env, capture_file_from_env, profile_file, profile_file_from_env,
};
pub use held::unless_declined;
pub use scope::{Scope, enter, kernel_scope, scope, scope_with_metrics, unlikely};
pub use switches::is_recording;

/// Says once what went wrong. Unlike `eprintln!`, it cannot panic.
pub(crate) fn warn(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ =
        std::io::stderr().write_all(format!("tokenspeed-kernel: warning: {message}\n").as_bytes());
}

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
