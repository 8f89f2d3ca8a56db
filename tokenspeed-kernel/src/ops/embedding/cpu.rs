//! `embedding.rope` on the CPU.

use std::ops::Range;

use rayon::prelude::*;

use super::Rope;
use crate::{
    Device, Element, Error, Result, View, ViewMut, kernel,
    ops::{
        host::{par_row_runs, read_indices, rows_per_task},
        simd::{InstructionSet, with_element},
    },
};

#[kernel(
    family = "embedding",
    mode = "rope",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["interleaved", "cache_write", "strided", "positions_dtype", "slots_dtype"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_rope(device: &Device, op: Rope<'_>) -> Result<()> {
    with_element!(op.q().dtype(), rotate(InstructionSet::of(device)?, op))
}

/// The indices of `role`, or an error that names one outside `allowed`.
fn checked_indices(role: &str, view: &View<'_>, allowed: Range<i64>) -> Result<Vec<i64>> {
    let indices = read_indices(view)?;
    match indices.iter().position(|index| !allowed.contains(index)) {
        Some(at) => Err(Error::invalid(format!(
            "{role}[{at}] is {}, but there are {} {role}",
            indices[at], allowed.end
        ))),
        None => Ok(indices),
    }
}

fn rotate<T: Element>(simd: InstructionSet, op: Rope<'_>) -> Result<()> {
    let table = op.cos_sin().as_rows::<f32>()?;
    let is_interleaved = op.is_interleaved();
    // Both are checked before anything is written.
    let positions = checked_indices("positions", op.positions(), 0..table.len() as i64)?;
    let slots = match op.cache_write() {
        Some(write) => checked_indices("slots", &write.slots, i64::MIN..write.capacity() as i64)?,
        None => Vec::new(),
    };

    let (q, mut k, write) = op.into_outputs();
    for heads in [q, k.reborrow()] {
        let heads = heads.into_rows::<T>()?;
        let per_token = heads.len() / positions.len();
        let tokens_per_task = rows_per_task(per_token * heads.width());
        par_row_runs(heads, tokens_per_task * per_token).for_each(|(first, mut heads)| {
            let positions = &positions[first / per_token..][..heads.len() / per_token];
            for (token, &position) in positions.iter().enumerate() {
                let angles = &table[position as usize];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for head in token * per_token..(token + 1) * per_token {
                            rotate_head(&mut heads[head][..angles.len()], angles, is_interleaved);
                        }
                    },
                );
            }
        });
    }
    if let Some(write) = write {
        store::<T>(&k.as_view(), &slots, write.k_cache)?;
        store::<T>(&write.v, &slots, write.v_cache)?;
    }
    Ok(())
}

fn store<T: Element>(heads: &View<'_>, slots: &[i64], cache: ViewMut<'_>) -> Result<()> {
    let heads = heads.as_rows::<T>()?;
    let mut cache = cache.into_rows::<T>()?;
    let per_token = heads.len() / slots.len();
    for (token, &slot) in slots.iter().enumerate() {
        let Ok(slot) = usize::try_from(slot) else {
            continue;
        };
        for head in 0..per_token {
            cache[slot * per_token + head].copy_from_slice(&heads[token * per_token + head]);
        }
    }
    Ok(())
}

#[inline(always)]
fn rotate_head<T: Element>(head: &mut [T], angles: &[f32], is_interleaved: bool) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |x: T, y: T, (cos, sin): (&f32, &f32)| {
        (
            T::narrow(x.widen() * cos - y.widen() * sin),
            T::narrow(y.widen() * cos + x.widen() * sin),
        )
    };
    if is_interleaved {
        for ([x, y], angle) in head
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(cosines.iter().zip(sines))
        {
            (*x, *y) = turn(*x, *y, angle);
        }
    } else {
        let (xs, ys) = head.split_at_mut(cosines.len());
        for ((x, y), angle) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
            (*x, *y) = turn(*x, *y, angle);
        }
    }
}
