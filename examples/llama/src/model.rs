//! The kinds of model that run here, each a Llama with a few changes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Config, config::check_sizes};

/// What `transformers` takes for a dense Qwen3 that does not state it.
const QWEN3_HEAD_DIM: usize = 128;

/// A model of the type `llama`, `qwen3` or `qwen3_moe`.
#[derive(Clone, Debug)]
pub struct Model {
    /// What it has in common with a Llama.
    pub config: Config,
    pub(crate) has_qk_norm: bool,
    pub(crate) experts: Option<Experts>,
}

/// The mixture of experts in place of an MLP. The names are Hugging Face's.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Experts {
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    #[serde(default)]
    pub norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl From<Config> for Model {
    fn from(config: Config) -> Self {
        Self {
            config,
            has_qk_norm: false,
            experts: None,
        }
    }
}

impl Model {
    /// The geometry `llama-3.2-1b`, `qwen3-30b-a3b`, `tiny` or `tiny-moe`.
    pub fn named(name: &str) -> Result<Self> {
        let [
            hidden,
            layers,
            heads,
            kv_heads,
            experts,
            top_k,
            inner,
            vocabulary,
        ] = match name {
            "llama-3.2-1b" | "tiny" => return Config::named(name).map(Self::from),
            "qwen3-30b-a3b" => [2048, 48, 32, 4, 128, 8, 768, 151_936],
            "tiny-moe" => [256, 2, 4, 2, 6, 2, 192, 500],
            _ => bail!(
                "unknown geometry {name:?}; expected llama-3.2-1b, qwen3-30b-a3b, tiny or tiny-moe"
            ),
        };
        Self::from_json(json!({
            "model_type": "qwen3_moe", "hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": QWEN3_HEAD_DIM,
            "num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": true,
            "moe_intermediate_size": inner, "intermediate_size": top_k * inner,
            "max_position_embeddings": 40_960, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        }))
    }

    /// Reads a `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::from_json(serde_json::from_slice(&std::fs::read(path)?)?);
        read().with_context(|| path.display().to_string())
    }

    fn from_json(mut json: Value) -> Result<Self> {
        let mut experts = None;
        match json["model_type"].as_str() {
            Some("llama") => return Config::from_json(json).map(Self::from),
            Some("qwen3") if json["head_dim"].is_null() => json["head_dim"] = QWEN3_HEAD_DIM.into(),
            Some("qwen3") => {}
            Some("qwen3_moe") => experts = Some(Experts::from_json(json.clone())?),
            _ => bail!(
                "model_type is {}, but only llama, qwen3 and qwen3_moe run here",
                json["model_type"]
            ),
        }
        Ok(Self {
            config: Config::from_json(json)?,
            has_qk_norm: true,
            experts,
        })
    }

    /// The elements of its matrices. It is a float, as a `config.json` can state any size.
    pub(crate) fn matrix_elements(&self) -> f64 {
        let config = &self.config;
        let q_and_output_rows = 2 * config.num_attention_heads * config.head_dim;
        let k_and_v_rows = 2 * config.num_key_value_heads * config.head_dim;
        let attention_rows = (q_and_output_rows + k_and_v_rows) as f64;
        let mlp_rows = |layer| match self.experts_of(layer) {
            // The router has one more row for each expert.
            Some(experts) => experts.num_experts * (3 * experts.moe_intermediate_size + 1),
            None => 3 * config.intermediate_size,
        };
        let layers = 0..config.num_hidden_layers;
        let layer_rows = layers.map(|layer| attention_rows + mlp_rows(layer) as f64);
        let tables = if config.tie_word_embeddings { 1 } else { 2 };
        let rows = layer_rows.sum::<f64>() + (tables * config.vocab_size) as f64;
        rows * config.hidden_size as f64
    }

    /// `None` for a layer with a dense MLP.
    pub(crate) fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| {
            let mut dense_layers = experts.mlp_only_layers.iter().flatten();
            (layer + 1).is_multiple_of(experts.decoder_sparse_step.unwrap_or(1))
                && dense_layers.all(|&dense| dense != layer)
        })
    }
}

impl Experts {
    fn from_json(mut json: Value) -> Result<Self> {
        // Version 5 of `transformers` saves it under this name.
        if json["num_experts"].is_null() {
            json["num_experts"] = json["num_local_experts"].clone();
        }
        let sizes = [
            "num_experts",
            "num_experts_per_tok",
            "moe_intermediate_size",
        ];
        check_sizes(&json, &sizes)?;
        let experts = Self::deserialize(&json)?;
        ensure!(
            experts.num_experts_per_tok <= experts.num_experts,
            "num_experts_per_tok is {}, but there are only {} experts",
            experts.num_experts_per_tok,
            experts.num_experts
        );
        ensure!(
            experts.decoder_sparse_step != Some(0),
            "decoder_sparse_step is 0"
        );
        Ok(experts)
    }
}
