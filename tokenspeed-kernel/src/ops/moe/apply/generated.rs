//! The default shapes, the routing of a generated problem, and its cost.
//!
//! Every call of a problem has other ids, but they name the same number of experts. So the cost
//! counts exactly the weights that are read.

use rand::{
    RngExt, SeedableRng,
    rngs::Xoshiro256PlusPlus,
    seq::{SliceRandom, index},
};

use super::Apply;
use crate::{
    DType, DeviceInfo, Op, Problem, Purpose, Result, Shape,
    ops::define::{no_index_in, sizes},
    shape,
};

/// For tokens that each choose at random.
pub(super) fn mean_active_experts(tokens: usize, experts: usize, top_k: usize) -> f64 {
    let passed_over = 1.0 - top_k.min(experts) as f64 / experts as f64;
    experts as f64 * (1.0 - passed_over.powf(tokens as f64))
}

/// The mean, unless the shape states it.
fn active_experts(shape: &Shape) -> Result<usize> {
    let [tokens, experts, top_k] = sizes(shape, ["tokens", "experts", "top_k"])?;
    let mean = mean_active_experts(tokens, experts, top_k);
    Ok(shape
        .size("active_experts")
        .unwrap_or(mean.round() as usize))
}

/// Each token's experts differ. Where too few are active, its other ids name none.
pub(super) fn route(problem: &Problem, ids: &mut [f64]) -> Result<()> {
    let shape = &problem.shape;
    let [tokens, experts, top_k] = sizes(shape, ["tokens", "experts", "top_k"])?;
    // `ids` come as the bench's own normal draws, so the routing follows its seed.
    let mut random = Xoshiro256PlusPlus::seed_from_u64(ids[0].to_bits());
    let active = index::sample(&mut random, experts, active_experts(shape)?).into_vec();
    let is_skewed = shape.flag("skewed");

    ids.fill(no_index_in(problem, "topk_ids_dtype")?);
    for (token, ids) in ids.chunks_exact_mut(top_k).enumerate() {
        // These are dealt out first, so that none is left idle by chance.
        let mut ranks = Vec::from_iter((token..active.len()).step_by(tokens));
        while ranks.len() < top_k.min(active.len()) {
            let rank = draw_rank(&mut random, active.len(), is_skewed);
            if !ranks.contains(&rank) {
                ranks.push(rank);
            }
        }
        for (id, rank) in ids.iter_mut().zip(ranks) {
            *id = active[rank] as f64;
        }
        ids.shuffle(&mut random);
    }
    Ok(())
}

/// With a skew, the chance of a rank falls about as 1 / rank, as in Zipf's law.
fn draw_rank(random: &mut Xoshiro256PlusPlus, count: usize, is_skewed: bool) -> usize {
    if !is_skewed {
        return random.random_range(0..count);
    }
    let from_one = ((count + 1) as f64).powf(random.random());
    (from_one as usize).min(count) - 1
}

pub(super) fn flops(problem: &Problem) -> Result<f64> {
    let shape = &problem.shape;
    let [tokens, hidden, intermediate] = sizes(shape, ["tokens", "hidden", "intermediate"])?;
    let per_token = shape.size("top_k")?.min(active_experts(shape)?);
    let routes = tokens as f64 * per_token as f64;
    // Gate, up and down. Each weight takes a product and an addition.
    let weights_per_expert = 3.0 * hidden as f64 * intermediate as f64;
    Ok(2.0 * routes * weights_per_expert)
}

pub(super) fn moved_bytes(problem: &Problem) -> Result<f64> {
    const OF_TOKENS: [&str; 4] = ["x", "topk_weights", "topk_ids", "out"];
    let experts = problem.shape.size("experts")?;
    let active = active_experts(&problem.shape)?;
    let mut bytes = 0.0;
    for spec in Apply::operands(problem)? {
        bytes += if OF_TOKENS.contains(&spec.role) {
            spec.byte_len()? as f64
        } else {
            (spec.byte_len()? / experts * active) as f64
        };
    }
    Ok(bytes)
}

pub(super) fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
    let of = |[tokens, hidden, intermediate, experts, top_k]: [usize; 5]| {
        shape!(
            tokens = tokens,
            hidden = hidden,
            intermediate = intermediate,
            experts = experts,
            top_k = top_k
        )
    };
    let as_in_gpt_oss = |shape: Shape| {
        let options = [
            "bias",
            "interleaved",
            "swiglu_alpha",
            "swiglu_beta",
            "swiglu_limit",
        ];
        options
            .into_iter()
            .fold(shape, |shape, option| shape.with(option, true))
    };
    match purpose {
        // Qwen3-30B-A3B's.
        Purpose::Bench if device.id.is_cuda() => {
            [1, 16].map(|tokens| of([tokens, 2048, 768, 128, 8])).into()
        }
        Purpose::Bench => vec![of([2, 512, 256, 16, 4])],
        // In the first the weights grow past 2³¹ elements. In the second the tokens do, for which
        // the CPU's kernel needs 18 GB.
        Purpose::Large if device.id.is_cuda() => {
            vec![of([2, 256, 128, 4, 2]), of([200, 1024, 8, 2, 1])]
        }
        Purpose::Large => vec![of([2, 256, 128, 4, 2])],
        Purpose::Verify => vec![
            of([1, 1, 1, 1, 1]),
            of([3, 128, 64, 32, 4]),
            of([150, 77, 45, 12, 3]).with("skewed", true),
            of([9, 64, 96, 2, 8]).with("bias", true),
            of([20, 272, 192, 6, 2]).with("weight_format", "fp8"),
            as_in_gpt_oss(of([7, 96, 80, 5, 2])),
            as_in_gpt_oss(of([33, 160, 96, 8, 4])).with("weight_format", "mxfp4"),
        ],
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The tokens of each expert that has any.
    fn loads(shape: Shape, seed: u32) -> Result<Vec<usize>> {
        let [tokens, top_k] = sizes(&shape, ["tokens", "top_k"])?;
        let mut ids = vec![f64::from(seed); tokens * top_k];
        route(&Problem::new(DType::BF16, shape), &mut ids)?;
        let mut loads = BTreeMap::new();
        for ids in ids.chunks(top_k) {
            for (place, id) in ids.iter().enumerate().filter(|(_, id)| **id >= 0.0) {
                assert!(!ids[..place].contains(id), "{ids:?}");
                *loads.entry(*id as usize).or_default() += 1;
            }
        }
        Ok(loads.into_values().collect())
    }

    #[test]
    fn every_routing_names_as_many_experts_as_the_cost_counts() -> Result<()> {
        let shape = |tokens: usize| shape!(tokens = tokens, experts = 128, top_k = 8);
        for (shape, active, pairs) in [
            (shape(1), 8, 8),
            (shape(16), 82, 128),
            (shape(16).with("skewed", true), 82, 128),
            (shape(16).with("active_experts", 128), 128, 128),
            (shape(16).with("active_experts", 3), 3, 48),
            (shape(4096), 128, 32768),
        ] {
            assert_eq!(active_experts(&shape)?, active, "{shape}");
            for seed in 0..5 {
                let loads = loads(shape.clone(), seed)?;
                assert_eq!((loads.len(), loads.iter().sum()), (active, pairs));
            }
        }
        Ok(())
    }

    #[test]
    fn a_skew_gives_one_expert_many_times_the_mean_load() -> Result<()> {
        const MEAN: usize = 4096 * 8 / 128;
        let shape = shape!(tokens = 4096, experts = 128, top_k = 8);
        let busiest = |shape| loads(shape, 1).map(|loads| loads.into_iter().max());
        assert!(busiest(shape.clone())? < Some(MEAN * 3 / 2));
        assert!(busiest(shape.with("skewed", true))? > Some(MEAN * 8));
        Ok(())
    }
}
