//! Attention with one bug each.

use tokenspeed_kernel::{
    DType, OpTable, Result,
    ops::attention::{Decode, MhaPrefill},
    register_at_start,
};

use crate::host::{HostCall, dot, register, rounded};

/// Keys that a kernel loads at a time, and masks where they are not visible.
const TILE: usize = 16;

register_at_start!(register_all);

fn register_all() -> Result<()> {
    let of_decode = [
        "plain_decode",
        "bug_zero_times_slots_after_the_length",
        "bug_zero_times_slots_before_the_window",
        "bug_follows_padding_pages",
        "bug_table_pitch_from_seq_len",
        "bug_keys_cut_at_seq_len",
        "bug_no_maximum",
        "bug_first_maximum_of_minus_50000",
        "bug_mask_adds_minus_10000",
        "bug_values_through_fp16",
        "bug_drafts_see_each_other",
        "bug_ignores_the_cap",
        "bug_cap_is_a_constant",
        "bug_tanh_overflows",
        "bug_ignores_sinks",
        "bug_caps_sinks",
        "bug_maximum_leaves_out_the_sink",
        "bug_lse_in_base_2",
        "bug_lse_leaves_out_the_sink",
        "bug_swaps_the_cache_scales",
    ];
    register(OpTable::of::<Decode>(), &of_decode, decode)?;
    let of_prefill = [
        "plain_prefill",
        "bug_mask_sets_minus_10000",
        "bug_causal_mask_adds_minus_10000",
        "bug_zero_times_the_next_sequence",
        "bug_first_sequence_taken_for_longest",
        "bug_stops_at_an_empty_sequence",
    ];
    register(OpTable::of::<MhaPrefill>(), &of_prefill, prefill)
}

/// A row of `k` and `v` that was loaded for a query.
struct Loaded {
    /// Negative for a page of −1.
    row: isize,
    is_visible: bool,
}

struct Attention {
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    q_heads: usize,
    kv_heads: usize,
    dim: usize,
    scale: f32,
    window: usize,
    logit_cap: Option<f32>,
    sinks: Vec<f32>,
}

/// The outputs of the tokens so far.
#[derive(Default)]
struct Outputs {
    out: Vec<f32>,
    lse: Vec<f32>,
}

impl Outputs {
    fn write(&self, call: &mut HostCall) -> Result<()> {
        if call.has("lse") {
            call.write("lse", &self.lse)?;
        }
        call.write("out", &self.out)
    }
}

impl Attention {
    fn read(call: &mut HostCall, [k, v]: [&str; 2]) -> Result<Self> {
        let dim = call.size("head_dim")?;
        let scale: Option<f32> = call.scalar("scale")?;
        let window: Option<usize> = call.scalar("window")?;
        let mut v = call.read(v)?;
        if call.is("bug_values_through_fp16") {
            let through_fp16 = |value: f32| match value.abs() > 1.0 {
                true => rounded(DType::F16, value),
                false => value,
            };
            v = v.into_iter().map(through_fp16).collect();
        }
        let sinks = match call.has("sinks") && !call.is("bug_ignores_sinks") {
            true => call.read("sinks")?,
            false => vec![f32::NEG_INFINITY; call.size("num_q_heads")?],
        };
        Ok(Self {
            q: call.read("q")?,
            k: call.read(k)?,
            v,
            q_heads: call.size("num_q_heads")?,
            kv_heads: call.size("num_kv_heads")?,
            dim,
            scale: scale.unwrap_or((dim as f32).sqrt().recip()),
            window: window.unwrap_or(usize::MAX),
            logit_cap: call.scalar("logit_cap")?,
            sinks,
        })
    }

    /// One head of a row. Outside the tensor it is NaN, as the guard band is.
    fn head(&self, tensor: &[f32], row: isize, q_head: usize) -> Vec<f32> {
        let kv_head = q_head / (self.q_heads / self.kv_heads);
        let start = usize::try_from(row).map(|row| (row * self.kv_heads + kv_head) * self.dim);
        let head = start
            .ok()
            .and_then(|start| tensor.get(start..start + self.dim));
        head.map_or(vec![f32::NAN; self.dim], Vec::from)
    }

    fn capped(&self, call: &HostCall, score: f32) -> f32 {
        match self.logit_cap {
            None => score,
            Some(_) if call.is("bug_ignores_the_cap") => score,
            Some(_) if call.is("bug_cap_is_a_constant") => 2.0 * (score / 2.0).tanh(),
            Some(cap) if call.is("bug_tanh_overflows") => {
                let power = (2.0 * score / cap).exp();
                cap * (power - 1.0) / (power + 1.0)
            }
            Some(cap) => cap * (score / cap).tanh(),
        }
    }

    /// Appends all heads of one token.
    fn attend(&self, call: &HostCall, token: usize, keys: &[Loaded], outputs: &mut Outputs) {
        for head in 0..self.q_heads {
            let query = &self.q[(token * self.q_heads + head) * self.dim..][..self.dim];
            let score = |key: &Loaded| {
                let score = self.scale * dot(query, &self.head(&self.k, key.row, head));
                if key.is_visible {
                    self.capped(call, score)
                } else {
                    masked(call, score)
                }
            };
            let scores = Vec::from_iter(keys.iter().map(score));
            let mut sink = self.sinks[head];
            if call.is("bug_caps_sinks") {
                sink = self.capped(call, sink);
            }
            let mut top = maximum(call, &scores);
            if !call.is("bug_maximum_leaves_out_the_sink") {
                top = top.max(sink);
            }

            let weight_of = |score: f32| f64::from((score - top).exp());
            let weights = Vec::from_iter(scores.into_iter().map(weight_of));
            let of_keys: f64 = weights.iter().sum();
            let total = of_keys + weight_of(sink);
            let mut sums = vec![0.0; self.dim];
            for (key, weight) in keys.iter().zip(weights) {
                for (sum, value) in sums.iter_mut().zip(self.head(&self.v, key.row, head)) {
                    *sum += weight / total * f64::from(value);
                }
            }
            outputs.out.extend(sums.into_iter().map(|sum| sum as f32));

            let counted = if call.is("bug_lse_leaves_out_the_sink") {
                of_keys
            } else {
                total
            };
            let base = if call.is("bug_lse_in_base_2") {
                std::f32::consts::LOG2_E
            } else {
                1.0
            };
            outputs.lse.push((top + counted.ln() as f32) * base);
        }
    }
}

fn masked(call: &HostCall, score: f32) -> f32 {
    if call.is("bug_mask_sets_minus_10000") {
        -1e4
    } else if adds_its_mask(call) {
        score - 1e4
    } else {
        f32::NEG_INFINITY
    }
}

fn adds_its_mask(call: &HostCall) -> bool {
    call.is("bug_mask_adds_minus_10000") || call.is("bug_causal_mask_adds_minus_10000")
}

fn maximum(call: &HostCall, scores: &[f32]) -> f32 {
    if call.is("bug_no_maximum") {
        return 0.0;
    }
    let is_finite = call.is("bug_first_maximum_of_minus_50000");
    let first = if is_finite { -5e4 } else { f32::NEG_INFINITY };
    scores.iter().copied().fold(first, f32::max)
}

fn decode(call: &mut HostCall) -> Result<()> {
    let mut attention = Attention::read(call, ["k_cache", "v_cache"])?;
    let mut cache_scales: [f32; 2] = [call.scalar("k_scale")?, call.scalar("v_scale")?];
    if call.is("bug_swaps_the_cache_scales") {
        cache_scales.reverse();
    }
    attention.scale *= cache_scales[0];
    for value in &mut attention.v {
        *value *= cache_scales[1];
    }

    let queries: usize = call.scalar("max_seqlen_q")?;
    let lengths = call.read_indices("seq_lens")?;
    let table = call.read_indices("page_table")?;
    let page_size = call.size("page_size")?;
    let stated = call.size("seq_len")?;
    let width = match call.is("bug_table_pitch_from_seq_len") {
        true => stated.div_ceil(page_size),
        false => call.dims("page_table")[1],
    };

    let mut outputs = Outputs::default();
    for token in 0..lengths.len() * queries {
        let sequence = token / queries;
        let mut length = lengths[sequence] as usize;
        if !call.is("bug_drafts_see_each_other") {
            length = length.saturating_sub(queries - 1 - token % queries);
        }
        if call.is("bug_keys_cut_at_seq_len") {
            length = length.min(stated);
        }
        let visible = length.saturating_sub(attention.window)..length;
        let mut loaded = visible.clone();
        if call.is("bug_zero_times_slots_after_the_length") || adds_its_mask(call) {
            loaded.end = length.next_multiple_of(page_size);
        } else if call.is("bug_zero_times_slots_before_the_window") {
            loaded.start = visible.start / page_size * page_size;
        } else if call.is("bug_follows_padding_pages") && length > 0 {
            loaded.end = width * page_size;
        }
        let load = |key: usize| {
            let page = table[sequence * width + key / page_size];
            let is_visible = visible.contains(&key);
            let row = page * page_size as isize + (key % page_size) as isize;
            Loaded { row, is_visible }
        };
        let mut keys = Vec::from_iter(loaded.map(load));
        if call.is("bug_follows_padding_pages") {
            // It masks the slots of real pages properly.
            keys.retain(|key| key.is_visible || key.row < 0);
        } else if adds_its_mask(call) {
            // It skips slots that hold NaN.
            keys.retain(|key| !attention.head(&attention.v, key.row, 0)[0].is_nan());
        }
        attention.attend(call, token, &keys, &mut outputs);
    }
    outputs.write(call)
}

fn prefill(call: &mut HostCall) -> Result<()> {
    let attention = Attention::read(call, ["k", "v"])?;
    let offsets = call.read_indices("cu_seqlens")?;
    let offsets = Vec::from_iter(offsets.into_iter().map(|offset| offset as usize));
    let tokens = call.size("total_q")?;

    let mut outputs = Outputs::default();
    for &[start, end] in offsets.array_windows() {
        if start == end && call.is("bug_stops_at_an_empty_sequence") {
            break;
        }
        let most = match call.is("bug_first_sequence_taken_for_longest") {
            true => offsets[1],
            false => tokens,
        };
        for token in (start..end).take(most) {
            let visible = start.max((token + 1).saturating_sub(attention.window))..token + 1;
            let end_of_tile = start + (token + 1 - start).next_multiple_of(TILE);
            let limit = if call.is("bug_zero_times_the_next_sequence") {
                tokens
            } else {
                end
            };
            let load = |row: usize| Loaded {
                row: row as isize,
                is_visible: visible.contains(&row),
            };
            let keys = Vec::from_iter((visible.start..end_of_tile.min(limit)).map(load));
            attention.attend(call, token, &keys, &mut outputs);
        }
    }
    // A bug may have left tokens out.
    outputs.lse.resize(tokens * attention.q_heads, 0.0);
    outputs.out.resize(outputs.lse.len() * attention.dim, 0.0);
    outputs.write(call)
}
