//! The arguments that every GEMM kernel takes.

use crate::{
    DType, Device, Error, Result, View,
    ops::{
        define::addresses,
        gemm::{Bmm, Mm},
    },
};

/// `Params` of params.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Params {
    pub a: u64,
    pub b: u64,
    pub out: u64,
    pub bias: u64,
    pub a_scales: u64,
    pub b_scales: u64,
    /// The batch, M, N and K.
    sizes: [i32; 4],
    pub a_scale_step: i32,
    pub b_scale_step: i32,
    pub alpha: f32,
    pub scales_by_block: i32,
}

impl Params {
    pub fn new(device: &Device, op: &Mm<'_>) -> Result<Self> {
        let address =
            |view: Option<&View<'_>>| view.map_or(Ok(0), |view| view.cuda_address(device));
        let (scales, [a, b, out]) = (
            op.scales().or(op.block_scales()),
            addresses(device, [op.a(), op.b(), op.out()])?,
        );
        Ok(Self {
            a,
            b,
            out,
            bias: address(op.bias())?,
            a_scales: address(scales.map(|scales| &scales.a))?,
            b_scales: address(scales.map(|scales| &scales.b))?,
            sizes: [1, op.m(), op.n(), op.k()].map(|size| size as i32),
            a_scale_step: op.scales().is_some_and(|scales| scales.a.len() > 1).into(),
            b_scale_step: op.scales().is_some_and(|scales| scales.b.len() > 1).into(),
            alpha: op.alpha(),
            scales_by_block: op.block_scales().is_some().into(),
        })
    }

    pub fn batched(device: &Device, op: &Bmm<'_>) -> Result<Self> {
        let [a, b, out] = addresses(device, [op.a(), op.b(), op.out()])?;
        Ok(Self {
            a,
            b,
            out,
            sizes: op.sizes().map(|size| size as i32),
            alpha: 1.0,
            ..Self::default()
        })
    }

    /// The batch, M, N and K.
    pub fn sizes(&self) -> [usize; 4] {
        self.sizes.map(|size| size as usize)
    }

    /// For kernels that read 16 bytes at a time.
    pub fn check_alignment(&self, dtype: DType) -> Result<()> {
        let per_load = 16 / dtype.size();
        if !self.sizes()[3].is_multiple_of(per_load) {
            return Err(Error::unsupported(format!(
                "needs K % {per_load} == 0 in {dtype}"
            )));
        }
        if !(self.a | self.b).is_multiple_of(16) {
            return Err(Error::unsupported("needs a and b aligned to 16 bytes"));
        }
        Ok(())
    }
}
