//! Hard inputs of `mlp.decode`.

use crate::{
    Draft, Regime, Result,
    ops::hard_values::{make_nan_rows, multiply_rows, spread_rows, usual_eps},
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("large_gates", large_gates),
    Regime::new("small_eps", small_eps),
    Regime::new("nan_rows", nan_rows),
];

/// Gates then have this deviation, so one in six is above the 88 at which an exponential overflows.
fn large_gates(draft: &mut Draft<'_>) -> Result<()> {
    multiply_rows(draft, "norm_weights", &[96.0])
}

/// The first block's mean squares lie around `eps`.
fn small_eps(draft: &mut Draft<'_>) -> Result<()> {
    let eps = usual_eps(draft);
    draft.set_scalar("eps", eps)?;
    let root_exponent = eps.sqrt().log2() as i32;
    spread_rows(
        draft,
        "x",
        draft.size("M")?,
        root_exponent - 1..=root_exponent + 1,
    )
}

fn nan_rows(draft: &mut Draft<'_>) -> Result<()> {
    make_nan_rows(draft, "x", draft.size("M")?)
}
