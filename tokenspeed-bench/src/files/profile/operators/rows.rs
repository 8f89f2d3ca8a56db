//! Operators that work row by row: PyTorch's own, and those of vLLM (`_C`) and SGLang.

use tokenspeed_kernel::shape;

use super::{Call, Inputs, Tensor, Translation, call};

/// Stands for the separate operators with which a model's Python code computes an RMS norm.
pub const UNFUSED_RMS_NORM: &str = "unfused";

const NO_WEIGHT: &str = "an RMS norm without a weight is replayed with one";

pub fn translate(name: &str, inputs: &Inputs) -> Translation {
    let tensor = |index| inputs.tensor(index);
    let translated = match name {
        "aten::rms_norm" | "aten::_fused_rms_norm" => {
            let x = tensor(0)?;
            let weight = tensor(2);
            // The norm may span several dimensions, which the weight has too.
            let width = weight.as_ref().map_or(x.columns(), Tensor::elements);
            let shape = shape!(M = x.elements() / width, N = width);
            call("norm.rmsnorm", &x, shape)
                .with_option("strided", x.is_strided())
                .assuming(weight.is_none(), NO_WEIGHT)
        }
        UNFUSED_RMS_NORM => by_rows("norm.rmsnorm", &tensor(0)?),
        "_C::rms_norm" | "sgl_kernel::rmsnorm" => by_rows("norm.rmsnorm", &tensor(1)?),
        "_C::fused_add_rms_norm" | "sgl_kernel::fused_add_rmsnorm" => {
            by_rows("norm.rmsnorm", &tensor(0)?).with_option("residual", true)
        }
        "_C::silu_and_mul" | "sgl_kernel::silu_and_mul" => {
            by_rows("activation.silu_and_mul", &tensor(0)?)
        }
        "aten::argmax" => {
            let logits = tensor(0)?;
            let dim = inputs.number(1)?;
            let is_last = dim == -1.0 || dim + 1.0 == logits.dims.len() as f64;
            let is_ours = is_last && logits.has_contiguous_rows() && logits.dtype.is_some();
            is_ours.then(|| by_rows("sampling.argmax", &logits))?
        }
        _ => return None,
    };
    Some(Ok(translated))
}

fn by_rows(op: &str, main: &Tensor) -> Call {
    let shape = shape!(M = main.rows(), N = main.columns());
    call(op, main, shape).with_option("strided", main.is_strided())
}
