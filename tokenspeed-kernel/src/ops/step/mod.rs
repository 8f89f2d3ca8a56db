//! A whole decode step of 1 to 8 sequences, as a list of tasks.
//!
//! [`Tasks`] lists a model. A [`Step`] runs the list on a GPU as one persistent launch, and
//! [`Tasks::run_by_ops`] runs it anywhere, one op at a time.
//!
//! ```
//! use tokenspeed_kernel::{Device, View, ViewMut, ops::step::Tasks};
//! let embeddings = View::from_slice(&[0.0f32, 0.0, 3.0, 4.0], &[2, 2])?;
//! let swap = View::from_slice(&[0.0f32, 1.0, 1.0, 0.0], &[2, 2])?;
//! let mut out = [0.0f32; 2];
//!
//! let (mut tasks, x) = Tasks::embed(embeddings, View::from_slice(&[1], &[1])?)?;
//! let x = tasks.add_linear(x, x, swap)?;
//! tasks.store(x, ViewMut::from_slice(&mut out, &[1, 2])?)?;
//! tasks.run_by_ops(&Device::cpu())?;
//! assert_eq!(out, [7.0, 7.0]);
//! # Ok::<(), tokenspeed_kernel::Error>(())
//! ```

mod by_ops;
mod gpu;
mod operands;
mod tasks;

pub use gpu::{Schedule, Step};
pub use operands::{Activation, Attention, Experts, Input};
pub use tasks::Tasks;
