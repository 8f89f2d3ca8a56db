//! Mixtures of experts and sampling, beyond what the seeded shapes reach.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    DType, Result, Shape, Tensor,
    ops::sampling::{Sample, sample},
    registry, shape,
};

use crate::{
    gpu,
    support::ops::{Checks, op},
};

fn experts([tokens, experts, top_k]: [usize; 3]) -> Shape {
    shape!(
        tokens = tokens,
        hidden = 320,
        intermediate = 96,
        experts = experts,
        top_k = top_k
    )
}

#[test]
#[ignore = "needs a GPU"]
fn exact_experts_are_right_with_many_routes_or_many_experts() {
    let mut checks = Checks::default();
    // Several groups of the widest tiles, and counts that do not fit in shared memory.
    for shape in [
        experts([5000, 9, 4]).with("skewed", true),
        experts([3000, 5, 2]).with("weight_format", "fp8"),
        experts([3000, 5, 2]).with("weight_format", "mxfp4"),
        experts([40, 2100, 8]),
    ] {
        checks.run(&gpu(), op("moe.apply"), DType::BF16, &shape, 1, 0);
    }
    checks.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn exact_experts_are_right_around_the_most_routes_that_one_warp_sorts() {
    let mut checks = Checks::default();
    // Every route to one expert, several tiles an expert, an expert a route, and one route too many.
    for sizes in [[32, 1, 1], [16, 3, 2], [4, 300, 8], [31, 7, 1], [33, 7, 1]] {
        for format in ["unquantized", "mxfp4"] {
            let shape = experts(sizes).with("weight_format", format);
            checks.run(&gpu(), op("moe.apply"), DType::BF16, &shape, 1, 0);
        }
    }
    checks.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn exact_quantized_experts_are_right_in_narrow_tiles() {
    let mut checks = Checks::default();
    // Rows that end at each unit of a step, scales that start inside a word, and tiles of each
    // count of fragments. The last has many tasks for each team.
    let all_sizes = [
        [3, 64, 64, 5, 2],
        [7, 448, 192, 3, 2],
        [30, 2368, 128, 4, 2],
        [61, 256, 576, 6, 3],
        [90, 1024, 64, 200, 8],
    ];
    let gpt_oss_options = [
        "bias",
        "interleaved",
        "swiglu_alpha",
        "swiglu_beta",
        "swiglu_limit",
    ];
    for [tokens, hidden, intermediate, experts, top_k] in all_sizes {
        for format in ["fp8", "mxfp4"] {
            let plain = shape!(
                tokens = tokens,
                hidden = hidden,
                intermediate = intermediate,
                experts = experts,
                top_k = top_k,
                weight_format = format
            );
            let mut with_options = plain.clone().with("strided", true).with("skewed", true);
            for option in gpt_oss_options {
                with_options.set(option, true);
            }
            for (dtype, shape) in [(DType::BF16, plain), (DType::F16, with_options)] {
                checks.run(&gpu(), op("moe.apply"), dtype, &shape, 1, 0);
            }
        }
    }
    checks.finish();
}

/// The sort gives an expert's slots in another order each time.
#[test]
#[ignore = "needs a GPU"]
fn experts_give_the_same_bits_on_every_run() -> Result<()> {
    let device = gpu();
    let apply = op("moe.apply");
    let problem = apply.problem(DType::BF16, &experts([2000, 40, 6]).with("skewed", true))?;
    let mut workbench = Workbench::new(&device, apply, problem, 1).unwrap();
    for name in ["mma_moe", "wgmma_moe"] {
        let kernel = registry()?.kernel(name)?;
        let mut run = || {
            kernel.run_on(&device, workbench.operands())?;
            workbench.operands().get("out")?.to_bytes()
        };
        let first = run()?;
        for _ in 0..20 {
            assert!(run()? == first, "{name}");
        }
    }
    Ok(())
}

/// Rows of an odd length each start elsewhere in a vector.
const TOKENS: usize = 50_257;

/// With one seed and offset, each row draws from the same logits.
fn draws(logits: &[f32], temperatures: &[f32], top_k: i32, seed: i64) -> Result<Vec<i32>> {
    let device = gpu();
    let rows = temperatures.len();
    let logits = Tensor::from_slice(&device, &logits.repeat(rows), &[rows, TOKENS])?;
    let seeds = Tensor::from_slice(&device, &vec![seed; rows], &[rows])?;
    let offsets = Tensor::zeros(&device, DType::I32, &[rows])?;
    let temperatures = Tensor::from_slice(&device, temperatures, &[rows])?;
    let top_k = Tensor::from_slice(&device, &vec![top_k; rows], &[rows])?;
    let top_p = Tensor::from_slice(&device, &vec![0.8f32; rows], &[rows])?;
    let mut out = Tensor::zeros(&device, DType::I32, &[rows])?;
    let op = Sample::new(logits.view(), seeds.view(), offsets.view(), out.view_mut())?
        .with_temperature(temperatures.view())?
        .with_top_k(top_k.view())?
        .with_top_p(top_p.view())?;
    sample(&device, op)?;
    out.to_vec()
}

#[test]
#[ignore = "needs a GPU"]
fn exact_a_draw_does_not_depend_on_its_row_and_a_wrong_setting_gives_none() -> Result<()> {
    let logits = Vec::from_iter((0..TOKENS).map(|id| (id * 7919 % 10_007) as f32 / 1000.0));
    for top_k in [0, 50, 5000] {
        for seed in 0..5 {
            let tokens = draws(&logits, &[1.0, 1.0, 1.0, 1.0, -1.0, f32::NAN], top_k, seed)?;
            let first = tokens[0];
            assert!(first >= 0);
            assert_eq!(tokens, [first, first, first, first, -1, -1]);
        }
    }
    Ok(())
}

/// The best tokens are neighbours, so their chunks overflow the shortlist.
#[test]
#[ignore = "needs a GPU"]
fn exact_top_k_holds_where_the_logits_rise_along_the_row() -> Result<()> {
    const TOP_K: i32 = 900;
    let logits = Vec::from_iter((0..TOKENS).map(|id| id as f32 * 1e-6));
    // They are all about as likely, so top-p keeps four fifths of them.
    let kept = TOKENS as i32 - TOP_K * 4 / 5 - 1..TOKENS as i32;
    let mut lowest = i32::MAX;
    for seed in 0..100 {
        let token = draws(&logits, &[1.0], TOP_K, seed)?[0];
        assert!(kept.contains(&token), "{token}");
        lowest = lowest.min(token);
    }
    assert!(lowest < kept.start + TOP_K / 5, "{lowest}");
    Ok(())
}
