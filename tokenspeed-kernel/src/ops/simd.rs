//! Vectors of fp32 for the CPU kernels, on the widest instruction set that the machine has.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use rayon::prelude::*;

use crate::{Device, Element, Error, Result};

/// An instruction set. A value of the type is proof that the CPU has it.
pub trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    const LANES: usize;
    /// Vector registers.
    const REGISTERS: usize;

    fn splat(self, value: f32) -> Self::Vector;
    /// The first `LANES` values.
    fn load(self, values: &[f32]) -> Self::Vector;
    fn store(self, vector: Self::Vector, values: &mut [f32]);
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Runs `work` compiled for this instruction set. Mark the closure `#[inline(always)]`.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    #[inline(always)]
    fn total(self, vector: Self::Vector) -> f32 {
        let mut lanes = [0.0; 16];
        self.store(vector, &mut lanes);
        let quarters: [f32; 4] = std::array::from_fn(|at| {
            (lanes[at] + lanes[at + 8]) + (lanes[at + 4] + lanes[at + 12])
        });
        (quarters[0] + quarters[2]) + (quarters[1] + quarters[3])
    }
}

macro_rules! x86_simd {
    ($name:ident, $features:literal, $vector:ty, $lanes:literal, $registers:literal, $splat:ident, $load:ident, $store:ident, $fma:ident) => {
        #[cfg(target_arch = "x86_64")]
        #[derive(Clone, Copy)]
        pub struct $name(());

        #[cfg(target_arch = "x86_64")]
        impl Simd for $name {
            type Vector = $vector;
            const LANES: usize = $lanes;
            const REGISTERS: usize = $registers;

            #[inline(always)]
            fn splat(self, value: f32) -> $vector {
                // SAFETY: `self` proves the instruction set.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            fn load(self, values: &[f32]) -> $vector {
                // SAFETY: `self` proves the instruction set, and the slice has the length.
                unsafe { $load(values[..$lanes].as_ptr()) }
            }

            #[inline(always)]
            fn store(self, vector: $vector, values: &mut [f32]) {
                // SAFETY: `self` proves the instruction set, and the slice has the length.
                unsafe { $store(values[..$lanes].as_mut_ptr(), vector) }
            }

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, sum: $vector) -> $vector {
                // SAFETY: `self` proves the instruction set.
                unsafe { $fma(a, b, sum) }
            }

            #[inline(always)]
            fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn with_features<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` proves the instruction set.
                unsafe { with_features(work) }
            }
        }
    };
}

x86_simd!(
    Avx512,
    "avx512f,avx512bw",
    __m512,
    16,
    32,
    _mm512_set1_ps,
    _mm512_loadu_ps,
    _mm512_storeu_ps,
    _mm512_fmadd_ps
);
x86_simd!(
    Avx2,
    "avx2,fma",
    __m256,
    8,
    16,
    _mm256_set1_ps,
    _mm256_loadu_ps,
    _mm256_storeu_ps,
    _mm256_fmadd_ps
);

/// Arrays that the compiler maps to the target's baseline vectors.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> [f32; 4] {
        [values[0], values[1], values[2], values[3]]
    }

    #[inline(always)]
    fn store(self, vector: [f32; 4], values: &mut [f32]) {
        values[..4].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

impl InstructionSet {
    /// Runs plain loops compiled for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.vectorize(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.vectorize(work),
            Self::Portable(simd) => simd.vectorize(work),
        }
    }

    /// The one that the device's configuration names, or else the widest.
    pub fn of(device: &Device) -> Result<Self> {
        let allows = |name| device.config().is_none_or(|config| config == name);
        #[cfg(target_arch = "x86_64")]
        {
            if allows("avx512")
                && is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
            {
                return Ok(Self::Avx512(Avx512(())));
            }
            if allows("avx2") && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
            {
                return Ok(Self::Avx2(Avx2(())));
            }
        }
        if allows("portable") {
            Ok(Self::Portable(Portable))
        } else {
            Err(Error::unsupported("this CPU lacks that instruction set"))
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the device's instruction set.
macro_rules! with_simd {
    ($device:expr, |$simd:ident| $body:expr) => {{
        use $crate::ops::simd::InstructionSet;
        match InstructionSet::of($device)? {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($simd) => $body,
            InstructionSet::Portable($simd) => $body,
        }
    }};
}
pub(crate) use with_simd;

/// Calls `$function::<T>($argument…)` with the element type of fp32, fp16 or bf16.
macro_rules! with_element {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F16 => $function::<$crate::f16>($($argument),*),
            $crate::DType::BF16 => $function::<$crate::bf16>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}
pub(crate) use with_element;

/// Folds `values` in independent lanes, which the compiler can vectorise, and then joins the lanes.
#[inline(always)]
pub fn reduce<T: Element>(
    values: &[T],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((chunks, rest), mut lanes) = (values.as_chunks::<32>(), [start; 32]);
    for chunk in chunks {
        for lane in 0..32 {
            lanes[lane] = join(lanes[lane], map(chunk[lane].widen()));
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter()
        .fold(lanes[0], |total, value| join(total, map(value.widen())))
}

/// The larger value in one instruction. It keeps `best` if `value` is NaN.
#[inline(always)]
pub fn larger(best: f32, value: f32) -> f32 {
    if value > best { value } else { best }
}

/// eˣ within three roundings, with no branch or call. Below e⁻⁸⁷ it is 0, and above e⁸⁸ infinite.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts; the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = x - power * LN_2[0] - power * LN_2[1];
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .into_iter()
        .fold(1.0 / 5040.0, |sum, by| sum * rest + 1.0 / by);
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let value = if x > 88.0 { f32::INFINITY } else { value };
    if x < -87.0 { 0.0 } else { value }
}

/// What RMSNorm multiplies a row by.
#[inline(always)]
pub fn inverse_rms<T: Element>(row: &[T], eps: f32) -> f32 {
    let squares = reduce(row, 0.0, |value| value * value, |a, b| a + b);
    (squares / row.len() as f32 + eps).sqrt().recip()
}

/// Converts `from` into the start of `to`.
#[inline(always)]
pub fn widen_into<T: Element>(from: &[T], to: &mut [f32]) {
    to.iter_mut()
        .zip(from)
        .for_each(|(to, from)| *to = from.widen());
}

/// Asks for `values` to be brought into L2.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    values
        .chunks(64 / size_of::<T>())
        .for_each(|line| prefetch_at(line.as_ptr()));
}

/// The same for one line, at any address.
#[inline(always)]
pub fn prefetch_at<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it only hints.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Runs tasks `0..count`, on rayon's threads if `threaded`.
pub fn run_tasks(
    count: usize,
    threaded: bool,
    task: &(dyn Fn(usize) -> Result<()> + Sync),
) -> Result<()> {
    if threaded {
        (0..count).into_par_iter().try_for_each(task)
    } else {
        (0..count).try_for_each(task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_three_roundings_and_handles_the_extremes() {
        for x in (-87_000..88_000).map(|thousandths| thousandths as f32 / 1e3) {
            assert!(
                (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() <= 3.0 * 2f64.powi(-24),
                "{x}"
            );
        }
        assert_eq!(
            [f32::NEG_INFINITY, -1e9, 1e9].map(exp),
            [0.0, 0.0, f32::INFINITY]
        );
        assert!(exp(f32::NAN).is_nan());
    }
}
