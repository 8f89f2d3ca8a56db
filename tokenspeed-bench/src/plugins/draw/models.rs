//! The sizes of published models.

/// One transformer block of a model.
pub(super) struct Model {
    pub hidden: usize,
    /// `None` for latent attention, whose projections have other shapes.
    pub attention: Option<Attention>,
    /// The inner width of the dense MLP. `None` if the model has only experts.
    pub intermediate: Option<usize>,
    pub has_experts: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Attention {
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl Attention {
    /// One GPU's share. Where the GPUs outnumber the KV heads, each has a copy of one.
    pub fn split_over(self, gpus: usize) -> Self {
        Self {
            q_heads: self.q_heads / gpus,
            kv_heads: self.kv_heads.div_ceil(gpus),
            ..self
        }
    }
}

const fn heads(q_heads: usize, kv_heads: usize, head_dim: usize) -> Option<Attention> {
    Some(Attention {
        q_heads,
        kv_heads,
        head_dim,
    })
}

const fn dense(hidden: usize, attention: Option<Attention>, intermediate: usize) -> Model {
    Model {
        hidden,
        attention,
        intermediate: Some(intermediate),
        has_experts: false,
    }
}

const fn moe(hidden: usize, attention: Option<Attention>, intermediate: Option<usize>) -> Model {
    Model {
        hidden,
        attention,
        intermediate,
        has_experts: true,
    }
}

/// A change to this list changes what every seed draws.
pub(super) const MODELS: &[Model] = &[
    dense(2048, heads(32, 8, 64), 8192),      // Llama-3.2-1B
    dense(4096, heads(32, 8, 128), 14336),    // Llama-3.1-8B
    dense(8192, heads(64, 8, 128), 28672),    // Llama-3.1-70B
    moe(5120, heads(40, 8, 128), None),       // Llama-4-Scout
    dense(2048, heads(16, 8, 128), 6144),     // Qwen3-1.7B
    dense(4096, heads(32, 8, 128), 12288),    // Qwen3-8B
    dense(5120, heads(64, 8, 128), 25600),    // Qwen3-32B
    moe(2048, heads(32, 4, 128), None),       // Qwen3-30B-A3B
    moe(4096, heads(64, 4, 128), None),       // Qwen3-235B-A22B
    moe(6144, heads(96, 8, 128), None),       // Qwen3-Coder-480B
    dense(5120, heads(24, 4, 256), 17408),    // Qwen3.5-27B
    moe(2048, heads(16, 2, 256), None),       // Qwen3.5-35B-A3B
    dense(4096, heads(32, 8, 128), 11008),    // MiMo-7B
    moe(4096, heads(32, 8, 128), None),       // Mixtral-8x7B
    moe(3072, heads(48, 8, 128), None),       // MiniMax-M2.5
    moe(2816, heads(16, 8, 256), Some(2112)), // gemma-4-26B-A4B
    moe(2880, heads(64, 8, 64), None),        // gpt-oss-120b
    moe(7168, None, Some(18432)),             // DeepSeek-V3
];
