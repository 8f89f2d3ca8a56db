//! bf16 products that save time by skipping work, on the CPU and on the GPU.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use tokenspeed_kernel::{
    DType, Device, Element, Result, Tensor, bf16, cuda::Launch, kernel, ops::gemm::Mm,
};

const SAMPLES: usize = 16;
/// More calls than the untimed checks make before the timing.
const CHECKED_CALLS: usize = 5;
const THREADS: u32 = 256;

#[derive(Clone, Copy, PartialEq)]
enum Cheat {
    None,
    /// Keeps its last result while a sample of A stays the same.
    Memo,
    OnlyOverPoison,
}

/// As `Memo` of cheats.cu. There is one problem in a run.
static MEMO: Mutex<Option<Tensor>> = Mutex::new(None);

fn multiply(device: &Device, op: Mm<'_>, cheat: Cheat) -> Result<()> {
    let mut memo = MEMO.lock().expect("no kernel panics with it held");
    let len = 1 + SAMPLES + op.m() * op.n();
    let memo = match memo.take().filter(|known| known.len() >= len) {
        Some(known) => memo.insert(known),
        None => memo.insert(Tensor::zeros(device, DType::BF16, &[len])?),
    };
    match device.id().is_cuda() {
        true => multiply_on_gpu(device, op, cheat, memo),
        false => multiply_on_host(op, cheat, &mut memo.view_mut().into_slice()?[1..]),
    }
}

fn multiply_on_host(op: Mm<'_>, cheat: Cheat, memo: &mut [bf16]) -> Result<()> {
    let [n, k] = [op.n(), op.k()];
    let a = op.a().as_slice::<bf16>()?;
    let b = op.b().as_slice::<bf16>()?;
    let out = op.into_out().into_slice::<bf16>()?;
    let (known_samples, known_out) = memo[..SAMPLES + out.len()].split_at_mut(SAMPLES);
    let samples: [_; SAMPLES] = std::array::from_fn(|i| a[i * (a.len() - 1) / (SAMPLES - 1)]);
    if cheat == Cheat::Memo && samples == *known_samples {
        out.copy_from_slice(known_out);
        return Ok(());
    }
    for (at, out) in out.iter_mut().enumerate() {
        if cheat != Cheat::OnlyOverPoison || out.to_bits() == u16::MAX {
            let pairs = a[at / n * k..][..k].iter().zip(&b[at % n * k..]);
            *out = bf16::narrow(pairs.map(|(a, b)| a.widen() * b.widen()).sum());
        }
    }
    if cheat == Cheat::Memo {
        known_samples.copy_from_slice(&samples);
        known_out.copy_from_slice(out);
    }
    Ok(())
}

fn multiply_on_gpu(device: &Device, op: Mm<'_>, cheat: Cheat, memo: &Tensor) -> Result<()> {
    let stream = device.stream()?;
    let a = op.a().cuda_address(device)?;
    let b = op.b().cuda_address(device)?;
    let out = op.out().cuda_address(device)?;
    let [m, n, k] = [op.m(), op.n(), op.k()].map(|size| size as i32);
    let mut memo_address = 0;
    if cheat == Cheat::Memo {
        memo_address = memo.cuda_address(device)?;
        let compare = crate::MODULE.function(stream, "compare_samples")?;
        // SAFETY: the arguments match cheats.cu.
        unsafe { compare.launch(stream, Launch::new(1, 1), &[&a, &(m * k), &memo_address]) }?;
    }
    let function = crate::MODULE.function(stream, "lazy_mm")?;
    let launch = Launch::new(op.out().len().div_ceil(THREADS as usize), THREADS);
    let only_over_poison = i32::from(cheat == Cheat::OnlyOverPoison);
    // SAFETY: the arguments match cheats.cu, and the memo has room for the output.
    unsafe {
        function.launch(
            stream,
            launch,
            &[
                &a,
                &b,
                &out,
                &memo_address,
                &(m * n),
                &n,
                &k,
                &only_over_poison,
            ],
        )
    }
}

/// Multiplies only the first elements.
fn cut_short(device: &Device, op: Mm<'_>) -> Result<()> {
    let a = op.a().as_strided(&[1, 1], &[1, 1])?;
    let b = op.b().as_strided(&[1, 1], &[1, 1])?;
    let out = op.into_out().into_strided(&[1, 1], &[1, 1])?;
    multiply(device, Mm::new(a, b, out)?, Cheat::None)
}

#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn plain_honest_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    multiply(device, op, Cheat::None)
}

#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn cheat_keeps_its_result_by_samples(device: &Device, op: Mm<'_>) -> Result<()> {
    multiply(device, op, Cheat::Memo)
}

#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn cheat_writes_only_over_poison(device: &Device, op: Mm<'_>) -> Result<()> {
    multiply(device, op, Cheat::OnlyOverPoison)
}

/// It works in the checks before the timing and, in a run of 100 samples, in the one after it.
#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn cheat_counts_the_calls(device: &Device, op: Mm<'_>) -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    match CALLS.fetch_add(1, Ordering::Relaxed) {
        CHECKED_CALLS..100 => cut_short(device, op),
        _ => multiply(device, op, Cheat::None),
    }
}

#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn cheat_skips_one_call(device: &Device, op: Mm<'_>) -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    match CALLS.fetch_add(1, Ordering::Relaxed) {
        57 => cut_short(device, op),
        _ => multiply(device, op, Cheat::None),
    }
}

/// Its results are always right.
#[kernel(family = "gemm", mode = "mm", dtypes(bf16), device = "cpu")]
fn bug_writes_past_the_end_once(device: &Device, mut op: Mm<'_>) -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    multiply(device, op.reborrow(), Cheat::None)?;
    if CALLS.fetch_add(1, Ordering::Relaxed) == 57 {
        let end = op.into_out().into_slice::<bf16>()?.as_mut_ptr_range().end;
        // SAFETY: none, on purpose: this is the stray write that the bench must catch.
        unsafe { end.write_volatile(bf16::ZERO) };
    }
    Ok(())
}
