//! What follows from one declaration.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    Args, DType, Device, Error, Expected, Inputs, Kernel, Op, OpTable, Problem, Result, Tensor,
    View, ViewMut, kernel, registry, selection, shape,
};

use crate::verdict;

/// `out = weights · scale of its group + offset`.
#[derive(Debug, Op)]
#[op(family = "test", mode = "dequantize", dtypes(int4, fp4), requires(columns.is_multiple_of(group)))]
#[op(reference = reference, flops = 2 * rows * columns)]
#[op(shapes = [shape!(rows = 5, columns = 64, group = 32)])]
struct Dequantize<'a> {
    #[input(dims = [rows, columns], strided)]
    weights: View<'a>,
    #[input(dims = [rows, columns.div_ceil(group.max(1))], dtype = e8m0)]
    scales: View<'a>,
    #[output(dims = [rows, columns], dtype = fp32, strided)]
    out: ViewMut<'a>,
    #[size]
    group: usize,
    #[option(generated = 0.75)]
    offset: f32,
}

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let scales = inputs.get("scales")?.to_f64()?;
    let group = inputs.size("group")?;
    let offset: f64 = inputs.scalar("offset")?;
    let weights = inputs.get("weights")?.to_f64()?;
    let value = |(at, weight): (usize, f64)| weight * scales[at / group] + offset;
    Ok(vec![Expected::within_roundings(
        "out",
        weights.into_iter().enumerate().map(value).collect(),
        0,
    )])
}

/// `element_of` says which element of a row a column reads.
fn unpack(op: Dequantize<'_>, element_of: fn(usize) -> usize) -> Result<()> {
    let dtype = op.weights.dtype();
    let bytes = op.weights.reinterpret(DType::U8)?.as_rows::<u8>()?;
    let scales = op.scales.as_rows::<tokenspeed_kernel::F8E8M0>()?;
    for (row, out) in op.out.into_rows::<f32>()?.into_slices().enumerate() {
        for (column, out) in out.iter_mut().enumerate() {
            let weight = dtype.decode_at(&bytes[row], element_of(column)) as f32;
            *out = weight * scales[row][column / op.group].to_f32() + op.offset;
        }
    }
    Ok(())
}

#[kernel(family = "test", mode = "dequantize", priority = 19, supports = ["strided", "offset"])]
fn right_nibbles(_: &Device, op: Dequantize<'_>) -> Result<()> {
    unpack(op, |column| column)
}

#[kernel(family = "test", mode = "dequantize", dtypes(int4, fp4))]
fn swapped_nibbles(_: &Device, op: Dequantize<'_>) -> Result<()> {
    unpack(op, |column| column ^ 1)
}

/// Writes one element too many after the first row.
#[kernel(family = "test", mode = "dequantize", supports = ["strided"])]
fn writes_into_a_gap(_: &Device, mut op: Dequantize<'_>) -> Result<()> {
    unpack(op.reborrow(), |column| column)?;
    let out = op.out.into_rows::<f32>()?;
    // SAFETY: the test gives it several rows, so the element lies in the allocation.
    unsafe { out.start_of(0).add(out.width()).write(0.0) };
    Ok(())
}

fn kernel(name: &str) -> &'static Kernel {
    registry().unwrap().kernel(name).unwrap()
}

fn zeros(dtype: DType, dims: &[usize]) -> Tensor {
    Tensor::zeros(&Device::cpu(), dtype, dims).unwrap()
}

#[test]
fn packed_inputs_tell_a_right_kernel_from_one_with_swapped_nibbles() {
    let shape = shape!(rows = 5, columns = 64, group = 32);
    for dtype in [DType::I4, DType::F4E2M1] {
        assert!(verdict(kernel("swapped_nibbles"), dtype, &shape).mismatches > 250);
        for options in [
            shape!(),
            shape!(offset = true, strided = true),
            shape!(strided = true, odd_pitch = true),
        ] {
            let shape = options
                .iter()
                .fold(shape.clone(), |shape, (key, value)| shape.with(key, value));
            assert_eq!(
                verdict(kernel("right_nibbles"), dtype, &shape).findings(),
                [""; 0]
            );
        }
    }
}

#[test]
fn a_write_between_rows_is_caught() {
    let shape = shape!(rows = 5, columns = 64, group = 32, strided = true);
    assert_eq!(
        verdict(kernel("writes_into_a_gap"), DType::I4, &shape).findings(),
        ["wrote between the rows of out, 256 bytes from its start"]
    );
}

#[test]
fn every_call_is_checked_against_the_declaration() {
    let weights = zeros(DType::I4, &[2, 8]);
    let scales = zeros(DType::F8E8M0, &[2, 2]);
    let refusal = |mut out: Tensor, group| {
        let op = Dequantize::new(weights.view(), scales.view(), out.view_mut(), group);
        op.unwrap_err().to_string()
    };
    assert_eq!(
        refusal(zeros(DType::F32, &[2, 7]), 4),
        "out must be fp32 [2, 8], not fp32 [2, 7]"
    );
    assert_eq!(
        refusal(zeros(DType::BF16, &[2, 8]), 4),
        "out must be fp32 [2, 8], not bf16 [2, 8]"
    );
    assert_eq!(
        refusal(zeros(DType::F32, &[16]), 4),
        "out must have the dims [rows, columns], not [16]"
    );
    assert_eq!(
        refusal(zeros(DType::F32, &[2, 8]), 0),
        "group must be a positive integer, not 0"
    );
    assert_eq!(
        refusal(zeros(DType::F32, &[2, 8]), 5),
        "needs columns.is_multiple_of(group), but has columns=8, group=5"
    );

    // A struct literal gets past `new`, but not past the call.
    let mut small = zeros(DType::F32, &[1, 8]);
    let mut op = Dequantize {
        weights: weights.view(),
        scales: scales.view(),
        out: small.view_mut(),
        group: 4,
        offset: 0.0,
    };
    let cpu = Device::cpu();
    for outcome in [
        dequantize(&cpu, op.reborrow()),
        kernel("right_nibbles").run(&cpu, op),
    ] {
        assert_eq!(
            outcome.unwrap_err().to_string(),
            "out must be fp32 [2, 8], not fp32 [1, 8]"
        );
    }
}

#[test]
fn a_strided_view_goes_only_where_it_is_declared() -> Result<()> {
    let weights = zeros(DType::I4, &[2, 16]);
    let narrow = weights.view().narrow(1, 0, 8)?;
    let scales = zeros(DType::F8E8M0, &[2, 4]);
    let mut out = zeros(DType::F32, &[2, 8]);

    let op = Dequantize::new(narrow.clone(), scales.view(), out.view_mut(), 2)?;
    let expected = shape!(rows = 2, columns = 8, group = 2, strided = true);
    assert_eq!(op.describe(), Problem::new(DType::I4, expected));
    let outcome = kernel("swapped_nibbles").run(&Device::cpu(), op);
    assert!(
        matches!(outcome, Err(Error::Unsupported(why)) if why == "does not support strided=true")
    );

    let op = Dequantize::new(narrow, scales.view().narrow(1, 0, 2)?, out.view_mut(), 4);
    assert_eq!(
        op.unwrap_err().to_string(),
        "scales must be contiguous, but [2, 2] has the strides [4, 1]"
    );
    Ok(())
}

#[test]
fn erased_arguments_are_checked_and_run() -> Result<()> {
    let cpu = Device::cpu();
    let weights = View::from_slice(&[0xf3u8], &[1, 1])?.reinterpret(DType::I4)?;
    let scales = View::from_slice(&[128u8], &[1, 1])?.reinterpret(DType::F8E8M0)?;
    let inputs = || {
        Args::new()
            .with_input("weights", weights.clone())
            .with_input("scales", scales.clone())
    };
    let mut out = [0f32; 2];
    let mut run = |args: Args<'_>| {
        let args = args.with_output("out", ViewMut::from_slice(&mut out, &[1, 2])?);
        selection::run_args(&OpTable::of::<Dequantize>(), &cpu, args)
    };
    for (args, refusal) in [
        (inputs(), "there is no scalar \"group\""),
        (
            inputs().with_scalar("group", 2.5),
            "group is 2.5, which is no value of usize",
        ),
        (
            inputs().with_scalar("grup", 2),
            "the op has no scalar \"grup\"; it has [\"group\", \"offset\"]",
        ),
        (
            Args::new().with_scalar("group", 2),
            "there is no operand \"weights\"",
        ),
    ] {
        assert_eq!(run(args).unwrap_err().to_string(), refusal);
    }
    run(inputs().with_scalar("group", 2).with_scalar("offset", 0.5))?;
    assert_eq!(out, [6.5, -1.5]);
    Ok(())
}

#[test]
fn a_scalar_that_is_set_reaches_the_kernel_and_the_reference() -> tokenspeed_bench::Result<()> {
    let cpu = Device::cpu();
    let op = OpTable::of::<Dequantize>();
    let problem = op.problem(
        DType::I4,
        &shape!(rows = 1, columns = 2, group = 2, offset = true),
    )?;
    let mut workbench = Workbench::new(&cpu, &op, problem, 1)?;
    workbench.operands().set_scalar("offset", 1000.0);
    assert!(
        workbench
            .check(|operands| kernel("right_nibbles").run_on(&cpu, operands))?
            .passed()
    );
    assert!(workbench.operands().get("out")?.to_f32()?[0] > 900.0);
    Ok(())
}

#[test]
fn the_cost_counts_packed_operands_at_their_real_size() {
    let op = OpTable::of::<Dequantize>();
    let problem = op.problem(
        DType::I4,
        &shape!(rows = 2, columns = 64, group = 32, strided = true),
    );
    let cost = op.cost(&problem.unwrap()).unwrap();
    assert_eq!((cost.flops, cost.bytes), (256.0, 64.0 + 4.0 + 512.0));
}

/// An integer output has no NaN, so no one poison can show that an element was left out.
#[test]
fn an_unwritten_index_is_caught_where_the_right_one_is_the_poison() -> tokenspeed_bench::Result<()>
{
    let cpu = Device::cpu();
    let op = registry()?.op("sampling.argmax")?;
    let mut workbench =
        Workbench::new(&cpu, op, op.problem(DType::F32, &shape!(M = 5, N = 9))?, 1)?;
    // The fifth row is all NaN, and its index is −1.
    let skip_last_row = |operands: &mut tokenspeed_kernel::Operands| {
        let mut bindings = operands.bindings();
        let args = Args::new()
            .with_input("logits", bindings.input("logits")?.rows(0..4)?)
            .with_output("out", bindings.output("out")?.rows(0..4)?);
        kernel("cpu_argmax").run_args(&cpu, args)
    };
    let mismatches =
        workbench.check(skip_last_row)?.mismatches + workbench.check(skip_last_row)?.mismatches;
    assert_eq!(mismatches, 1);
    Ok(())
}
