//! Checks of the built-in kernels that are the same on every device.

use std::collections::BTreeMap;

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    DType, Device, Error, Kernel, OpTable, Operands, Purpose, Shape, registry, shape,
};

pub fn op(name: &str) -> &'static OpTable {
    registry().unwrap().op(name).unwrap()
}

/// A seeded ragged shape, with options. With an even seed, rows are aligned to 16 bytes.
pub fn ragged_shape(op: &str, seed: u64, dtype: DType) -> Shape {
    let mut state = seed;
    let mut up_to = |limit: u64| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        1 + (state >> 33) % limit
    };
    let row = |len: u64| len.next_multiple_of(if seed.is_multiple_of(2) { 16 } else { 1 });
    let (m, n, k) = (
        up_to(if seed.is_multiple_of(3) { 16 } else { 300 }),
        up_to(400),
        row(up_to(700)),
    );
    let (n, [first, second]) = (
        n.next_multiple_of(7 * up_to(2) - 6),
        [up_to(2) == 1, up_to(2) == 1],
    );
    let (kv_heads, batch, choice) = (up_to(3), up_to(6), up_to(60) as usize);
    let heads = shape!(
        num_q_heads = kv_heads * [1, 3, 4, 18][choice % 4],
        num_kv_heads = kv_heads
    );
    let attention = heads
        .clone()
        .with("head_dim", 64 * up_to(2))
        .with("scale", first);
    let attention = if second {
        attention.with("window", up_to(300))
    } else {
        attention
    };
    // Few rows of fp8 have a kernel for wide matrices.
    let wide = if m <= 16 && dtype == DType::F8E4M3 {
        n * [1, 50][choice / 5 % 2]
    } else {
        n
    };
    match op {
        "gemm.mm" => match (
            shape!(M = m, N = wide, K = k, bias = first, alpha = second),
            dtype,
            choice % 5,
        ) {
            (shape, DType::F8E4M3, 4) => shape.with("block_scales", true),
            (shape, DType::F8E4M3, format) => shape.with(
                "scales",
                ["tensor", "a_channel", "b_channel", "channel"][format],
            ),
            (shape, ..) => shape,
        },
        "gemm.bmm" => shape!(B = batch, M = m, N = n, K = k),
        "norm.rmsnorm" => shape!(M = m, N = k * batch, residual = first),
        "activation.silu_and_mul" => shape!(M = m, N = k * batch),
        "sampling.argmax" => shape!(M = 5 * batch, N = k * m),
        "quantization.fp8_with_scale" => {
            shape!(
                M = m,
                K = k * [1, 8][choice % 2],
                granularity = ["token", "tensor", "token_group"][choice % 3]
            )
        }
        "embedding.rope" => {
            let (size, shape) = (
                up_to(70),
                heads
                    .with("num_tokens", m)
                    .with("interleaved", first)
                    .with("cache_write", second),
            );
            shape
                .with("head_size", row(2 * size))
                .with("rotary_dim", row(2 * up_to(size)))
        }
        "attention.decode" => attention
            .with("batch", batch)
            .with("seq_len", k * up_to(2))
            .with("page_size", up_to(70))
            .with("ragged", true),
        "attention.mha_prefill" => {
            let shape = attention
                .with("num_q_heads", kv_heads * up_to(2))
                .with("batch_size", batch);
            shape
                .with("max_seqlen", n)
                .with("total_q", n + up_to((batch - 1) * n / 2 + 1) - 1)
        }
        "mlp.decode" => shape!(
            M = up_to(8),
            hidden = 64 * batch,
            intermediate = 64 * up_to(12),
            blocks = kv_heads
        ),
        _ => panic!("{op} needs ragged shapes"),
    }
}

fn built_in(op: &OpTable) -> impl Iterator<Item = &'static Kernel> {
    registry()
        .unwrap()
        .kernels_of(op)
        .filter(|kernel| kernel.crate_name() == "tokenspeed_kernel")
}

/// Gathers every failure before it reports them, since a GPU is too dear to find one per run.
#[derive(Default)]
pub struct Checks {
    /// By kernel and dtype, the largest share of its tolerance that it used.
    most_used: BTreeMap<(&'static str, DType), f64>,
    failures: BTreeMap<&'static str, Vec<String>>,
}

impl Checks {
    /// Checks every built-in kernel that takes the problem, in each of its configurations.
    pub fn run(
        &mut self,
        device: &Device,
        op: &OpTable,
        dtype: DType,
        shape: &Shape,
        seed: u64,
        guard_bytes: usize,
    ) {
        let problem = op.problem(dtype, shape).unwrap();
        if !built_in(op).any(|kernel| {
            kernel
                .check_device(device.info())
                .and(kernel.check_dtypes(&problem))
                .is_ok()
        }) {
            return assert!(
                dtype == DType::F32 && device.id().is_cuda(),
                "no kernel takes {dtype} {}",
                op.name()
            );
        }
        let (mut workbench, mut has_run) = (
            Workbench::with_guard_bytes(device, op, problem, seed, guard_bytes).unwrap(),
            false,
        );
        for kernel in built_in(op) {
            for config in [None]
                .into_iter()
                .chain(kernel.configs().iter().copied().map(Some))
            {
                let device = device.with_config(config).with_overlap(seed % 4 == 2);
                let case = format!("{config:?} {dtype} {shape}, seed {seed}");
                let findings = match workbench.check(|operands| kernel.run_on(&device, operands)) {
                    Err(tokenspeed_bench::Error::Kernel(Error::Unsupported(_))) => continue,
                    Err(error) => {
                        assert!(
                            device.synchronize().is_ok(),
                            "{} {case}: {error}",
                            kernel.name()
                        );
                        vec![error.to_string()]
                    }
                    Ok(verdict) => {
                        let most = self.most_used.entry((kernel.name(), dtype)).or_default();
                        *most = verdict.tolerance_used.max(*most);
                        verdict.findings()
                    }
                };
                has_run = true;
                if !findings.is_empty() {
                    self.failures
                        .entry(kernel.name())
                        .or_default()
                        .push(format!("{case}: {:?}", &findings[..findings.len().min(3)]));
                }
            }
        }
        assert!(
            has_run || dtype == DType::F32 && device.id().is_cuda(),
            "no kernel ran {dtype} {shape}"
        );
    }

    /// The op's own shapes for `verify`, in every dtype, on allocations of exactly their size.
    pub fn run_default_shapes(&mut self, device: &Device, op: &OpTable) {
        for &dtype in op.dtypes() {
            op.shapes(Purpose::Verify, dtype, device.info())
                .iter()
                .for_each(|shape| self.run(device, op, dtype, shape, 1, 0));
        }
    }

    /// Each pair of seeds takes the op's next dtype.
    pub fn run_seeds(&mut self, device: &Device, op: &OpTable, seeds: std::ops::Range<u64>) {
        for seed in seeds {
            let dtype = op.dtypes()[seed as usize / 2 % op.dtypes().len()];
            self.run(
                device,
                op,
                dtype,
                &ragged_shape(&op.name(), seed, dtype),
                seed,
                4096,
            );
        }
    }

    /// Fails unless all passed. Returns the largest share of its tolerance that a kernel used, by dtype.
    pub fn finish(self) -> BTreeMap<DType, f64> {
        println!("{:.2?}", self.most_used);
        let summary = |(kernel, cases): (_, &Vec<String>)| {
            format!(
                "{kernel} failed {} times:\n{}\n",
                cases.len(),
                cases[..cases.len().min(12)].join("\n")
            )
        };
        assert!(
            self.failures.is_empty(),
            "{}",
            self.failures.iter().map(summary).collect::<String>()
        );
        let mut by_dtype = BTreeMap::new();
        for ((_, dtype), used) in self.most_used {
            by_dtype
                .entry(dtype)
                .and_modify(|most| *most = used.max(*most))
                .or_insert(used);
        }
        by_dtype
    }
}

fn set_index(operands: &mut Operands, role: &str, at: usize, value: i32) {
    let tensor = operands.get_mut(role).unwrap();
    let mut bytes = tensor.to_bytes().unwrap();
    bytes[4 * at..][..4].copy_from_slice(&value.to_ne_bytes());
    tensor.write_bytes(&bytes).unwrap();
}

/// Runs each kernel after `spoil`, and passes on its outcome with the values of `role` before and after.
fn run_spoilt(
    device: &Device,
    name: &str,
    shape: &Shape,
    role: &str,
    spoil: impl Fn(&mut Operands),
    judge: impl Fn(Result<(), Error>, &[f32], &[f32]),
) {
    let (op, mut kernels) = (op(name), 0);
    let problem = op.problem(DType::BF16, shape).unwrap();
    for kernel in built_in(op).filter(|kernel| kernel.check(device.info(), &problem).is_ok()) {
        // Without guard bands, compute-sanitizer sees any stray access.
        let mut workbench = Workbench::with_guard_bytes(device, op, problem.clone(), 1, 0).unwrap();
        kernel.run_on(device, workbench.operands()).unwrap();
        let right = workbench.operands().get(role).unwrap().to_f32().unwrap();
        workbench.reset().unwrap();
        spoil(workbench.operands());
        let outcome = kernel.run_on(device, workbench.operands());
        judge(
            outcome,
            &right,
            &workbench.operands().get(role).unwrap().to_f32().unwrap(),
        );
        kernels += 1;
    }
    assert!(kernels > 0);
}

/// The CPU names the index. A GPU marks its sequence or token with NaN, and gets the others right.
pub fn check_indices_out_of_range(device: &Device) {
    let heads = shape!(num_q_heads = 2, num_kv_heads = 1);
    let decode = heads
        .clone()
        .with("head_dim", 64)
        .with("batch", 2)
        .with("seq_len", 200)
        .with("page_size", 16);
    let prefill = heads
        .clone()
        .with("head_dim", 64)
        .with("batch_size", 3)
        .with("total_q", 400);
    let rope = heads
        .with("head_size", 64)
        .with("num_tokens", 2)
        .with("cache_write", true);
    for value in [1 << 20, -2, i32::MAX, i32::MIN] {
        for (name, shape, role, at, output) in [
            ("attention.decode", &decode, "page_table", 20, "out"),
            ("attention.decode", &decode, "seq_lens", 1, "out"),
            (
                "attention.decode",
                &decode.clone().with("window", 30),
                "seq_lens",
                1,
                "out",
            ),
            ("embedding.rope", &rope, "positions", 1, "q"),
            ("embedding.rope", &rope, "slots", 1, "q"),
            ("attention.mha_prefill", &prefill, "cu_seqlens", 2, "out"),
        ] {
            let judge =
                |outcome: Result<(), Error>, right: &[f32], actual: &[f32]| match (outcome, role) {
                    (Ok(()), "slots") if device.id().is_cuda() || value < 0 => {
                        assert_eq!(actual, right)
                    }
                    (Ok(()), "cu_seqlens") => assert!(device.id().is_cuda()),
                    (Ok(()), _) => {
                        assert!(
                            device.id().is_cuda()
                                && actual[128..].iter().all(|value| value.is_nan()),
                            "{role} {value}"
                        );
                        assert_eq!(actual[..128], right[..128]);
                    }
                    (Err(error), _) => assert!(
                        !device.id().is_cuda() && error.to_string().starts_with(role),
                        "{error}"
                    ),
                };
            run_spoilt(
                device,
                name,
                shape,
                output,
                |operands| set_index(operands, role, at, value),
                judge,
            );
        }
    }
}

/// NaN in unused slots, or in the next sequence, reaches no output, and unused pages are not looked at.
pub fn check_foreign_values_stay_out(device: &Device) {
    let poison = |operands: &mut Operands, roles: [&str; 2], tokens: std::ops::Range<usize>| {
        for role in roles {
            let tensor = operands.get_mut(role).unwrap();
            let mut bytes = tensor.to_bytes().unwrap();
            bytes[256 * tokens.start..256 * tokens.end].fill(0xff);
            tensor.write_bytes(&bytes).unwrap();
        }
    };
    let first_half_is_right = |outcome: Result<(), Error>, right: &[f32], actual: &[f32]| {
        outcome.unwrap();
        assert_eq!(actual[..right.len() / 2], right[..right.len() / 2]);
    };
    let heads = shape!(num_q_heads = 1, head_dim = 128);
    let decode = heads
        .clone()
        .with("batch", 2)
        .with("seq_len", 5)
        .with("ragged", true);
    let spoil_cache = |operands: &mut Operands| {
        [5..64, 69..128]
            .into_iter()
            .for_each(|slots| poison(operands, ["k_cache", "v_cache"], slots));
        set_index(operands, "page_table", 1, -1);
    };
    run_spoilt(
        device,
        "attention.decode",
        &decode,
        "out",
        spoil_cache,
        |outcome, right, actual| {
            outcome.unwrap();
            assert_eq!(actual, right);
        },
    );
    let prefill = heads.with("batch_size", 2).with("total_q", 300);
    run_spoilt(
        device,
        "attention.mha_prefill",
        &prefill,
        "out",
        |operands| poison(operands, ["k", "v"], 150..300),
        first_half_is_right,
    );
}
