//! What the recorders share. It knows none of them.

mod biased;
pub mod claim;
pub mod clock;
pub mod owned_call;
pub mod partial;
pub mod per_thread;
pub mod process;
pub mod settings;
pub mod signals;
pub mod signature;
pub mod signature_cache;
pub mod spool;
pub mod switches;
pub mod warning;
