//! The megakernel's rival: the same work by the ops that it is made of.

use super::Decode;
use crate::{
    DType, Device, Result, View, kernel,
    ops::{
        activation::{SiluAndMul, silu_and_mul},
        gemm::{Mm, mm},
        norm::{RmsNorm, rmsnorm},
    },
};

/// The configuration `overlapping` lets each kernel start while the one before it ends.
#[kernel(
    family = "mlp",
    mode = "decode",
    solution = "separate",
    priority = 4,
    tags = ["baseline", "portability", "determinism"],
    configs = ["overlapping"],
)]
fn separate_mlp(device: &Device, op: Decode<'_>) -> Result<()> {
    let device = &device.with_overlap(device.overlaps() || device.config().is_some());
    let [tokens, hidden, inner, blocks] = op.sizes();
    let eps = op.eps();
    let [x, norm_weights, gate_up, down] =
        [op.x(), op.norm_weights(), op.gate_up(), op.down()].map(View::clone);
    let mut out = op.into_out();

    let scratch = |width| device.scratch_tensor(DType::BF16, &[tokens, width]);
    let mut normed = scratch(hidden)?;
    let mut gate_and_up = scratch(2 * inner)?;
    let mut activated = scratch(inner)?;
    let mut delta = scratch(hidden)?;

    let first_norm = RmsNorm::new(
        x.clone(),
        of_block(&norm_weights, 0)?,
        normed.view_mut(),
        eps,
    )?;
    rmsnorm(device, first_norm)?;
    for block in 0..blocks {
        mm(
            device,
            Mm::new(
                normed.view(),
                of_block(&gate_up, block)?,
                gate_and_up.view_mut(),
            )?,
        )?;
        silu_and_mul(
            device,
            SiluAndMul::new(gate_and_up.view(), activated.view_mut())?,
        )?;
        // `out` is the residual. It starts as the first block's result, to which `x` is added.
        let result = if block == 0 {
            out.reborrow()
        } else {
            delta.view_mut()
        };
        mm(
            device,
            Mm::new(activated.view(), of_block(&down, block)?, result)?,
        )?;
        let added = if block == 0 { x.clone() } else { delta.view() };
        let next_weight = of_block(&norm_weights, (block + 1) % blocks)?;
        let norm = RmsNorm::new(added, next_weight, normed.view_mut(), eps)?;
        rmsnorm(device, norm.with_residual(out.reborrow())?)?;
    }
    Ok(())
}

fn of_block<'a>(weights: &View<'a>, block: usize) -> Result<View<'a>> {
    weights
        .rows(block..block + 1)?
        .reshape(&weights.dims()[1..])
}
