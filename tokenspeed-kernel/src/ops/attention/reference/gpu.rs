//! The reference on a GPU, where the host would take too long over large problems.

use super::{Visible, softmax::weight_error};
use crate::{
    DType, Device, Expected, Result, Shape, Tensor,
    cuda::{Launch, Module, embed_ptx},
    launch::{WARP_SIZE, addresses},
    ops::{attention::Heads, doubles::Doubles},
};

static MODULE: Module = embed_ptx!("attention_reference", sm_80);

/// `MAX_DIM` of gpu.cu.
const MAX_DIM: usize = 256;
/// The options that gpu.cu lacks.
const HOST_OPTIONS: [&str; 4] = ["logit_cap", "sinks", "lse", "fp8_cache"];

pub(super) fn takes(heads: &Heads, shape: &Shape, visible: &Visible) -> bool {
    heads.dim <= MAX_DIM
        && heads.value_dim == heads.dim
        && !HOST_OPTIONS.iter().any(|option| shape.flag(option))
        && !visible.tokens.is_empty()
}

pub(super) fn expected(
    device: &Device,
    heads: Heads,
    [q, k, v]: [&Tensor; 3],
    visible: &Visible,
) -> Result<Expected> {
    let upload = |indices: &[i32]| Tensor::from_slice(device, indices, &[indices.len()]);
    let rows = upload(&visible.tokens)?;
    let spans = upload(visible.spans.as_flattened())?;
    let values = Doubles::zeros(device, q.len())?;
    let errors = Tensor::zeros(device, DType::F32, &[q.len()])?;
    let addresses = addresses(device, [q, k, v, &rows, &spans, &values.0, &errors])?;
    let sizes = [heads.q, heads.kv, heads.dim].map(|size| size as i32);
    let factors = [heads.scale.into(), weight_error(q.dtype())];

    let stream = device.stream()?;
    let function = MODULE.function(stream, &format!("reference_attention_{}", q.dtype()))?;
    let launch = Launch::new(q.len() / heads.dim, WARP_SIZE as u32);
    // SAFETY: the arguments match gpu.cu, and the op made the indices from valid operands.
    unsafe { function.launch(stream, launch, &[&addresses, &sizes, &factors]) }?;
    Ok(Expected::new("out", values.to_vec()?, errors.to_vec()?))
}
