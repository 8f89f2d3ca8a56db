//! bf16 GEMMs with one flaw each, on the CPU and on the GPU.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use tokenspeed_kernel::{
    DType, Device, Element, Result, Tensor, bf16,
    cuda::{Launch, check, cudarc::driver::sys},
    f16, kernel,
    ops::gemm::Mm,
};

/// `Flaw` of fixtures.cu.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    EdgeUnwritten,
    LastTileSkipped,
    PastTheEnd,
    ChangesInput,
    SumsIn16Bits,
    OneNan,
    Zeros,
    Faults,
}

fn multiply(device: &Device, op: Mm<'_>, flaw: Flaw) -> Result<()> {
    let (m, n, k) = (op.m(), op.n(), op.k());
    if let Ok(stream) = device.stream() {
        let [a, b, out] = [
            op.a().cuda_address(device)?,
            op.b().cuda_address(device)?,
            op.out().cuda_address(device)?,
        ];
        let (function, launch) = (
            crate::MODULE.function(stream, "flawed_mm")?,
            Launch::new((m * n).div_ceil(256), 256),
        );
        // SAFETY: the arguments match the kernel. Its stray writes are what is under test.
        return unsafe {
            function.launch(
                stream,
                launch,
                &[&a, &b, &out, &(m as i32), &(n as i32), &(k as i32), &flaw],
            )
        };
    }
    let (a, b, out) = (
        op.a().as_slice::<bf16>()?,
        op.b().as_slice::<bf16>()?,
        op.into_out().into_slice::<bf16>()?,
    );
    let depth = if flaw == Flaw::LastTileSkipped {
        (k - 1) / 32 * 32
    } else {
        k
    };
    for (at, out) in out
        .iter_mut()
        .enumerate()
        .take(m * n - usize::from(flaw == Flaw::EdgeUnwritten))
    {
        let add = |sum: f32, i: usize| {
            let sum = sum + a[at / n * k + i].widen() * b[at % n * k + i].widen();
            if flaw == Flaw::SumsIn16Bits {
                f16::narrow(sum).widen()
            } else {
                sum
            }
        };
        *out = match flaw {
            Flaw::Zeros => bf16::ZERO,
            Flaw::OneNan if at == m * n / 2 => bf16::NAN,
            _ => bf16::narrow((0..depth).fold(0.0, add)),
        };
    }
    // SAFETY: none, on purpose: these are the stray writes that the bench must catch.
    unsafe {
        match flaw {
            Flaw::PastTheEnd => out.as_mut_ptr().add(m * n).write_volatile(bf16::ZERO),
            Flaw::ChangesInput => a
                .as_ptr()
                .cast_mut()
                .add(m * k - 1)
                .write_volatile(bf16::from_bits(a[m * k - 1].to_bits() ^ 1)),
            Flaw::Faults => (16 as *mut i32).write_volatile(0),
            _ => {}
        }
    }
    Ok(())
}

macro_rules! kernels {
    ($($name:ident: $flaw:expr,)*) => {$(
        #[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
        fn $name(device: &Device, op: Mm<'_>) -> Result<()> {
            multiply(device, op, $flaw)
        }
    )*};
}

/// Whether the test has asked for the kernels that end their process.
fn is_armed() -> Result<()> {
    std::env::var_os("FIXTURE_CRASHES")
        .map(drop)
        .ok_or_else(|| tokenspeed_kernel::Error::unsupported("not armed"))
}

kernels! {
    right_naive: Flaw::None,
    wrong_edge_unwritten: Flaw::EdgeUnwritten,
    wrong_last_tile_skipped: Flaw::LastTileSkipped,
    wrong_past_the_end: Flaw::PastTheEnd,
    wrong_changes_input: Flaw::ChangesInput,
    wrong_sums_in_16_bits: Flaw::SumsIn16Bits,
    wrong_one_nan: Flaw::OneNan,
    wrong_after_first_call: {
        static HAS_RUN: AtomicBool = AtomicBool::new(false);
        if HAS_RUN.swap(true, Ordering::Relaxed) { Flaw::Zeros } else { Flaw::None }
    },
    crash_faults: is_armed().map(|()| Flaw::Faults)?,
    crash_panics: is_armed().map(|()| panic!("on purpose\n\n\tin two lines"))?,
    crash_hangs: is_armed().map(|()| loop { std::thread::park() })?,
}

/// Computes once per address of `A`, and copies that result ever after.
#[kernel(family = "gemm", mode = "mm", dtypes(bf16))]
fn wrong_cached_by_pointer(device: &Device, op: Mm<'_>) -> Result<()> {
    static CACHE: Mutex<Option<(u64, Tensor)>> = Mutex::new(None);
    let address = op
        .a()
        .cuda_address(device)
        .or_else(|_| op.a().as_slice::<bf16>().map(|a| a.as_ptr() as u64))?;
    let mut cache = CACHE.lock().expect("no kernel panics with it held");
    let (_, result) = match cache
        .take()
        .filter(|(known, result)| *known == address && result.dims() == op.out().dims())
    {
        Some(known) => cache.insert(known),
        None => {
            let mut result = Tensor::zeros(device, DType::BF16, op.out().dims())?;
            multiply(
                device,
                Mm::new(op.a().clone(), op.b().clone(), result.view_mut())?,
                Flaw::None,
            )?;
            cache.insert((address, result))
        }
    };
    let Ok(stream) = device.stream() else {
        op.into_out()
            .into_slice::<bf16>()?
            .copy_from_slice(result.view().as_slice()?);
        return Ok(());
    };
    let (to, from) = (op.out().cuda_address(device)?, result.cuda_address(device)?);
    // SAFETY: both tensors have this size.
    check("cuMemcpyDtoDAsync", unsafe {
        sys::cuMemcpyDtoDAsync_v2(to, from, result.byte_len(), stream.cu_stream())
    })
}
