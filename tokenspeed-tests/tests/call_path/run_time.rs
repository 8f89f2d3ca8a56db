//! Kernels that are closures, and configurations.

use std::sync::{Arc, Mutex};

use tokenspeed_kernel::{
    Args, DType, Device, Error, Kernel, OpTable, Problem, Result, View, ViewMut, kernel,
    ops::{
        activation::{SiluAndMul, silu_and_mul},
        norm::{RmsNorm, rmsnorm},
    },
    registry,
    selection::{Tuned, TuningTable, set_tuning},
    shape, shape_capture,
};

use crate::verdict;

/// `out` after a call of `silu_and_mul` by selection, on one row of `n` outputs.
fn activate(n: usize) -> Result<Vec<f32>> {
    let x = vec![0f32; 2 * n];
    let mut out = vec![f32::NAN; n];
    let op = SiluAndMul::new(
        View::from_slice(&x, &[1, 2 * n])?,
        ViewMut::from_slice(&mut out, &[1, n])?,
    )?;
    silu_and_mul(&Device::cpu(), op)?;
    Ok(out)
}

fn fill_out(args: &mut Args<'_>, value: f32) -> Result<()> {
    args.output("out")?.into_slice()?.fill(value);
    Ok(())
}

#[test]
fn a_closure_is_selected_and_captured_as_soon_as_it_is_registered() -> Result<()> {
    let before = registry()?;
    assert_eq!(activate(3)?, [0.0; 3]);
    let marker = 7.0;
    Kernel::builder(OpTable::of::<SiluAndMul>(), "marks")
        .priority(19)
        .constraint("N == 3", |shape| shape.size("N").is_ok_and(|n| n == 3))
        .register(move |_, mut args| fill_out(&mut args, marker))?;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shapes.json");
    let capture = shape_capture(&path);
    assert_eq!(activate(3)?, [7.0; 3]);
    assert_eq!(activate(4)?, [0.0; 4]);
    drop(capture);
    let records: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let own = records
        .iter()
        .find(|record| record["kernel_name"] == "marks");
    assert_eq!(
        own.unwrap()["shape_params"],
        serde_json::json!({"M": 1, "N": 3})
    );
    assert!(before.kernel("marks").is_err() && registry()?.kernel("marks").is_ok());
    Ok(())
}

#[test]
fn a_tuning_table_finds_a_kernel_that_is_registered_after_it() -> Result<()> {
    let op = OpTable::of::<SiluAndMul>();
    let problem = Problem::new(DType::F32, shape!(M = 1, N = 5));
    let mut entry = Tuned::new(
        Device::cpu().info(),
        &op,
        &problem,
        registry()?.kernel("cpu_silu_and_mul")?,
        None,
    );
    entry.kernel = "late".into();
    entry.config = Some("VALUE=2,NEGATED=true".into());
    let mut table = TuningTable::default();
    table.extend([entry]);
    set_tuning(Some(&table));
    assert_eq!(activate(5)?, [0.0; 5]);

    let builder = Kernel::builder(op, "late")
        .priority(0)
        .grid("VALUE", [1, 2])
        .grid("NEGATED", [false, true]);
    let late = builder.register(|device, mut args| {
        let value: f32 = device.config_value("VALUE")?.unwrap_or(0.0);
        let is_negated = device.config_value("NEGATED")?.unwrap_or(false);
        fill_out(&mut args, if is_negated { -value } else { value })
    })?;
    assert_eq!(late.configs().len(), 4);
    assert_eq!(activate(5)?, [-2.0; 5]);
    Ok(())
}

#[test]
fn a_closure_is_verified_with_the_generated_scalars() -> Result<()> {
    let builder = |name| {
        Kernel::builder(OpTable::of::<RmsNorm>(), name)
            .priority(0)
            .supports(&["residual"])
    };
    let built_in = registry()?.kernel("cpu_rmsnorm")?;
    let right = builder("passes_on")
        .register(|device, args| built_in.run(device, args.into_op::<RmsNorm>()?))?;
    let wrong = builder("ignores_eps")
        .register(|device, args| built_in.run_args(device, args.with_scalar("eps", 0.0)))?;
    let shape = shape!(M = 3, N = 50, residual = true);
    assert!(verdict(right, DType::BF16, &shape).passed());
    assert!(!verdict(wrong, DType::BF16, &shape).passed());
    Ok(())
}

#[test]
fn a_builder_refuses_what_the_attribute_would() {
    let builder = |name| Kernel::builder(OpTable::of::<RmsNorm>(), name);
    for (builder, cause) in [
        (
            builder("cpu_rmsnorm"),
            "two kernels are named \"cpu_rmsnorm\"",
        ),
        (builder("two words"), "has a space"),
        (builder("a").priority(20), "a priority goes from 0 to 19"),
        (
            builder("a").supports(&["bias"]),
            "\"bias\" is not an option of norm.rmsnorm",
        ),
        (
            builder("a").dtypes_of("b", &[DType::F32]),
            "\"b\" is not an operand of norm.rmsnorm",
        ),
        (builder("a").on_cpu().min_arch(80), "for the CPU"),
        (builder("a").grid("TILE", [0; 0]), "has no values"),
        (builder("a").grid("TILE", [1, 1]), "given twice"),
    ] {
        let error = builder.register(|_, _| Ok(())).unwrap_err();
        assert!(
            matches!(&error, Error::Invalid(why) if why.contains(cause)),
            "{error}"
        );
    }
    assert!(registry().unwrap().kernel("a").is_err());
}

/// Normalises into scratch and activates that, so `out` is `silu(norm(gate)) · norm(up)`.
#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    priority = 0,
    constraints(N == 1),
    configs(BLOCK_M = [64, 128], LAYOUT = ["rows"]),
)]
fn calls_other_ops(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    let block_m: f32 = device.config_value("BLOCK_M")?.unwrap_or(0.0);
    let weight = [1.0, block_m];
    let mut normed = device.scratch_tensor(DType::F32, op.x().dims())?;
    rmsnorm(
        device,
        RmsNorm::new(
            op.x().clone(),
            View::from_slice(&weight, &[2])?,
            normed.view_mut(),
            0.0,
        )?,
    )?;
    let inner = SiluAndMul::new(normed.view(), op.into_out())?;
    registry()?.kernel("cpu_silu_and_mul")?.run(device, inner)
}

#[test]
fn a_configuration_reaches_its_kernel_and_not_the_ops_that_it_calls() -> Result<()> {
    let kernel = registry()?.kernel("calls_other_ops")?;
    assert_eq!(
        kernel.configs(),
        ["BLOCK_M=64,LAYOUT=rows", "BLOCK_M=128,LAYOUT=rows"]
    );
    let mut out = [0f32];
    let op = SiluAndMul::new(
        View::from_slice(&[2f32, 2.0], &[1, 2])?,
        ViewMut::from_slice(&mut out, &[1, 1])?,
    )?;
    kernel.run(&Device::cpu().with_config(Some(kernel.configs()[1])), op)?;
    assert!(
        (out[0] - 128.0 / (1.0 + (-1f32).exp())).abs() < 1e-4,
        "{out:?}"
    );
    Ok(())
}

#[test]
fn a_callers_configuration_still_reaches_the_selected_kernel() -> Result<()> {
    let seen = Arc::new(Mutex::new(None));
    let record = seen.clone();
    Kernel::builder(OpTable::of::<SiluAndMul>(), "records_its_config")
        .priority(19)
        .constraint("N == 9", |shape| shape.size("N").is_ok_and(|n| n == 9))
        .configs(&["asked"])
        .register(move |device, _| {
            *record.lock().unwrap() = device.config();
            Ok(())
        })?;
    let mut out = [0f32; 9];
    let op = SiluAndMul::new(
        View::from_slice(&[0f32; 18], &[1, 18])?,
        ViewMut::from_slice(&mut out, &[1, 9])?,
    )?;
    silu_and_mul(&Device::cpu().with_config(Some("asked")), op)?;
    assert_eq!(*seen.lock().unwrap(), Some("asked"));
    Ok(())
}
