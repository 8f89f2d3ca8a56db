//! The sums on a GPU. The host's f64 is too slow for a real model's experts.

use rayon::prelude::*;

use super::{Noisy, Shares};
use crate::{
    DType, Device, Inputs, Result, Tensor,
    cuda::{KernelArg, Launch, Module, embed_ptx},
    launch::cuda_struct,
    ops::{
        doubles::Doubles,
        moe::apply::{WeightFormat, swiglu::Swiglu},
    },
};

static MODULE: Module = embed_ptx!("moe_reference", sm_80);

/// `TILE` of reference.cuh.
const TILE: usize = 64;
const THREADS: usize = 256;
/// The fields of a `Noisy`.
const NOISY_DOUBLES: usize = 3;

cuda_struct! {
    /// `Precision` of gpu.cu.
    struct Precision {
        mantissa_bits: i32,
        min_exponent: i32,
    }

    /// `Share` of gpu.cu.
    struct Share {
        weight: f64,
        magnitude: f64,
        token: u64,
    }

    /// `Projection` of gpu.cu.
    struct Projection {
        weights: u64,
        scales: u64,
        bias: u64,
        inputs: u64,
        x: u64,
        shares: u64,
        outputs: u64,
        tokens: i32,
        rows: i32,
        columns: i32,
        format: i32,
        dtype: Precision,
    }

    /// `Activation` of gpu.cu.
    struct Activation {
        gates_and_ups: u64,
        outputs: u64,
        count: u64,
        intermediate: i32,
        is_interleaved: i32,
        alpha: f32,
        beta: f32,
        limit: f32,
        dtype: Precision,
    }

    /// `Addition` of gpu.cu.
    struct Addition {
        outputs: u64,
        shares: u64,
        sums: u64,
        count: u64,
        hidden: i32,
        dtype: Precision,
    }
}

impl Precision {
    fn of(dtype: DType) -> Self {
        let exponent_at = |magnitude| dtype.rounding_error(magnitude).log2() as i32;
        Self {
            mantissa_bits: -exponent_at(1.0) - 1,
            min_exponent: exponent_at(0.0) - exponent_at(1.0),
        }
    }
}

/// Those of all experts in turn, as `Share`s.
fn upload(device: &Device, shares: &Shares) -> Result<Tensor> {
    let mut words = Vec::new();
    for (&token, share) in shares.values().flatten() {
        words.extend([
            share.weight.to_bits(),
            share.magnitude.to_bits(),
            token as u64,
        ]);
    }
    Tensor::from_slice::<i64>(device, bytemuck::cast_slice(&words), &[words.len()])
}

/// The operands, and the addresses of what passes between the kernels.
struct Steps<'a> {
    inputs: &'a Inputs<'a>,
    swiglu: &'a Swiglu,
    /// Of the last product.
    outputs: u64,
    activations: u64,
    sums: u64,
}

/// One expert's tokens.
#[derive(Clone, Copy)]
struct Batch {
    expert: usize,
    tokens: usize,
    shares: u64,
}

impl Steps<'_> {
    fn precision(&self) -> Precision {
        Precision::of(self.inputs.problem().dtype)
    }

    fn launch(&self, name: &str, blocks: usize, params: &dyn KernelArg) -> Result<()> {
        let stream = self.inputs.device().stream()?;
        let function = MODULE.function(stream, name)?;
        // SAFETY: each caller passes its kernel's struct, and the buffers fit the busiest expert.
        unsafe { function.launch(stream, Launch::new(blocks, THREADS as u32), &[params]) }
    }

    /// Null if the problem lacks the operand.
    fn address_of(&self, role: &str, expert: usize) -> Result<u64> {
        let Ok(tensor) = self.inputs.get(role) else {
            return Ok(0);
        };
        let offset = tensor.byte_len() / tensor.dims()[0] * expert;
        Ok(tensor.cuda_address(self.inputs.device())? + offset as u64)
    }

    fn project(&self, [weights, scales, bias]: [&str; 3], batch: Batch, inputs: u64) -> Result<()> {
        let dims = self.inputs.get(weights)?.dims();
        let format: WeightFormat = self.inputs.scalar("weight_format")?;
        let params = Projection {
            weights: self.address_of(weights, batch.expert)?,
            scales: self.address_of(scales, batch.expert)?,
            bias: self.address_of(bias, batch.expert)?,
            inputs,
            x: self.address_of("x", 0)?,
            shares: batch.shares,
            outputs: self.outputs,
            tokens: batch.tokens as i32,
            rows: dims[1] as i32,
            columns: dims[2] as i32,
            format: format as i32,
            dtype: self.precision(),
        };
        let name = format!("project_{}", self.inputs.problem().dtype);
        let tiles = batch.tokens.div_ceil(TILE) * dims[1].div_ceil(TILE);
        self.launch(&name, tiles, &params)
    }

    fn activate(&self, batch: Batch) -> Result<()> {
        let count = batch.tokens * self.swiglu.intermediate;
        let params = Activation {
            gates_and_ups: self.outputs,
            outputs: self.activations,
            count: count as u64,
            intermediate: self.swiglu.intermediate as i32,
            is_interleaved: self.swiglu.is_interleaved.into(),
            alpha: self.swiglu.alpha,
            beta: self.swiglu.beta,
            limit: self.swiglu.limit,
            dtype: self.precision(),
        };
        self.launch("activate", count.div_ceil(THREADS), &params)
    }

    fn add_shares(&self, batch: Batch) -> Result<()> {
        let hidden = self.inputs.size("hidden")?;
        let count = batch.tokens * hidden;
        let params = Addition {
            outputs: self.outputs,
            shares: batch.shares,
            sums: self.sums,
            count: count as u64,
            hidden: hidden as i32,
            dtype: self.precision(),
        };
        self.launch("add_share", count.div_ceil(THREADS), &params)
    }
}

pub fn sums(inputs: &Inputs<'_>, swiglu: &Swiglu, shares: &Shares) -> Result<Vec<Noisy>> {
    let device = inputs.device();
    let len = inputs.get("x")?.len();
    let Some(most_tokens) = shares.values().map(|tokens| tokens.len()).max() else {
        return Ok(vec![Noisy::default(); len]);
    };
    let room_for = |count: usize| Doubles::zeros(device, count * NOISY_DOUBLES);
    let longest_row = inputs.size("hidden")?.max(2 * swiglu.intermediate);
    let outputs = room_for(most_tokens * longest_row)?;
    let activations = room_for(most_tokens * swiglu.intermediate)?;
    let sums = room_for(len)?;
    let all_shares = upload(device, shares)?;
    let steps = Steps {
        inputs,
        swiglu,
        outputs: outputs.0.cuda_address(device)?,
        activations: activations.0.cuda_address(device)?,
        sums: sums.0.cuda_address(device)?,
    };

    let mut next_share = all_shares.cuda_address(device)?;
    for (&expert, tokens) in shares {
        let batch = Batch {
            expert,
            tokens: tokens.len(),
            shares: next_share,
        };
        steps.project(["w13", "w13_scales", "b13"], batch, 0)?;
        steps.activate(batch)?;
        steps.project(["w2", "w2_scales", "b2"], batch, steps.activations)?;
        steps.add_shares(batch)?;
        next_share += (batch.tokens * size_of::<Share>()) as u64;
    }

    let noisy = |&[value, strict, common]: &[f64; NOISY_DOUBLES]| Noisy {
        value,
        strict,
        common,
    };
    Ok(sums.to_vec()?.as_chunks().0.par_iter().map(noisy).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_precisions_are_those_of_the_formats() {
        let fields = |dtype| {
            let precision = Precision::of(dtype);
            [precision.mantissa_bits, precision.min_exponent]
        };
        let dtypes = [DType::F32, DType::F16, DType::BF16];
        assert_eq!(dtypes.map(fields), [[23, -126], [10, -14], [7, -126]]);
    }

    #[test]
    #[cfg(feature = "builtin")]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        use crate::{launch::check_struct, ops::launch::source};

        let source = source("moe/apply/reference/gpu.cu");
        check_struct::<Precision>(&source)?;
        check_struct::<Share>(&source)?;
        check_struct::<Projection>(&source)?;
        check_struct::<Activation>(&source)?;
        check_struct::<Addition>(&source)
    }
}
