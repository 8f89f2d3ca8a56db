//! PyTorch's operators as our ops.

use serde_json::{Value, json};

use super::{Kineto, line, replay, replayed, summary};

/// The shape that `summary` gives this operator, after its op.
fn op_of(name: &str, inputs: Value) -> String {
    let mut trace = Kineto::default();
    trace.simple(name, inputs);
    let [(kernel, shape, 1, 5.0)] = &summary(trace.text())[..] else {
        panic!("{name} is not one call");
    };
    format!("{} {shape}", kernel.trim_end_matches("[k]"))
}

#[test]
fn products_keep_their_layouts() {
    let a = json!([[8, 32], [32, 1]]);
    let weight = json!([[32, 16], [1, 32]]);
    let bias = json!([[16], [1]]);
    for (name, inputs, options) in [
        ("aten::mm", json!([a, weight]), ""),
        (
            "aten::mm",
            json!([a, [[32, 16], [16, 1]]]),
            ", b_transposed=true",
        ),
        (
            "aten::mm",
            json!([[[8, 32], [96, 1]], weight]),
            ", strided=true",
        ),
        (
            "aten::mm",
            json!([a, [[32, 16], [48, 1]]]),
            ", b_transposed=true, strided=true",
        ),
        (
            "aten::addmm",
            json!([bias, a, weight, "1", "1"]),
            ", bias=true",
        ),
        (
            "aten::addmm",
            json!([bias, a, weight, "0", "0.5"]),
            ", alpha=true",
        ),
        (
            "aten::linear",
            json!([[[2, 4, 32], [128, 32, 1]], [[16, 32], [32, 1]], bias]),
            ", bias=true",
        ),
    ] {
        assert_eq!(
            op_of(name, inputs),
            format!("gemm.mm bf16: K=32, M=8, N=16{options}")
        );
    }
    assert_eq!(
        op_of("aten::mv", json!([a, [[32], [1]]])),
        "gemm.mm bf16: K=32, M=1, N=8"
    );
    assert_eq!(
        op_of(
            "aten::bmm",
            json!([[[3, 8, 32], [256, 32, 1]], [[3, 32, 16], [512, 1, 32]]])
        ),
        "gemm.bmm bf16: B=3, K=32, M=8, N=16"
    );
}

#[test]
fn fp8_products_keep_their_scales() {
    let a = json!([[8, 256], [256, 1], "c10::Float8_e4m3fn"]);
    let b = json!([[256, 384], [1, 256], "c10::Float8_e4m3fn"]);
    for (a_scales, b_scales, option) in [
        (json!([]), json!([]), "scales=tensor"),
        (json!([8, 1]), json!([1, 384]), "scales=channel"),
        (json!([1]), json!([1, 384]), "scales=b_channel"),
        (json!([8, 2]), json!([2, 3]), "block_scales=true"),
    ] {
        let inputs = json!([a, b, [a_scales, [], "float"], [b_scales, [], "float"], null]);
        assert_eq!(
            op_of("aten::_scaled_mm", inputs),
            format!("gemm.mm fp8: K=256, M=8, N=384, {option}")
        );
    }
}

#[test]
fn the_operators_of_vllm_and_sglang_are_our_ops() {
    let out = json!([[8, 384], [384, 1]]);
    let a = json!([[8, 256], [256, 1], "c10::Float8_e4m3fn"]);
    let b = json!([[256, 384], [1, 256], "c10::Float8_e4m3fn"]);
    let scales = |dims: Value| json!([dims, [], "float"]);
    let by_row = scales(json!([8, 1]));
    let by_column = scales(json!([384, 1]));
    let vector = json!([[384], [1]]);
    let gate_and_up = json!([[8, 768], [768, 1]]);
    let product = "gemm.mm fp8: K=256, M=8, N=384";
    let norm = "norm.rmsnorm bf16: M=8, N=384";
    let activation = "activation.silu_and_mul bf16: M=8, N=384";
    for (name, inputs, op) in [
        (
            "_C::cutlass_scaled_mm",
            json!([out, a, b, by_row, by_column, vector]),
            format!("{product}, bias=true, scales=channel"),
        ),
        (
            "sgl_kernel::fp8_scaled_mm",
            json!([a, b, by_row, by_column, "15", vector]),
            format!("{product}, bias=true, scales=channel"),
        ),
        (
            "sgl_kernel::fp8_blockwise_scaled_mm",
            json!([a, b, scales(json!([8, 2])), scales(json!([2, 3])), "15"]),
            format!("{product}, block_scales=true"),
        ),
        (
            "sgl_kernel::rmsnorm",
            json!([out, out, vector]),
            norm.into(),
        ),
        (
            "sgl_kernel::fused_add_rmsnorm",
            json!([out, out, vector]),
            format!("{norm}, residual=true"),
        ),
        (
            "_C::silu_and_mul",
            json!([out, gate_and_up]),
            activation.into(),
        ),
        (
            "sgl_kernel::silu_and_mul",
            json!([out, gate_and_up]),
            activation.into(),
        ),
    ] {
        assert_eq!(op_of(name, inputs), op, "{name}");
    }
}

#[test]
fn a_broadcast_operand_is_not_taken_for_a_strided_one() {
    let a = json!([[3, 8, 32], [256, 32, 1]]);
    let mut trace = Kineto::default();
    let given = json!([a, [[1, 32, 16], [512, 1, 32]]]);
    trace.operator("aten::matmul", "c10::BFloat16", given, |trace| {
        trace.simple("aten::bmm", json!([a, [[3, 32, 16], [0, 1, 32]]]));
    });
    let run = replay(trace.text()).expect(0).says("a broadcast operand");
    assert_eq!(replayed(&run), ["gemm.bmm bf16 {B:3,K:32,M:8,N:16} x1"]);
}

#[test]
fn a_product_in_another_format_is_listed_and_not_replayed() {
    let a = json!([[8, 32], [32, 1]]);
    let mut trace = Kineto::default();
    let claimed = json!([a, [[16, 32], [32, 1]]]);
    trace.operator("aten::linear", "c10::BFloat16", claimed, |trace| {
        let packed = json!([[2, 1, 32, 1], [32, 32, 1, 1], "int"]);
        trace.simple("aten::_weight_int4pack_mm", json!([a, packed]));
    });
    let doubles = json!([a, [[32, 16], [1, 32]]]);
    trace.operator("aten::mm", "double", doubles, |trace| trace.launch("k", 5));
    let run = replay(trace.text()).expect(0);
    let run = run.says("a format that gemm.mm lacks");
    let run = run.says("its dtype is none of ours");
    assert_eq!(replayed(&run), [""; 0]);
}

fn attention(queries: u64, keys: u64, is_causal: &str) -> Value {
    let heads = |heads: u64, tokens: u64| {
        json!([
            [2, heads, tokens, 64],
            [tokens * heads * 64, 64, heads * 64, 1]
        ])
    };
    json!([
        heads(4, queries),
        heads(2, keys),
        heads(2, keys),
        null,
        "0.",
        is_causal,
        "0.125"
    ])
}

#[test]
fn attention_is_a_prefill_a_decode_or_neither() {
    const SDPA: &str = "aten::scaled_dot_product_attention";
    let mut trace = Kineto::default();
    trace.simple(SDPA, attention(9, 9, "True"));
    trace.simple(SDPA, attention(1, 10, "False"));
    trace.simple(SDPA, attention(9, 9, "False"));
    trace.simple(SDPA, attention(4, 9, "True"));
    let run = replay(trace.text()).expect(0).says("it is not causal");
    let run = run.says("another number of keys").says("on a paged cache");
    assert_eq!(
        replayed(&run),
        [
            "attention.decode bf16 {batch:2,head_dim:64,num_kv_heads:2,num_q_heads:4,page_size:64,seq_len:10} x1",
            "attention.mha_prefill bf16 {batch_size:2,head_dim:64,max_seqlen:9,num_kv_heads:2,num_q_heads:4,total_q:18} x1",
        ]
    );

    let packed = json!([[20, 4, 64], [256, 64, 1]]);
    let offsets = json!([[4], [1], "int"]);
    let inputs = json!([
        packed, packed, packed, offsets, offsets, "9", "9", "0.", "0.5", "True", "3"
    ]);
    let mut trace = Kineto::default();
    trace.simple("flash_attn::_flash_attn_varlen_forward", inputs);
    assert_eq!(
        replayed(&replay(trace.text()).expect(0).says("spread evenly")),
        [
            "attention.mha_prefill bf16 {batch_size:3,head_dim:64,max_seqlen:9,num_kv_heads:4,num_q_heads:4,scale:true,total_q:20,window:4} x1"
        ]
    );
}

#[test]
fn norms_are_found_whole_or_in_their_steps() {
    let x = json!([[2, 3, 64], [192, 64, 1]]);
    let weight = json!([[64], [1]]);
    let norm = "norm.rmsnorm bf16: M=6, N=64";
    assert_eq!(
        op_of("aten::rms_norm", json!([x, "[64]", weight, "1e-6"])),
        norm
    );
    assert_eq!(op_of("_C::rms_norm", json!([x, x, weight])), norm);
    assert_eq!(
        op_of("_C::fused_add_rms_norm", json!([x, x, weight])),
        format!("{norm}, residual=true")
    );

    let mut trace = Kineto::default();
    for last_factor in [&weight, &x] {
        trace.operator("aten::to", "c10::BFloat16", json!([x]), |trace| {
            trace.launch("cast", 1)
        });
        for step in [
            "aten::pow",
            "aten::mean",
            "aten::add",
            "aten::rsqrt",
            "aten::mul",
            "aten::to",
        ] {
            trace.operator(step, "float", json!([x]), |trace| trace.launch(step, 1));
        }
        trace.operator(
            "aten::mul",
            "c10::BFloat16",
            json!([last_factor, x]),
            |trace| trace.launch("scale", 1),
        );
    }
    // The second has no weight, so it is something else.
    let lines = summary(trace.text());
    assert_eq!(
        lines[0],
        line("norm.rmsnorm[unfused]", "bf16: M=6, N=64", 1, 8.0)
    );
    assert_eq!(lines.len(), 9);
}

#[test]
fn an_operator_is_one_call_in_the_dtype_that_ran() {
    let inputs = json!([[[8, 32], [32, 1]], [[32, 16], [1, 32]]]);
    let mut trace = Kineto::default();
    trace.operator("aten::matmul", "float", inputs.clone(), |trace| {
        trace.operator("aten::mm", "float", inputs.clone(), |trace| {
            trace.operator("aten::copy_", "float", json!([inputs[0]]), |trace| {
                trace.launch("cast", 1)
            });
            trace.operator("aten::mm", "c10::Half", inputs.clone(), |trace| {
                trace.launch("split_k", 10);
                trace.launch("reduce", 2);
            });
        });
    });
    // While a graph is captured, nothing runs.
    trace.operator("aten::mm", "c10::Half", inputs.clone(), |_| {});
    assert_eq!(
        summary(trace.text()),
        [
            line("gemm.mm[split_k]", "fp16: K=32, M=8, N=16", 1, 12.0),
            line("cast", "aten::copy_ [8,32]", 1, 1.0),
        ]
    );
}

#[test]
fn without_strides_a_linear_layer_still_tells_its_layout() {
    let args = |dims| json!({"Input Dims": dims, "Input type": ["float", "float"]});
    let product = |trace: &mut Kineto| {
        trace.host(
            "cpu_op",
            "aten::mm",
            args(json!([[8, 32], [32, 16]])),
            |trace| trace.launch("k", 5),
        );
    };
    let mut trace = Kineto::default();
    trace.host(
        "cpu_op",
        "aten::linear",
        args(json!([[8, 32], [16, 32]])),
        product,
    );
    product(&mut trace);
    assert_eq!(
        replayed(
            &replay(trace.text())
                .expect(0)
                .says("the trace has no strides")
        ),
        [
            "gemm.mm fp32 {K:32,M:8,N:16,b_transposed:true} x1",
            "gemm.mm fp32 {K:32,M:8,N:16} x1"
        ]
    );
}
