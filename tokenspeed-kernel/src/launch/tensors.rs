//! The host side of `<tokenspeed/tensors.cuh>`.
//!
//! Each constructor takes a view's [`strided_cuda_address`](Layout::strided_cuda_address), so make them
//! anew for each launch. Their defaults are null pointers.

use super::{VECTOR_BYTES, cuda_struct};
use crate::{Error, Result, device::Device, dtype::DType, tensor::Layout};

cuda_struct! {
    /// The kernel argument `tokenspeed::Matrix`: rows at any pitch.
    #[derive(Debug, Default)]
    pub struct Matrix {
        /// The address of the first element.
        pub data: u64,
        /// In elements; 0 if there is one row.
        pub pitch: u64,
    }

    /// The kernel argument `tokenspeed::HeadTensor`, of `[tokens, heads, head size]`.
    #[derive(Debug, Default)]
    pub struct HeadTensor {
        /// The address of the first element.
        pub data: u64,
        /// In elements; 0 if there is one token.
        pub token_stride: u64,
        /// In elements; 0 if there is one head.
        pub head_stride: u64,
    }

    /// The kernel argument `tokenspeed::PagedCache`, of `[pages, page size, heads, head size]`.
    #[derive(Debug, Default)]
    pub struct PagedCache {
        /// The address of the first element.
        pub data: u64,
        /// In elements; 0 if there is one page.
        pub page_stride: u64,
        /// In elements. If a page has one slot, it is the page stride.
        pub slot_stride: u64,
        /// In elements; 0 if there is one head.
        pub head_stride: u64,
    }

    /// The kernel argument `tokenspeed::Indices`: a tensor of int32, uint32 or int64.
    #[derive(Debug, Default)]
    pub struct Indices {
        /// The address of the first element.
        pub words: u64,
        /// 1 for int64, else 0.
        pub is_wide: u32,
    }
}

impl Matrix {
    /// Of a tensor of two dimensions.
    pub fn new(device: &Device, tensor: &Layout) -> Result<Self> {
        let [pitch] = outer_strides(tensor)?;
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            pitch,
        })
    }

    /// Whether every row starts on 16 bytes.
    pub fn is_aligned(&self, element_bytes: usize) -> bool {
        is_aligned(self.data, &[self.pitch], element_bytes)
    }
}

impl HeadTensor {
    /// Of a tensor of three dimensions.
    pub fn new(device: &Device, tensor: &Layout) -> Result<Self> {
        let [token_stride, head_stride] = outer_strides(tensor)?;
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            token_stride,
            head_stride,
        })
    }

    /// Whether every head starts on 16 bytes.
    pub fn is_aligned(&self, element_bytes: usize) -> bool {
        is_aligned(
            self.data,
            &[self.token_stride, self.head_stride],
            element_bytes,
        )
    }
}

impl PagedCache {
    /// Of a tensor of four dimensions.
    pub fn new(device: &Device, tensor: &Layout) -> Result<Self> {
        let [page_stride, slot_stride, head_stride] = outer_strides(tensor)?;
        let page_size = tensor.dims()[1];
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            page_stride,
            slot_stride: if page_size == 1 {
                page_stride
            } else {
                slot_stride
            },
            head_stride,
        })
    }

    /// Whether every head starts on 16 bytes.
    pub fn is_aligned(&self, element_bytes: usize) -> bool {
        let strides = [self.page_stride, self.slot_stride, self.head_stride];
        is_aligned(self.data, &strides, element_bytes)
    }

    /// Whether the slot stride also leads from each page to the next, so that a kernel needs no page stride.
    pub fn has_even_slots(&self, pages: usize, page_size: usize) -> bool {
        pages == 1 || self.slot_stride.checked_mul(page_size as u64) == Some(self.page_stride)
    }
}

impl Indices {
    /// Of a tensor whose innermost stride is 1. The kernel needs any other strides apart.
    pub fn new(device: &Device, tensor: &Layout) -> Result<Self> {
        let is_wide = match tensor.dtype() {
            DType::I32 | DType::U32 => false,
            DType::I64 => true,
            other => {
                return Err(Error::unsupported(format!(
                    "needs indices of int32, uint32 or int64, not {other}"
                )));
            }
        };
        check_rows(tensor)?;
        Ok(Self {
            words: tensor.strided_cuda_address(device)?,
            is_wide: is_wide.into(),
        })
    }
}

/// The strides of all dimensions but the innermost, which must be 1.
///
/// That of a dimension of size 1 is 0 here, so that it never spoils an alignment.
pub fn outer_strides<const COUNT: usize>(tensor: &Layout) -> Result<[u64; COUNT]> {
    if tensor.dims().len() != COUNT + 1 {
        return Err(Error::invalid(format!(
            "needs a tensor of {} dimensions, not {:?}",
            COUNT + 1,
            tensor.dims()
        )));
    }
    check_rows(tensor)?;
    Ok(std::array::from_fn(|dim| match tensor.dims()[dim] {
        1 => 0,
        _ => tensor.strides()[dim] as u64,
    }))
}

fn check_rows(tensor: &Layout) -> Result<()> {
    match tensor.strides().last() {
        None | Some(1) => Ok(()),
        Some(stride) => Err(Error::unsupported(format!(
            "needs an innermost stride of 1, not {stride}"
        ))),
    }
}

fn is_aligned(address: u64, strides: &[u64], element_bytes: usize) -> bool {
    let is_whole = |bytes: u64| bytes.is_multiple_of(VECTOR_BYTES as u64);
    is_whole(address)
        && strides
            .iter()
            .all(|stride| is_whole(stride.wrapping_mul(element_bytes as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{View, cuda::Module, launch::check_struct};

    #[test]
    fn a_dimension_of_size_one_has_no_stride() -> Result<()> {
        let values = [0f32; 15];
        let heads = View::from_slice(&values, &[1, 3, 5])?.narrow(2, 0, 4)?;
        assert_eq!(outer_strides(&heads)?, [0, 5]);
        assert!(matches!(outer_strides::<1>(&heads), Err(Error::Invalid(_))));
        let columns = heads.transpose(1, 2)?;
        assert!(matches!(
            outer_strides::<2>(&columns),
            Err(Error::Unsupported(_))
        ));
        Ok(())
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_header() -> Result<()> {
        let module = Module::from_source(
            "k.cu",
            "#include <tokenspeed/tensors.cuh>
            using Matrix = tokenspeed::Matrix<float>;
            using HeadTensor = tokenspeed::HeadTensor<float>;
            using PagedCache = tokenspeed::PagedCache<float>;
            using tokenspeed::Indices;",
        );
        check_struct::<Matrix>(&module)?;
        check_struct::<HeadTensor>(&module)?;
        check_struct::<PagedCache>(&module)?;
        check_struct::<Indices>(&module)
    }
}
