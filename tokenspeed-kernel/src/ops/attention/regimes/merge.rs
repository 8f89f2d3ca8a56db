//! Hard inputs of `attention.attn_merge_state`.

use crate::{
    Draft, Regime, Result,
    ops::hard_values::{exponents_of, spread_rows},
};

pub const REGIMES: &[Regime] = &[
    Regime::new("empty_parts", empty_parts),
    Regime::new("shifted_scores", shifted_scores),
    Regime::new("wide_range", wide_range),
];

/// In turn both parts of a head are empty, the first, the second, and neither. Their outputs are NaN.
fn empty_parts(draft: &mut Draft<'_>) -> Result<()> {
    let dim = draft.size("head_dim")?;
    let heads = draft.values("lse_a")?.len();
    let parts = [
        ("out_a", "lse_a", [true, true, false, false]),
        ("out_b", "lse_b", [true, false, true, false]),
    ];
    for (out, lse, is_empty) in parts {
        for head in (0..heads).filter(|head| is_empty[head % is_empty.len()]) {
            draft.values(lse)?[head] = f64::NEG_INFINITY;
            draft.values(out)?[head * dim..][..dim].fill(f64::NAN);
        }
    }
    Ok(())
}

/// Each LSE has an offset whose exponential overflows or vanishes. Most heads' parts share theirs.
fn shifted_scores(draft: &mut Draft<'_>) -> Result<()> {
    let offsets = [
        ("lse_a", [200.0, -200.0, 1.2e4, -1.2e5, 300.0, -3e4]),
        ("lse_b", [200.0, -200.0, 1.2e4, -1.2e5, -300.0, 3e4]),
    ];
    for (role, offsets) in offsets {
        for (lse, offset) in draft.values(role)?.iter_mut().zip(offsets.iter().cycle()) {
            *lse += offset;
        }
    }
    Ok(())
}

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    let heads = draft.size("total_q")? * draft.size("num_heads")?;
    for role in ["out_a", "out_b"] {
        spread_rows(draft, role, heads, exponents_of(draft.problem().dtype))?;
    }
    Ok(())
}
