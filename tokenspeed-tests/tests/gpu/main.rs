//! Everything that needs a GPU. Run with `--ignored --test-threads 1`: the profiler is the process's one.

mod attention;
mod experts;
mod lost_time;
mod megakernel;
mod one_scale;
mod servers;
mod step;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod tilings;
mod user_cuda;
mod verdicts;

use llama::{Decoder, Model, Source, Weights};
use serde_json::Value;
use support::{
    Sandbox,
    draws::Draws,
    frame, list,
    ops::{self, Checks, op},
    read_json, result_of, total,
};
use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    DType, Data, Device, Expected, Graph, ProfilingConfig, Result, Tensor, View, ViewMut,
    cuda::cudarc::driver::CudaContext,
    ops::{gemm::Mm, step::Schedule},
    profiling, registry, scope, shape, shape_capture,
};

fn gpu() -> Device {
    Device::cuda(0).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpus_references_match_the_hosts_f64() {
    for op in [
        "gemm.mm",
        "gemm.mm_w4",
        "gemm.bmm",
        "attention.decode",
        "attention.mha_prefill",
        "attention.mha_extend_with_kvcache",
        "attention.mla_decode_with_kvcache",
        "attention.mla_prefill",
        "moe.apply",
    ]
    .map(op)
    {
        for (seed, &dtype) in
            (0..8).flat_map(|seed| op.dtypes().iter().map(move |dtype| (seed, dtype)))
        {
            let mut draws = Draws::new(seed);
            let shape = draws.shape(&op.name(), dtype);
            let shape = draws.attention_options(op, shape);
            let [on_host, on_gpu] = [Device::cpu(), gpu()].map(|device| {
                let mut workbench =
                    Workbench::new(&device, op, op.problem(dtype, &shape).unwrap(), 5).unwrap();
                op.reference(&device, workbench.operands()).unwrap()
            });
            assert_eq!(on_host.len(), on_gpu.len());
            for (on_host, on_gpu) in on_host.iter().zip(&on_gpu) {
                assert!(
                    is_same_reference(on_host, on_gpu, dtype),
                    "{} of {} {dtype} {shape}",
                    on_host.role,
                    op.name()
                );
            }
        }
    }
}

fn is_same_reference(on_host: &Expected, on_gpu: &Expected, dtype: DType) -> bool {
    let are_near = |on_host: &[f32], on_gpu: &[f32]| {
        let is_near = |(bound, other): (&f32, &f32)| (other - bound).abs() <= 1e-6 * bound;
        on_host.len() == on_gpu.len() && on_host.iter().zip(on_gpu).all(is_near)
    };
    let mut values = on_host.values.iter().zip(&on_gpu.values);
    let mut bounds = on_host.arithmetic_errors.iter();
    // Two orders of summing in f64 differ by far less than a millionth of what fp32 may.
    let has_same_values = values.all(|(value, other)| {
        let bound = f64::from(*bounds.next().unwrap());
        value == other || (other - value).abs() <= 1e-6 * bound
    });
    let has_same_bounds = are_near(&on_host.arithmetic_errors, &on_gpu.arithmetic_errors)
        && are_near(&on_host.intermediate_errors, &on_gpu.intermediate_errors);
    has_same_values && (dtype == DType::F8E4M3 || has_same_bounds)
}

/// The tests named `exact` use allocations of exactly the tensors' size, so that `compute-sanitizer`
/// sees any stray access.
#[test]
#[ignore = "needs a GPU"]
fn exact_gemms_are_right_on_ragged_shapes() {
    let (device, mut checks) = (gpu(), Checks::default());
    for &dtype in DType::FLOATS {
        for (m, n, k) in [
            (1, 1, 1),
            (17, 129, 257),
            (1000, 1000, 1000),
            (9, 77, 1040),
            (200, 300, 144),
        ] {
            checks.run(
                &device,
                op("gemm.mm"),
                dtype,
                &shape!(M = m, N = n, K = k),
                1,
                0,
            );
        }
    }
    checks.finish();
}

/// One module of tests per op, so that a fault in one leaves the others' processes alone.
macro_rules! test_op {
    ($($module:ident: $name:literal, $seeds:literal;)*) => {$(
        mod $module {
            use super::*;

            #[test]
            #[ignore = "needs a GPU"]
            fn exact_default_shapes_are_right() {
                let mut checks = Checks::default();
                checks.run_default_shapes(&gpu(), op($name));
                checks.finish();
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn no_right_kernel_fails_on_seeded_shapes() {
                let mut checks = Checks::default();
                checks.run_seeds(&gpu(), op($name), 0..$seeds);
                let most_used = checks.finish()[&DType::BF16];
                assert!(most_used > 0.3 || ops::has_exact_kernels(op($name)), "the tolerance is slack");
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn no_right_kernel_fails_in_a_regime() {
                check_regimes($name, $seeds);
            }
        }
    )*};
}

/// The time goes into waiting for the GPU, so threads share the seeds.
fn check_regimes(name: &str, seeds: u64) {
    /// So many reach every regime.
    const SEEDS_PER_THREAD: u64 = 80;
    let threads = (seeds / SEEDS_PER_THREAD).max(1);
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let share = seeds * thread / threads..seeds * (thread + 1) / threads;
            scope.spawn(|| {
                let mut checks = Checks::default();
                checks.run_seeds_in_regimes(&gpu(), op(name), share);
                checks.finish();
            });
        }
    });
}

test_op! {
    mm: "gemm.mm", 320;
    mm_w4: "gemm.mm_w4", 60;
    bmm: "gemm.bmm", 100;
    decode: "attention.decode", 240;
    prefill: "attention.mha_prefill", 100;
    extend: "attention.mha_extend_with_kvcache", 150;
    mla_decode: "attention.mla_decode_with_kvcache", 100;
    mla_prefill: "attention.mla_prefill", 100;
    merge_state: "attention.attn_merge_state", 100;
    rmsnorm: "norm.rmsnorm", 100;
    silu_and_mul: "activation.silu_and_mul", 100;
    rope: "embedding.rope", 100;
    quantization: "quantization.fp8_with_scale", 100;
    argmax: "sampling.argmax", 100;
    sample: "sampling.sample", 100;
    mlp: "mlp.decode", 100;
    moe_topk: "moe.topk", 100;
    moe_apply: "moe.apply", 160;
}

#[test]
#[ignore = "needs a GPU"]
fn exact_indices_out_of_range_touch_nothing_else() {
    ops::check_indices_out_of_range(&gpu());
    ops::check_foreign_values_stay_out(&gpu());
}

#[test]
#[ignore = "needs a GPU"]
fn exact_views_of_fused_and_repeated_tensors_are_right() {
    support::layouts::check_all(&gpu());
}

#[test]
#[ignore = "needs a GPU"]
fn exact_swiglu_and_a_residual_follow_the_bias() {
    support::epilogues::check_all(&gpu()).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn exact_four_bit_weights_mean_what_their_formats_say() {
    support::four_bits::check_all(&gpu());
}

#[test]
#[ignore = "needs a GPU"]
fn every_wrong_kernel_is_caught() {
    support::check_wrong_kernels_are_caught("cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn a_crash_fails_only_its_own_case() {
    support::check_crashes_are_contained("cuda", "faulted the GPU");
}

/// A spin cannot end early, so these bounds hold however busy the machine is.
#[test]
#[ignore = "needs a GPU"]
fn each_timer_sees_all_of_the_work_and_none_hangs() {
    for timer in ["cupti", "events", "graph", "wall"] {
        let line = format!(
            "fixture-bench --op test.first --shapes len=1,ns=50000 --timer {timer} --bench-iters 9 --format json"
        );
        let save = Sandbox::new().run(&line).expect(0).json();
        let median = |kernel| result_of(&save, kernel)["latency"]["p50"].as_f64().unwrap();
        for kernel in [
            "spin",
            "spin_on_side_stream",
            "spin_and_synchronize",
            "spin_after_host_delay",
            "spin_in_halves_with_host_gap",
        ] {
            assert!(
                median(kernel) >= 50.0,
                "{timer} {kernel}: {}",
                median(kernel)
            );
        }
        assert_eq!(result_of(&save, "spin")["timing"]["timer"], timer);
        if timer != "wall" {
            assert!(
                median("spin_after_host_delay").max(median("spin_in_halves_with_host_gap")) < 200.0,
                "{timer} counts host time"
            );
            assert!(!list(&result_of(&save, "spin_and_synchronize")["timing"]["notes"]).is_empty());
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn without_cupti_the_bench_says_so_and_a_program_goes_on() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@CUPTI_PATH=absent.so fixture-bench spin --shapes len=1,ns=1000")
        .expect(0)
        .says("timed by events");
    assert_eq!(
        sandbox
            .run("@CUPTI_PATH=absent.so @PROFILE=1 workload layers")
            .expect(0)
            .says("absent.so")
            .warnings(),
        1
    );
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_run_on_the_applications_own_stream_and_slices() -> Result<()> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let device = Device::from_stream(stream.clone())?;
    let (a, b, mut out) = (
        stream.clone_htod(&[1f32, 2.0])?,
        stream.clone_htod(&[3f32, 4.0])?,
        stream.alloc_zeros::<f32>(1)?,
    );
    let op = Mm::new(
        View::from_cuda(&device, &a, &[1, 2])?,
        View::from_cuda(&device, &b, &[1, 2])?,
        ViewMut::from_cuda(&device, &mut out, &[1, 1])?,
    )?;
    registry()?.kernel("simt_mm")?.run(&device, op)?;
    assert_eq!(stream.clone_dtoh(&out)?, [11.0]);
    assert!(View::from_cuda(&gpu(), &a, &[2]).is_err());
    Ok(())
}

/// Zero matrices to multiply by any kernel.
struct Matrices(Device, [Tensor; 3]);

impl Matrices {
    fn new(m: usize, width: usize) -> Self {
        let device = gpu();
        let tensors =
            [m, width, m].map(|rows| Tensor::zeros(&device, DType::BF16, &[rows, width]).unwrap());
        Self(device, tensors)
    }

    fn multiply(&mut self, kernel: &str) -> Result<()> {
        let Self(device, [a, b, out]) = self;
        registry()?
            .kernel(kernel)?
            .run(device, Mm::new(a.view(), b.view(), out.view_mut())?)
    }

    fn graph(&mut self, kernels: &[&str]) -> Graph {
        // SAFETY: each test keeps its matrices for as long as its graph.
        unsafe {
            Graph::capture(&self.0.clone(), || {
                kernels.iter().try_for_each(|kernel| self.multiply(kernel))
            })
        }
        .unwrap()
    }
}

fn profiled(config: impl FnOnce(ProfilingConfig) -> ProfilingConfig, work: impl FnOnce()) -> Value {
    let sandbox = Sandbox::new();
    let profile = profiling(config(ProfilingConfig::new(sandbox.path("p")))).unwrap();
    work();
    read_json(&profile.finish().unwrap().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn work_lands_under_its_scope_across_threads_and_rounds() {
    for round in 1..=3 {
        let work = |name: &str| {
            let mut matrices = Matrices::new(8, 256);
            let _scope = scope(name);
            (0..1000 * round).for_each(|_| {
                matrices
                    .multiply("mma_mm")
                    .and(matrices.multiply("cublas_mm"))
                    .unwrap()
            });
            let _copies = scope("copies");
            matrices.1[0]
                .fill_bytes(0)
                .and(matrices.1[0].to_bytes())
                .unwrap();
        };
        let tree = profiled(
            |config| config,
            || {
                std::thread::scope(|threads| {
                    ["one", "two"]
                        .into_iter()
                        .for_each(|name| drop(threads.spawn(move || work(name))))
                })
            },
        );
        for thread in ["one", "two"] {
            let ours = frame(&tree, &[thread, "gemm.mm[mma_mm]"]);
            assert_eq!(
                (total(ours, "count"), total(ours, "flops16")),
                (1000 * round, 1000 * round * 2 * 8 * 256 * 256)
            );
            assert!(
                total(frame(&tree, &[thread, "gemm.mm[cublas_mm]"]), "count") >= 1000 * round
                    && total(ours, "time (ns)") > 0
            );
            assert_eq!(
                ["memset", "memcpy DtoH"]
                    .map(|copy| total(frame(&tree, &[thread, "copies", copy]), "count")),
                [1, 1]
            );
        }
        assert!(tree[0]["metrics"]["dropped_records"].is_null());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_replays_of_three_kernels_give_300_records() {
    const KERNELS: [&str; 3] = ["mma_mm", "skinny_mm", "mma_mm"];
    let (sandbox, mut matrices) = (Sandbox::new(), Matrices::new(8, 256));
    let earlier = matrices.graph(&KERNELS);
    let tree = profiled(
        |config| config,
        || {
            let capture = shape_capture(sandbox.path("shapes.json"));
            let graph = {
                let _scope = scope("captured");
                matrices.graph(&KERNELS)
            };
            (0..100).for_each(|_| graph.replay().unwrap());
            drop(capture);
            let _scope = scope("step");
            (0..100).for_each(|_| earlier.replay().unwrap());
        },
    );
    assert_eq!(total(frame(&tree, &["captured"]), "count"), 300);
    assert_eq!(
        total(frame(&tree, &["captured", "gemm.mm[skinny_mm]"]), "flops16"),
        100 * 2 * 8 * 256 * 256
    );
    assert_eq!(total(frame(&tree, &["step", "<graph>"]), "count"), 300);
    assert_eq!(list(&sandbox.json("shapes.json")).len(), 300);
}

#[test]
#[ignore = "needs a GPU"]
fn a_trace_has_each_kernel_after_its_launch() {
    let mut matrices = Matrices::new(8, 256);
    let trace = profiled(
        |config| config.data(Data::Trace),
        || (0..50).for_each(|_| matrices.multiply("mma_mm").unwrap()),
    );
    let times = |key: &str, value: &str| -> Vec<f64> {
        list(&trace["traceEvents"])
            .iter()
            .filter(|event| event[key] == value)
            .map(|event| event["ts"].as_f64().unwrap())
            .collect()
    };
    assert_eq!(
        (times("cat", "kernel").len(), times("ph", "f")),
        (50, times("cat", "kernel"))
    );
    assert!(
        times("ph", "s")
            .iter()
            .zip(times("ph", "f"))
            .all(|(launch, start)| (0.0..1e6).contains(&(start - launch))),
        "{trace}"
    );
}

/// In a process of its own, because what CUPTI can sample depends on the profiles before.
#[test]
#[ignore = "needs a GPU"]
fn pc_sampling_gives_stall_reasons_or_says_why_not() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("workload samples").expect(0);
    let was_sampled_later = total(&sandbox.json("fp16.hatchet")[0], "num_samples") > 0;
    assert_eq!(
        run.err.matches("no samples of 3 of 3").count(),
        usize::from(!was_sampled_later),
        "{}",
        run.err
    );
    let tree = sandbox.json("bf16.hatchet");
    let metrics = &frame(
        &tree,
        &[
            "gemm.mm[mma_mm]",
            "<bf16: K=2048, M=2048, N=2048>",
            "mma_mm_bf16_128",
        ],
    )["metrics"];
    println!("{metrics}");
    let stalls = metrics
        .as_object()
        .unwrap()
        .iter()
        .filter(|(name, _)| name.starts_with("stalled_"))
        .map(|(_, count)| count.as_u64().unwrap());
    assert!(
        metrics["count"] == 3
            && metrics["num_samples"].as_u64() > Some(0)
            && metrics["num_samples"] == stalls.sum::<u64>()
    );
}

#[test]
#[ignore = "needs a GPU"]
fn an_unchanged_program_is_profiled_at_exit() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run("@PROFILE=1 workload layers").expect(0).err, "");
    assert_eq!(
        total(
            frame(
                &sandbox.json("profile.hatchet"),
                &["layer", "gemm.mm[mma_mm]"]
            ),
            "count"
        ),
        2
    );
    sandbox
        .run("plain-bench mma_mm --shapes M=64,N=64,K=64 --proton --format json")
        .expect(0)
        .says(r#""timer": "cupti""#);
    sandbox
        .run("plain-bench summary bench_mma_mm.chrome_trace")
        .expect(0)
        .says("gemm.mm[mma_mm]");
}

/// fp32 on the CPU is the truth, and the CPU in the same dtype shows how far rounding alone moves the logits.
fn check_logits_against_the_cpu(
    geometry: &str,
    dtype: DType,
    prompt_len: i32,
    schedule: Option<Schedule>,
) {
    let model = Model::named(geometry).unwrap();
    let prompt = Vec::from_iter(0..prompt_len);
    let load = |device: &Device, dtype| {
        Weights::load_model(model.clone(), &Source::Random, device, dtype).unwrap()
    };
    let (device, cpu) = (gpu(), Device::cpu());
    let weights = load(&device, dtype);
    let run = |overlaps| {
        let mut generator = Decoder::new(&device.with_overlap(overlaps), &weights, 500)
            .unwrap()
            .prefill(&prompt)
            .unwrap();
        if let Some(schedule) = schedule {
            generator.set_schedule(schedule).unwrap();
        }
        let mut tokens = [
            &prompt[..],
            &[generator.chosen().unwrap()],
            &generator.generate(20).unwrap(),
        ]
        .concat();
        tokens.pop();
        (tokens, generator.logits().unwrap())
    };
    let (tokens, logits) = run(false);
    assert!(
        run(true) == (tokens.clone(), logits.clone()),
        "overlapping changes the result"
    );
    let [exact, rounded] = [DType::F32, dtype].map(|dtype| {
        Decoder::new(&cpu, &load(&cpu, dtype), 500)
            .unwrap()
            .prefill(&tokens)
            .unwrap()
            .logits()
            .unwrap()
    });
    let worst = |logits: &[f32]| {
        logits
            .iter()
            .zip(&exact)
            .map(|(a, b)| (a - b).abs())
            .max_by(f32::total_cmp)
            .unwrap()
    };
    println!(
        "{geometry} in {dtype}, {schedule:?}: the GPU is off by {}, the CPU by {}",
        worst(&logits),
        worst(&rounded)
    );
    assert!(
        worst(&logits) <= 2.0 * worst(&rounded)
            && worst(&rounded) < 0.1 * worst(&vec![0.0; exact.len()])
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_tiny_models_logits_match_the_cpus() {
    for schedule in [None, Some(Schedule::Persistent), Some(Schedule::Fused)] {
        for geometry in ["tiny", "tiny-moe"] {
            for dtype in [DType::BF16, DType::F16] {
                check_logits_against_the_cpu(geometry, dtype, 180, schedule);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn llama_1bs_logits_match_the_cpus() {
    for schedule in [None, Some(Schedule::Persistent)] {
        check_logits_against_the_cpu("llama-3.2-1b", DType::BF16, 50, schedule);
    }
}
