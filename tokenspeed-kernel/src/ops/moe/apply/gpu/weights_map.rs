//! How TMA sees the weights of a product.

use super::{
    super::Apply,
    call::{self, HALF_ROWS, Product, SLAB_ROWS},
    sizes::Sizes,
};
use crate::{
    Device, Error, Result,
    launch::{Matrix, OuterDimension, TensorMap, TensorMapSpec},
    ops::{define::MAX_SIZE, launch::SWIZZLE_BYTES},
};

/// Whether the kernels that load through TMA can take the call.
pub fn check(device: &Device, op: &Apply<'_>) -> Result<()> {
    let sizes = Sizes::of(op);
    if !call::has_aligned_rows(device, op)? || !sizes.hidden.is_multiple_of(SLAB_ROWS) {
        return Err(Error::unsupported(format!(
            "needs rows that are aligned to 16 bytes, and a hidden size that is a multiple of {SLAB_ROWS}"
        )));
    }
    // They have 32 bits for a pitch in bytes, and for TMA's coordinates.
    let pitch = Matrix::new(device, op.x())?.pitch as usize;
    let longest_row = sizes.hidden.max(sizes.intermediate);
    if pitch.max(sizes.experts * longest_row) > MAX_SIZE / 2 {
        return Err(Error::unsupported("has too many rows, or too long ones"));
    }
    Ok(())
}

/// A box has 128 bytes of each row of `box_slabs` slabs, in the order of `Product::row`.
pub fn encode(
    device: &Device,
    op: &Apply<'_>,
    product: &Product,
    box_slabs: usize,
) -> Result<TensorMap> {
    let row_bytes = op.w2().dtype().bytes_of(product.k as usize);
    let earlier_slabs = (Sizes::of(op).experts - 1) * expert_slabs(product);
    let slab = TensorMapSpec {
        address: product.weights,
        element_bytes: 1,
        dims: [row_bytes, HALF_ROWS, 2],
        strides: [product.row_step, product.half_step].map(|rows| rows as usize * row_bytes),
        box_dims: [SWIZZLE_BYTES, HALF_ROWS, 2],
    };
    let slabs = OuterDimension {
        size: earlier_slabs + product.slabs(),
        stride: product.slab_step as usize * row_bytes,
        box_size: box_slabs,
    };
    slab.encode_with_outer(device, slabs)
}

/// From one expert to the next. Where the ups follow all gates, half of them are never used.
pub fn expert_slabs(product: &Product) -> usize {
    (product.rows / product.slab_step) as usize
}
