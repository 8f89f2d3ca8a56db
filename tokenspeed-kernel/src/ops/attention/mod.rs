//! Attention with grouped-query heads: query head `h` reads kv head `h / (query heads / kv heads)`.

#[cfg(feature = "builtin")]
mod cpu;
mod decode;
#[cfg(feature = "builtin")]
mod gpu;
mod heads;
mod lengths;
mod mha_prefill;
mod reference;
mod regimes;

pub use decode::{Decode, decode};
pub use heads::Heads;
pub use mha_prefill::{MhaPrefill, mha_prefill};
