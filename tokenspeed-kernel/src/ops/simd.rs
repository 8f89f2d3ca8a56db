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
        lanes[..Self::LANES].iter().sum()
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
x86_simd!(Avx2, "avx2,fma", __m256, 8, 16, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps);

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
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

impl InstructionSet {
    /// The one that the device's configuration names, or else the widest.
    pub fn of(device: &Device) -> Result<Self> {
        let allows = |name| device.config().is_none_or(|config| config == name);
        #[cfg(target_arch = "x86_64")]
        {
            if allows("avx512") && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                return Ok(Self::Avx512(Avx512(())));
            }
            if allows("avx2") && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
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

/// Converts `from` into the start of `to`.
#[inline(always)]
pub fn widen_into<T: Element>(from: &[T], to: &mut [f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen());
}

/// Asks for `values` to be brought into L2.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(64 / size_of::<T>()) {
        // SAFETY: every x86-64 CPU has the instruction, and it only hints.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = values;
}

/// Runs tasks `0..count`, on rayon's threads if `threaded`.
pub fn run_tasks(count: usize, threaded: bool, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    if threaded { (0..count).into_par_iter().try_for_each(task) } else { (0..count).try_for_each(task) }
}
