//! Attention with grouped-query heads, and DeepSeek's multi-head latent attention (MLA).
//!
//! All of these ops follow the same rules:
//!
//! - Query head `h` reads kv head `h / (query heads / kv heads)`.
//! - A score is s = scale · q · k. With a `logit_cap` c, it becomes c · tanh(s / c).
//! - A sequence's queries are its last tokens. [`Heads::visible_to`] gives the keys that each sees.
//! - With `sinks`, exp(sink) of the query's head joins the softmax's denominator, and has no value.
//!   A sink is neither scaled nor capped, and may be −∞.
//! - `lse` is the natural logarithm of that denominator.
//! - A query that sees no key gives zeros. Without a sink, its `lse` is −∞.

mod cost;
#[cfg(feature = "builtin")]
mod cpu;
mod decode;
mod generated;
#[cfg(feature = "builtin")]
mod gpu;
mod heads;
mod lengths;
mod merge_state;
mod mha_extend;
mod mha_prefill;
mod mla_decode;
mod mla_prefill;
mod reference;
mod regimes;
mod runs;

pub use decode::{Decode, decode};
pub use heads::Heads;
pub use merge_state::{MergeState, attn_merge_state};
pub use mha_extend::{MhaExtend, mha_extend_with_kvcache};
pub use mha_prefill::{MhaPrefill, mha_prefill};
pub use mla_decode::{MlaDecode, mla_decode_with_kvcache};
pub use mla_prefill::{MlaPrefill, mla_prefill};
