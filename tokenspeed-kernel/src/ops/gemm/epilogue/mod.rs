//! What `gemm.mm` and `gemm.mm_w4` may do with a product: add a bias, apply SwiGLU, and add a
//! residual, in that order.

#[cfg(feature = "builtin")]
pub(super) mod cpu;
pub(super) mod reference;

use crate::{Error, Repetition, Result};

/// SwiGLU pairs columns that lie half of N apart, so copies cannot stand side by side.
pub(super) const REPETITIONS: &[Repetition] = &[
    Repetition::of(&["M"]),
    Repetition::of(&["N"]).unless("swiglu"),
];

/// The output's columns, for a product that has `n`.
pub(super) fn out_width(n: usize, has_swiglu: bool) -> usize {
    if has_swiglu { n / 2 } else { n }
}

/// Each half of `B` must be a multiple of `grain` rows.
pub(super) fn check_halves(n: usize, has_swiglu: bool, grain: usize) -> Result<()> {
    if has_swiglu && !n.is_multiple_of(2 * grain) {
        return Err(Error::invalid(format!(
            "swiglu takes gate and up from the halves of b, so N must be a multiple of {}, not {n}",
            2 * grain
        )));
    }
    Ok(())
}
