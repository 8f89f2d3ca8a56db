//! Checks of the built-in kernels that are the same on every device.

use std::collections::{BTreeMap, BTreeSet};

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    DType, Device, Error, Kernel, OpTable, OperandSpec, Operands, Problem, Purpose, Regime, Shape,
    Value, registry, shape,
};

use super::draws::Draws;

pub fn op(name: &str) -> &'static OpTable {
    registry().unwrap().op(name).unwrap()
}

fn built_in(op: &OpTable) -> impl Iterator<Item = &'static Kernel> {
    let kernels = registry().unwrap().kernels_of(op);
    kernels.filter(|kernel| kernel.crate_name() == "tokenspeed_kernel")
}

fn is_vendors(kernel: &Kernel) -> bool {
    kernel.solution() == "cublas"
}

/// Whether this CPU lacks the instructions that a configuration names.
fn lacks_instructions(config: Option<&str>) -> bool {
    #[cfg(target_arch = "x86_64")]
    match config {
        Some("avx512") => return !is_x86_feature_detected!("avx512bw"),
        Some("avx2") => return !is_x86_feature_detected!("avx2"),
        _ => {}
    }
    matches!(config, Some("avx512" | "avx2"))
}

/// What a call exercises of a kernel: its configuration, its dtype and each option.
fn features(kernel: &Kernel, config: Option<&str>, problem: &Problem) -> Vec<String> {
    let mut features = vec![
        format!("@{}", config.unwrap_or("default")),
        format!(" in {}", problem.dtype),
    ];
    for key in kernel
        .op()
        .unwrap()
        .keys()
        .iter()
        .filter(|key| key.is_option())
    {
        features.extend(problem.shape.get(key.name).map(|value| match value {
            Value::Text(choice) if !is_vendors(kernel) => format!(" with {}={choice}", key.name),
            _ => format!(" with {}", key.name),
        }));
    }
    features
        .iter()
        .map(|feature| format!("{}{feature}", kernel.name()))
        .collect()
}

/// A random shape and storage, and the draws that follow. Each pair of seeds takes the next dtype.
fn drawn_problem(op: &OpTable, seed: u64) -> (Problem, Draws) {
    let dtype = op.dtypes()[seed as usize / 2 % op.dtypes().len()];
    let mut draws = Draws::new(seed);
    let shape = draws.shape(&op.name(), dtype);
    let shape = draws.attention_options(op, shape);
    let problem = op.problem(dtype, &draws.storage(op, shape)).unwrap();
    (problem, draws)
}

/// Then only the wrong kernels of `bug-bench` show how tight the op's checks are.
pub fn has_exact_kernels(op: &OpTable) -> bool {
    ["argmax", "sample", "topk"].contains(&op.mode())
}

/// Few ops have fp32 kernels of ours there, and MLA decode has only DeepSeek's aligned rows.
fn is_beyond_our_gpu_kernels(op: &OpTable, problem: &Problem, specs: &[OperandSpec]) -> bool {
    if problem.dtype == DType::F32 {
        return !["mm", "argmax", "sample", "topk"].contains(&op.mode());
    }
    let Ok(latent) = problem.shape.size("kv_lora_rank") else {
        return false;
    };
    let is_unaligned = |spec: &OperandSpec| {
        let mut strides = spec.strides.iter().flatten();
        spec.dtype == problem.dtype && strides.any(|&stride| stride > 1 && stride % 8 != 0)
    };
    latent != 512 || specs.iter().any(is_unaligned)
}

/// Gathers every failure before it reports them, since a GPU is too dear to find one per run.
#[derive(Default)]
pub struct Checks {
    /// By kernel and dtype, the largest share of its tolerance that it used.
    most_used: BTreeMap<(&'static str, DType), f64>,
    failures: BTreeMap<&'static str, Vec<String>>,
    /// The features that kernels declare and were offered, and those that they ran.
    offered: BTreeSet<String>,
    ran: BTreeSet<String>,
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
        let specs = op.operands(&problem).unwrap();
        self.run_specs(device, op, problem, specs, seed, guard_bytes);
    }

    fn run_specs(
        &mut self,
        device: &Device,
        op: &OpTable,
        problem: Problem,
        specs: Vec<OperandSpec>,
        seed: u64,
        guard_bytes: usize,
    ) {
        let dtype = problem.dtype;
        let kernels = Vec::from_iter(
            built_in(op).filter(|kernel| kernel.check(device.info(), &problem).is_ok()),
        );
        let may_lack_ours =
            device.id().is_cuda() && is_beyond_our_gpu_kernels(op, &problem, &specs);
        if kernels.is_empty() && may_lack_ours {
            return;
        }
        let strides = Vec::from_iter(specs.iter().filter_map(|spec| spec.strides.clone()));
        let case = format!(
            "{dtype} {}, seed {seed}, strides {strides:?}",
            problem.shape
        );
        let mut workbench =
            Workbench::with_specs(device, op, problem.clone(), specs, seed, guard_bytes).unwrap();

        let has_run_ours = self.run_kernels(device, &kernels, &mut workbench, &case);
        if !has_run_ours && !may_lack_ours {
            self.fail("selection", format!("no kernel of ours ran {case}"));
        }
    }

    /// Returns whether one of our own kernels took the problem.
    fn run_kernels(
        &mut self,
        device: &Device,
        kernels: &[&'static Kernel],
        workbench: &mut Workbench,
        case: &str,
    ) -> bool {
        let problem = workbench.operands().problem().clone();
        let (dtype, seed) = (problem.dtype, workbench.seed());
        let mut has_run_ours = false;
        for &kernel in kernels {
            let configs = kernel.configs().iter().copied().map(Some);
            for config in [None]
                .into_iter()
                .chain(configs)
                .filter(|&config| !lacks_instructions(config))
            {
                self.offered.extend(features(kernel, config, &problem));
                let device = device.with_config(config).with_overlap(seed % 4 == 2);
                let findings = match workbench.check(|operands| kernel.run_on(&device, operands)) {
                    Err(tokenspeed_bench::Error::Kernel(Error::Unsupported(_))) => continue,
                    Err(error) => {
                        assert!(
                            device.synchronize().is_ok(),
                            "{} {config:?} {case}: {error}",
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
                has_run_ours |= config.is_none() && !is_vendors(kernel);
                self.ran.extend(features(kernel, config, &problem));
                if !findings.is_empty() {
                    self.fail(
                        kernel.name(),
                        format!(
                            "{config:?} {case}: {:?}",
                            &findings[..findings.len().min(3)]
                        ),
                    );
                }
            }
        }
        has_run_ours
    }

    fn fail(&mut self, kernel: &'static str, finding: String) {
        self.failures.entry(kernel).or_default().push(finding);
    }

    /// The op's own shapes for `verify`, in every dtype, on allocations of exactly their size.
    /// Each runs contiguous, and with one other way to store its operands.
    pub fn run_default_shapes(&mut self, device: &Device, op: &OpTable) {
        let storage_options = op.storage_options();
        let mut storage_options = storage_options.iter().cycle();
        for &dtype in op.dtypes() {
            for mut shape in op.shapes(Purpose::Verify, dtype, device.info()) {
                self.run(device, op, dtype, &shape, 1, 0);
                if let Some(options) = storage_options.next() {
                    options
                        .iter()
                        .for_each(|(key, value)| shape.set(key, value));
                    self.run(device, op, dtype, &shape, 1, 0);
                }
            }
        }
    }

    /// Random shapes, layouts and index dtypes.
    /// Fails unless every kernel of the device ran, in each configuration, dtype and option.
    pub fn run_seeds(&mut self, device: &Device, op: &OpTable, seeds: std::ops::Range<u64>) {
        for seed in seeds {
            let (problem, mut draws) = drawn_problem(op, seed);
            let mut specs = op.operands(&problem).unwrap();
            if problem.shape.flag("strided") {
                draws.scramble(&mut specs);
            }
            self.run_specs(device, op, problem, specs, seed, 4096);
        }
        for kernel in built_in(op).filter(|kernel| kernel.check_device(device.info()).is_ok()) {
            self.offered.insert(format!("{}@default", kernel.name()));
        }
        for feature in &self.offered - &self.ran {
            self.fail("coverage", format!("{feature} never ran"));
        }
    }

    /// The same problems in each regime of the op. Fails unless every regime ran.
    pub fn run_seeds_in_regimes(
        &mut self,
        device: &Device,
        op: &OpTable,
        seeds: std::ops::Range<u64>,
    ) {
        let mut not_run = BTreeSet::from_iter(op.regimes().iter().map(Regime::name));
        assert!(!not_run.is_empty(), "{} has no regime", op.name());
        for seed in seeds {
            let (problem, _) = drawn_problem(op, seed);
            for regime in self.run_in_regimes(device, op, &problem, seed) {
                not_run.remove(regime);
            }
        }
        for regime in not_run {
            self.fail("coverage", format!("{} never ran in {regime}", op.name()));
        }
    }

    /// Returns the regimes in which a kernel of ours ran.
    pub fn run_in_regimes(
        &mut self,
        device: &Device,
        op: &OpTable,
        problem: &Problem,
        seed: u64,
    ) -> Vec<&'static str> {
        let takes_it = |kernel: &&Kernel| kernel.check(device.info(), problem).is_ok();
        let kernels = Vec::from_iter(built_in(op).filter(takes_it));
        let usual = Workbench::with_guard_bytes(device, op, problem.clone(), seed, 4096).unwrap();
        let mut ran = Vec::new();
        for regime in op.regimes().iter().filter(|_| !kernels.is_empty()) {
            let Some(mut workbench) = usual.in_regime(regime).unwrap() else {
                continue;
            };
            let name = regime.name();
            let case = format!(
                "{} {}, seed {seed}, in {name}",
                problem.dtype, problem.shape
            );
            if self.run_kernels(device, &kernels, &mut workbench, &case) {
                ran.push(name);
            }
        }
        ran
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
        let mut by_dtype = BTreeMap::<DType, f64>::new();
        for ((_, dtype), used) in self.most_used {
            let most = by_dtype.entry(dtype).or_default();
            *most = used.max(*most);
        }
        by_dtype
    }
}

pub fn set_index(operands: &mut Operands, role: &str, at: usize, value: i64) {
    let tensor = operands.get_mut(role).unwrap();
    let mut bytes = tensor.to_bytes().unwrap();
    tensor.dtype().encode_at(value as f64, &mut bytes, at);
    tensor.write_bytes(&bytes).unwrap();
}

/// Runs each kernel after `spoil`, and passes on its outcome with the values of `role` before and after.
pub fn run_spoilt(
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
    let narrow = [1 << 20, -2, i32::MAX, i32::MIN].map(|value| ("int32", value.into()));
    // Cut to 32 bits, these two would be in range.
    let wide = [
        ("int64", (1 << 32) + 1),
        ("int64", -(1 << 32)),
        ("uint32", 1 << 31),
    ];
    for (index_dtype, value) in narrow.into_iter().chain(wide) {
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
            let dtype_key = op(name)
                .keys()
                .iter()
                .find(|key| key.name == format!("{role}_dtype"));
            let shape = &shape.clone().with(dtype_key.unwrap().name, index_dtype);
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
