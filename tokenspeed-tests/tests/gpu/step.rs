//! The whole decode step, against the same tasks in fp32 on the CPU.

use std::collections::BTreeMap;

use rand::{
    RngExt, SeedableRng,
    rngs::SmallRng,
    seq::{IndexedRandom, SliceRandom},
};
use tokenspeed_kernel::{
    DType, Device, Error, Graph, Result, Tensor, bf16, f16,
    megakernel::mega_kernel_profile,
    ops::step::{Attention, Experts, Schedule, Step, Tasks},
};

use crate::gpu;

const EPS: f32 = 0.125;
/// Of router logits whose deviation is about 1. Rounding may swap two experts that are closer.
const CLEAR_GAP: f32 = 0.05;
const OUTPUTS: [&str; 5] = [
    "attended",
    "after_mlp",
    "router_logits",
    "after_experts",
    "logits",
];

#[derive(Clone, Copy, Debug)]
struct Sizes {
    seed: u64,
    sequences: usize,
    hidden: usize,
    inner: usize,
    kv_heads: usize,
    group: usize,
    dim: usize,
    page_size: usize,
    max_len: usize,
    experts: usize,
    top_k: usize,
    vocabulary: usize,
}

impl Sizes {
    fn drawn(seed: u64) -> Self {
        let random = &mut SmallRng::seed_from_u64(seed);
        let mut pick = |choices: &[usize]| *choices.choose(random).unwrap();
        // Each of these is large in turn, which keeps the CPU's part short.
        let large = pick(&[0, 1, 2]);
        Self {
            seed,
            sequences: 1 + seed as usize % 8,
            hidden: if large == 0 { 1088 } else { pick(&[64, 192]) },
            inner: if large == 1 { 576 } else { 64 },
            kv_heads: if large == 2 { 20 } else { pick(&[1, 3]) },
            group: if large == 1 { 16 } else { pick(&[1, 3]) },
            dim: pick(&[64, 128]),
            page_size: pick(&[1, 7, 16, 64]),
            max_len: pick(&[1, 17, if large == 2 { 90 } else { 700 }]),
            experts: if large == 2 { 70 } else { 5 },
            top_k: pick(&[1, 4]),
            vocabulary: pick(&[3, 1201]),
        }
    }
}

/// One layer with both an MLP and experts. Every dtype gets the same values.
struct Model {
    sizes: Sizes,
    inputs: BTreeMap<&'static str, Tensor>,
    caches: [Tensor; 2],
    outputs: [Tensor; 5],
}

impl Model {
    fn new(device: &Device, dtype: DType, sizes: Sizes) -> Result<Self> {
        let Sizes {
            sequences,
            hidden,
            inner,
            kv_heads,
            dim,
            experts,
            vocabulary,
            ..
        } = sizes;
        let random = &mut SmallRng::seed_from_u64(sizes.seed);
        let mut floats = |dtype: DType, dims: &[usize], range: std::ops::Range<f32>| {
            let mut draws = vec![0u8; dims.iter().product()];
            random.fill(&mut draws[..]);
            let levels: [[u8; 4]; 256] = std::array::from_fn(|draw| {
                let value = range.start + (range.end - range.start) * draw as f32 / 255.0;
                let mut level = [0; 4];
                dtype.encode(bf16::from_f32(value).to_f64(), &mut level[..dtype.size()]);
                level
            });
            let mut bytes = Vec::new();
            for draw in draws {
                bytes.extend_from_slice(&levels[usize::from(draw)][..dtype.size()]);
            }
            Tensor::from_bytes(device, dtype, &bytes, dims)
        };
        let q_width = kv_heads * sizes.group * dim;
        let mut inputs = BTreeMap::new();
        for (name, dims) in [
            ("qkv", vec![q_width + 2 * kv_heads * dim, hidden]),
            ("output", vec![hidden, q_width]),
            ("gate_up", vec![2 * inner, hidden]),
            ("down", vec![hidden, inner]),
            ("router", vec![experts, hidden]),
            ("w13", vec![experts, 2 * inner, hidden]),
            ("w2", vec![experts, hidden, inner]),
            ("head", vec![vocabulary, hidden]),
        ] {
            let limit = (3.0 / dims[dims.len() - 1] as f32).sqrt();
            inputs.insert(name, floats(dtype, &dims, -limit..limit)?);
        }
        for (name, len) in [("norm", hidden), ("q_norm", dim), ("k_norm", dim)] {
            inputs.insert(name, floats(dtype, &[len], 0.5..2.0)?);
        }
        inputs.insert(
            "embeddings",
            floats(dtype, &[vocabulary, hidden], -2.0..2.0)?,
        );
        inputs.insert(
            "cos_sin",
            floats(DType::F32, &[sizes.max_len, dim], -1.0..1.0)?,
        );
        let pages = sequences * sizes.max_len.div_ceil(sizes.page_size);
        let mut cache = || floats(dtype, &[pages, sizes.page_size, kv_heads, dim], -2.0..2.0);
        let caches = [cache()?, cache()?];

        let output = |width| Tensor::zeros(device, dtype, &[sequences, width]).unwrap();
        let mut model = Self {
            sizes,
            inputs,
            caches,
            outputs: [q_width, hidden, experts, hidden, vocabulary].map(output),
        };
        let mut table = Vec::from_iter(0..pages);
        table.shuffle(random);
        let tokens = Vec::from_iter((0..sequences).map(|_| random.random_range(0..vocabulary)));
        let mut lens =
            Vec::from_iter((0..sequences).map(|_| random.random_range(1..=sizes.max_len)));
        lens[0] = sizes.max_len;
        model.set_indices(
            device,
            "page_table",
            &table,
            &[sequences, pages / sequences],
        )?;
        model.set_indices(device, "tokens", &tokens, &[sequences])?;
        model.set_indices(device, "lens", &lens, &[sequences])?;
        Ok(model)
    }

    fn set_indices(
        &mut self,
        device: &Device,
        name: &'static str,
        values: &[usize],
        dims: &[usize],
    ) -> Result<()> {
        let dtype = [DType::I32, DType::I64, DType::U32][self.sizes.seed as usize % 3];
        let bytes = values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size()));
        let tensor = Tensor::from_bytes(device, dtype, &Vec::from_iter(bytes), dims)?;
        self.inputs.insert(name, tensor);
        Ok(())
    }

    fn tasks(&mut self) -> Result<Tasks<'_>> {
        let get = |name| self.inputs[name].view();
        let is_like_qwen3 = self.sizes.seed.is_multiple_of(5) || self.sizes.dim == 128;
        let [k_cache, v_cache] = self.caches.each_mut().map(Tensor::view_mut);
        let mut attention = Attention::new(
            k_cache,
            v_cache,
            get("page_table"),
            get("lens"),
            get("cos_sin"),
        );
        if is_like_qwen3 {
            attention = attention.with_qk_norm(get("q_norm"), get("k_norm"), EPS);
        }
        let experts = Experts::new(get("router"), get("w13"), get("w2"), self.sizes.top_k);

        let (mut tasks, x) = Tasks::embed(get("embeddings"), get("tokens"))?;
        let qkv = tasks.linear(x.normalized(get("norm"), EPS), get("qkv"))?;
        let attended = tasks.attention(qkv, attention)?;
        let x = tasks.add_linear(x, attended, get("output"))?;
        let activated = tasks.swiglu(x.normalized(get("norm"), EPS), get("gate_up"))?;
        let after_mlp = tasks.add_linear(x, activated, get("down"))?;
        let normed = after_mlp.normalized(get("norm"), EPS);
        let router_logits = tasks.linear(normed.clone(), get("router"))?;
        let after_experts =
            tasks.add_experts(after_mlp, normed, experts.with_renormalize(is_like_qwen3))?;
        let logits = tasks.linear(after_experts, get("head"))?;
        let results = [attended, after_mlp, router_logits, after_experts, logits];
        for (result, out) in results.into_iter().zip(&mut self.outputs) {
            tasks.store(result, out.view_mut())?;
        }
        Ok(tasks)
    }

    /// The outputs, and then the caches.
    fn results(&self) -> Result<Vec<Vec<f32>>> {
        self.outputs
            .iter()
            .chain(&self.caches)
            .map(Tensor::to_f32)
            .collect()
    }

    fn by_ops(dtype: DType, sizes: Sizes) -> Result<Vec<Vec<f32>>> {
        let mut model = Self::new(&Device::cpu(), dtype, sizes)?;
        model.tasks()?.run_by_ops(&Device::cpu())?;
        model.results()
    }

    fn stepped(&mut self, step: &mut Step) -> Result<Vec<Vec<f32>>> {
        for output in &mut self.outputs {
            output.fill_bytes(Tensor::POISON)?;
        }
        step.run(self.tasks()?)?;
        self.results()
    }
}

fn has_a_clear_choice(logits: &[f32], top_k: usize) -> bool {
    let mut falling = logits.to_vec();
    falling.sort_by(|a, b| b.total_cmp(a));
    falling[top_k - 1] - falling[top_k] > CLEAR_GAP
}

/// The ops in the same dtype show how far rounding alone moves each result. Returns how many
/// sequences' experts were checked.
fn check_against_the_cpu(results: &[Vec<f32>], dtype: DType, sizes: Sizes) -> Result<usize> {
    let exact = Model::by_ops(DType::F32, sizes)?;
    let rounded = Model::by_ops(dtype, sizes)?;
    let router_rows = exact[2].chunks(sizes.experts);
    let is_clear = Vec::from_iter(router_rows.map(|row| has_a_clear_choice(row, sizes.top_k)));
    for (index, name) in OUTPUTS
        .into_iter()
        .chain(["k_cache", "v_cache"])
        .enumerate()
    {
        let width = exact[index].len() / sizes.sequences;
        let follows_routing = ["after_experts", "logits"].contains(&name);
        let checked = (0..exact[index].len()).filter(|at| !follows_routing || is_clear[at / width]);
        let worst_of = |value: &dyn Fn(usize) -> f32| {
            checked
                .clone()
                .map(|at| value(at).abs())
                .max_by(f32::total_cmp)
                .unwrap_or(0.0)
        };
        let error = worst_of(&|at| results[index][at] - exact[index][at]);
        let of_ops = worst_of(&|at| rounded[index][at] - exact[index][at]);
        // Among a few values, the ops may happen to round well.
        let one_rounding = dtype.rounding_error(worst_of(&|at| exact[index][at]).into()) as f32;
        assert!(
            error <= 2.0 * of_ops + 2.0 * one_rounding,
            "{name} in {dtype} is off by {error}, and by ops {of_ops}: {sizes:?}"
        );
    }
    Ok(is_clear.into_iter().filter(|&is_clear| is_clear).count())
}

#[test]
#[ignore = "needs a GPU"]
fn exact_steps_are_right_and_give_the_same_bits_in_every_run_and_schedule() -> Result<()> {
    let device = gpu();
    let mut routed_sequences = 0;
    for seed in 0..24 {
        let sizes = Sizes::drawn(seed);
        let dtype = [DType::BF16, DType::F16][seed as usize / 8 % 2];
        println!("{dtype} {sizes:?}");
        let mut model = Model::new(&device, dtype, sizes)?;
        let mut first = None;
        for schedule in [Schedule::Persistent, Schedule::Fused] {
            let mut step = Step::new(&device, &model.tasks()?, schedule)?;
            // Each tag, and then the first again.
            for _ in 0..3 {
                let results = model.stepped(&mut step)?;
                if first.is_none() {
                    routed_sequences += check_against_the_cpu(&results, dtype, sizes)?;
                }
                assert!(
                    *first.get_or_insert(results.clone()) == results,
                    "{schedule:?} {sizes:?}"
                );
            }
        }
    }
    assert!(routed_sequences > 50, "{routed_sequences}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_layer_of_qwen3_30b_is_right() -> Result<()> {
    let device = gpu();
    let mut routed_sequences = 0;
    for (seed, sequences) in [(0, 1), (1, 1), (2, 8)] {
        let sizes = Sizes {
            seed,
            sequences,
            hidden: 2048,
            inner: 768,
            kv_heads: 4,
            group: 8,
            dim: 128,
            page_size: 16,
            max_len: 1024,
            experts: 128,
            top_k: 8,
            vocabulary: 1201,
        };
        let mut model = Model::new(&device, DType::BF16, sizes)?;
        let mut step = Step::new(&device, &model.tasks()?, Schedule::Persistent)?;
        let routed = check_against_the_cpu(&model.stepped(&mut step)?, DType::BF16, sizes)?;
        println!("the experts of {routed} of {sequences} sequences were checked");
        routed_sequences += routed;
    }
    assert!(routed_sequences > 2, "{routed_sequences}");
    Ok(())
}

/// Real residuals reach tens of thousands, and real embeddings times their norm's weights are tiny.
#[test]
#[ignore = "needs a GPU"]
fn a_norm_in_fp16_neither_overflows_nor_underflows() -> Result<()> {
    const WIDTH: usize = 64;
    let device = gpu();
    let filled = |value: f32, dims: &[usize]| {
        let values = vec![f16::from_f32(value); dims.iter().product()];
        Tensor::from_slice(&device, &values, dims)
    };
    for (x, weight) in [(30_000.0, 4.0), (2f32.powi(-14), 2f32.powi(-12))] {
        let embeddings = filled(x, &[1, WIDTH])?;
        let norm = filled(weight, &[WIDTH])?;
        let mean = filled(1.0 / WIDTH as f32, &[1, WIDTH])?;
        let tokens = Tensor::zeros(&device, DType::I32, &[3])?;
        let mut out = filled(0.0, &[3, 1])?;
        let (mut tasks, x) = Tasks::embed(embeddings.view(), tokens.view())?;
        let result = tasks.linear(x.normalized(norm.view(), 0.0), mean.view())?;
        tasks.store(result, out.view_mut())?;
        Step::new(&device, &tasks, Schedule::Persistent)?.run(tasks)?;
        assert_eq!(out.to_f32()?, [weight; 3]);
    }
    Ok(())
}

/// Four sequences of several pages.
fn batch() -> Sizes {
    Sizes {
        seed: 0,
        sequences: 4,
        hidden: 192,
        inner: 64,
        kv_heads: 2,
        group: 3,
        dim: 64,
        page_size: 16,
        max_len: 300,
        experts: 5,
        top_k: 2,
        vocabulary: 1201,
    }
}

#[test]
#[ignore = "needs a GPU"]
fn exact_no_replay_of_a_graph_reads_the_step_before() -> Result<()> {
    let device = gpu();
    for schedule in [Schedule::Persistent, Schedule::Fused] {
        let mut model = Model::new(&device, DType::BF16, batch())?;
        let mut step = Step::new(&device, &model.tasks()?, schedule)?;
        // SAFETY: the model and the step outlive the graph.
        let graph = unsafe { Graph::capture(&device, || step.run(model.tasks()?)) }?;
        for token in 0..20 {
            let tokens = model.inputs.get_mut("tokens").unwrap();
            tokens.write_bytes(&[i32::to_ne_bytes(token); 4].concat())?;
            graph.replay()?;
            let replayed = model.results()?;
            let mut fresh = Step::new(&device, &model.tasks()?, Schedule::Fused)?;
            assert!(
                model.stepped(&mut fresh)? == replayed,
                "{schedule:?}, token {token}"
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn exact_an_index_out_of_range_spoils_only_its_own_sequence() -> Result<()> {
    let device = gpu();
    let sizes = batch();
    for (name, wrong) in [
        ("tokens", 1201),
        ("tokens", -1),
        ("lens", 0),
        ("lens", 301),
        ("page_table", i32::MAX),
    ] {
        let mut model = Model::new(&device, DType::BF16, sizes)?;
        let mut step = Step::new(&device, &model.tasks()?, Schedule::Persistent)?;
        let right = model.stepped(&mut step)?.swap_remove(4);
        let indices = model.inputs.get_mut(name).unwrap();
        indices.write_bytes_at(0, &i32::to_ne_bytes(wrong))?;
        let logits = model.stepped(&mut step)?.swap_remove(4);
        let (own, others) = logits.split_at(sizes.vocabulary);
        assert!(own.iter().all(|logit| logit.is_nan()), "{name}={wrong}");
        assert!(others == &right[sizes.vocabulary..], "{name}={wrong}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_refuses_other_tensors_and_says_what_it_cannot_run() -> Result<()> {
    let device = gpu();
    let model = |sizes| Model::new(&device, DType::BF16, sizes);
    let mut own = model(batch())?;
    let mut step = Step::new(&device, &own.tasks()?, Schedule::Persistent)?;
    let error = step.run(model(batch())?.tasks()?).unwrap_err();
    assert!(
        error.to_string().contains("not the tasks and tensors"),
        "{error}"
    );

    for (sizes, cause) in [
        (Sizes { dim: 32, ..batch() }, "a layer has 32"),
        (
            Sizes {
                hidden: 40,
                ..batch()
            },
            "not of 40",
        ),
        (
            Sizes {
                experts: 20,
                top_k: 17,
                ..batch()
            },
            "not 17 of 20",
        ),
    ] {
        let refusal = Step::new(&device, &model(sizes)?.tasks()?, Schedule::Persistent).err();
        assert!(
            matches!(&refusal, Some(Error::Unsupported(why)) if why.contains(cause)),
            "{refusal:?}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_cycle_profiler_sees_every_kind_of_task() -> Result<()> {
    let device = gpu();
    let mut model = Model::new(&device, DType::BF16, batch())?;
    let mut step = Step::new(&device, &model.tasks()?, Schedule::Persistent)?;
    let finished = mega_kernel_profile().run(|_| step.run(model.tasks()?))?;
    let trace = finished.trace().unwrap();
    assert!(trace.warnings().is_empty(), "{:?}", trace.warnings());
    let records = &trace.invocations()[0].records;
    let types =
        std::collections::BTreeSet::from_iter(records.iter().map(|record| record.task_type));
    assert_eq!(types.len(), 9);
    Ok(())
}
