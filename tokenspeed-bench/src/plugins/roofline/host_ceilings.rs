//! The host's highest rates of reading and of arithmetic.

use std::{hint::black_box, time::Instant};

use tokenspeed_kernel::Device;

use super::RUNS;
use crate::timer::HostBallast;

/// Bytes per second.
pub fn bandwidth(device: &Device) -> f64 {
    let ballast = HostBallast::get(device.info());
    ballast.bytes() as f64 / best_seconds(|| ballast.read())
}

/// Operations per second, of fp32 multiply-adds on every thread of the pool.
pub fn flops() -> f64 {
    let flops = std::cell::Cell::new(0);
    let time = best_seconds(|| flops.set(rayon::broadcast(|_| multiply_adds()).into_iter().sum()));
    flops.get() as f64 / time
}

fn best_seconds(work: impl Fn()) -> f64 {
    let run = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..RUNS).map(run).fold(f64::INFINITY, f64::min)
}

/// Twelve vectors of independent sums hide the instruction's latency, and fit in the registers.
macro_rules! repeat_on_vectors {
    ($one:expr, |$sum:ident, $factor:ident| $step:expr) => {{
        const ROUNDS: usize = 1 << 19;
        let (mut sums, $factor) = black_box(([$one; 12], $one));
        for _ in 0..ROUNDS {
            for slot in &mut sums {
                let $sum = *slot;
                *slot = $step;
            }
        }
        2 * ROUNDS * size_of_val(&black_box(sums)) / size_of::<f32>()
    }};
}

/// Runs for about a millisecond, and returns its number of operations.
fn multiply_adds() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            repeat_on_vectors!(_mm512_set1_ps(0.5), |sum, factor| _mm512_fmadd_ps(
                sum, factor, factor
            ))
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2() -> usize {
            repeat_on_vectors!(_mm256_set1_ps(0.5), |sum, factor| _mm256_fmadd_ps(
                sum, factor, factor
            ))
        }
        // SAFETY: each is called only if the CPU has its features.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                return avx512();
            } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                return avx2();
            }
        }
    }
    let step = |sum: f32, factor: f32| {
        if cfg!(target_arch = "aarch64") {
            sum.mul_add(factor, factor)
        } else {
            sum * factor + factor
        }
    };
    repeat_on_vectors!([0.5f32; 4], |sum, factor| [0, 1, 2, 3]
        .map(|lane| step(sum[lane], factor[lane])))
}
