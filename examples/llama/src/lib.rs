//! A Llama decoder for one sequence, built only on the public API of `tokenspeed-kernel`.

mod config;
mod decoder;
#[cfg(feature = "text")]
pub mod hub;
mod step;
mod weights;

pub use config::Config;
pub use decoder::{Decoder, Generator};
pub use weights::{Source, Weights};
