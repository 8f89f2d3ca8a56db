//! The options of attention: what verification catches, what they cost, and what is refused.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{Cost, DType, Device, Purpose, Shape, registry, shape};

use crate::support::{
    Sandbox,
    ops::{op, set_index},
    verdicts::results_of,
};

const EXTEND: &str = "attention.mha_extend_with_kvcache";
const MLA_DECODE: &str = "attention.mla_decode_with_kvcache";
const MLA_PREFILL: &str = "attention.mla_prefill";

#[test]
fn a_kernel_that_gets_an_option_wrong_is_caught() {
    let sizes = "batch=2,seq_len=300,num_q_heads=6,num_kv_heads=1,head_dim=32";
    for (kernel, options, regime) in [
        ("bug_drafts_see_each_other", "max_seqlen_q=3", None),
        ("bug_ignores_the_cap", "logit_cap=true", None),
        ("bug_cap_is_a_constant", "logit_cap=true", Some("usual_cap")),
        (
            "bug_tanh_overflows",
            "logit_cap=true",
            Some("shifted_scores"),
        ),
        ("bug_ignores_sinks", "sinks=true", None),
        ("bug_caps_sinks", "sinks=true,logit_cap=true", None),
        ("bug_lse_in_base_2", "lse=true", None),
        ("bug_lse_leaves_out_the_sink", "sinks=true,lse=true", None),
        (
            "bug_swaps_the_cache_scales",
            "fp8_cache=true,k_scale=true,v_scale=true",
            None,
        ),
        (
            "bug_maximum_leaves_out_the_sink",
            "sinks=true,lse=true",
            Some("far_sinks"),
        ),
    ] {
        let verify = |kernel: &str, regimes: &str| {
            let flags = format!("--device cpu --dtype bf16 --tolerance common --regimes {regimes}");
            let results = results_of(&format!(
                "verify {kernel} {flags} --shapes {sizes},{options}"
            ));
            results[0]["outcome"].clone()
        };
        assert_eq!(verify("plain_decode", "all"), "passed", "{options}");
        assert_eq!(
            verify(kernel, regime.unwrap_or("none")),
            "wrong",
            "{kernel}"
        );
        if regime.is_some() {
            assert_eq!(verify(kernel, "none"), "passed", "{kernel}");
        }
    }
}

#[test]
fn the_lse_of_one_dominant_score_is_judged_fairly() {
    let shape = "batch_size=1,total_q=130,num_q_heads=2,v_head_dim=1,lse=true";
    let flags = "--dtype fp16 --seed 923 --regimes spread_scores";
    let line = format!("plain-bench verify cpu_mla_prefill --shapes {shape} {flags}");
    Sandbox::new().run(&line).expect(0);
}

fn with_heads(shape: Shape) -> Shape {
    shape
        .with("num_q_heads", 4)
        .with("num_kv_heads", 2)
        .with("head_dim", 8)
}

#[test]
fn costs_are_those_worked_by_hand() {
    // Sequences of 3 and 1 queries, on 10 keys each.
    let extend = with_heads(shape!(
        batch_size = 2,
        total_q = 4,
        max_seqlen_q = 3,
        max_seqlen_k = 10
    ));
    let mla = shape!(batch_size = 1, q_len = 2, max_seqlen_k = 5, num_q_heads = 3);
    for (name, shape, flops, bytes) in [
        (
            EXTEND,
            extend.clone(),
            4 * 40 * 32,
            4 * 64 * 2 + 20 * 32 * 2,
        ),
        (
            EXTEND,
            extend.clone().with("is_causal", true).with("lse", true),
            4 * (8 + 9 + 10 + 10) * 32,
            4 * (64 * 2 + 4 * 4) + 20 * 32 * 2,
        ),
        (
            EXTEND,
            extend
                .with("is_causal", true)
                .with("window", 2)
                .with("fp8_cache", true),
            4 * 8 * 32,
            4 * 64 * 2 + (4 + 2) * 32,
        ),
        (
            "attention.decode",
            with_heads(shape!(batch = 3, seq_len = 10, max_seqlen_q = 2)),
            4 * 3 * (9 + 10) * 32,
            6 * 64 * 2 + 30 * 32 * 2,
        ),
        // A row of the cache is read once, as both key and value.
        (
            MLA_DECODE,
            mla,
            2 * (4 + 5) * 3 * (576 + 512),
            6 * (576 + 512) * 2 + 5 * 576 * 2,
        ),
        (
            MLA_PREFILL,
            shape!(batch_size = 1, total_q = 2, total_kv = 5, num_q_heads = 1),
            2 * (4 + 5) * (192 + 128),
            (2 + 5) * (192 + 128) * 2 + 2 * 2 * 4,
        ),
    ] {
        let problem = op(name).problem(DType::BF16, &shape).unwrap();
        let expected = Cost::new(flops.into(), bytes.into());
        assert_eq!(op(name).cost(&problem).unwrap(), expected, "{name} {shape}");
    }
}

#[test]
fn one_query_per_sequence_is_no_option() {
    let plain = with_heads(shape!(batch = 3, seq_len = 10));
    let problem = |shape: &Shape| op("attention.decode").problem(DType::BF16, shape).unwrap();
    assert_eq!(
        problem(&plain.clone().with("max_seqlen_q", 1)),
        problem(&plain)
    );
}

#[test]
fn sizes_that_contradict_each_other_are_refused_by_name() {
    let extend = with_heads(shape!(batch_size = 2, total_q = 8, max_seqlen_k = 10));
    let with = |key, value: usize| extend.clone().with(key, value);
    let decode = with_heads(shape!(batch = 3, seq_len = 10));
    for (name, shape, message) in [
        (EXTEND, with("max_seqlen_q", 3), "cannot have total_q=8"),
        (EXTEND, with("max_seqlen_k", 3), "must count the new tokens"),
        (
            EXTEND,
            with("seq_len", 11),
            "seq_len=11 is above max_seqlen_k=10",
        ),
        (
            EXTEND,
            with("seq_len", usize::MAX),
            "is above max_seqlen_k=10",
        ),
        (EXTEND, with("longest_len", 9), "need the mean length"),
        (
            EXTEND,
            extend.clone().with("v_scale", true),
            "v_scale needs an fp8_cache",
        ),
        (
            "attention.decode",
            decode.with("max_seqlen_q", usize::MAX / 2),
            "above the limit",
        ),
        (
            MLA_DECODE,
            shape!(batch_size = 1, q_len = 6, max_seqlen_k = 5, num_q_heads = 1),
            "must count the new tokens",
        ),
        (
            MLA_PREFILL,
            shape!(
                batch_size = 2,
                total_q = 2,
                total_kv = 9,
                max_seqlen_kv = 4,
                num_q_heads = 1
            ),
            "cannot have total_kv=9",
        ),
    ] {
        let error = op(name)
            .problem(DType::BF16, &shape)
            .unwrap_err()
            .to_string();
        assert!(error.contains(message), "{shape}: {error}");
    }
}

#[test]
fn an_index_beyond_a_tensor_or_a_stated_maximum_is_refused_by_name() {
    let extend = with_heads(shape!(batch_size = 2, total_q = 8, max_seqlen_k = 10));
    let decode = shape!(batch_size = 2, max_seqlen_k = 10, num_q_heads = 1);
    let prefill = shape!(batch_size = 2, total_q = 8, num_q_heads = 1);
    for (name, shape, role, value, message) in [
        (
            EXTEND,
            &extend,
            "cu_seqlens_q",
            9,
            "must rise from 0 to the 8 tokens",
        ),
        (
            EXTEND,
            &extend,
            "cu_seqlens_q",
            5,
            "5 tokens, but max_seqlen_q is 4",
        ),
        (
            EXTEND,
            &extend,
            "cache_seqlens",
            11,
            "is 11, but max_seqlen_k is 10",
        ),
        (
            EXTEND,
            &extend,
            "cache_seqlens",
            -1,
            "is -1, but page_table has room",
        ),
        (
            EXTEND,
            &extend,
            "page_table",
            2,
            "is 2, but there are 2 pages",
        ),
        (
            MLA_DECODE,
            &decode,
            "cache_seqlens",
            11,
            "max_seqlen_k is 10",
        ),
        (MLA_DECODE, &decode, "page_table", -1, "there are 2 pages"),
        (
            MLA_PREFILL,
            &prefill,
            "cu_seqlens_q",
            3,
            "max_seqlen_q is 4",
        ),
        (
            MLA_PREFILL,
            &prefill,
            "cu_seqlens_kv",
            5,
            "max_seqlen_kv is 4",
        ),
        (
            MLA_PREFILL,
            &prefill,
            "cu_seqlens_kv",
            -1,
            "must rise from 0",
        ),
    ] {
        let device = Device::cpu();
        let problem = op(name).problem(DType::BF16, shape).unwrap();
        let mut workbench = Workbench::new(&device, op(name), problem, 1).unwrap();
        set_index(workbench.operands(), role, 1, value);
        let kernel = registry().unwrap().kernels_of(op(name)).next().unwrap();
        let outcome = kernel.run_on(&device, workbench.operands());
        let error = outcome.unwrap_err().to_string();
        assert!(
            error.starts_with(role) && error.contains(message),
            "{error}"
        );
    }
}

#[test]
fn the_shapes_for_large_offsets_grow_by_whole_copies() {
    let device = Device::cpu();
    for name in [
        EXTEND,
        MLA_DECODE,
        MLA_PREFILL,
        "attention.attn_merge_state",
        "attention.decode",
    ] {
        let op = op(name);
        let shape = &op.shapes(Purpose::Large, DType::BF16, device.info())[0];
        let small = op.problem(DType::BF16, shape).unwrap();
        let repeated =
            tokenspeed_kernel::__private::Repeated::of(op, &small, &op.repetitions()[0], 5);
        assert!(
            repeated
                .unwrap()
                .operands
                .iter()
                .all(|operand| operand.axis.is_some()),
            "{name}"
        );
    }
}
