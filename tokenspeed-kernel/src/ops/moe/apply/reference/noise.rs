//! How each step passes errors on, and adds its own. gpu.cu repeats these functions.

use crate::{
    DType,
    ops::{
        activation::{silu, silu_and_mul_error, silu_change},
        define::FP32_ROUNDING,
        moe::apply::swiglu::Swiglu,
    },
};

pub const DEVIATIONS: f64 = 6.0;

/// An exact value, and the variance of a right kernel's error under each tolerance.
#[derive(Clone, Copy, Default)]
pub struct Noisy {
    pub value: f64,
    pub strict: f64,
    pub common: f64,
}

/// Of an error that is uniform up to `bound`.
fn variance_within(bound: f64) -> f64 {
    bound * bound / 3.0
}

impl Noisy {
    fn with_more(self, variance: f64) -> Self {
        Self {
            value: self.value,
            strict: self.strict + variance,
            common: self.common + variance,
        }
    }

    pub fn rounded(self, dtype: DType) -> Self {
        self.with_more(variance_within(dtype.rounding_error(self.value)))
    }

    /// By a kernel that needs the common tolerance.
    pub fn commonly_rounded(self, dtype: DType) -> Self {
        Self {
            common: self.rounded(dtype).common,
            ..self
        }
    }
}

/// What one token has of one expert. Each time that it names the expert, it gets the same errors.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub weight: f64,
    pub magnitude: f64,
}

pub fn dot(weights: &[f32], x: &[Noisy], weight_rounding: f64) -> Noisy {
    let mut sum = Noisy::default();
    let mut magnitudes = 0.0;
    let mut squares = 0.0;
    for (&weight, x) in weights.iter().zip(x) {
        let weight = f64::from(weight);
        let product = weight * x.value;
        sum.value += product;
        sum.strict += weight * weight * x.strict;
        sum.common += weight * weight * x.common;
        magnitudes += product.abs();
        squares += product * product;
    }
    // The bound of `gemm.mm`, which stands for six deviations.
    let of_additions = ((x.len() as f64).sqrt() + 8.0) * FP32_ROUNDING * magnitudes / DEVIATIONS;
    sum.with_more(of_additions.powi(2) + variance_within(weight_rounding) * squares)
}

pub fn activate(swiglu: &Swiglu, gate: Noisy, up: Noisy, dtype: DType) -> Noisy {
    let [alpha, beta, limit] = [swiglu.alpha, swiglu.beta, swiglu.limit].map(f64::from);
    let gate = gate.commonly_rounded(dtype);
    let up = up.commonly_rounded(dtype);
    let argument = alpha * gate.value.clamp(f64::NEG_INFINITY, limit);
    let gated = silu(argument) / alpha;
    let factor = up.value.clamp(-limit, limit) + beta;

    // A slope would miss the change near silu's minimum.
    let variance = |of_gate: f64, of_up: f64| {
        let gate_error = DEVIATIONS * of_gate.sqrt();
        let of_gated = (silu_change(argument, alpha * gate_error) / alpha / DEVIATIONS).powi(2);
        of_gated * (factor * factor + of_up) + gated * gated * of_up
    };
    // Separate kernels also round the sigmoid's argument, the sigmoid, its product with the gate,
    // and the sum with beta.
    let rounding = dtype.rounding_error(1.0);
    let of_argument = variance_within(rounding * argument / alpha);
    let of_steps = 3.0 * variance_within(rounding * gated * factor);
    let activated = Noisy {
        value: gated * factor,
        strict: variance(gate.strict, up.strict),
        common: variance(gate.common + of_argument, up.common) + of_steps,
    };
    let of_evaluation = silu_and_mul_error(argument, factor / alpha);
    activated
        .with_more(variance_within(of_evaluation))
        .rounded(dtype)
}

pub fn add_share(sum: &mut Noisy, output: Noisy, share: Share, dtype: DType) {
    let square = share.magnitude.powi(2);
    // The variances of rounding the output, its product with the weight, and the weight.
    let of_output = square * variance_within(dtype.rounding_error(output.value));
    let of_product = variance_within(dtype.rounding_error(share.magnitude * output.value));
    let of_weight = variance_within(dtype.rounding_error(share.magnitude) * output.value);
    let total = Noisy {
        value: sum.value + share.weight * output.value,
        // The strict tolerance allows one rounding, before or after the weight.
        strict: sum.strict + square * output.strict + of_output.max(of_product),
        common: sum.common + square * output.common + of_output + of_product + of_weight,
    };
    *sum = total.rounded(DType::F32);
}
