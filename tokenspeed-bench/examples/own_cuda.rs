//! A CUDA kernel of your own, compiled at run time. Edit own_cuda.cu, and run this again with no build:
//!
//! `cargo run --release --example own_cuda -- --op activation.silu_and_mul --shapes M=512,N=14336`

use tokenspeed_kernel::{
    Device, Result,
    cuda::{Launch, Module},
    kernel,
    ops::activation::SiluAndMul,
};

static MODULE: Module =
    Module::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/own_cuda.cu"));

#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    device = "cuda",
    dtypes(bf16)
)]
fn my_silu_and_mul(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    let (stream, len, n) = (device.stream()?, op.out().len(), op.out().dims()[1]);
    let (x, out) = (op.x().cuda_address(device)?, op.out().cuda_address(device)?);
    let function = MODULE.function(stream, "my_silu_and_mul")?;
    // SAFETY: the arguments match own_cuda.cu, and the op has checked the tensors' sizes.
    unsafe {
        function.launch(
            stream,
            Launch::new(len.div_ceil(256), 256),
            &[&x, &out, &len, &n],
        )
    }
}

fn main() -> std::process::ExitCode {
    tokenspeed_bench::main()
}
