//! The megakernel's rival: the same work by the ops that it is made of.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::Decode;
use crate::{
    DType, Device, Result, Tensor, View, ViewMut, kernel,
    ops::{
        activation::{SiluAndMul, silu_and_mul},
        gemm::{Mm, mm},
        norm::{RmsNorm, rmsnorm},
    },
    sync::lock,
};

/// The tensors between the ops, by shape. The device's scratch is for the ops themselves, and a graph
/// may use these for as long as the device lives.
#[derive(Default)]
struct Intermediates(Mutex<FxHashMap<[usize; 3], [Tensor; 4]>>);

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
    let device = &device
        .with_overlap(device.overlaps() || device.config().is_some())
        .with_config(None);
    let ([tokens, hidden, inner, blocks], eps) = (op.sizes(), op.eps());
    let [x, norm_weights, gate_up, down] =
        [op.x(), op.norm_weights(), op.gate_up(), op.down()].map(View::clone);
    let known = device.attachment(|| Ok(Intermediates::default()))?;
    let mut known = lock(&known.0);
    let zeros = |width| Tensor::zeros(device, DType::BF16, &[tokens, width]);
    let [normed, both, activated, delta] = match known.entry([tokens, hidden, inner]) {
        std::collections::hash_map::Entry::Occupied(tensors) => tensors.into_mut(),
        std::collections::hash_map::Entry::Vacant(new) => new.insert([
            zeros(hidden)?,
            zeros(2 * inner)?,
            zeros(inner)?,
            zeros(hidden)?,
        ]),
    };
    let (mut out, norm_weight) = (op.into_out(), |block| {
        norm_weights.rows(block..block + 1)?.reshape(&[hidden])
    });
    let project = |x: &Tensor, matrices: &View<'_>, block: usize, out: ViewMut<'_>| {
        mm(
            device,
            Mm::new(
                x.view(),
                matrices
                    .rows(block..block + 1)?
                    .reshape(&matrices.dims()[1..])?,
                out,
            )?,
        )
    };

    rmsnorm(
        device,
        RmsNorm::new(x.clone(), norm_weight(0)?, normed.view_mut(), eps)?,
    )?;
    for block in 0..blocks {
        project(normed, &gate_up, block, both.view_mut())?;
        silu_and_mul(device, SiluAndMul::new(both.view(), activated.view_mut())?)?;
        // `out` is the residual. It starts as the first block's result, to which `x` is added.
        project(
            activated,
            &down,
            block,
            if block == 0 {
                out.reborrow()
            } else {
                delta.view_mut()
            },
        )?;
        let added = if block == 0 { x.clone() } else { delta.view() };
        rmsnorm(
            device,
            RmsNorm::new(
                added,
                norm_weight((block + 1) % blocks)?,
                normed.view_mut(),
                eps,
            )?
            .with_residual(out.reborrow())?,
        )?;
    }
    Ok(())
}
