//! The built-in kernels are right, and verification catches those that are not.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    Cost, DType, Device, Purpose, Shape, Tensor, bf16, ops::gemm::Mm, registry, shape,
};

use crate::support::{
    self,
    ops::{self, Checks, op},
};

#[test]
fn no_right_gemm_fails_in_100_seeds_and_the_tolerance_is_tight() {
    let mut checks = Checks::default();
    checks.run_seeds(&Device::cpu(), op("gemm.mm"), 0..100);
    // With 16-bit outputs, right kernels come within a tenth of failing.
    assert!(
        checks
            .finish()
            .into_iter()
            .all(|(dtype, used)| used > if dtype == DType::F32 { 0.05 } else { 0.9 })
    );
}

#[test]
fn the_other_ops_are_right_on_ragged_shapes_and_their_own() {
    for op in registry()
        .unwrap()
        .ops()
        .into_iter()
        .filter(|op| op.name() != "gemm.mm")
    {
        let mut checks = Checks::default();
        checks.run_seeds(&Device::cpu(), op, 0..18);
        let shapes = op.shapes(Purpose::Verify, DType::BF16, Device::cpu().info());
        shapes
            .iter()
            .for_each(|shape| checks.run(&Device::cpu(), op, DType::BF16, shape, 1, 4096));
        assert!(
            checks.finish()[&DType::BF16] > 0.2 || ops::has_exact_kernels(op),
            "the tolerance of {} is slack",
            op.name()
        );
    }
}

#[test]
fn the_smallest_and_the_threaded_gemms_are_right() {
    let mut checks = Checks::default();
    for &dtype in DType::FLOATS {
        for (m, n, k) in [(1, 1, 1), (17, 129, 257), (2, 1000, 1000), (260, 200, 300)] {
            checks.run(
                &Device::cpu(),
                op("gemm.mm"),
                dtype,
                &shape!(M = m, N = n, K = k),
                7,
                4096,
            );
        }
    }
    checks.finish();
}

#[test]
fn an_index_out_of_range_is_refused_by_name() {
    ops::check_indices_out_of_range(&Device::cpu());
}

#[test]
fn views_of_fused_and_repeated_tensors_are_right() {
    support::layouts::check_all(&Device::cpu());
}

#[test]
fn swiglu_and_a_residual_follow_the_bias() {
    support::epilogues::check_all(&Device::cpu()).unwrap();
}

#[test]
fn every_hard_input_can_judge_swiglu() {
    let sandbox = support::Sandbox::new();
    let shape = "M=5,N=70,K=144,swiglu=true,bias=true,residual=true";
    for op in ["gemm.mm", "gemm.mm_w4"] {
        let command = format!("plain-bench verify --device cpu --op {op} --shapes {shape}");
        sandbox.run(&command).expect(0);
    }
}

#[test]
fn swiglu_needs_halves_of_whole_rows_and_blocks() {
    let refusal = |dtype, shape| {
        let problem = support::ops::op("gemm.mm").problem(dtype, &shape);
        problem.unwrap_err().to_string()
    };
    let gated = |n: usize| shape!(M = 1, N = n, K = 128, swiglu = true);
    let odd = refusal(DType::BF16, gated(7));
    assert!(odd.contains("N must be a multiple of 2, not 7"), "{odd}");
    let cut = refusal(DType::F8E4M3, gated(384).with("block_scales", true));
    assert!(cut.contains("a multiple of 256, not 384"), "{cut}");
}

#[test]
fn four_bit_weights_mean_what_their_formats_say() {
    support::four_bits::check_all(&Device::cpu());
}

#[test]
fn foreign_values_stay_out_of_attention() {
    ops::check_foreign_values_stay_out(&Device::cpu());
}

#[test]
fn attention_that_misses_one_key_in_8192_is_caught() {
    let (device, op) = (Device::cpu(), op("attention.decode"));
    let problem = op.problem(
        DType::BF16,
        &shape!(
            batch = 1,
            seq_len = 8192,
            num_q_heads = 8,
            num_kv_heads = 2,
            head_dim = 64
        ),
    );
    let verdict = Workbench::new(&device, op, problem.unwrap(), 1)
        .unwrap()
        .check(|operands| {
            operands
                .get_mut("seq_lens")?
                .write_bytes(&8191i32.to_ne_bytes())?;
            registry()?.kernel("cpu_decode")?.run_on(&device, operands)
        });
    assert!(verdict.unwrap().mismatches > 0);
}

/// What a call records must make the same call again.
#[test]
fn every_op_describes_the_problem_that_it_was_made_from() {
    let sandbox = support::Sandbox::new();
    sandbox
        .run("@CAPTURE_SHAPES=1 operand-dump cpu dump")
        .expect(0);
    let (records, index) = (sandbox.json("shapes.json"), sandbox.json("dump/index.json"));
    assert_eq!(support::list(&records).len(), support::list(&index).len());
    for (record, case) in support::list(&records).iter().zip(support::list(&index)) {
        let mut shape = case["shape"].clone();
        for of_generated_inputs in ["ragged", "skewed"] {
            shape.as_object_mut().unwrap().remove(of_generated_inputs);
        }
        assert_eq!(record["shape_params"], shape);
    }
}

#[test]
fn costs_are_those_worked_by_hand() {
    let heads = |shape: Shape| {
        shape
            .with("num_q_heads", 4)
            .with("num_kv_heads", 2)
            .with("head_dim", 8)
    };
    for (name, shape, flops, bytes) in [
        (
            "attention.decode",
            heads(shape!(batch = 3, seq_len = 10)),
            4 * 3 * 4 * 10 * 8,
            (2 * 3 * 4 * 8 + 2 * 3 * 10 * 2 * 8) * 2,
        ),
        (
            "attention.decode",
            heads(shape!(batch = 2, seq_len = 10, window = 5, ragged = true)),
            4 * 5 * 32,
            (128 + 160) * 2,
        ),
        // Sequences of 3 and 1 tokens have 1 + 2 + 2 and 1 pairs.
        (
            "attention.mha_prefill",
            heads(shape!(
                batch_size = 2,
                total_q = 4,
                max_seqlen = 3,
                window = 2
            )),
            4 * 6 * 32,
            4 * 96 * 2 + 12,
        ),
        (
            "gemm.mm_w4",
            shape!(M = 2, N = 3, K = 130, zero_points = true),
            2 * 2 * 3 * 130,
            2 * 130 * 2 + 3 * 65 + 3 * 2 * (2 + 1) + 2 * 3 * 2,
        ),
        // Only the 3 experts that the token takes are read, with their biases.
        (
            "moe.apply",
            shape!(
                tokens = 1,
                hidden = 4,
                intermediate = 5,
                experts = 9,
                top_k = 3,
                bias = true
            ),
            3 * 6 * 4 * 5,
            3 * (3 * 4 * 5 + 10 + 4) * 2 + 2 * 4 * 2 + 3 * 8,
        ),
        (
            "norm.rmsnorm",
            shape!(M = 2, N = 5, residual = true),
            40,
            (4 * 10 + 5) * 2,
        ),
        (
            "quantization.fp8_with_scale",
            shape!(M = 2, K = 130, granularity = "token_group"),
            260,
            3 * 260 + 4 * 4,
        ),
    ] {
        let cost = op(name)
            .cost(&op(name).problem(DType::BF16, &shape).unwrap())
            .unwrap();
        assert_eq!(
            cost,
            Cost::new(flops.into(), bytes.into()),
            "{name} {shape}"
        );
    }
}

#[test]
fn fp32_with_inputs_rounded_to_tf32_is_caught() {
    let (device, op) = (Device::cpu(), registry().unwrap().op("gemm.mm").unwrap());
    let mut workbench = Workbench::new(
        &device,
        op,
        op.problem(DType::F32, &shape!(M = 16, N = 64, K = 4096))
            .unwrap(),
        1,
    )
    .unwrap();
    let verdict = workbench.check(|operands| {
        let rounded = |role| {
            let tensor = operands.get(role)?;
            let values: Vec<_> = tensor
                .to_f32()?
                .iter()
                .map(|value| f32::from_bits((value.to_bits() + 0x1000) & !0x1fff))
                .collect();
            Tensor::from_slice(&device, &values, tensor.dims())
        };
        let (a, b) = (rounded("a")?, rounded("b")?);
        registry()?.kernel("cpu_packed_mm")?.run(
            &device,
            Mm::new(a.view(), b.view(), operands.get_mut("out")?.view_mut())?,
        )
    });
    assert!(verdict.unwrap().mismatches > 100);
}

#[test]
fn one_element_two_steps_off_is_caught() {
    let (device, op) = (Device::cpu(), registry().unwrap().op("gemm.mm").unwrap());
    let mut workbench = Workbench::new(
        &device,
        op,
        op.problem(DType::BF16, &shape!(M = 4, N = 8, K = 256))
            .unwrap(),
        1,
    )
    .unwrap();
    for at in 0..32 {
        let verdict = workbench.check(|operands| {
            registry()?
                .kernel("cpu_dot_mm")?
                .run_on(&device, operands)?;
            let out = operands.get_mut("out")?.view_mut().into_slice::<bf16>()?;
            out[at] = bf16::from_bits(out[at].to_bits() + 2);
            Ok(())
        });
        assert_eq!(
            verdict
                .unwrap()
                .worst
                .iter()
                .map(|worst| &worst.coordinates)
                .collect::<Vec<_>>(),
            [&[at / 8, at % 8]]
        );
    }
}

#[test]
fn operands_that_do_not_fit_are_refused_by_name() {
    let tensor = |dtype, dims: &[usize]| Tensor::zeros(&Device::cpu(), dtype, dims).unwrap();
    let (a, fp8, mut out) = (
        tensor(DType::BF16, &[2, 4]),
        tensor(DType::F8E4M3, &[2, 4]),
        tensor(DType::BF16, &[2, 2]),
    );
    let refusal = |op: tokenspeed_kernel::Result<Mm<'_>>| op.unwrap_err().to_string();
    assert_eq!(
        refusal(Mm::new(
            a.view(),
            tensor(DType::BF16, &[2, 5]).view(),
            out.view_mut()
        )),
        "b must be bf16 [2, 4], not bf16 [2, 5]"
    );
    assert_eq!(
        refusal(Mm::new(
            tensor(DType::BF16, &[2, 0]).view(),
            a.view(),
            out.view_mut()
        )),
        "K must be a positive integer, not 0"
    );
    assert!(refusal(Mm::new(fp8.view(), fp8.view(), out.view_mut())).contains("need scales"));
    let (one, three) = (tensor(DType::F32, &[1]), tensor(DType::F32, &[3]));
    assert!(
        refusal(Mm::scaled(
            fp8.view(),
            one.view(),
            fp8.view(),
            three.view(),
            out.view_mut()
        ))
        .starts_with("b_scales must be fp32 [2]")
    );
    assert!(
        refusal(
            Mm::new(a.view(), a.view(), out.view_mut())
                .unwrap()
                .with_bias(one.view())
        )
        .starts_with("bias must be")
    );
}

#[test]
fn every_wrong_kernel_is_caught() {
    support::check_wrong_kernels_are_caught("cpu");
}

#[test]
fn a_crash_fails_only_its_own_case() {
    support::check_crashes_are_contained("cpu", "SIGSEGV");
}
