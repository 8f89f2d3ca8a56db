//! The arguments that every GEMM kernel takes.

use crate::{Device, Error, Result, View, ops::gemm::Mm};

/// `Params` of params.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Params {
    pub a: u64,
    pub b: u64,
    pub out: u64,
    pub bias: u64,
    pub a_scales: u64,
    pub b_scales: u64,
    m: i32,
    n: i32,
    k: i32,
    pub a_scale_step: i32,
    pub b_scale_step: i32,
    alpha: f32,
}

impl Params {
    pub fn new(device: &Device, op: &Mm<'_>) -> Result<Self> {
        let address = |view: Option<&View<'_>>| view.map_or(Ok(0), |view| view.cuda_address(device));
        let step = |view: Option<&View<'_>>| i32::from(view.is_some_and(|view| view.len() > 1));
        let (a_scales, b_scales) = op.scales().map(|scales| (&scales.a, &scales.b)).unzip();
        Ok(Self {
            a: op.a().cuda_address(device)?,
            b: op.b().cuda_address(device)?,
            out: op.out().cuda_address(device)?,
            bias: address(op.bias())?,
            a_scales: address(a_scales)?,
            b_scales: address(b_scales)?,
            m: op.m() as i32,
            n: op.n() as i32,
            k: op.k() as i32,
            a_scale_step: step(a_scales),
            b_scale_step: step(b_scales),
            alpha: op.alpha(),
        })
    }

    /// For kernels that read 16 bytes at a time.
    pub fn aligned(device: &Device, op: &Mm<'_>) -> Result<Self> {
        let (params, per_load) = (Self::new(device, op)?, 16 / op.dtype().size());
        if !op.k().is_multiple_of(per_load) {
            return Err(Error::unsupported(format!("needs K % {per_load} == 0 in {}", op.dtype())));
        }
        if !(params.a | params.b).is_multiple_of(16) {
            return Err(Error::unsupported("needs a and b aligned to 16 bytes"));
        }
        Ok(params)
    }
}
