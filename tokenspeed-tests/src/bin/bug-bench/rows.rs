//! Kernels that work row by row, with one bug each.

use tokenspeed_kernel::{
    DType, Error, OpTable, Result,
    ops::{
        activation::SiluAndMul,
        norm::RmsNorm,
        quantization::{Fp8WithScale, Granularity},
        sampling::Argmax,
    },
    register_at_start,
};

use crate::host::{HostCall, dot, register, rounded};

register_at_start!(register_all);

fn register_all() -> Result<()> {
    let of_rmsnorm = [
        "plain_rmsnorm",
        "rounds_as_hugging_faces_rmsnorm",
        "rounds_as_hugging_faces_rmsnorm_and_says_so",
        "bug_sum_of_squares_overflows_fp16",
        "bug_eps_at_least_a_thousandth",
    ];
    register(OpTable::of::<RmsNorm>(), &of_rmsnorm, rmsnorm)?;
    let of_silu = [
        "plain_silu",
        "rounds_as_hugging_faces_swiglu",
        "bug_exponential_of_the_gate_overflows",
        "bug_clamps_the_gate",
        "bug_aborts_on_a_large_gate",
        "plain_refuses_large_gates",
    ];
    register(OpTable::of::<SiluAndMul>(), &of_silu, silu_and_mul)?;
    let of_argmax = [
        "plain_argmax",
        "bug_subtracts_an_infinite_maximum",
        "bug_floors_logits_at_minus_1e30",
        "bug_drops_the_last_bits_of_a_logit",
    ];
    register(OpTable::of::<Argmax>(), &of_argmax, argmax)?;
    let of_quantization = [
        "plain_quantization",
        "plain_quantization_with_a_scale_of_1_for_zeros",
        "bug_maximum_saturates_in_fp16",
        "bug_flushes_small_quotients",
    ];
    register(OpTable::of::<Fp8WithScale>(), &of_quantization, quantize)
}

fn rmsnorm(call: &mut HostCall) -> Result<()> {
    let round = call.rounder()?;
    let rounds = call.is("rounds_as_hugging_faces_rmsnorm");
    let intermediate = |value: f32| if rounds { round(value) } else { value };
    let mut eps: f32 = call.scalar("eps")?;
    if call.is("bug_eps_at_least_a_thousandth") {
        eps = eps.max(1e-3);
    }
    let weight = call.read("weight")?;
    let mut x = call.read("x")?;
    if call.has("residual") {
        for (value, residual) in x.iter_mut().zip(call.read("residual")?) {
            *value = intermediate(*value + residual);
        }
        call.write("residual", &x)?;
    }

    for row in x.chunks_mut(weight.len()) {
        let mut squares = dot(row, row);
        if call.is("bug_sum_of_squares_overflows_fp16")
            && rounded(DType::F16, squares).is_infinite()
        {
            squares = f32::INFINITY;
        }
        let root = (squares / row.len() as f32 + eps).sqrt();
        for (value, weight) in row.iter_mut().zip(&weight) {
            *value = intermediate(*value / root) * weight;
        }
    }
    call.write("out", &x)
}

fn silu_and_mul(call: &mut HostCall) -> Result<()> {
    let n = call.size("N")?;
    let x = call.read("x")?;
    let round = call.rounder()?;
    let has_large_gate = x
        .chunks(2 * n)
        .any(|row| row[..n].iter().any(|&gate| gate > 88.0));
    if has_large_gate && call.is("plain_refuses_large_gates") {
        return Err(Error::unsupported("a gate is too large"));
    }
    let is_armed = std::env::var_os("FIXTURE_CRASHES").is_some();
    if has_large_gate && is_armed && call.is("bug_aborts_on_a_large_gate") {
        std::process::abort();
    }
    let plain = |gate: f32| gate / (1.0 + (-gate).exp());
    let silu = |gate: f32| {
        if call.is("bug_exponential_of_the_gate_overflows") {
            gate * gate.exp() / (1.0 + gate.exp())
        } else if call.is("bug_clamps_the_gate") {
            plain(gate.clamp(-80.0, 80.0))
        } else if call.is("rounds_as_hugging_faces_swiglu") {
            round(plain(gate))
        } else {
            plain(gate)
        }
    };
    let pairs = x.chunks(2 * n).flat_map(|row| row.iter().zip(&row[n..]));
    let out = Vec::from_iter(pairs.map(|(&gate, up)| silu(gate) * up));
    call.write("out", &out)
}

fn argmax(call: &mut HostCall) -> Result<()> {
    /// The bits that a kernel might take to keep an index beside a logit.
    const LAST_BITS: u32 = 0xf;
    let logits = call.read("logits")?;
    let mut out = Vec::new();
    for row in logits.chunks(call.size("N")?) {
        let top = row.iter().copied().fold(0.0, f32::max);
        let key = |logit: f32| {
            if call.is("bug_subtracts_an_infinite_maximum") && top.is_infinite() {
                logit - top
            } else if call.is("bug_floors_logits_at_minus_1e30") && logit < -1e30 {
                -1e30
            } else if call.is("bug_drops_the_last_bits_of_a_logit") {
                f32::from_bits(logit.to_bits() & !LAST_BITS)
            } else {
                logit
            }
        };
        let keys = row.iter().map(|&logit| key(logit)).enumerate();
        let numbers = keys.filter(|(_, key)| !key.is_nan());
        let best = numbers.reduce(|best, next| if next.1 > best.1 { next } else { best });
        out.push(best.map_or(-1.0, |(index, _)| index as f32));
    }
    call.write("out", &out)
}

fn quantize(call: &mut HostCall) -> Result<()> {
    const LARGEST_FP8: f32 = 448.0;
    const SMALLEST_NORMAL_FP8: f32 = 1.0 / 64.0;
    let k = call.size("K")?;
    let mut x = call.read("x")?;
    let (row_len, group_len) = match call.scalar("granularity")? {
        Granularity::Tensor => (x.len(), x.len()),
        Granularity::TokenGroup => (k, Granularity::GROUP),
        _ => (k, k),
    };
    let mut scales = Vec::new();
    for group in x
        .chunks_mut(row_len)
        .flat_map(|row| row.chunks_mut(group_len))
    {
        let mut largest = group.iter().fold(0.0, |largest, it| it.abs().max(largest));
        if call.is("bug_maximum_saturates_in_fp16") {
            largest = largest.min(65504.0);
        }
        let mut scale = (largest / LARGEST_FP8).max(1e-10);
        if largest == 0.0 && call.is("plain_quantization_with_a_scale_of_1_for_zeros") {
            scale = 1.0;
        }
        for value in group {
            *value = (*value / scale).clamp(-LARGEST_FP8, LARGEST_FP8);
            if call.is("bug_flushes_small_quotients") && value.abs() < SMALLEST_NORMAL_FP8 / 4.0 {
                *value = 0.0;
            }
        }
        scales.push(scale);
    }
    call.write("out", &x)?;
    call.write("scales", &scales)
}
