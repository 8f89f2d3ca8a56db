//! The argument that the kernels take.

use super::{
    super::MmW4,
    plan::Product,
    weights::{Tiles, Weights},
};
use crate::{
    DType, Device, Result,
    cuda::Module,
    launch::{Matrix, PACK_WIDTH, cuda_struct},
    ops::launch::{HALF_BYTES, address_or_null},
};

/// `RUN` of epilogue.cuh: the outputs that a thread stores at once.
const RUN: usize = 4;

cuda_struct! {
    /// `Params` of params.cuh.
    pub struct Params {
        pub weights: Weights,
        m: i32,
        n: i32,
        k: i32,
        half_n: i32,
        is_a_aligned: u32,
        has_whole_runs: u32,
        has_swiglu: u32,
        out: Matrix,
        bias: u64,
        pub a: Matrix,
        residual: Matrix,
    }
}

impl Params {
    pub fn new(device: &Device, op: &MmW4<'_>, tiles: &Tiles) -> Result<Self> {
        let [m, n, k] = op.sizes();
        let a = Matrix::new(device, op.a())?;
        let out = Matrix::new(device, op.out())?;
        let residual = op.residual().map(|residual| Matrix::new(device, residual));
        let residual = residual.transpose()?.unwrap_or_default();
        let has_aligned_runs = |matrix: Matrix| {
            let bits = matrix.data | (matrix.pitch * HALF_BYTES as u64);
            bits.is_multiple_of((RUN * HALF_BYTES) as u64)
        };
        let has_whole_runs =
            n.is_multiple_of(2 * RUN) && has_aligned_runs(out) && has_aligned_runs(residual);
        Ok(Self {
            weights: tiles.argument(device)?,
            m: m as i32,
            n: n as i32,
            k: k as i32,
            half_n: n.div_ceil(2) as i32,
            is_a_aligned: (a.is_aligned(HALF_BYTES) && k.is_multiple_of(PACK_WIDTH)).into(),
            has_whole_runs: has_whole_runs.into(),
            has_swiglu: op.has_swiglu().into(),
            out,
            bias: address_or_null(device, op.bias())?,
            a,
            residual,
        })
    }

    pub fn product(&self) -> Product {
        Product {
            m: self.m as usize,
            n: self.n as usize,
            k_tiles: self.weights.k_tiles as usize,
            tile_bytes: self.weights.tile_bytes as usize,
        }
    }

    pub fn is_a_aligned(&self) -> bool {
        self.is_a_aligned != 0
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
