//! Tensors in a device's working memory.

use std::ops::Deref;

use super::{Layout, View, ViewMut, layout::Origin};
use crate::{CudaScratch, DType, Device, HostScratch, Result};

/// A contiguous tensor that a device lends to one kernel call. It holds stale values.
///
/// A kernel that is made of other ops keeps their results in these. Once the device has lent as
/// much before, it allocates nothing, and a CUDA graph may keep using the memory.
pub struct ScratchTensor<'a> {
    layout: Layout,
    _loan: Loan<'a>,
}

#[expect(dead_code, reason = "held until the tensor is dropped")]
enum Loan<'a> {
    Host(HostScratch<'a, u8>),
    Cuda(CudaScratch<'a>),
}

impl Device {
    /// Lends a tensor until it is dropped. Any number may be out at once.
    pub fn scratch_tensor(&self, dtype: DType, dims: &[usize]) -> Result<ScratchTensor<'_>> {
        let layout = Layout::contiguous(self.id(), 0, dtype, dims)?;
        let bytes = layout.span_bytes();
        if self.id().is_cuda() {
            let loan = self.cuda_scratch(bytes)?;
            return Ok(ScratchTensor {
                layout: layout.placed(loan.address(), loan.usage().map(Origin::owned)),
                _loan: Loan::Cuda(loan),
            });
        }
        let mut loan = self.host_scratch::<u8>(bytes)?;
        Ok(ScratchTensor {
            layout: layout.placed(loan.as_mut_ptr() as u64, None),
            _loan: Loan::Host(loan),
        })
    }
}

impl ScratchTensor<'_> {
    /// Borrows the tensor for reading.
    pub fn view(&self) -> View<'_> {
        View::of(self.layout.clone())
    }

    /// Borrows the tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::of(self.layout.clone())
    }
}

impl Deref for ScratchTensor<'_> {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}
