//! Attention on batches that give each block many tiles or segments, and with wrong indices.

use tokenspeed_kernel::{DType, Shape, shape};

use crate::{
    gpu,
    support::ops::{Checks, op, run_spoilt, set_index},
};

const DECODE: &str = "attention.decode";
const PREFILL: &str = "attention.mha_prefill";
const EXTEND: &str = "attention.mha_extend_with_kvcache";
const MLA_DECODE: &str = "attention.mla_decode_with_kvcache";
const MLA_PREFILL: &str = "attention.mla_prefill";

fn with_heads(shape: Shape, [q, kv, dim]: [usize; 3]) -> Shape {
    shape
        .with("num_q_heads", q)
        .with("num_kv_heads", kv)
        .with("head_dim", dim)
}

fn check_in_regimes(name: &str, shapes: &[Shape]) {
    let device = gpu();
    let mut checks = Checks::default();
    for shape in shapes {
        checks.run(&device, op(name), DType::F16, shape, 1, 0);
        let problem = op(name).problem(DType::BF16, shape).unwrap();
        let regimes = checks.run_in_regimes(&device, op(name), &problem, 1);
        assert!(!regimes.is_empty(), "{shape}");
    }
    checks.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn exact_prefill_is_right_with_more_tiles_than_blocks() {
    let uneven = shape!(
        batch_size = 70,
        total_q = 1500,
        max_seqlen = 700,
        lse = true
    );
    let shapes = [
        with_heads(uneven.clone(), [12, 2, 64]).with("sinks", true),
        with_heads(uneven.clone(), [10, 2, 128]).with("window", 200),
        with_heads(uneven, [4, 4, 256]),
        with_heads(
            shape!(batch_size = 1200, total_q = 2000, max_seqlen = 90),
            [3, 3, 64],
        ),
    ];
    check_in_regimes(PREFILL, &shapes);
    let mla = shape!(
        batch_size = 3,
        total_q = 500,
        total_kv = 1300,
        num_q_heads = 32
    );
    check_in_regimes(MLA_PREFILL, &[mla]);
}

#[test]
#[ignore = "needs a GPU"]
fn exact_extend_is_right_with_many_tiles_or_many_splits() {
    let paged = shape!(is_causal = true, page_size = 16, lse = true, sinks = true);
    let of = |batch: usize, tokens: usize, queries: usize, keys: usize| {
        let shape = paged.clone().with("batch_size", batch);
        shape
            .with("total_q", tokens)
            .with("max_seqlen_q", queries)
            .with("max_seqlen_k", keys)
    };
    let shapes = [
        with_heads(of(70, 400, 300, 500), [16, 4, 64]).with("ragged", true),
        with_heads(of(3, 70, 50, 5000), [6, 2, 128]).with("window", 3000),
        with_heads(of(1, 9, 9, 9000), [4, 1, 256]),
    ];
    check_in_regimes(EXTEND, &shapes);
}

#[test]
#[ignore = "needs a GPU"]
fn exact_decode_is_right_with_many_segments_or_many_splits() {
    let speculative = shape!(max_seqlen_q = 4, page_size = 16, lse = true, sinks = true);
    let uneven = speculative
        .clone()
        .with("batch", 150)
        .with("seq_len", 90)
        .with("longest_len", 3000);
    let long = speculative.with("batch", 1).with("seq_len", 20000);
    // More runs of 32 sequences than a warp has lanes.
    let many = shape!(batch = 1100, seq_len = 40, page_size = 8, ragged = true);
    let shapes = [
        with_heads(uneven, [16, 2, 64]),
        with_heads(many, [2, 1, 64]),
        with_heads(long.clone(), [8, 1, 128]),
        with_heads(long, [3, 1, 256]).with("fp8_cache", true),
    ];
    check_in_regimes(DECODE, &shapes);

    let mla_shapes = [
        shape!(batch_size = 150, max_seqlen_k = 100, num_q_heads = 16).with("ragged", true),
        shape!(
            batch_size = 2,
            max_seqlen_k = 5000,
            num_q_heads = 40,
            q_len = 2
        )
        .with("lse", true),
    ];
    check_in_regimes(MLA_DECODE, &mla_shapes);
}

#[test]
#[ignore = "needs a GPU"]
fn exact_a_wrong_page_or_length_makes_only_its_own_sequence_nan() {
    let speculative = shape!(batch = 2, seq_len = 200, max_seqlen_q = 4, page_size = 16);
    let two = shape!(batch_size = 2, max_seqlen_k = 200, page_size = 16);
    let cases = [
        (DECODE, with_heads(speculative, [8, 1, 64]), "seq_lens"),
        (
            EXTEND,
            with_heads(two.clone().with("total_q", 60), [2, 1, 128]),
            "cache_seqlens",
        ),
        (MLA_DECODE, two.with("num_q_heads", 16), "cache_seqlens"),
    ];
    for (name, shape, lengths) in cases {
        // Both are the second sequence's.
        for (role, at) in [("page_table", 20), (lengths, 1)] {
            for value in [1 << 20, -2, i32::MAX.into()] {
                run_spoilt(
                    &gpu(),
                    name,
                    &shape,
                    "out",
                    |operands| set_index(operands, role, at, value),
                    |outcome, right, actual| {
                        outcome.unwrap();
                        let (first, second) = actual.split_at(actual.len() / 2);
                        // The splits move with the other's length, and so may the last bits.
                        let is_near =
                            |(a, b): (&f32, &f32)| (a - b).abs() <= 0.02 * b.abs().max(1.0);
                        assert!(first.iter().zip(right).all(is_near), "{name} {role}");
                        assert!(second.iter().all(|it| it.is_nan()), "{name} {role}");
                    },
                );
            }
        }
    }
}
