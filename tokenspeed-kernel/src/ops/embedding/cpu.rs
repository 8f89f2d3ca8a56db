//! `embedding.rope` on the CPU.

use std::ops::Range;

use rayon::prelude::*;

use super::Rope;
use crate::{
    DType, Device, Element, Error, F8E4M3, Result, View, ViewMut, kernel,
    ops::{
        host::{par_row_runs, read_indices, rows_per_task},
        simd::{InstructionSet, inverse_rms, with_element},
    },
};

#[kernel(
    family = "embedding",
    mode = "rope",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = [
        "interleaved", "cache_write", "fp8_cache", "k_scale", "v_scale", "qk_norm", "norm_eps", "norm_offset",
        "strided", "positions_dtype", "slots_dtype",
    ],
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

    let norms = match op.qk_norm() {
        Some(norm) => [
            Some(Norm::of::<T>(&op, &norm.q_weight)?),
            Some(Norm::of::<T>(&op, &norm.k_weight)?),
        ],
        None => [None, None],
    };
    let k_scale = op.k_scale();
    let v_scale = op.v_scale();

    let (q, mut k, write) = op.into_outputs();
    for (heads, norm) in [q, k.reborrow()].into_iter().zip(norms) {
        let heads = heads.into_rows::<T>()?;
        let per_token = heads.len() / positions.len();
        let tokens_per_task = rows_per_task(per_token * heads.width());
        par_row_runs(heads, tokens_per_task * per_token).for_each(|(first, mut heads)| {
            let positions = &positions[first / per_token..][..heads.len() / per_token];
            let mut wide = vec![0.0; norm.as_ref().map_or(0, |norm| norm.weights.len())];
            for (token, &position) in positions.iter().enumerate() {
                let angles = &table[position as usize];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for head in token * per_token..(token + 1) * per_token {
                            let head = &mut heads[head];
                            match &norm {
                                None => rotate_head(head, angles, is_interleaved),
                                Some(norm) => {
                                    norm.apply_and_rotate(head, angles, is_interleaved, &mut wide)
                                }
                            }
                        }
                    },
                );
            }
        });
    }
    if let Some(write) = write {
        store::<T>(&k.as_view(), &slots, write.k_cache, k_scale)?;
        store::<T>(&write.v, &slots, write.v_cache, v_scale)?;
    }
    Ok(())
}

struct Norm {
    /// With the offset added.
    weights: Vec<f32>,
    eps: f32,
}

impl Norm {
    fn of<T: Element>(op: &Rope<'_>, weights: &View<'_>) -> Result<Self> {
        let offset = f32::from(op.norm_offset());
        let weights = weights.as_slice::<T>()?.iter();
        Ok(Self {
            weights: weights.map(|weight| weight.widen() + offset).collect(),
            eps: op.norm_eps(),
        })
    }

    /// The head stays in `wide` between the two steps, so that it is rounded once.
    #[inline(always)]
    fn apply_and_rotate<T: Element>(
        &self,
        head: &mut [T],
        angles: &[f32],
        is_interleaved: bool,
        wide: &mut [f32],
    ) {
        let factor = inverse_rms(head, self.eps);
        for ((wide, element), weight) in wide.iter_mut().zip(&*head).zip(&self.weights) {
            *wide = element.widen() * factor * weight;
        }
        rotate_head(wide, angles, is_interleaved);
        for (element, &wide) in head.iter_mut().zip(&*wide) {
            *element = T::narrow(wide);
        }
    }
}

fn store<T: Element>(
    heads: &View<'_>,
    slots: &[i64],
    cache: ViewMut<'_>,
    scale: f32,
) -> Result<()> {
    match cache.dtype() {
        DType::F8E4M3 => store_as(heads, slots, cache, |element: T| {
            F8E4M3::narrow(element.widen() / scale)
        }),
        _ => store_as(heads, slots, cache, |element: T| element),
    }
}

fn store_as<T: Element, Stored: Element>(
    heads: &View<'_>,
    slots: &[i64],
    cache: ViewMut<'_>,
    convert: impl Fn(T) -> Stored,
) -> Result<()> {
    let heads = heads.as_rows::<T>()?;
    let mut cache = cache.into_rows::<Stored>()?;
    let per_token = heads.len() / slots.len();
    for (token, &slot) in slots.iter().enumerate() {
        let Ok(slot) = usize::try_from(slot) else {
            continue;
        };
        for head in 0..per_token {
            let stored = &mut cache[slot * per_token + head];
            for (stored, &element) in stored.iter_mut().zip(&heads[token * per_token + head]) {
                *stored = convert(element);
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn rotate_head<T: Element>(head: &mut [T], angles: &[f32], is_interleaved: bool) {
    let head = &mut head[..angles.len()];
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
