//! Matrix products. PyTorch's B is `[K,N]`, so one that is stored as ours is has the strides `[1,K]`.

use tokenspeed_kernel::{DType, shape};

use super::{Call, Inputs, Tensor, Translation, call};

/// The side of a block that shares a scale in `gemm.mm`.
const SCALE_BLOCK: u64 = 128;

const NO_STRIDES: &str = "the trace has no strides, so a product outside aten::linear is replayed with contiguous operands";
const OTHER_LAYOUT: &str = "a product whose operand has a layout that our op lacks, such as a transposed A or a batch of [K,N] matrices, is replayed with K contiguous";
const ADDS_MATRIX: &str = "a product that adds a whole matrix is replayed without that matrix";
const BROADCAST: &str =
    "a product with a broadcast operand is replayed with a copy for each use, so it reads more";
const BF16_OUTPUT: &str = "a product of fp8 matrices is replayed with a bf16 output";

pub fn translate(name: &str, inputs: &Inputs, is_in_linear: bool) -> Translation {
    let tensor = |index| inputs.tensor(index);
    // Without strides, an operand would count as contiguous, which a linear layer's weight is not.
    let right = |index| {
        let mut b = matrix(tensor(index)?)?.transposed(0, 1);
        if !inputs.have_strides() && (is_in_linear || b.dtype == Some(DType::F8E4M3)) {
            b.strides = vec![b.columns(), 1];
        }
        Some(b)
    };
    let product = match name {
        "aten::linear" => {
            mm(tensor(0)?, matrix(tensor(1)?)?)?.with_option("bias", tensor(2).is_some())
        }
        "aten::mm" | "aten::matmul" => mm(tensor(0)?, right(1)?)?,
        "aten::addmm" | "aten::addmm_" => with_addend(mm(tensor(1)?, right(2)?)?, inputs),
        "aten::mv" => mm(tensor(1)?, matrix(tensor(0)?)?)?,
        "aten::addmv" | "aten::addmv_" => with_addend(mm(tensor(2)?, matrix(tensor(1)?)?)?, inputs),
        "aten::bmm" => bmm(tensor(0)?, tensor(1)?)?,
        "aten::baddbmm" | "aten::baddbmm_" => {
            bmm(tensor(1)?, tensor(2)?)?.assuming(inputs.number(3) != Some(0.0), ADDS_MATRIX)
        }
        // The scales come before the bias, but did not always.
        "aten::_scaled_mm" if inputs.types[3] == "float" => {
            return scaled_mm(tensor(0)?, right(1)?, inputs, [2, 3, 4]);
        }
        "aten::_scaled_mm" if inputs.types[4] == "float" => {
            return scaled_mm(tensor(0)?, right(1)?, inputs, [4, 5, 2]);
        }
        "_C::cutlass_scaled_mm" => return scaled_mm(tensor(1)?, right(2)?, inputs, [3, 4, 5]),
        "sgl_kernel::fp8_scaled_mm" | "sgl_kernel::fp8_blockwise_scaled_mm" => {
            return scaled_mm(tensor(0)?, right(1)?, inputs, [2, 3, 5]);
        }
        // Such as `_weight_int4pack_mm`. The linear layer around it claims weights of 16 bits.
        _ if name.starts_with("aten::") && name.ends_with("_mm") && inputs.are_recorded() => {
            return Some(Err("its operands have a format that gemm.mm lacks"));
        }
        _ => return None,
    };
    let is_layout_known = inputs.have_strides() || is_in_linear || name == "aten::linear";
    Some(Ok(product.assuming(!is_layout_known, NO_STRIDES)))
}

fn matrix(tensor: Tensor) -> Option<Tensor> {
    (tensor.dims.len() == 2).then_some(tensor)
}

/// `b` is `[N,K]`.
fn mm(a: Tensor, b: Tensor) -> Option<Call> {
    if a.columns() != b.columns() {
        return None;
    }
    let shape = shape!(M = a.rows(), N = b.rows(), K = a.columns());
    let flipped = b.clone().transposed(0, 1);
    let is_transposed = !b.has_contiguous_rows() && flipped.has_contiguous_rows();
    let stored = if is_transposed { flipped } else { b };
    let has_other_layout = !a.has_contiguous_rows() || !stored.has_contiguous_rows();
    let product = call("gemm.mm", &a, shape)
        .with_option("b_transposed", is_transposed)
        .with_option("strided", a.is_strided() || stored.is_strided())
        .assuming(a.is_broadcast() || stored.is_broadcast(), BROADCAST)
        .assuming(has_other_layout, OTHER_LAYOUT);
    Some(product)
}

/// The arguments are the addend, the two factors, `beta` and `alpha`.
fn with_addend(product: Call, inputs: &Inputs) -> Call {
    let addend = inputs.tensor(0).filter(|_| inputs.number(3) != Some(0.0));
    let is_matrix = addend
        .as_ref()
        .is_some_and(|addend| addend.rows() > 1 && addend.strides[0] != 0);
    product
        .with_option("bias", addend.is_some() && !is_matrix)
        .with_option("alpha", inputs.number(4).is_some_and(|alpha| alpha != 1.0))
        .assuming(is_matrix, ADDS_MATRIX)
}

fn bmm(a: Tensor, b: Tensor) -> Option<Call> {
    let (&[batch, m, k], &[_, _, n]) = (&a.dims[..], &b.dims[..]) else {
        return None;
    };
    let b = b.transposed(1, 2);
    let has_other_layout = !a.has_contiguous_rows() || !b.has_contiguous_rows();
    let product = call("gemm.bmm", &a, shape!(B = batch, M = m, N = n, K = k))
        .with_option("strided", a.is_strided() || b.is_strided())
        .assuming(a.is_broadcast() || b.is_broadcast(), BROADCAST)
        .assuming(has_other_layout, OTHER_LAYOUT);
    Some(product)
}

/// The indices are those of the arguments with A's scales, B's scales and the bias.
fn scaled_mm(a: Tensor, b: Tensor, inputs: &Inputs, indices: [usize; 3]) -> Translation {
    let [a_scales, b_scales, bias] = indices.map(|index| inputs.tensor(index));
    let count = |scales: Option<Tensor>| scales.map_or(1, |scales| scales.elements());
    let counts = (count(a_scales), count(b_scales));
    let m = a.rows();
    let n = b.rows();
    let blocks = |size: u64| size.div_ceil(SCALE_BLOCK);
    let k_blocks = blocks(a.columns());

    let mut product = mm(a, b)?
        .with_option("bias", bias.is_some())
        .assuming(true, BF16_OUTPUT);
    let shape = product.shape.as_mut()?;
    match counts {
        (1, 1) => shape.set("scales", "tensor"),
        _ if counts == (m, n) => shape.set("scales", "channel"),
        _ if counts == (m, 1) => shape.set("scales", "a_channel"),
        _ if counts == (1, n) => shape.set("scales", "b_channel"),
        _ if counts == (m * k_blocks, blocks(n) * k_blocks) => shape.set("block_scales", true),
        _ => return Some(Err("its scales have a form that gemm.mm lacks")),
    }
    Some(Ok(product))
}
