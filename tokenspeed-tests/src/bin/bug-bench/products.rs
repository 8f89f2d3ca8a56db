//! Products and rotations with one bug each.

use tokenspeed_kernel::{
    DType, OpTable, Result,
    ops::{embedding::Rope, gemm::Mm},
    register_at_start,
};

use crate::host::{HostCall, dot, register, rounded};

register_at_start!(register_all);

fn register_all() -> Result<()> {
    let of_mm = [
        "plain_mm",
        "rounds_before_the_bias",
        "bug_saturates_inputs_to_fp16",
        "bug_zero_times_the_next_row",
        "bug_takes_alpha_for_positive",
    ];
    register(OpTable::of::<Mm>(), &of_mm, mm)?;
    let of_rope = [
        "plain_rope",
        "rounds_each_product",
        "bug_positions_in_bf16",
        "bug_positions_in_16_bits",
        "bug_slot_0_taken_for_padding",
        "bug_only_minus_1_is_padding",
    ];
    register(OpTable::of::<Rope>(), &of_rope, rope)
}

fn mm(call: &mut HostCall) -> Result<()> {
    const LARGEST_FP16: f32 = 65504.0;
    let k = call.size("K")?;
    let mut a = call.read("a")?;
    let b = call.read("b")?;
    let bias = match call.has("bias") {
        true => call.read("bias")?,
        false => vec![0.0; call.size("N")?],
    };
    let mut alpha: f32 = call.scalar("alpha")?;
    if call.is("bug_takes_alpha_for_positive") {
        alpha = alpha.abs();
    } else if call.is("bug_saturates_inputs_to_fp16") {
        a = Vec::from_iter(a.iter().map(|it| it.clamp(-LARGEST_FP16, LARGEST_FP16)));
    }

    let round = call.rounder()?;
    let mut out = Vec::new();
    for (row, a_row) in a.chunks(k).enumerate() {
        for (b_row, bias) in b.chunks(k).zip(&bias) {
            let mut product = alpha * dot(a_row, b_row);
            if call.is("bug_zero_times_the_next_row") {
                // Only B's last tile is padded with zeros.
                product += 0.0 * a.get((row + 1) * k).unwrap_or(&0.0);
            } else if call.is("rounds_before_the_bias") {
                product = round(product);
            }
            out.push(product + bias);
        }
    }
    call.write("out", &out)
}

fn rope(call: &mut HostCall) -> Result<()> {
    let q = rotated(call, "q")?;
    let k = rotated(call, "k")?;
    call.write("q", &q)?;
    call.write("k", &k)?;
    if call.has("slots") {
        let v = call.read("v")?;
        store(call, "k_cache", &k)?;
        store(call, "v_cache", &v)?;
    }
    Ok(())
}

fn rotated(call: &mut HostCall, role: &str) -> Result<Vec<f32>> {
    let head_size = call.size("head_size")?;
    let half = call.size("rotary_dim")? / 2;
    let is_interleaved: bool = call.scalar("interleaved")?;
    let table = call.read("cos_sin")?;
    let positions = call.read_indices("positions")?;
    let mut heads = call.read(role)?;
    let round = call.rounder()?;
    let times = |a: f32, b: f32| match call.is("rounds_each_product") {
        true => round(a * b),
        false => a * b,
    };

    let token_len = heads.len() / positions.len();
    for (token, position) in heads.chunks_mut(token_len).zip(positions) {
        let mut position = position as usize;
        if call.is("bug_positions_in_bf16") {
            position = rounded(DType::BF16, position as f32) as usize;
        } else if call.is("bug_positions_in_16_bits") {
            position = usize::from(position as u16);
        }
        let angles = &table[(position * 2 * half).min(table.len() - 2 * half)..];
        for head in token.chunks_mut(head_size) {
            for pair in 0..half {
                let [first, second] = match is_interleaved {
                    true => [2 * pair, 2 * pair + 1],
                    false => [pair, pair + half],
                };
                let [x, y] = [head[first], head[second]];
                let [cos, sin] = [angles[pair], angles[half + pair]];
                head[first] = times(x, cos) - times(y, sin);
                head[second] = times(y, cos) + times(x, sin);
            }
        }
    }
    Ok(heads)
}

fn store(call: &mut HostCall, role: &str, tokens: &[f32]) -> Result<()> {
    let mut cache = call.read(role)?;
    let slots = call.read_indices("slots")?;
    let width = tokens.len() / slots.len();
    let capacity = (cache.len() / width) as isize;
    for (token, slot) in tokens.chunks(width).zip(slots) {
        let is_padding = match slot {
            1.. => false,
            0 => call.is("bug_slot_0_taken_for_padding"),
            -1 => true,
            _ => !call.is("bug_only_minus_1_is_padding"),
        };
        if !is_padding {
            let start = slot.rem_euclid(capacity) as usize * width;
            cache[start..][..width].copy_from_slice(token);
        }
    }
    call.write(role, &cache)
}
