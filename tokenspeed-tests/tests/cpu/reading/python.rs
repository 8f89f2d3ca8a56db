//! The captures of Python tokenspeed.

use serde_json::{Value, json};

use super::{replay, replayed};
use crate::support::Finished;

fn replay_one(op: &str, kernel: &str, dtype: &str, shape: Value) -> Finished {
    let (family, mode) = op.split_once('.').unwrap();
    let record = json!({"family": family, "mode": mode, "kernel_name": kernel, "dtype": dtype, "shape_params": shape, "timestamp_ns": 1});
    replay(json!([record]).to_string()).expect(0)
}

#[test]
fn a_products_format_follows_from_its_kernel() {
    const FP8: &str = "torch.float8_e4m3fn";
    let product = |kernel, dtype| {
        replay_one(
            "gemm.mm",
            kernel,
            dtype,
            json!({"M": 2, "N": 128, "K": 256}),
        )
    };
    let by_block = ["gemm.mm fp8 {K:256,M:2,N:128,block_scales:true} x1"];
    let by_tensor = ["gemm.mm fp8 {K:256,M:2,N:128} x1"];
    assert_eq!(
        replayed(&product("deep_gemm_mm_fp8_blockscale", FP8).says("blocks of 128")),
        by_block
    );
    assert_eq!(
        replayed(
            &product("triton_mm_fp8_blockscale", "torch.bfloat16").says("quantizes its input")
        ),
        by_block
    );
    assert_eq!(
        replayed(&product("triton_mm_fp8_scaled", FP8).says("one for each tensor")),
        by_tensor
    );
    assert!(
        replayed(&product("flashinfer_cute_dsl_mm_nvfp4_a16", "torch.bfloat16").says("4-bit"))
            .is_empty()
    );
    let ours = product("cpu_packed_mm", FP8);
    assert_eq!(replayed(&ours), by_tensor);
    assert!(!ours.err.contains("scales"), "{}", ours.err);
}

#[test]
fn amds_fp8_is_replayed_as_ours_and_a_quantized_batch_is_not() {
    let sizes = json!({"M": 2, "N": 128, "K": 256});
    let run = replay_one(
        "gemm.mm",
        "triton_mm_fp8_blockscale",
        "torch.float8_e4m3fnuz",
        sizes,
    );
    assert_eq!(
        replayed(&run.says("float8_e4m3fnuz is replayed as fp8")),
        ["gemm.mm fp8 {K:256,M:2,N:128,block_scales:true} x1"]
    );
    let sizes = json!({"B": 2, "M": 2, "N": 128, "K": 256});
    let run = replay_one(
        "gemm.bmm",
        "triton_bmm_fp8_blockscale",
        "torch.bfloat16",
        sizes,
    );
    assert_eq!(replayed(&run.says("takes quantized weights")), [""; 0]);
}

#[test]
fn a_rope_with_fused_kv_writes_the_cache() {
    let rope = |has_fused_kv: bool, has_fused_mla_kv: bool| {
        let shape = json!({
            "num_tokens": 3, "num_q_heads": 4, "num_kv_heads": 2, "head_size": 64, "rotary_dim": 64,
            "has_fused_kv": has_fused_kv, "has_fused_mla_kv": has_fused_mla_kv, "has_q_out": true, "has_k_out": false,
        });
        replay_one(
            "embedding.rope",
            "triton_embedding_rope",
            "torch.bfloat16",
            shape,
        )
    };
    let sizes = "head_size:64,num_kv_heads:2,num_q_heads:4,num_tokens:3,rotary_dim:64";
    assert_eq!(
        replayed(&rope(true, false).says("replayed in place").says("is_neox")),
        [format!(
            "embedding.rope bf16 {{cache_write:true,{sizes}}} x1"
        )]
    );
    assert_eq!(
        replayed(&rope(false, false)),
        [format!("embedding.rope bf16 {{{sizes}}} x1")]
    );
    assert!(replayed(&rope(false, true).says("MLA cache")).is_empty());
}

#[test]
fn a_quantization_has_its_sizes_in_shape() {
    let quantization = |granularity: &str, group_size: Value| {
        let shape = json!({"shape": [2, 3, 256], "granularity": granularity, "group_size": group_size, "scale_encoding": "ue8m0"});
        replay_one(
            "quantization.fp8_with_scale",
            "triton",
            "torch.bfloat16",
            shape,
        )
    };
    for (granularity, group_size, option) in [
        ("token", json!(null), ""),
        ("tensor", json!(null), ",granularity:tensor"),
        ("token_group_128", json!(128), ",granularity:token_group"),
    ] {
        assert_eq!(
            replayed(&quantization(granularity, group_size).says("fp32 scales")),
            [format!(
                "quantization.fp8_with_scale bf16 {{K:256,M:6{option}}} x1"
            )]
        );
    }
    assert!(
        replayed(&quantization("token_group_32", json!(32)).says("must be 128, not 32")).is_empty()
    );
}

#[test]
fn an_op_without_a_kernel_names_the_way_to_link_one() {
    replay_one("moe.topk", "k", "torch.bfloat16", json!({"tokens": 1}))
        .says("moe.topk; `cargo xtask bench --with PATH`");
}
