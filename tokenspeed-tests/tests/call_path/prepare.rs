//! Weights in a kernel's own layout.

use std::sync::{Arc, Mutex};

use tokenspeed_bench::{App, DefaultPlugins};
use tokenspeed_kernel::{
    Args, DType, Device, Kernel, OpTable, Result, View, ViewMut, kernel,
    ops::gemm::{Mm, mm},
    registry, selection,
};

/// `B` as `[K,N]`.
struct Transposed(Vec<f32>);

fn transpose(_: &Device, weights: Args<'_>) -> Result<Transposed> {
    assert!(
        weights.layout("a").is_none(),
        "only weights may be prepared"
    );
    let b = weights.input("b")?.as_rows::<f32>()?;
    let column = |depth: usize| b.iter().map(move |row| row[depth]);
    Ok(Transposed((0..b.width()).flat_map(column).collect()))
}

#[kernel(family = "gemm", mode = "mm", priority = 19, dtypes(fp32), constraints(K == 3), prepare = transpose)]
fn transposing_mm(_: &Device, op: Mm<'_>, b: &Transposed) -> Result<()> {
    multiply(op, b)
}

fn multiply(op: Mm<'_>, Transposed(b): &Transposed) -> Result<()> {
    let a = op.a().as_rows::<f32>()?;
    let n = op.n();
    for (a, out) in a
        .iter()
        .zip(op.into_out().into_rows::<f32>()?.into_slices())
    {
        for (column, out) in out.iter_mut().enumerate() {
            *out = a
                .iter()
                .zip(b[column..].iter().step_by(n))
                .map(|(a, b)| a * b)
                .sum();
        }
    }
    Ok(())
}

const B: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

/// A product with two rows of `b`, and as many rows as `out` has room for.
fn call<'a>(b: &'a [f32], out: &'a mut [f32]) -> Result<Mm<'a>> {
    let m = out.len() / 2;
    let k = b.len() / 2;
    let a = View::from_slice(&[1f32; 12][..m * k], &[m, k])?;
    Mm::new(
        a,
        View::from_slice(b, &[2, k])?,
        ViewMut::from_slice(out, &[m, 2])?,
    )
}

#[test]
fn prepared_weights_serve_any_number_of_rows_and_only_their_own_size() -> Result<()> {
    let cpu = Device::cpu();
    let prepared = selection::prepare(&cpu, &call(&B, &mut [0.0; 2])?)?;
    assert_eq!(prepared.kernel().name(), "transposing_mm");
    // The call's own `B` is zeros, so the result comes from what was prepared.
    let mut out = [0.0; 4];
    prepared.run(&cpu, call(&[0.0; 6], &mut out)?)?;
    assert_eq!(out, [6.0, 15.0, 6.0, 15.0]);

    let mut one = [0.0];
    let b = View::from_slice(&B[..3], &[1, 3])?;
    let error = prepared.run(
        &cpu,
        Mm::new(b.clone(), b, ViewMut::from_slice(&mut one, &[1, 1])?)?,
    );
    assert_eq!(
        error.unwrap_err().to_string(),
        "transposing_mm was prepared for b of fp32 [2, 3] on cpu, which this call lacks"
    );
    Ok(())
}

#[test]
fn weights_can_be_prepared_with_no_rows_and_for_a_kernel_that_needs_nothing() -> Result<()> {
    let cpu = Device::cpu();
    for name in ["transposing_mm", "cpu_packed_mm"] {
        let prepared = registry()?
            .kernel(name)?
            .prepare(&cpu, &call(&B, &mut [])?)?;
        let mut out = [0.0; 2];
        prepared.run(&cpu, call(&B, &mut out)?)?;
        assert_eq!(out, [6.0, 15.0]);
    }
    Ok(())
}

#[test]
fn a_call_that_was_not_prepared_is_still_right() -> Result<()> {
    let mut out = [0.0; 2];
    mm(&Device::cpu(), call(&B, &mut out)?)?;
    assert_eq!(out, [6.0, 15.0]);
    Ok(())
}

#[test]
fn the_bench_prepares_outside_the_timing_and_again_for_fresh_values() -> Result<()> {
    let steps = Arc::new(Mutex::new(String::new()));
    let [of_prepare, of_run] = [steps.clone(), steps.clone()];
    let builder = Kernel::builder(OpTable::of::<Mm>(), "counted_mm")
        .priority(0)
        .dtypes(&[DType::F32]);
    builder.register_with_prepare(
        move |device, weights| {
            of_prepare.lock().unwrap().push('p');
            transpose(device, weights)
        },
        move |_, args, b| {
            of_run.lock().unwrap().push('r');
            multiply(args.into_op()?, b)
        },
    )?;
    let line = "bench counted_mm --device cpu --in-process --shapes M=2,N=5,K=7 --warmup-iters 1 --bench-iters 9";
    let status = App::new()
        .add_plugins(DefaultPlugins)
        .run_from(line.split(' '));
    assert_eq!(status, 0);
    // Two checks; one on changed values; a warm-up and the samples; the check on fresh values.
    let race = format!("p{}", "r".repeat(1 + 9));
    assert_eq!(*steps.lock().unwrap(), ["prr", "pr", &race, "pr"].concat());
    Ok(())
}
