//! A right product for the GPU that prints how much of `B` is new at each call.

use std::sync::Mutex;

use tokenspeed_kernel::{
    DType, Device, Result,
    cuda::{check, cudarc::driver::sys},
    kernel,
    ops::gemm::Mm,
    registry,
};

#[kernel(family = "gemm", mode = "mm", device = "cuda", supports = ["strided", "b_transposed"])]
fn plain_watches_its_weights(device: &Device, op: Mm<'_>) -> Result<()> {
    static LAST_SEEN: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    let mut bytes = vec![0u8; op.b().span_bytes()];
    let from = op.b().strided_cuda_address(device)?;
    // SAFETY: the tensor spans this many bytes.
    let status = unsafe { sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), from, bytes.len()) };
    check("cuMemcpyDtoH", status)?;

    let mut last_seen = LAST_SEEN.lock().expect("no kernel panics with it held");
    let size = op.dtype().size();
    let pairs = bytes.chunks(size).zip(last_seen.chunks(size));
    let changed = pairs.filter(|(now, before)| now != before).count();
    eprintln!(
        "share of new weights: {}",
        changed as f64 / op.b().len() as f64
    );
    *last_seen = bytes;

    let right = if op.dtype() == DType::F32 {
        "simt_mm"
    } else {
        "mma_mm"
    };
    registry()?.kernel(right)?.run(device, op)
}
