//! The bandwidth-bound kernel for at most 16 rows.

use super::{config_numbers, params::Params};
use crate::{
    Device, Result,
    cuda::{Launch, Module},
    kernel,
    ops::gemm::Mm,
};

static PORTABLE: Module = Module::new(include_str!("ptx/skinny_sm80.ptx"));
/// Converts fp8 in hardware.
static HOPPER: Module = Module::new(include_str!("ptx/skinny_sm90.ptx"));

/// A configuration is the rows of `B` and the warps of one block.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 14,
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    constraints(M <= 16, K % 8 == 0),
    supports = ["bias", "alpha", "scales"],
    configs = ["n8w4", "n8w8", "n8w16", "n16w4", "n16w8", "n16w16", "n32w4", "n32w8", "n32w16"],
)]
fn skinny_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let (params, stream) = (Params::aligned(device, &op)?, device.stream()?);
    let [columns, warps] = config_numbers(device).unwrap_or_else(|| choose(&op, device.info().processors));
    let module = if device.info().arch >= 90 { &HOPPER } else { &PORTABLE };
    let function =
        module.function(stream, &format!("skinny_mm_{}_{}x{columns}", op.dtype(), op.m().next_multiple_of(8)))?;
    // SAFETY: `Mm` checked the sizes, `aligned` the addresses, and the registry that M ≤ 16.
    unsafe { function.launch(stream, Launch::new(op.n().div_ceil(columns), 32 * warps as u32), &[&params]) }
}

/// Every block reads all of `A`, so more rows want wider blocks, as long as they fill the device.
fn choose(op: &Mm<'_>, processors: usize) -> [usize; 2] {
    let widest = if op.m() <= 2 { 8 } else { 32 };
    let fills = |columns: &usize| *columns <= widest && op.n().div_ceil(*columns) * 10 >= processors * 9;
    let columns = [32, 16].into_iter().find(fills).unwrap_or(8);
    [columns, if op.n().div_ceil(columns) > 2 * processors { 8 } else { 16 }]
}
