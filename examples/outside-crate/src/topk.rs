//! Top-k routing for a mixture of experts: a derived op, and a kernel that is registered at run time.

use tokenspeed_kernel::{
    Args, DType, Device, Expected, Inputs, Kernel, Op, OpTable, Result, View, ViewMut,
    register_at_start, shape,
};

/// Each token's `k` best experts, best first and the lower id on a tie, with their softmax weights.
#[derive(Op)]
#[op(family = "moe", mode = "topk", dtypes(fp32, bf16), requires(k <= experts))]
#[op(reference = reference, flops = 3 * tokens * experts)]
#[op(shapes = [
    shape!(tokens = 256, experts = 128, k = 8),
    shape!(tokens = 3, experts = 60, k = 4, renormalize = true),
])]
pub struct TopK<'a> {
    /// The router's scores.
    #[input(dims = [tokens, experts], strided)]
    logits: View<'a>,
    /// The softmax over all experts, at the chosen ones.
    #[output(dims = [tokens, k], dtype = fp32)]
    weights: ViewMut<'a>,
    /// The chosen experts.
    #[output(dims = [tokens, k], dtype = [int32, int64])]
    ids: ViewMut<'a>,
    /// Whether a token's weights are scaled to add up to 1.
    #[option]
    renormalize: bool,
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let experts = inputs.size("experts")?;
    let k = inputs.size("k")?;
    let summed = if inputs.scalar("renormalize")? {
        k
    } else {
        experts
    };
    let mut weights = Vec::new();
    let mut ids = Vec::new();
    for logits in inputs.get("logits")?.to_f64()?.chunks(experts) {
        let mut ranked = Vec::from_iter(0..experts);
        ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let score = |&id: &usize| (logits[id] - logits[ranked[0]]).exp();
        let total: f64 = ranked[..summed].iter().map(score).sum();
        weights.extend(ranked[..k].iter().map(|id| score(id) / total));
        ids.extend(ranked[..k].iter().map(|&id| id as f64));
    }
    // The sum errs like a random walk. The rest covers the exponentials and the division.
    let roundings = experts.isqrt() as u32 + 24;
    Ok(vec![
        Expected::within_roundings("weights", weights, roundings),
        Expected::within_roundings("ids", ids, 0),
    ])
}

fn register() -> Result<()> {
    Kernel::builder(OpTable::of::<TopK>(), "topk_by_selection")
        .on_cpu()
        .dtypes(&[DType::F32])
        .supports(&["renormalize", "strided", "ids_dtype"])
        .grid("PARTIAL", [true, false])
        .register(route)?;
    Ok(())
}

register_at_start!(register);

fn route(device: &Device, mut args: Args<'_>) -> Result<()> {
    let sorts_only_the_best = device.config_value("PARTIAL")?.unwrap_or(true);
    let k = args.size("k")?;
    let renormalize: bool = args.scalar("renormalize")?;
    let logits = args.input("logits")?.as_rows::<f32>()?;
    let weights = args.output("weights")?.into_rows::<f32>()?;

    let mut chosen = Vec::new();
    for (logits, weights) in logits.iter().zip(weights.into_slices()) {
        let better = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
        let mut ranked = Vec::from_iter(0..logits.len());
        if sorts_only_the_best {
            ranked.select_nth_unstable_by(k - 1, better);
            ranked[..k].sort_by(better);
        } else {
            ranked.sort_by(better);
        }
        let score = |&id: &usize| (logits[id] - logits[ranked[0]]).exp();
        let summed = if renormalize { &ranked[..k] } else { &ranked };
        let total: f32 = summed.iter().rev().map(score).sum();
        for (weight, id) in weights.iter_mut().zip(&ranked) {
            *weight = score(id) / total;
        }
        chosen.extend_from_slice(&ranked[..k]);
    }

    let ids = args.output("ids")?;
    if ids.dtype() == DType::I64 {
        ids.into_slice()?
            .iter_mut()
            .zip(chosen)
            .for_each(|(out, id)| *out = id as i64);
    } else {
        ids.into_slice()?
            .iter_mut()
            .zip(chosen)
            .for_each(|(out, id)| *out = id as i32);
    }
    Ok(())
}
