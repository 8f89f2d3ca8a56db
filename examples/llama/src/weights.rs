//! A model's matrices, on its device.

use anyhow::{Result, ensure};
use tokenspeed_kernel::{DType, Device, Tensor};

use crate::{Config, Model, Source, model::Experts, random::Random, source::Index};

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    /// The rows of q, then those of k and of v.
    pub qkv: Tensor,
    /// The weights for a head of q, and for one of k.
    pub qk_norm: Option<[Tensor; 2]>,
    pub output: Tensor,
    pub mlp_norm: Tensor,
    /// If the layer has one, the next two have a matrix for each expert.
    pub router: Option<Router>,
    /// The rows of gate, then those of up.
    pub gate_up: Tensor,
    pub down: Tensor,
}

pub(crate) struct Router {
    pub matrix: Tensor,
    pub top_k: usize,
    pub renormalizes: bool,
}

/// A loaded model.
pub struct Weights {
    pub(crate) config: Config,
    pub(crate) experts: Option<Experts>,
    pub(crate) embeddings: Tensor,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: Tensor,
    untied_head: Option<Tensor>,
}

impl Weights {
    /// Converts each tensor of a Llama to `dtype`, and puts it on `device`.
    pub fn load(config: Config, source: &Source, device: &Device, dtype: DType) -> Result<Self> {
        Self::load_model(config.into(), source, device, dtype)
    }

    /// The same for any kind of model.
    pub fn load_model(
        model: Model,
        source: &Source,
        device: &Device,
        dtype: DType,
    ) -> Result<Self> {
        check_that_it_fits(&model, device, dtype)?;
        let loader = Loader {
            model: &model,
            index: source.index()?,
            device,
            dtype,
        };
        let config = &model.config;
        let per_token = |name| loader.weight(name, &[config.vocab_size, config.hidden_size]);
        let layers = (0..config.num_hidden_layers).map(|index| loader.layer(index));
        Ok(Self {
            embeddings: per_token("model.embed_tokens")?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: loader.weight("model.norm", &[config.hidden_size])?,
            untied_head: (!config.tie_word_embeddings)
                .then(|| per_token("lm_head"))
                .transpose()?,
            config: model.config,
            experts: model.experts,
        })
    }

    pub(crate) fn head(&self) -> &Tensor {
        self.untied_head.as_ref().unwrap_or(&self.embeddings)
    }

    /// The bytes of the matrices that one token passes through.
    pub fn bytes_per_token(&self) -> usize {
        let of_layer = |layer: &Layer| {
            let mut mlp = layer.gate_up.byte_len() + layer.down.byte_len();
            if let Some(Router { matrix, top_k, .. }) = &layer.router {
                mlp = matrix.byte_len() + mlp / matrix.dims()[0] * top_k;
            }
            layer.qkv.byte_len() + layer.output.byte_len() + mlp
        };
        self.layers.iter().map(of_layer).sum::<usize>() + self.head().byte_len()
    }
}

/// Linux grants more memory than it has, and kills the process that fills it.
fn check_that_it_fits(model: &Model, device: &Device, dtype: DType) -> Result<()> {
    let needed_gb = model.matrix_elements() * dtype.size() as f64 / 1e9;
    let device_gb = device.info().memory_bytes as f64 / 1e9;
    ensure!(
        needed_gb <= device_gb,
        "the weights take {needed_gb:.1} GB in {dtype}, but {} has {device_gb:.1} GB",
        device.id()
    );
    Ok(())
}

struct Loader<'a> {
    model: &'a Model,
    index: Index<'a>,
    device: &'a Device,
    dtype: DType,
}

impl Loader<'_> {
    fn tensor(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        self.joined([(name.into(), dims.into())], dims)
    }

    /// The tensors of these names and dimensions, one after the other.
    fn joined(
        &self,
        parts: impl IntoIterator<Item = (String, Vec<usize>)>,
        dims: &[usize],
    ) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.device, self.dtype, dims)?;
        let fills_on_gpu = matches!(self.index, Index::Random) && self.device.id().is_cuda();
        let mut start = 0;
        for (name, dims) in parts {
            let end = start + dims.iter().product::<usize>();
            if fills_on_gpu {
                let len = tensor.len();
                let part = tensor.view_mut().reshape(&[len])?.rows(start..end)?;
                Random::new(&name, &dims).fill_on_gpu(self.device, part)?;
            } else {
                let bytes = self.index.bytes(&name, &dims, self.dtype)?;
                tensor.write_bytes_at(start * self.dtype.size(), &bytes)?;
            }
            start = end;
        }
        Ok(tensor)
    }

    fn weight(&self, module: &str, dims: &[usize]) -> Result<Tensor> {
        self.tensor(&format!("{module}.weight"), dims)
    }

    /// The matrices of these modules one below the other, each with so many rows.
    fn stacked(
        &self,
        modules: impl IntoIterator<Item = (String, usize)>,
        dims: &[usize],
    ) -> Result<Tensor> {
        let columns = dims[dims.len() - 1];
        let part = |(module, rows)| (format!("{module}.weight"), vec![rows, columns]);
        self.joined(modules.into_iter().map(part), dims)
    }

    fn layer(&self, index: usize) -> Result<Layer> {
        let config = &self.model.config;
        let hidden = config.hidden_size;
        let q = config.num_attention_heads * config.head_dim;
        let kv = config.num_key_value_heads * config.head_dim;
        let name = |module: &str| format!("model.layers.{index}.{module}");

        let qkv = [("q", q), ("k", kv), ("v", kv)];
        let qkv = qkv.map(|(part, rows)| (name(&format!("self_attn.{part}_proj")), rows));
        let head_norm = |module| self.weight(&name(module), &[config.head_dim]);
        let qk_norm = match self.model.has_qk_norm {
            true => Some([
                head_norm("self_attn.q_norm")?,
                head_norm("self_attn.k_norm")?,
            ]),
            false => None,
        };
        let experts = self.model.experts_of(index);
        let router = experts.map(|experts| self.router(&name("mlp.gate"), experts));
        let router = router.transpose()?;
        let [gate_up, down] = match experts {
            Some(experts) => self.experts(&name("mlp.experts"), experts)?,
            None => self.mlps(&[name("mlp")], &[], config.intermediate_size)?,
        };
        Ok(Layer {
            attention_norm: self.weight(&name("input_layernorm"), &[hidden])?,
            qkv: self.stacked(qkv, &[q + 2 * kv, hidden])?,
            qk_norm,
            output: self.weight(&name("self_attn.o_proj"), &[hidden, q])?,
            mlp_norm: self.weight(&name("post_attention_layernorm"), &[hidden])?,
            router,
            gate_up,
            down,
        })
    }

    fn router(&self, module: &str, experts: &Experts) -> Result<Router> {
        let dims = [experts.num_experts, self.model.config.hidden_size];
        Ok(Router {
            matrix: self.weight(module, &dims)?,
            top_k: experts.num_experts_per_tok,
            renormalizes: experts.norm_topk_prob,
        })
    }

    /// A checkpoint has the experts one by one, or stacked already.
    fn experts(&self, module: &str, experts: &Experts) -> Result<[Tensor; 2]> {
        let hidden = self.model.config.hidden_size;
        let inner = experts.moe_intermediate_size;
        let count = experts.num_experts;
        let gate_up = format!("{module}.gate_up_proj");
        if self.index.is_in_a_file(&gate_up) {
            return Ok([
                self.tensor(&gate_up, &[count, 2 * inner, hidden])?,
                self.tensor(&format!("{module}.down_proj"), &[count, hidden, inner])?,
            ]);
        }
        let modules = Vec::from_iter((0..count).map(|expert| format!("{module}.{expert}")));
        self.mlps(&modules, &[count], inner)
    }

    /// The gate and up of all these MLPs, and their down, with `outer_dims` before a matrix's own.
    fn mlps(&self, modules: &[String], outer_dims: &[usize], inner: usize) -> Result<[Tensor; 2]> {
        let hidden = self.model.config.hidden_size;
        let gate_up = modules
            .iter()
            .flat_map(|mlp| ["gate", "up"].map(|part| (format!("{mlp}.{part}_proj"), inner)));
        let down = modules
            .iter()
            .map(|mlp| (format!("{mlp}.down_proj"), hidden));
        Ok([
            self.stacked(gate_up, &[outer_dims, &[2 * inner, hidden]].concat())?,
            self.stacked(down, &[outer_dims, &[hidden, inner]].concat())?,
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_knows_its_size_before_it_is_loaded() -> Result<()> {
        for geometry in ["tiny", "tiny-moe"] {
            let model = Model::named(geometry)?;
            let expected = model.matrix_elements();
            let weights = Weights::load_model(model, &Source::Random, &Device::cpu(), DType::BF16)?;

            let mut matrices = vec![&weights.embeddings, weights.head()];
            for layer in &weights.layers {
                matrices.extend([&layer.qkv, &layer.output, &layer.gate_up, &layer.down]);
                matrices.extend(layer.router.as_ref().map(|router| &router.matrix));
            }
            let loaded: usize = matrices.iter().map(|matrix| matrix.len()).sum();
            assert_eq!(loaded as f64, expected, "{geometry}");
        }
        Ok(())
    }

    #[test]
    fn a_model_beyond_the_memory_is_refused_with_its_size() -> Result<()> {
        let mut model = Model::named("qwen3-30b-a3b")?;
        model.config.num_hidden_layers *= 1000;
        let loaded = Weights::load_model(model, &Source::Random, &Device::cpu(), DType::BF16);
        let error = loaded.err().expect("it does not fit").to_string();
        assert!(
            error.starts_with("the weights take 59820.4 GB in bf16, but cpu has"),
            "{error}"
        );
        Ok(())
    }
}
