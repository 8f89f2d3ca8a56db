//! `quantization.fp8_with_scale` on a GPU.

use std::str::FromStr;

use super::{Fp8WithScale, Granularity, resident};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{
        Matrix, PACK_WIDTH, PACKS_PER_THREAD, block_per_row, cuda_struct, launch, pack_width,
    },
    ops::launch::numbers_after,
};

static CONTIGUOUS: Module = embed_ptx!("quantize", sm_80, sm_89, sm_90);
static STRIDED: Module = embed_ptx!("quantize_strided", sm_80, sm_89, sm_90);
static PORTABLE_CONTIGUOUS: Module = embed_ptx!("quantize", sm_80);
static PORTABLE_STRIDED: Module = embed_ptx!("quantize_strided", sm_80);

/// Of `measure_tensor` and `quantize_tensor`. Each thread of the second reads one block's partial, so it
/// bounds the blocks too.
const TENSOR_THREADS: usize = 1024;
/// As many as a multiprocessor has threads for.
const TENSOR_BLOCKS_PER_PROCESSOR: usize = 2;
/// Of `quantize_groups`.
const GROUP_THREADS: usize = 128;

cuda_struct! {
    /// `Params` of gpu.cu.
    struct Params {
        x_data: u64,
        out_data: u64,
        scales_data: u64,
        partials: u64,
        len: u64,
        k: u32,
        span: u32,
        x_pitch: u64,
        out_pitch: u64,
        scales_pitch: u64,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Config {
    /// Code for sm_80, which converts to fp8 by hand and keeps nothing on the chip.
    Portable,
    /// One scale per tensor in two launches, which keep nothing on the chip.
    TwoLaunches,
    /// One scale per tensor in one launch, of at most so many blocks.
    Resident { max_blocks: usize },
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "portable" => Ok(Self::Portable),
            "two_launches" => Ok(Self::TwoLaunches),
            _ => numbers_after(["blocks"], name).map(|[max_blocks]| Self::Resident { max_blocks }),
        }
    }
}

/// The configuration `portable` converts without the fp8 instructions of sm_89. For one scale per
/// tensor, it and `two_launches` keep nothing on the chip, and `blocks2` keeps only what two blocks can.
#[kernel(
    family = "quantization",
    mode = "fp8_with_scale",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["granularity", "strided"],
    configs = ["portable", "two_launches", "blocks2"],
)]
fn cuda_fp8_with_scale(device: &Device, op: Fp8WithScale<'_>) -> Result<()> {
    let config = device.config_as()?.unwrap_or(Config::Resident {
        max_blocks: usize::MAX,
    });
    if let Config::Resident { max_blocks } = config
        && op.granularity() == Granularity::Tensor
    {
        match resident::quantize(device, &op, max_blocks) {
            Err(Error::Unsupported(_)) => {}
            outcome => return outcome,
        }
    }
    quantize(device, &op, config == Config::Portable)
}

fn quantize(device: &Device, op: &Fp8WithScale<'_>, is_portable: bool) -> Result<()> {
    let len = op.x().len();
    let k = op.x().dims()[1];
    let x = Matrix::new(device, op.x())?;
    let out = Matrix::new(device, op.out())?;
    let (scales, span) = if op.granularity() == Granularity::TokenGroup {
        (Matrix::new(device, op.scales())?, Granularity::GROUP)
    } else {
        let column = Matrix {
            data: op.scales().cuda_address(device)?,
            pitch: 1,
        };
        (column, k)
    };
    let scratch = device.cuda_scratch(TENSOR_THREADS * size_of::<f32>())?;
    let params = Params {
        x_data: x.data,
        out_data: out.data,
        scales_data: scales.data,
        partials: scratch.address(),
        len: len as u64,
        k: k as u32,
        span: span as u32,
        x_pitch: x.pitch,
        out_pitch: out.pitch,
        scales_pitch: scales.pitch,
    };

    let width = pack_width(
        &[k, x.pitch as usize, out.pitch as usize],
        &[x.data, out.data],
    );
    let is_contiguous =
        op.x().is_contiguous() && op.out().is_contiguous() && op.scales().is_contiguous();
    let module = module_for(is_portable, is_contiguous);
    let run = |kernel: &str, grid: Launch| {
        let name = format!("{kernel}_{}_{width}", op.x().dtype());
        // SAFETY: `Fp8WithScale` checked the sizes, the module and the width suit the addresses and pitches,
        // and at most `TENSOR_THREADS` blocks have a partial.
        unsafe { launch(device, module, &name, grid, &[&params]) }
    };

    match op.granularity() {
        Granularity::Tensor => {
            let resident_blocks = TENSOR_BLOCKS_PER_PROCESSOR * device.info().processors;
            let blocks = len
                .div_ceil(TENSOR_THREADS * width)
                .min(resident_blocks)
                .min(TENSOR_THREADS);
            let grid = Launch::new(blocks, TENSOR_THREADS as u32);
            run("measure_tensor", grid)?;
            run("quantize_tensor", grid)
        }
        Granularity::TokenGroup if width == PACK_WIDTH && k.is_multiple_of(span) => {
            let blocks = len.div_ceil(GROUP_THREADS * PACKS_PER_THREAD * PACK_WIDTH);
            run("quantize_groups", Launch::new(blocks, GROUP_THREADS as u32))
        }
        _ => {
            let grid = block_per_row(device, op.scales().len(), span / width);
            run("quantize_spans", grid)
        }
    }
}

fn module_for(is_portable: bool, is_contiguous: bool) -> &'static Module {
    match (is_portable, is_contiguous) {
        (false, true) => &CONTIGUOUS,
        (false, false) => &STRIDED,
        (true, true) => &PORTABLE_CONTIGUOUS,
        (true, false) => &PORTABLE_STRIDED,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("quantization/gpu.cu"))
    }
}
