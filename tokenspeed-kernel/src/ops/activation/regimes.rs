//! Hard inputs of `activation.silu_and_mul`.

use crate::{
    Draft, Regime, Result,
    ops::hard_values::{exponents_of, largest_power, multiply_rows, row_factors},
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("large_gates", large_gates),
    Regime::new("wide_range", wide_range),
];

/// The exponential overflows fp16 from 11.1 on, and fp32 from 88.7.
fn large_gates(draft: &mut Draft<'_>) -> Result<()> {
    // `up` is a normal draw, and the product must stay finite.
    let largest = largest_power(draft.problem().dtype) / 8.0;
    let magnitudes = [89.0, 12.0, 20.0, 87.0, 104.0, 1000.0, largest];
    let mut gates = magnitudes.into_iter().flat_map(|it| [it, -it]).cycle();
    let n = draft.size("N")?;
    for row in draft.values("x")?.chunks_exact_mut(2 * n) {
        for (draw, gate) in row[..n].iter_mut().zip(&mut gates) {
            *draw = gate + draw.abs().copysign(gate);
        }
    }
    Ok(())
}

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    let (lowest, highest) = exponents_of(draft.problem().dtype).into_inner();
    let rows = draft.size("M")?;
    let gate_factors = row_factors(draft, rows, lowest..=0);
    // Leaves room for the gate's own few powers of two.
    let up_factors = row_factors(draft, rows, lowest..=highest - 2);
    let factors = gate_factors.into_iter().zip(up_factors);
    let of_halves = Vec::from_iter(factors.flat_map(|(gate, up)| [gate, up]));
    multiply_rows(draft, "x", &of_halves)
}
