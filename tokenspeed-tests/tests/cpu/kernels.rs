//! The built-in kernels are right, and verification catches those that are not.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{DType, Device, Tensor, bf16, ops::gemm::Mm, registry, shape};

use crate::support::{self, check_gemms, ragged_shape};

#[test]
fn no_right_kernel_fails_in_100_seeds_and_the_tolerance_is_tight() {
    let mut most_used = [0f64; 4];
    for seed in 0..100 {
        let dtype = DType::FLOATS[seed / 2 % 4];
        for (_, used) in check_gemms(&Device::cpu(), dtype, &ragged_shape(seed as u64, dtype), seed as u64, 4096) {
            most_used[seed / 2 % 4] = used.max(most_used[seed / 2 % 4]);
        }
    }
    // With 16-bit outputs, right kernels come within a tenth of failing.
    assert!(most_used[0] > 0.05 && most_used[1..].iter().all(|&used| used > 0.9), "{most_used:?}");
}

#[test]
fn the_smallest_and_the_threaded_shapes_are_right() {
    for &dtype in DType::FLOATS {
        for (m, n, k) in [(1, 1, 1), (17, 129, 257), (2, 1000, 1000), (260, 200, 300)] {
            check_gemms(&Device::cpu(), dtype, &shape!(M = m, N = n, K = k), 7, 4096);
        }
    }
}

#[test]
fn fp32_with_inputs_rounded_to_tf32_is_caught() {
    let (device, op) = (Device::cpu(), registry().unwrap().op("gemm.mm").unwrap());
    let mut workbench =
        Workbench::new(&device, op, op.problem(DType::F32, &shape!(M = 16, N = 64, K = 4096)).unwrap(), 1).unwrap();
    let verdict = workbench.check(|operands| {
        let rounded = |role| {
            let tensor = operands.get(role)?;
            let values: Vec<_> =
                tensor.to_f32()?.iter().map(|value| f32::from_bits((value.to_bits() + 0x1000) & !0x1fff)).collect();
            Tensor::from_slice(&device, &values, tensor.dims())
        };
        let (a, b) = (rounded("a")?, rounded("b")?);
        registry()?
            .kernel("cpu_packed_mm")?
            .run(&device, Mm::new(a.view(), b.view(), operands.get_mut("out")?.view_mut())?)
    });
    assert!(verdict.unwrap().mismatches > 100);
}

#[test]
fn one_element_two_steps_off_is_caught() {
    let (device, op) = (Device::cpu(), registry().unwrap().op("gemm.mm").unwrap());
    let mut workbench =
        Workbench::new(&device, op, op.problem(DType::BF16, &shape!(M = 4, N = 8, K = 256)).unwrap(), 1).unwrap();
    for at in 0..32 {
        let verdict = workbench.check(|operands| {
            registry()?.kernel("cpu_dot_mm")?.run_on(&device, operands)?;
            let out = operands.get_mut("out")?.view_mut().into_slice::<bf16>()?;
            out[at] = bf16::from_bits(out[at].to_bits() + 2);
            Ok(())
        });
        assert_eq!(
            verdict.unwrap().worst.iter().map(|worst| &worst.coordinates).collect::<Vec<_>>(),
            [&[at / 8, at % 8]]
        );
    }
}

#[test]
fn operands_that_do_not_fit_are_refused_by_name() {
    let tensor = |dtype, dims: &[usize]| Tensor::zeros(&Device::cpu(), dtype, dims).unwrap();
    let (a, fp8, mut out) =
        (tensor(DType::BF16, &[2, 4]), tensor(DType::F8E4M3, &[2, 4]), tensor(DType::BF16, &[2, 2]));
    let refusal = |op: tokenspeed_kernel::Result<Mm<'_>>| op.unwrap_err().to_string();
    assert_eq!(
        refusal(Mm::new(a.view(), tensor(DType::BF16, &[2, 5]).view(), out.view_mut())),
        "b must be bf16 [2, 4], not bf16 [2, 5]"
    );
    assert_eq!(
        refusal(Mm::new(tensor(DType::BF16, &[0, 4]).view(), a.view(), out.view_mut())),
        "M must be a positive integer, not 0"
    );
    assert!(refusal(Mm::new(fp8.view(), fp8.view(), out.view_mut())).contains("need scales"));
    let (one, three) = (tensor(DType::F32, &[1]), tensor(DType::F32, &[3]));
    assert!(
        refusal(Mm::scaled(fp8.view(), one.view(), fp8.view(), three.view(), out.view_mut()))
            .starts_with("b_scales must be fp32 [2]")
    );
    assert!(
        refusal(Mm::new(a.view(), a.view(), out.view_mut()).unwrap().with_bias(one.view())).starts_with("bias must be")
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
