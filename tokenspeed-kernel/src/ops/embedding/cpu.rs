//! `embedding.rope` on the CPU.

use rayon::prelude::*;

use super::Rope;
use crate::{
    Device, Element, Error, Result, kernel,
    ops::simd::{InstructionSet, rows_per_task, with_element},
};

#[kernel(
    family = "embedding",
    mode = "rope",
    solution = "cpu",
    tags = ["portability", "determinism"],
    device = "cpu",
    supports = ["interleaved", "cache_write"],
    configs = ["avx512", "avx2", "portable"],
)]
fn cpu_rope(device: &Device, op: Rope<'_>) -> Result<()> {
    with_element!(op.q().dtype(), rotate(InstructionSet::of(device)?, op))
}

fn check_indices(role: &str, indices: &[i32], allowed: std::ops::Range<i64>) -> Result<()> {
    indices
        .iter()
        .position(|&index| !allowed.contains(&index.into()))
        .map_or(Ok(()), |at| {
            Err(Error::invalid(format!(
                "{role}[{at}] is {}, but there are {} {role}",
                indices[at], allowed.end
            )))
        })
}

fn rotate<T: Element>(simd: InstructionSet, op: Rope<'_>) -> Result<()> {
    let (positions, table) = (
        op.positions().as_slice::<i32>()?,
        op.cos_sin().as_slice::<f32>()?,
    );
    let (head_size, rotary_dim, is_interleaved) = (
        op.q().dims()[2],
        op.cos_sin().dims()[1],
        op.is_interleaved(),
    );
    check_indices("positions", positions, 0..(table.len() / rotary_dim) as i64)?;
    if let Some(write) = op.cache_write() {
        check_indices(
            "slots",
            write.slots.as_slice()?,
            i64::MIN..write.capacity() as i64,
        )?;
    }
    let (q, k, write) = op.into_outputs();
    let (q, k) = (q.into_slice::<T>()?, k.into_slice::<T>()?);
    for heads in [q, &mut *k] {
        let width = heads.len() / positions.len();
        heads
            .par_chunks_mut(width)
            .zip(positions)
            .with_min_len(rows_per_task(width))
            .for_each(|(heads, &position)| {
                let angles = &table[position as usize * rotary_dim..][..rotary_dim];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for head in heads.chunks_exact_mut(head_size) {
                            rotate_head(&mut head[..rotary_dim], angles, is_interleaved);
                        }
                    },
                );
            });
    }
    let Some(write) = write else { return Ok(()) };
    let (slots, width) = (write.slots.as_slice::<i32>()?, k.len() / positions.len());
    for (tokens, cache) in [
        (&*k, write.k_cache.into_slice::<T>()?),
        (write.v.as_slice()?, write.v_cache.into_slice()?),
    ] {
        for (token, &slot) in tokens
            .chunks_exact(width)
            .zip(slots)
            .filter(|(_, slot)| **slot >= 0)
        {
            cache[slot as usize * width..][..width].copy_from_slice(token);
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
