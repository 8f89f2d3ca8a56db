//! A model's matrices, on its device.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use tokenspeed_kernel::{DType, Device, Tensor};

use crate::Config;

/// Where weights come from.
pub enum Source {
    /// Values that depend only on their names, and that bf16 holds exactly.
    Random,
    /// The contents of safetensors files.
    Files(Vec<(PathBuf, Vec<u8>)>),
}

impl Source {
    /// Reads safetensors files.
    pub fn read(paths: Vec<PathBuf>) -> Result<Self> {
        let read = |path: PathBuf| {
            std::fs::read(&path)
                .with_context(|| path.display().to_string())
                .map(|bytes| (path, bytes))
        };
        Ok(Self::Files(
            paths.into_iter().map(read).collect::<Result<_>>()?,
        ))
    }

    /// The elements of the tensor that Hugging Face calls `name`, in `dtype`.
    pub fn bytes(&self, name: &str, dims: &[usize], dtype: DType) -> Result<Vec<u8>> {
        let Self::Files(files) = self else {
            return Ok(random(name, dims, dtype));
        };
        for (path, bytes) in files {
            let file =
                SafeTensors::deserialize(bytes).with_context(|| path.display().to_string())?;
            let Ok(tensor) = file.tensor(name) else {
                continue;
            };
            ensure!(
                tensor.shape() == dims,
                "{name} is {:?}, but the configuration needs {dims:?}",
                tensor.shape()
            );
            let stored = match tensor.dtype() {
                Dtype::BF16 => DType::BF16,
                Dtype::F16 => DType::F16,
                Dtype::F32 => DType::F32,
                other => bail!("{name} is {other:?}, but only BF16, F16 and F32 load here"),
            };
            let value =
                |at: usize| stored.decode(&tensor.data()[at * stored.size()..][..stored.size()]);
            return Ok(if stored == dtype {
                tensor.data().into()
            } else {
                encode(dims, dtype, value)
            });
        }
        bail!("the model's files have no tensor {name}")
    }
}

fn encode(dims: &[usize], dtype: DType, value: impl Fn(usize) -> f64 + Sync) -> Vec<u8> {
    let mut bytes = vec![0; dims.iter().product::<usize>() * dtype.size()];
    bytes
        .par_chunks_exact_mut(dtype.size())
        .enumerate()
        .for_each(|(at, element)| dtype.encode(value(at), element));
    bytes
}

/// A matrix about keeps the size of a vector, and a norm's weights are near 1.
fn random(name: &str, dims: &[usize], dtype: DType) -> Vec<u8> {
    let mix =
        |state: u64, input: u64| (state ^ state >> 29 ^ input).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let seed = name.bytes().fold(0, |state, byte| mix(state, byte.into()));
    let (centre, step) = match dims {
        [_, columns] => (0.0, 2f64.powi(-6 - columns.ilog2() as i32 / 2)),
        _ => (0.75, 2f64.powi(-8)),
    };
    encode(dims, dtype, |at| {
        centre
            + step
                * f64::from(
                    (mix(mix(seed, at as u64), 0) >> 56) as i8
                        / if dims.len() == 2 { 1 } else { 2 },
                )
    })
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    /// The rows of q, then those of k and of v.
    pub qkv: Tensor,
    pub output: Tensor,
    pub mlp_norm: Tensor,
    /// The rows of gate, then those of up.
    pub gate_up: Tensor,
    pub down: Tensor,
}

/// A loaded model.
pub struct Weights {
    pub(crate) config: Config,
    pub(crate) embeddings: Tensor,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: Tensor,
    untied_head: Option<Tensor>,
}

impl Weights {
    /// Converts each tensor to `dtype`, and puts it on `device`.
    pub fn load(config: Config, source: &Source, device: &Device, dtype: DType) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (q, kv) = (
            config.num_attention_heads * config.head_dim,
            config.num_key_value_heads * config.head_dim,
        );
        // Tensors of `(name, rows)` one below the other, with the further dimensions `rest`.
        let stack = |prefix: &str, parts: &[(&str, usize)], rest: &[usize]| -> Result<Tensor> {
            let read = |(name, rows): &(&str, usize)| {
                source.bytes(
                    &format!("{prefix}{name}.weight"),
                    &[&[*rows], rest].concat(),
                    dtype,
                )
            };
            let bytes = parts.iter().map(read).collect::<Result<Vec<_>>>()?.concat();
            let mut tensor = Tensor::zeros(
                device,
                dtype,
                &[&[parts.iter().map(|(_, rows)| rows).sum()], rest].concat(),
            )?;
            tensor.write_bytes(&bytes)?;
            Ok(tensor)
        };
        let layer = |index: usize| {
            let prefix = &format!("model.layers.{index}.");
            Ok(Layer {
                attention_norm: stack(prefix, &[("input_layernorm", hidden)], &[])?,
                qkv: stack(
                    &format!("{prefix}self_attn."),
                    &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)],
                    &[hidden],
                )?,
                output: stack(prefix, &[("self_attn.o_proj", hidden)], &[q])?,
                mlp_norm: stack(prefix, &[("post_attention_layernorm", hidden)], &[])?,
                gate_up: stack(
                    prefix,
                    &[("mlp.gate_proj", inner), ("mlp.up_proj", inner)],
                    &[hidden],
                )?,
                down: stack(prefix, &[("mlp.down_proj", hidden)], &[inner])?,
            })
        };
        let per_token = |name| stack("", &[(name, config.vocab_size)], &[hidden]);
        Ok(Self {
            embeddings: per_token("model.embed_tokens")?,
            layers: (0..config.num_hidden_layers)
                .map(layer)
                .collect::<Result<_>>()?,
            final_norm: stack("", &[("model.norm", hidden)], &[])?,
            untied_head: (!config.tie_word_embeddings)
                .then(|| per_token("lm_head"))
                .transpose()?,
            config,
        })
    }

    pub(crate) fn head(&self) -> &Tensor {
        self.untied_head.as_ref().unwrap_or(&self.embeddings)
    }

    /// The bytes of the matrices that one token passes through.
    pub fn bytes_per_token(&self) -> usize {
        let matrices = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.qkv, &layer.output, &layer.gate_up, &layer.down]);
        matrices.chain([self.head()]).map(Tensor::byte_len).sum()
    }
}
