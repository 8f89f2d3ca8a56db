//! The cycle profiler: each worker's tasks and waits inside one launch of a persistent kernel.
//!
//! An application turns it on by a schedule:
//!
//! ```
//! use tokenspeed_kernel::{Device, Result, megakernel::*};
//!
//! /// A kernel asks for a buffer at each launch. On a GPU it passes `call.buffer()` to its device code.
//! fn my_kernel(device: &Device) {
//!     let mut call = prepare_call(device, &Lanes::new("my_kernel", &["load", "multiply"], 2, 100), "forward");
//!     for mut tracer in call.tracers() {
//!         tracer.begin(1, 0, 7);
//!         tracer.end();
//!     }
//!     call.complete();
//! }
//!
//! let finished = mega_kernel_profile().schedule(schedule(1, 1, 2, 1, 0)?).run(|profiler| -> Result<()> {
//!     for _ in 0..10 {
//!         my_kernel(&Device::cpu());
//!         profiler.step()?;
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(finished.trace()?.invocations().len(), 2);
//! # Ok::<(), tokenspeed_kernel::Error>(())
//! ```

mod call;
mod host_time;
mod lane;
mod profiler;
mod schedule;
mod session;
#[cfg(test)]
mod tests;
mod trace;

pub use call::{Call, TraceBuffer, prepare_call};
pub use lane::{Lanes, Record, Tracer};
pub use profiler::{Finished, Options, Profiler, mega_kernel_profile};
pub use schedule::{Action, schedule};
pub use trace::{Invocation, Trace};

/// The text of `<tokenspeed/cycle_trace.cuh>`, for a build script to give to nvcc.
pub const HEADER: &str = include_str!("../../../include/tokenspeed/cycle_trace.cuh");
