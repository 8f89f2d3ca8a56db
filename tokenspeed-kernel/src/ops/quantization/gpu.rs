//! `quantization.fp8_with_scale` on a GPU.

use super::{Fp8WithScale, Granularity, resident};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        define::addresses,
        launch::{block_per_row, launch, pack_width},
    },
};

static PORTABLE: Module = embed_ptx!("quantize", sm_80);
static MODULE: Module = embed_ptx!("quantize", sm_80, sm_89, sm_90);

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 3],
    partials: u64,
    len: u64,
    k: u32,
    span: u32,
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
    supports = ["granularity"],
    configs = ["portable", "two_launches", "blocks2"],
)]
fn cuda_fp8_with_scale(device: &Device, op: Fp8WithScale<'_>) -> Result<()> {
    if op.granularity() == Granularity::Tensor
        && !matches!(device.config(), Some("portable" | "two_launches"))
    {
        match resident::quantize(device, &op) {
            Err(Error::Unsupported(_)) => {}
            outcome => return outcome,
        }
    }
    let (tensors, len, k) = (
        addresses(device, [op.x(), op.out(), op.scales()])?,
        op.x().len(),
        op.x().dims()[1],
    );
    let span = if op.granularity() == Granularity::TokenGroup {
        Granularity::GROUP
    } else {
        k
    };
    let (scratch, width) = (
        device.cuda_scratch(1024 * size_of::<f32>())?,
        pack_width(k, &tensors[..2]),
    );
    let module = if device.config() == Some("portable") {
        &PORTABLE
    } else {
        &MODULE
    };
    let params = Params {
        tensors,
        partials: scratch.address(),
        len: len as u64,
        k: k as u32,
        span: span as u32,
    };
    // SAFETY: `Fp8WithScale` checked the sizes, the width suits the addresses, and at most 1024 blocks have a partial.
    let run = |module, name, grid| unsafe {
        launch(
            device,
            module,
            &format!("{name}_{}_{width}", op.x().dtype()),
            grid,
            &[&params],
        )
    };
    match op.granularity() {
        Granularity::Tensor => {
            let grid = Launch::new(
                len.div_ceil(1024 * width)
                    .min(2 * device.info().processors)
                    .min(1024),
                1024,
            );
            run(module, "measure_tensor", grid).and_then(|()| run(module, "quantize_tensor", grid))
        }
        Granularity::TokenGroup if width == 8 && k.is_multiple_of(span) => run(
            module,
            "quantize_groups",
            Launch::new(len.div_ceil(128 * 32), 128),
        ),
        _ => run(
            module,
            "quantize_spans",
            block_per_row(device, op.scales().len(), span / width),
        ),
    }
}
