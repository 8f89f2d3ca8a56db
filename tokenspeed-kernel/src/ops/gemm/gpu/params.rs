//! The arguments that every GEMM kernel takes.

use crate::{
    DType, Device, Error, Layout, Result,
    launch::{Matrix, TensorMapSpec, VECTOR_BYTES, cuda_struct, outer_strides},
    ops::gemm::{Bmm, Mm},
};

cuda_struct! {
    /// `Operand` of params.cuh: a batch of matrices. The stride of a dimension of size 1 is 0.
    #[derive(Default)]
    pub struct Operand {
        pub data: u64,
        pub pitch_bytes: u64,
        pub batch_bytes: u64,
    }

    /// `Params` of params.cuh.
    #[derive(Default)]
    pub struct Params {
        pub a: Operand,
        pub b: Operand,
        pub out: Operand,
        pub bias: u64,
        pub a_scales: Matrix,
        pub b_scales: Matrix,
        batch: i32,
        m: i32,
        n: i32,
        k: i32,
        pub a_scale_step: i32,
        pub b_scale_step: i32,
        pub alpha: f32,
        has_block_scales: i32,
        pub residual: Operand,
        has_swiglu: i32,
        out_n: i32,
    }
}

impl Operand {
    fn matrix(device: &Device, tensor: &Layout) -> Result<Self> {
        let [pitch] = outer_strides(tensor)?;
        Self::new(device, tensor, pitch, 0)
    }

    /// The rows of `[K, N]`, for a tensor of `[N, K]` that is stored so.
    fn transposed(device: &Device, tensor: &Layout) -> Result<Self> {
        let pitch = if tensor.dims()[1] == 1 {
            0
        } else {
            tensor.strides()[1]
        };
        Self::new(device, tensor, pitch as u64, 0)
    }

    fn batch(device: &Device, tensor: &Layout) -> Result<Self> {
        let [batch_stride, pitch] = outer_strides(tensor)?;
        Self::new(device, tensor, pitch, batch_stride)
    }

    fn new(device: &Device, tensor: &Layout, pitch: u64, batch_stride: u64) -> Result<Self> {
        let element_bytes = tensor.dtype().size() as u64;
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            pitch_bytes: pitch * element_bytes,
            batch_bytes: batch_stride * element_bytes,
        })
    }

    /// The bitwise or of the address and the strides, whose lowest bit is the alignment of every row.
    pub fn alignment_bits(&self) -> u64 {
        self.data | self.pitch_bytes | self.batch_bytes
    }

    /// `dims` are the columns, the rows and the batch. A box is `[columns, rows]` of one matrix.
    pub fn tensor_map_spec(
        &self,
        element_bytes: usize,
        dims: [usize; 3],
        [box_columns, box_rows]: [usize; 2],
    ) -> TensorMapSpec {
        TensorMapSpec {
            address: self.data,
            element_bytes,
            dims,
            strides: [self.pitch_bytes, self.batch_bytes]
                .map(|bytes| bytes as usize / element_bytes),
            box_dims: [box_columns, box_rows, 1],
        }
    }
}

/// One call of `gemm.mm` or `gemm.bmm`, as the launchers see both.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub params: Params,
    /// Of `A` and `B`.
    pub dtype: DType,
    pub is_b_transposed: bool,
    /// Whether all its matrices are.
    pub is_contiguous: bool,
}

impl Gemm {
    pub fn of_mm(device: &Device, op: &Mm<'_>) -> Result<Self> {
        let is_b_transposed = op.is_b_transposed();
        let mut params = Params {
            a: Operand::matrix(device, op.a())?,
            b: if is_b_transposed {
                Operand::transposed(device, op.b())?
            } else {
                Operand::matrix(device, op.b())?
            },
            out: Operand::matrix(device, op.out())?,
            batch: 1,
            m: op.m() as i32,
            n: op.n() as i32,
            k: op.k() as i32,
            alpha: op.alpha(),
            has_swiglu: op.has_swiglu().into(),
            out_n: op.out().dims()[1] as i32,
            ..Params::default()
        };
        if let Some(residual) = op.residual() {
            params.residual = Operand::matrix(device, residual)?;
        }
        if let Some(bias) = op.bias() {
            params.bias = bias.cuda_address(device)?;
        }
        if let Some(scales) = op.scales() {
            params.a_scales.data = scales.a.cuda_address(device)?;
            params.b_scales.data = scales.b.cuda_address(device)?;
            params.a_scale_step = (scales.a.len() > 1).into();
            params.b_scale_step = (scales.b.len() > 1).into();
        }
        if let Some(scales) = op.block_scales() {
            params.a_scales = Matrix::new(device, &scales.a)?;
            params.b_scales = Matrix::new(device, &scales.b)?;
            params.has_block_scales = 1;
        }
        Ok(Self {
            params,
            dtype: op.dtype(),
            is_b_transposed,
            is_contiguous: op.a().is_contiguous()
                && op.b().is_contiguous()
                && op.out().is_contiguous()
                && op
                    .residual()
                    .is_none_or(|residual| residual.is_contiguous()),
        })
    }

    pub fn of_bmm(device: &Device, op: &Bmm<'_>) -> Result<Self> {
        let [batch, m, n, k] = op.sizes().map(|size| size as i32);
        let params = Params {
            a: Operand::batch(device, op.a())?,
            b: Operand::batch(device, op.b())?,
            out: Operand::batch(device, op.out())?,
            batch,
            m,
            n,
            k,
            alpha: 1.0,
            out_n: n,
            ..Params::default()
        };
        Ok(Self {
            params,
            dtype: op.a().dtype(),
            is_b_transposed: false,
            is_contiguous: op.a().is_contiguous()
                && op.b().is_contiguous()
                && op.out().is_contiguous(),
        })
    }

    /// The batch, M, N and K.
    pub fn sizes(&self) -> [usize; 4] {
        let Params { batch, m, n, k, .. } = self.params;
        [batch, m, n, k].map(|size| size as usize)
    }

    pub fn has_block_scales(&self) -> bool {
        self.params.has_block_scales != 0
    }

    /// The output's columns.
    pub fn out_n(&self) -> usize {
        self.params.out_n as usize
    }

    pub fn has_swiglu(&self) -> bool {
        self.params.has_swiglu != 0
    }

    pub fn has_residual(&self) -> bool {
        self.params.residual.data != 0
    }

    /// Whether it needs a module that is built with -DFUSED.
    pub fn is_fused(&self) -> bool {
        self.has_swiglu() || self.has_residual()
    }

    /// For kernels that read 16 bytes at a time.
    pub fn check_alignment(&self) -> Result<()> {
        let dtype = self.dtype;
        let per_vector = VECTOR_BYTES / dtype.size();
        if !(self.params.k as usize).is_multiple_of(per_vector) {
            return Err(Error::unsupported(format!(
                "needs K % {per_vector} == 0 in {dtype}"
            )));
        }
        let alignment_bits = self.params.a.alignment_bits() | self.params.b.alignment_bits();
        if !alignment_bits.is_multiple_of(VECTOR_BYTES as u64) {
            return Err(Error::unsupported(
                "needs a and b aligned to 16 bytes, in every row",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Operand>(&source("gemm/gpu/params.cuh"))?;
        check_struct::<Params>(&source("gemm/gpu/params.cuh"))
    }
}
