//! Matrix multiplication.

mod mm;
mod reference;

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod cublas;
#[cfg(feature = "builtin")]
mod gpu;

pub use mm::{Mm, Scales};

use crate::{Device, Op, OpTable, Result, selection};

/// Runs `op` by the kernel that [`selection`] picks for its device, dtype and shape.
pub fn mm(device: &Device, mut op: Mm<'_>) -> Result<()> {
    static TABLE: OpTable = OpTable::of::<Mm<'_>>();
    selection::dispatch(&TABLE, device.info(), &op.describe(), |kernel| kernel.run(device, op.reborrow()))
}
