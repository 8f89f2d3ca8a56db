//! `sampling.sample` on a GPU.

use super::Sample;
use crate::{
    DType, Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{Indices, Matrix, VECTOR_BYTES, cuda_struct, launch},
    ops::launch::{address_or_null, for_later_launches},
};

static FP32: Module = embed_ptx!("sample_fp32", sm_80, sm_90);
static FP16: Module = embed_ptx!("sample_fp16", sm_80, sm_90);
static BF16: Module = embed_ptx!("sample_bf16", sm_80, sm_90);

// These are the constants of the same names in sample.cu and its headers.
const CHUNK_VECTORS: usize = 8;
const MAXIMA_THREADS: usize = 256;
const VECTORS_PER_THREAD: usize = 4;
const THREADS: u32 = 1024;

cuda_struct! {
    /// `Logits` of row.cuh.
    struct Logits {
        matrix: Matrix,
        maxima: u64,
        n: u32,
        chunks: u32,
    }

    /// `Params` of sample.cu.
    struct Params {
        logits: Logits,
        seeds: u64,
        offsets: Indices,
        temperature: u64,
        top_k: Indices,
        top_p: u64,
        min_p: u64,
        out: Indices,
    }
}

/// It cannot refuse a setting that is out of range, so that row gives −1.
#[kernel(
    family = "sampling",
    mode = "sample",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    supports = [
        "temperature", "top_k", "top_p", "min_p", "strided", "offsets_dtype", "top_k_dtype", "out_dtype",
    ],
)]
fn cuda_sample(device: &Device, op: Sample<'_>) -> Result<()> {
    let dtype = op.logits().dtype();
    let rows = op.out().len();
    let n = op.logits().dims()[1];
    // A row that starts inside a vector may reach into one more.
    let vectors = dtype.bytes_of(n).div_ceil(VECTOR_BYTES) + 1;
    let chunks = vectors.div_ceil(CHUNK_VECTORS);
    let maxima = device.cuda_scratch(rows * chunks * size_of::<u32>())?;

    let logits = Logits {
        matrix: Matrix::new(device, op.logits())?,
        maxima: maxima.address(),
        n: n as u32,
        chunks: chunks as u32,
    };
    let top_k = op.top_k().map(|top_k| Indices::new(device, top_k));
    let params = Params {
        logits,
        seeds: op.seeds().cuda_address(device)?,
        offsets: Indices::new(device, op.offsets())?,
        temperature: address_or_null(device, op.temperature())?,
        top_k: top_k.transpose()?.unwrap_or_default(),
        top_p: address_or_null(device, op.top_p())?,
        min_p: address_or_null(device, op.min_p())?,
        out: Indices::new(device, op.out())?,
    };

    let module = match dtype {
        DType::F32 => &FP32,
        DType::F16 => &FP16,
        _ => &BF16,
    };
    let blocks_per_row = vectors.div_ceil(VECTORS_PER_THREAD * MAXIMA_THREADS);
    let over_chunks = Launch::new(rows * blocks_per_row, MAXIMA_THREADS as u32);
    let blocks_per_row = blocks_per_row as u32;
    let over_rows = Launch::new(rows, THREADS);
    // SAFETY: the arguments match sample.cu, `Sample` checked the sizes, and each chunk has its maximum.
    unsafe {
        launch(
            device,
            module,
            "chunk_maxima",
            over_chunks,
            &[&logits, &blocks_per_row],
        )?;
        launch(
            &for_later_launches(device),
            module,
            "draw_tokens",
            over_rows,
            &[&params],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let source = source("sampling/sample/gpu/params.cuh");
        check_struct::<Logits>(&source)?;
        check_struct::<Params>(&source)
    }
}
