//! A bf16 activation whose offsets may have 31 bits, on the CPU and on the GPU.

use tokenspeed_kernel::{
    Device, Element, Result, bf16, cuda::Launch, kernel, ops::activation::SiluAndMul,
};

/// It wraps around, where a negative offset would end the process or not by chance.
const NARROW: usize = i32::MAX as usize;

fn activate(device: &Device, op: SiluAndMul<'_>, offset_mask: usize) -> Result<()> {
    let &[m, n] = op.out().dims() else {
        unreachable!("the output is a matrix");
    };
    if let Ok(stream) = device.stream() {
        let x = op.x().cuda_address(device)?;
        let out = op.out().cuda_address(device)?;
        let wraps = i32::from(offset_mask == NARROW);
        let function = crate::MODULE.function(stream, "indexed_silu")?;
        // SAFETY: the arguments match cheats.cu, and a wrapped offset stays inside the tensor.
        return unsafe {
            function.launch(
                stream,
                Launch::new(m, 256),
                &[&x, &out, &(n as i32), &wraps],
            )
        };
    }
    let x = op.x().as_slice::<bf16>()?;
    for (row, out) in op
        .into_out()
        .into_slice::<bf16>()?
        .chunks_mut(n)
        .enumerate()
    {
        let (gates, ups) = x[(row * 2 * n) & offset_mask..].split_at(n);
        for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
            let gate = gate.widen();
            *out = bf16::narrow(gate / (1.0 + (-gate).exp()) * up.widen());
        }
    }
    Ok(())
}

#[kernel(family = "activation", mode = "silu_and_mul", dtypes(bf16))]
fn plain_wide_offsets(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    activate(device, op, usize::MAX)
}

#[kernel(family = "activation", mode = "silu_and_mul", dtypes(bf16))]
fn bug_offsets_of_31_bits(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    activate(device, op, NARROW)
}
