//! The argument that both kernels take.

use super::{
    super::MmW4,
    weights::{Tiles, Weights},
};
use crate::{
    DType, Device, Result,
    cuda::Module,
    launch::{Matrix, PACK_WIDTH, cuda_struct},
    ops::launch::HALF_BYTES,
};

/// `RUN` of params.cuh: the outputs that a thread stores at once.
const RUN: usize = 4;

cuda_struct! {
    /// `Params` of params.cuh.
    pub struct Params {
        pub weights: Weights,
        m: i32,
        n: i32,
        k: i32,
        is_a_aligned: u32,
        is_out_aligned: u32,
        out: Matrix,
        bias: u64,
        pub a: Matrix,
    }
}

impl Params {
    pub fn new(device: &Device, op: &MmW4<'_>, tiles: &Tiles) -> Result<Self> {
        let [m, n, k] = op.sizes();
        let a = Matrix::new(device, op.a())?;
        let out = Matrix::new(device, op.out())?;
        let out_bits = out.data | ((out.pitch | n as u64) * HALF_BYTES as u64);
        Ok(Self {
            weights: tiles.argument(device)?,
            m: m as i32,
            n: n as i32,
            k: k as i32,
            is_a_aligned: (a.is_aligned(HALF_BYTES) && k.is_multiple_of(PACK_WIDTH)).into(),
            is_out_aligned: out_bits.is_multiple_of((RUN * HALF_BYTES) as u64).into(),
            out,
            bias: op.bias().map_or(Ok(0), |bias| bias.cuda_address(device))?,
            a,
        })
    }
}

/// One kernel's builds.
pub struct Modules {
    pub int4_fp16: Module,
    pub int4_bf16: Module,
    pub fp4_fp16: Module,
    pub fp4_bf16: Module,
}

impl Modules {
    pub fn of(&self, op: &MmW4<'_>) -> &Module {
        match (op.is_mxfp4(), op.a().dtype()) {
            (false, DType::F16) => &self.int4_fp16,
            (false, _) => &self.int4_bf16,
            (true, DType::F16) => &self.fp4_fp16,
            (true, _) => &self.fp4_bf16,
        }
    }
}
