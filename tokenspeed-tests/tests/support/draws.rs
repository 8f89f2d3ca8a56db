//! Random problems for the built-in ops.

use rand::{
    RngExt, SeedableRng,
    rngs::SmallRng,
    seq::{IndexedRandom, SliceRandom},
};
use tokenspeed_kernel::{DType, Key, KeyKind, OpTable, OperandSpec, Shape, shape};

/// What the fastest GPU kernels need of a row's start.
const ALIGNMENT_BYTES: usize = 16;

/// The options that attention and rope share.
const ATTENTION_OPTIONS: [&str; 10] = [
    "max_seqlen_q",
    "logit_cap",
    "sinks",
    "lse",
    "fp8_cache",
    "k_scale",
    "v_scale",
    "qk_norm",
    "norm_eps",
    "norm_offset",
];

pub struct Draws {
    random: SmallRng,
    /// Whether rows are whole multiples of 16 bytes.
    has_aligned_rows: bool,
}

impl Draws {
    /// With an even seed, rows are aligned.
    pub fn new(seed: u64) -> Self {
        Self {
            random: SmallRng::seed_from_u64(seed),
            has_aligned_rows: seed.is_multiple_of(2),
        }
    }

    fn up_to(&mut self, limit: usize) -> usize {
        self.random.random_range(1..=limit)
    }

    fn flag(&mut self) -> bool {
        self.random.random()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn row(&self, len: usize) -> usize {
        len.next_multiple_of(if self.has_aligned_rows {
            ALIGNMENT_BYTES
        } else {
            1
        })
    }

    /// A ragged shape with options, for contiguous operands and int32 indices.
    pub fn shape(&mut self, op: &str, dtype: DType) -> Shape {
        let most_rows = self.pick(&[16, 300, 300]);
        let m = self.up_to(most_rows);
        let n = self.up_to(400).next_multiple_of(self.pick(&[1, 8]));
        let k = self.up_to(700);
        let k = self.row(k);
        let batch = self.up_to(6);
        match op {
            "gemm.mm" => self.mm([m, n, k], dtype),
            "gemm.mm_w4" => self.mm_w4([m, n, k]),
            "gemm.bmm" => shape!(B = batch, M = m, N = n, K = k),
            "norm.rmsnorm" => shape!(M = m, N = k * batch, residual = self.flag()),
            "activation.silu_and_mul" => shape!(M = m, N = k * batch),
            "sampling.argmax" => shape!(M = 5 * batch, N = k * m),
            "quantization.fp8_with_scale" => {
                let granularity = self.pick(&["token", "tensor", "token_group"]);
                shape!(M = m, K = k * self.pick(&[1, 8]), granularity = granularity)
            }
            "embedding.rope" => {
                let pairs = self.up_to(70);
                let rotated_pairs = self.up_to(pairs);
                self.heads(&[1, 3, 4, 18])
                    .with("num_tokens", m)
                    .with("head_size", self.row(2 * pairs))
                    .with("rotary_dim", self.row(2 * rotated_pairs))
                    .with("interleaved", self.flag())
                    .with("cache_write", self.flag())
            }
            "attention.decode" => self
                .attention(&[1, 3, 4, 18])
                .with("batch", batch)
                .with("seq_len", k * self.up_to(2))
                .with("page_size", self.page_size())
                .with("ragged", true),
            "attention.mha_prefill" => self
                .attention(&[1, 2])
                .with("batch_size", batch)
                .with("max_seqlen", n)
                .with("total_q", self.packed_tokens(batch, n)),
            "attention.mha_extend_with_kvcache" => {
                let queries = self.up_to(70);
                let shape = self
                    .attention(&[1, 3])
                    .with("batch_size", batch)
                    .with("max_seqlen_q", queries)
                    .with("total_q", self.packed_tokens(batch, queries))
                    .with("is_causal", self.flag());
                self.cached_lengths(shape, queries)
            }
            "attention.mla_decode_with_kvcache" => {
                let queries = self.up_to(4);
                let mut shape = shape!(batch_size = batch, q_len = queries);
                shape.set("num_q_heads", self.pick(&[1, 3, 16, 40]));
                shape.set("kv_lora_rank", self.pick(&[40, 512, 512]));
                if self.flag() {
                    shape.set("window", self.up_to(200));
                }
                self.cached_lengths(shape, queries)
            }
            "attention.mla_prefill" => {
                let queries = self.up_to(100);
                let keys = self.up_to(200);
                self.heads(&[1, 2])
                    .with("batch_size", batch)
                    .with("max_seqlen_q", queries)
                    .with("total_q", self.packed_tokens(batch, queries))
                    .with("max_seqlen_kv", keys)
                    .with("total_kv", self.packed_tokens(batch, keys))
                    .with("non_causal", self.flag())
            }
            "attention.attn_merge_state" => shape!(
                total_q = m,
                num_heads = batch,
                head_dim = k,
                lse_scale_log2 = self.flag(),
            ),
            "mlp.decode" => shape!(
                M = self.up_to(8),
                hidden = 64 * batch,
                intermediate = 64 * self.up_to(12),
                blocks = self.up_to(3),
            ),
            "moe.topk" => self.routing(m),
            "moe.apply" => self.experts([m, n, k.div_ceil(2)]),
            "sampling.sample" => {
                let shape = shape!(M = 5 * m, N = n);
                self.with_any(shape, &["temperature", "top_k", "top_p", "min_p"])
            }
            _ => panic!("{op} needs ragged shapes"),
        }
    }

    fn with_any(&mut self, mut shape: Shape, flags: &[&'static str]) -> Shape {
        for flag in flags {
            shape.set(flag, self.flag());
        }
        shape
    }

    fn routing(&mut self, tokens: usize) -> Shape {
        let groups = self.pick(&[1, 1, 3, 8]);
        let top_groups = self.up_to(groups);
        let group_size = self.up_to(300 / groups);
        let mut shape = shape!(
            tokens = tokens,
            experts = groups * group_size,
            top_k = self.up_to(10).min(top_groups * group_size),
            score_function = self.pick(&["softmax", "sigmoid", "sqrt_softplus"]),
        );
        if groups > 1 {
            shape.set("groups", groups);
            shape.set("top_groups", top_groups);
        }
        self.with_any(shape, &["bias", "renormalize", "scale"])
    }

    fn experts(&mut self, [tokens, hidden, intermediate]: [usize; 3]) -> Shape {
        let weight_format = self.pick(&["unquantized", "fp8", "mxfp4"]);
        // A byte holds two weights of mxfp4.
        let per_byte = if weight_format == "mxfp4" { 2 } else { 1 };
        let row = |len: usize| per_byte * self.row(len.div_ceil(per_byte));
        let rows = [hidden, intermediate].map(row);
        // Quantized weights have code of their own for rows of such lengths.
        let unit = self.pick(&[1, 1, 64]);
        let [hidden, intermediate] = rows.map(|len| len.next_multiple_of(unit));
        let shape = shape!(
            tokens = tokens.div_ceil(self.pick(&[1, 4, 4, 16])),
            hidden = hidden,
            intermediate = intermediate,
            experts = self.up_to(12),
            top_k = self.up_to(4),
            weight_format = weight_format,
        );
        let shape = self.with_any(shape, &["bias", "interleaved", "skewed"]);
        self.with_any(shape, &["swiglu_alpha", "swiglu_beta", "swiglu_limit"])
    }

    fn mm(&mut self, [m, n, k]: [usize; 3], dtype: DType) -> Shape {
        let shape = shape!(M = m, N = n, K = k, bias = self.flag(), alpha = self.flag());
        if dtype != DType::F8E4M3 {
            // Few rows of 16 bits have a kernel for long matrices.
            return shape.with("K", if m <= 16 { k * self.pick(&[1, 17]) } else { k });
        }
        // Few rows of fp8 have a kernel for wide matrices.
        let shape = shape.with("N", if m <= 16 { n * self.pick(&[1, 50]) } else { n });
        match self.pick(&["tensor", "a_channel", "b_channel", "channel", "block"]) {
            "block" => shape.with("block_scales", true),
            format => shape.with("scales", format),
        }
    }

    fn mm_w4(&mut self, [m, n, k]: [usize; 3]) -> Shape {
        let k = k.next_multiple_of(2) * self.pick(&[1, 1, 5]);
        let shape = shape!(M = m, N = n, K = k, bias = self.flag());
        match self.pick(&[None, Some(32usize), Some(64), Some(128)]) {
            None => shape.with("mxfp4", true),
            Some(group_size) => shape
                .with("group_size", group_size)
                .with("zero_points", self.flag()),
        }
    }

    fn heads(&mut self, group_sizes: &[usize]) -> Shape {
        let kv_heads = self.up_to(3);
        shape!(
            num_q_heads = kv_heads * self.pick(group_sizes),
            num_kv_heads = kv_heads
        )
    }

    fn attention(&mut self, group_sizes: &[usize]) -> Shape {
        let mut shape = self.heads(group_sizes);
        shape.set("head_dim", self.pick(&[64, 64, 128, 128, 256]));
        shape.set("scale", self.flag());
        if self.flag() {
            shape.set("window", self.up_to(300));
        }
        shape
    }

    /// TMA takes only multiples of 8.
    fn page_size(&mut self) -> usize {
        self.up_to(70).next_multiple_of(self.pick(&[1, 8, 16]))
    }

    fn packed_tokens(&mut self, batch: usize, longest: usize) -> usize {
        longest + self.random.random_range(0..=(batch - 1) * longest / 2)
    }

    /// The keys of a paged op that states a maximum.
    fn cached_lengths(&mut self, mut shape: Shape, queries: usize) -> Shape {
        let max = queries + self.up_to(300);
        shape.set("max_seqlen_k", max);
        shape.set("page_size", self.page_size());
        if self.flag() {
            return shape.with("ragged", true);
        }
        shape
            .with("seq_len", self.up_to(max))
            .with("len_deviation", self.up_to(max))
    }

    /// The shape with any of the [`ATTENTION_OPTIONS`] that the op has.
    pub fn attention_options(&mut self, op: &OpTable, mut shape: Shape) -> Shape {
        for name in ATTENTION_OPTIONS {
            let is_option = |key: &&Key| key.name == name && key.is_option();
            let is_scale = ["k_scale", "v_scale"].contains(&name);
            match op.keys().iter().find(is_option).map(|key| key.kind) {
                Some(KeyKind::Flag) if is_scale && !shape.flag("fp8_cache") => {}
                Some(KeyKind::Flag) => shape.set(name, self.flag()),
                Some(_) => shape.set(name, self.pick(&[1, 1, 2, 5, 8])),
                None => {}
            }
        }
        shape
    }

    /// The shape with any layout and index dtypes that the op allows.
    pub fn storage(&mut self, op: &OpTable, mut shape: Shape) -> Shape {
        for key in op.keys() {
            match key.kind {
                KeyKind::Choice(dtypes) if key.name.ends_with("_dtype") => {
                    shape.set(key.name, self.pick(dtypes))
                }
                _ if key.name == "strided" => shape.set(key.name, self.flag()),
                _ if key.name == "b_transposed" => {
                    shape.set(key.name, self.random.random_ratio(1, 3))
                }
                _ => {}
            }
        }
        shape
    }

    /// Gives padded operands other gaps, and stores their outer dimensions in any order.
    pub fn scramble(&mut self, specs: &mut [OperandSpec]) {
        let keeps_alignment = self.random.random_ratio(2, 3);
        for spec in specs {
            let Some(strides) = &mut spec.strides else {
                continue;
            };
            let mut order = Vec::from_iter(0..strides.len());
            order.sort_by_key(|&dim| strides[dim]);
            order[1..].shuffle(&mut self.random);

            let unit = if keeps_alignment {
                ALIGNMENT_BYTES / spec.dtype.size()
            } else {
                1
            };
            let mut stride = 1;
            for dim in order {
                strides[dim] = stride;
                stride = (stride * spec.dims[dim]).next_multiple_of(unit)
                    + unit * self.random.random_range(0..4);
            }
        }
    }
}
