//! A decoder of Llama and Qwen3 models for one sequence, built only on the public API of `tokenspeed-kernel`.

mod config;
mod decoder;
mod generator;
#[cfg(feature = "text")]
pub mod hub;
mod mlp;
mod model;
mod random;
mod sampler;
mod source;
mod step;
mod tasks;
mod weights;

pub use config::Config;
pub use decoder::Decoder;
pub use generator::Generator;
pub use model::Model;
pub use sampler::Sampling;
pub use source::Source;
pub use weights::Weights;
