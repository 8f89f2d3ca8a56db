//! Tensor maps, which describe a tensor to Hopper's TMA.

use cudarc::driver::sys;

use super::VECTOR_BYTES;
use crate::{Error, Result, cuda::check, device::Device};

const TMA_ARCH: u32 = 90;
/// What a stride must stay below, in bytes.
const STRIDE_LIMIT: usize = 1 << 40;
const SWIZZLE_BYTES: usize = 128;
const MAX_BOX_SIZE: usize = 256;

/// The kernel argument `tokenspeed::TensorMap` of `<tokenspeed/tma.cuh>`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct TensorMap(sys::CUtensorMap);

#[cfg(feature = "builtin")]
impl TensorMap {
    /// For a kernel that reads it from global memory.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0.opaque)
    }
}

/// A tensor of three dimensions, which TMA moves in boxes with the 128-byte swizzle.
///
/// Dimensions go from the innermost outwards, as TMA's coordinates do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMapSpec {
    /// Of the first element.
    pub address: u64,
    /// 1, 2 or 4.
    pub element_bytes: usize,
    /// In elements.
    pub dims: [usize; 3],
    /// Of the two outer dimensions, in elements. That of a dimension of size 1 is ignored.
    pub strides: [usize; 2],
    /// What one copy moves: rows of at most 128 bytes, and at most 256 in each other dimension.
    pub box_dims: [usize; 3],
}

/// A fourth dimension around those of a [`TensorMapSpec`].
#[derive(Clone, Copy)]
pub(crate) struct OuterDimension {
    pub size: usize,
    /// In elements.
    pub stride: usize,
    pub box_size: usize,
}

impl TensorMapSpec {
    /// Whether TMA can address the tensor. If not, [`Error::Unsupported`] says why.
    pub fn check(&self) -> Result<()> {
        self.stride_bytes().map(drop)
    }

    /// The map to pass to a kernel. It fails as [`check`](Self::check) does, and before sm_90.
    pub fn encode(&self, device: &Device) -> Result<TensorMap> {
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
        self.encode_with(device, promotion, None)
    }

    /// The same with a fourth dimension.
    #[cfg(feature = "builtin")]
    pub(crate) fn encode_with_outer(
        &self,
        device: &Device,
        outer: OuterDimension,
    ) -> Result<TensorMap> {
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
        self.encode_with(device, promotion, Some(outer))
    }

    /// As `encode`, but a miss in L2 fetches only its own line, and not the next as well.
    #[cfg(feature = "builtin")]
    pub(crate) fn encode_without_read_ahead(&self, device: &Device) -> Result<TensorMap> {
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        self.encode_with(device, promotion, None)
    }

    fn encode_with(
        &self,
        device: &Device,
        promotion: sys::CUtensorMapL2promotion,
        fourth: Option<OuterDimension>,
    ) -> Result<TensorMap> {
        use sys::CUtensorMapDataType::*;
        let [inner_stride, outer_stride] = self.stride_bytes()?;
        let rank = if fourth.is_some() { 4 } else { 3 };
        let fourth = fourth.unwrap_or(OuterDimension {
            size: 1,
            stride: 0,
            box_size: 1,
        });
        let fourth_stride =
            self.checked_stride(fourth.size, fourth.stride, outer_stride as usize)?;
        let [columns, rows, matrices] = self.dims;
        let [box_columns, box_rows, box_matrices] = self.box_dims;
        let dtype = match self.element_bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            bytes => {
                return Err(Error::invalid(format!(
                    "a tensor map has elements of 1, 2 or 4 bytes, not {bytes}"
                )));
            }
        };
        let box_fits = self
            .box_dims
            .iter()
            .all(|size| (1..=MAX_BOX_SIZE).contains(size))
            && self.box_dims[0] * self.element_bytes <= SWIZZLE_BYTES;
        if !box_fits {
            return Err(Error::invalid(format!(
                "a box has sizes of 1 to {MAX_BOX_SIZE} and rows of at most {SWIZZLE_BYTES} bytes, not {:?}",
                self.box_dims
            )));
        }
        if device.info().arch < TMA_ARCH {
            return Err(Error::unsupported("TMA needs sm_90 or later"));
        }
        device.stream()?.context().bind_to_thread()?;

        // SAFETY: a map is plain data, valid when zeroed.
        let mut map: sys::CUtensorMap = unsafe { std::mem::zeroed() };
        // SAFETY: each array has at least one entry per dimension, and that of the strides one fewer.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                dtype,
                rank,
                self.address as *mut _,
                [columns, rows, matrices, fourth.size]
                    .map(|size| size as u64)
                    .as_ptr(),
                [inner_stride, outer_stride, fourth_stride as u64].as_ptr(),
                [box_columns, box_rows, box_matrices, fourth.box_size]
                    .map(|size| size as u32)
                    .as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check("cuTensorMapEncodeTiled", status)?;
        Ok(TensorMap(map))
    }

    fn stride_bytes(&self) -> Result<[u64; 2]> {
        if !self.address.is_multiple_of(VECTOR_BYTES as u64) {
            return Err(Error::unsupported("TMA needs tensors aligned to 16 bytes"));
        }
        let mut strides = [0; 2];
        let mut inner_bytes = self.row_bytes();
        for (outer, stride) in strides.iter_mut().enumerate() {
            let size = self.dims[outer + 1];
            let bytes = self.checked_stride(size, self.strides[outer], inner_bytes)?;
            *stride = bytes as u64;
            inner_bytes = bytes.saturating_mul(size);
        }
        Ok(strides)
    }

    fn row_bytes(&self) -> usize {
        self.dims[0].saturating_mul(self.element_bytes)
    }

    /// In bytes, for a dimension of this `size`.
    fn checked_stride(&self, size: usize, stride: usize, inner_bytes: usize) -> Result<usize> {
        let bytes = if size == 1 {
            // The driver checks this stride too, so it gets that of a contiguous tensor.
            inner_bytes
                .min(STRIDE_LIMIT - VECTOR_BYTES)
                .next_multiple_of(VECTOR_BYTES)
        } else {
            stride.saturating_mul(self.element_bytes)
        };
        if !bytes.is_multiple_of(VECTOR_BYTES) || bytes >= STRIDE_LIMIT {
            return Err(Error::unsupported(format!(
                "TMA needs strides that are multiples of 16 bytes and below 2^40, not {bytes} bytes"
            )));
        }
        if bytes < self.row_bytes() {
            return Err(Error::unsupported("TMA needs rows that do not overlap"));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stride_bytes(address: u64, dims: [usize; 3], strides: [usize; 2]) -> Result<[u64; 2]> {
        TensorMapSpec {
            address,
            element_bytes: 2,
            dims,
            strides,
            box_dims: [64, 1, 1],
        }
        .stride_bytes()
    }

    #[test]
    fn a_dimension_of_size_one_gets_a_legal_stride() {
        assert_eq!(
            stride_bytes(256, [64, 4, 2], [72, 1024]).unwrap(),
            [144, 2048]
        );
        assert_eq!(stride_bytes(256, [64, 4, 1], [72, 3]).unwrap(), [144, 576]);
        assert_eq!(stride_bytes(256, [65, 1, 1], [65, 65]).unwrap(), [144, 144]);
    }

    #[test]
    fn what_tma_cannot_address_is_unsupported() {
        for (address, pitch, cause) in [
            (258, 64, "aligned to 16 bytes"),
            (256, 67, "not 134 bytes"),
            (256, 1 << 39, "below 2^40"),
            (256, 0, "do not overlap"),
        ] {
            let outcome = stride_bytes(address, [64, 4, 1], [pitch, 0]);
            assert!(
                matches!(&outcome, Err(Error::Unsupported(reason)) if reason.contains(cause)),
                "{outcome:?}"
            );
        }
    }
}
