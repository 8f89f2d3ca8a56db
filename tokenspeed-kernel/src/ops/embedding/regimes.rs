//! Hard inputs of `embedding.rope`.

use super::rope::DEFAULT_NORM_EPS;
use crate::{
    DType, Draft, Regime, Result,
    ops::{
        define::no_index,
        hard_values::{exponents_of, multiply_rows, require, shuffled, spread_rows, usual_eps},
    },
};

pub(super) const REGIMES: &[Regime] = &[
    Regime::new("far_positions", far_positions),
    Regime::new("padding_tokens", padding_tokens),
    Regime::new("wide_range", wide_range),
    Regime::new("small_eps", small_eps),
];

/// No 16-bit type holds them. The first token has the table's last row.
fn far_positions(draft: &mut Draft<'_>) -> Result<()> {
    const FIRST: usize = 100_000;
    const TABLE_ROWS: usize = 140_000;
    draft.set_size("max_positions", TABLE_ROWS)?;
    for token in 0..draft.size("num_tokens")? {
        let position = match token {
            0 => TABLE_ROWS - 1,
            _ => FIRST + draft.below(TABLE_ROWS - FIRST),
        };
        draft.values("positions")?[token] = position as f64;
    }
    Ok(())
}

/// Every third token is padding, and the cache's first and last slots are among those in use.
fn padding_tokens(draft: &mut Draft<'_>) -> Result<()> {
    require(draft.operand("slots").is_some())?;
    let capacity = draft.size("pages")? * draft.size("page_size")?;
    let inner_slots = shuffled(draft, capacity - 2)
        .into_iter()
        .map(|slot| slot + 1);
    let mut free_slots = [0, capacity - 1].into_iter().chain(inner_slots);
    let dtype = draft.dtype_of("slots")?;
    let other_padding = if dtype == DType::U32 {
        no_index(dtype)
    } else {
        -7.0
    };
    for (token, slot) in draft.values("slots")?.iter_mut().enumerate() {
        *slot = match token % 6 {
            1 => no_index(dtype),
            4 => other_padding,
            _ => free_slots
                .next()
                .map_or(no_index(dtype), |free| free as f64),
        };
    }
    Ok(())
}

fn wide_range(draft: &mut Draft<'_>) -> Result<()> {
    let tokens = draft.size("num_tokens")?;
    for role in ["q", "k", "v"] {
        if draft.operand(role).is_some() {
            spread_rows(draft, role, tokens, exponents_of(draft.problem().dtype))?;
        }
    }
    Ok(())
}

/// An `eps` of real models, and heads whose mean squares are around it.
fn small_eps(draft: &mut Draft<'_>) -> Result<()> {
    require(draft.operand("q_weight").is_some())?;
    let mut eps = DEFAULT_NORM_EPS;
    if draft.problem().shape.flag("norm_eps") {
        eps = usual_eps(draft);
        draft.set_scalar("norm_eps", eps)?;
    }
    for role in ["q", "k"] {
        multiply_rows(draft, role, &[f64::from(eps).sqrt()])?;
    }
    Ok(())
}
