//! Calls as an engine makes them, on views that the bench does not generate.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokenspeed_kernel::{
    Args, DType, Device, Element, Purpose, Result, Tensor, View, bf16,
    ops::gemm::{Bmm, Mm, bmm, mm},
    registry, selection,
};

pub fn check_all(device: &Device) {
    check_batch_dims_and_transposed_weights(device).unwrap();
    check_repeated_and_offset_rows(device).unwrap();
    check_empty_calls(device).unwrap();
}

/// Integers so small that bf16 holds their sums exactly.
fn small_integers(device: &Device, dims: &[usize], seed: u64) -> Result<Tensor> {
    let mut random = SmallRng::seed_from_u64(seed);
    let draw = |_| bf16::narrow(random.random_range(-1..=1) as f32);
    let values = Vec::from_iter((0..dims.iter().product()).map(draw));
    Tensor::from_slice(device, &values, dims)
}

/// The product of what the two functions give for a row or column and a depth.
fn product(
    [m, n, k]: [usize; 3],
    a: impl Fn(usize, usize) -> f32,
    b: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let dot = |at: usize| {
        (0..k)
            .map(|depth| a(at / n, depth) * b(at % n, depth))
            .sum()
    };
    (0..m * n).map(dot).collect()
}

fn check_batch_dims_and_transposed_weights(device: &Device) -> Result<()> {
    let x = small_integers(device, &[3, 7, 64], 1)?;
    let weights = small_integers(device, &[64, 40], 2)?;
    let mut out = Tensor::zeros(device, DType::BF16, &[3, 7, 40])?;
    let b = weights.view().transpose(0, 1)?;
    mm(device, Mm::new(x.view(), b.clone(), out.view_mut())?)?;
    let [x_values, weight_values] = [x.to_f32()?, weights.to_f32()?];
    let weight = |column: usize, depth: usize| weight_values[depth * 40 + column];
    let expected = product(
        [21, 40, 64],
        |row, depth| x_values[row * 64 + depth],
        weight,
    );
    assert_eq!(out.to_f32()?, expected);

    // The last token of each sequence folds too, into rows with a pitch.
    let mut last = Tensor::zeros(device, DType::BF16, &[3, 1, 40])?;
    mm(
        device,
        Mm::new(x.view().narrow(1, 6, 1)?, b.clone(), last.view_mut())?,
    )?;
    let expected = product(
        [3, 40, 64],
        |row, depth| x_values[(7 * row + 6) * 64 + depth],
        weight,
    );
    assert_eq!(last.to_f32()?, expected);

    let refusal = |a: View<'_>, out: &mut Tensor| {
        Mm::new(a, b.clone(), out.view_mut())
            .unwrap_err()
            .to_string()
    };
    let mut six_rows = Tensor::zeros(device, DType::BF16, &[6, 40])?;
    assert!(
        refusal(x.view().narrow(1, 0, 2)?, &mut six_rows)
            .starts_with("the batch dims of a do not fold")
    );
    assert_eq!(
        refusal(x.view().reshape(&[7, 3, 64])?, &mut out),
        "out has the batch dims [3, 7], but a has [7, 3]"
    );
    Ok(())
}

/// Every kernel that takes them must get right a `B` that all matrices share, rows of `A` that
/// overlap or repeat, and a start that is off any alignment.
fn check_repeated_and_offset_rows(device: &Device) -> Result<()> {
    let [batch, m, n, k] = [3, 9, 24, 64];
    let memory = small_integers(device, &[4096], 3)?;
    let values = memory.to_f32()?;
    for (start, pitch) in [(0, 0), (0, 8), (8, 72), (1, 72), (3, 5)] {
        let a = memory
            .view()
            .narrow(0, start, 4000)?
            .as_strided(&[batch, m, k], &[m * pitch, pitch, 1])?;
        let b = memory
            .view()
            .narrow(0, 2048, n * k)?
            .as_strided(&[batch, n, k], &[0, k, 1])?;
        let a_value = |row: usize, depth: usize| values[start + row * pitch + depth];
        let expected = product([batch * m, n, k], a_value, |column, depth| {
            values[2048 + column * k + depth]
        });

        let mut out = Tensor::zeros(device, DType::BF16, &[batch, m, n])?;
        bmm(device, Bmm::new(a.clone(), b.clone(), out.view_mut())?)?;
        assert_eq!(
            out.to_f32()?,
            expected,
            "by selection from {start} at {pitch}"
        );
        for kernel in registry()?.kernels_of(registry()?.op("gemm.bmm")?) {
            out.fill_bytes(Tensor::POISON)?;
            match kernel.run(device, Bmm::new(a.clone(), b.clone(), out.view_mut())?) {
                Err(tokenspeed_kernel::Error::Unsupported(_)) => continue,
                outcome => outcome?,
            }
            assert_eq!(
                out.to_f32()?,
                expected,
                "{} from {start} at {pitch}",
                kernel.name()
            );
        }
    }
    Ok(())
}

/// With no rows, every op and every kernel returns at once.
fn check_empty_calls(device: &Device) -> Result<()> {
    /// A prime that no other size of the shapes below has.
    const ROWS: usize = 7;
    for op in registry()?.ops() {
        let mut shape = op
            .shapes(Purpose::Verify, DType::BF16, device.info())
            .remove(0);
        let row_key = match shape.get("total_q") {
            Some(_) => "total_q",
            None => op.keys()[0].name,
        };
        shape.set(row_key, ROWS);
        if shape.get("max_seqlen_k").is_some() {
            shape.set("max_seqlen_k", ROWS + 1);
        }
        let specs = op.operands(&op.problem(DType::BF16, &shape)?)?;

        let mut tensors = Vec::new();
        for spec in &specs {
            let is_cache = spec.role.ends_with("_cache");
            let emptied = |&size: &usize| if size == ROWS && !is_cache { 0 } else { size };
            tensors.push(Tensor::zeros(
                device,
                spec.dtype,
                &Vec::from_iter(spec.dims.iter().map(emptied)),
            )?);
        }
        let mut args = match op.name().as_str() {
            "norm.rmsnorm" | "mlp.decode" => Args::new().with_scalar("eps", 1e-5),
            "attention.decode" => Args::new().with_scalar("seq_len", 0),
            "attention.mha_prefill" => Args::new().with_scalar("max_seqlen", 0),
            "attention.mha_extend_with_kvcache" => Args::new()
                .with_scalar("max_seqlen_q", 0)
                .with_scalar("max_seqlen_k", 0),
            "attention.mla_decode_with_kvcache" => Args::new()
                .with_scalar("qk_rope_head_dim", 64)
                .with_scalar("max_seqlen_k", 0)
                .with_scalar("scale", 0.1),
            "attention.mla_prefill" => Args::new()
                .with_scalar("max_seqlen_q", 0)
                .with_scalar("max_seqlen_kv", 0)
                .with_scalar("scale", 0.1),
            _ => Args::new(),
        };
        for (spec, tensor) in specs.iter().zip(&mut tensors) {
            args = match spec.is_output {
                true => args.with_output(spec.role, tensor.view_mut()),
                false => args.with_input(spec.role, tensor.view()),
            };
        }
        selection::run_args(op, device, args.reborrow())?;
        for kernel in registry()?.kernels_of(op) {
            kernel.run_args(device, args.reborrow())?;
        }
        assert!(tensors[0].is_empty(), "{}", op.name());
    }
    device.synchronize()
}
