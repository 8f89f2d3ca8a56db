//! PyTorch's operators as our ops, from the inputs that `record_shapes=True` records.

mod attention;
mod inputs;
mod products;
mod rows;

pub use inputs::Inputs;
use inputs::Tensor;
pub use rows::UNFUSED_RMS_NORM;
use tokenspeed_kernel::Shape;

use super::{Call, call::AMD_FP8};

/// The op, or why an operator of its kind is another problem. `None` where the inputs make no sense.
type Translation = Option<Result<Call, &'static str>>;

/// `None` if the operator is nothing like our ops. `is_in_linear` tells a weight's layout where
/// the trace has no strides.
pub fn translate(name: &str, inputs: &Inputs, is_in_linear: bool) -> Option<Call> {
    let translation = products::translate(name, inputs, is_in_linear)
        .or_else(|| attention::translate(name, inputs))
        .or_else(|| rows::translate(name, inputs))?;
    let translation = translation.and_then(|call| match call.dtype {
        None if inputs.have_types() => Err("its dtype is none of ours"),
        _ => Ok(call.assuming(inputs.have_amd_fp8(), AMD_FP8)),
    });
    let call = translation.unwrap_or_else(|refusal| Call {
        op: name.into(),
        refusal: Some(refusal),
        ..Call::default()
    });
    Some(Call {
        kernel: name.into(),
        ..call
    })
}

/// Whether `translate` may need the operator's strides and values. This is true of a few more.
pub fn may_be_op(name: &str) -> bool {
    const PARTS: [&str; 9] = [
        "mm",
        "mv",
        "linear",
        "matmul",
        "attention",
        "attn",
        "norm",
        "silu_and_mul",
        "argmax",
    ];
    PARTS.iter().any(|part| name.contains(part))
}

/// Whether the operator only prepares the inputs of one that it calls, which tells more.
pub fn is_wrapper(name: &str) -> bool {
    matches!(
        name,
        "aten::linear" | "aten::matmul" | "aten::scaled_dot_product_attention"
    )
}

/// The call of `op` with the dtype of `main`.
fn call(op: &str, main: &Tensor, shape: Shape) -> Call {
    Call {
        op: op.into(),
        dtype: main.dtype,
        shape: Some(shape),
        ..Call::default()
    }
}

impl Call {
    /// Turns the option on where `is_on`.
    fn with_option(mut self, name: &'static str, is_on: bool) -> Self {
        if let (Some(shape), true) = (&mut self.shape, is_on) {
            shape.set(name, true);
        }
        self
    }

    fn assuming(mut self, applies: bool, assumption: &'static str) -> Self {
        if applies {
            self.assumptions.push(assumption);
        }
        self
    }
}
