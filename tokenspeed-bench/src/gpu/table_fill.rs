//! Filling a tensor on the GPU with random entries of a table.

use tokenspeed_kernel::{
    Device, Tensor,
    cuda::{Launch, Module, embed_ptx},
};

use crate::{Error, Result};

/// The most dimensions of a tensor that can be filled.
pub const TABLE_FILL_RANK: usize = 4;
/// The entries that are picked from. A table of fp32 needs one more.
pub const TABLE_ENTRIES: usize = 1 << 16;

const THREADS: u32 = 256;
const ELEMENTS_PER_BLOCK: usize = 16 * THREADS as usize;

/// Queues the filling. The elements are of one or two bytes, or fp32 with a sorted table.
pub fn fill_from_table(
    device: &Device,
    tensor: &mut Tensor,
    table: &Tensor,
    seed: u64,
) -> Result<()> {
    static MODULE: Module = embed_ptx!("table_fill", sm_80);
    let fits = table.dtype() == tensor.dtype() && table.len() > TABLE_ENTRIES;
    if !fits || tensor.dims().len() > TABLE_FILL_RANK {
        return Err(Error::failure("the table does not fit the tensor to fill"));
    }
    let len = tensor.len();
    let (dims, strides) = match tensor.is_contiguous() {
        true => (&[len][..], &[1][..]),
        false => (tensor.dims(), tensor.strides()),
    };
    let layout = [dims, strides].map(|sizes| {
        let mut padded = [1usize; TABLE_FILL_RANK];
        padded[TABLE_FILL_RANK - sizes.len()..].copy_from_slice(sizes);
        padded
    });

    let stream = device.stream()?;
    let name = format!("tokenspeed_bench_fill_{}", tensor.dtype().size());
    let function = MODULE.function(stream, &name)?;
    let launch = Launch::new(len.div_ceil(ELEMENTS_PER_BLOCK), THREADS);
    let to = tensor.strided_cuda_address(device)?;
    let from = table.cuda_address(device)?;
    // SAFETY: the arguments match table_fill.cu, and the layout is the tensor's own.
    unsafe { function.launch(stream, launch, &[&to, &from, &len, &seed, &layout]) }?;
    Ok(())
}
