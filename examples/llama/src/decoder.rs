//! The forward pass, one op at a time.

use anyhow::{Result, ensure};
use tokenspeed_kernel::{
    self as kernel, DType, Device, Tensor, View, ViewMut,
    ops::{
        attention::{Decode, MhaPrefill, decode, mha_prefill},
        embedding::{Rope, rope},
        gemm::{Mm, mm},
        norm::{RmsNorm, rmsnorm},
        sampling::{Argmax, argmax},
        step::{Step, Tasks},
    },
    scope,
};

use crate::{
    Generator, Sampling, Weights,
    mlp::Mlp,
    sampler::Sampler,
    step::{Progress, begin_step, embedding},
    tasks::{self, State},
};

const PAGE_SIZE: usize = 64;

/// The tensors between the kernels, for some number of tokens.
pub(crate) struct Activations {
    residual: Tensor,
    normed: Tensor,
    /// Each token's heads of q, then those of k and of v.
    qkv: Tensor,
    attended: Tensor,
    mlp: Mlp,
    /// What a block adds to the residual.
    delta: Tensor,
}

impl Activations {
    fn new(device: &Device, weights: &Weights, tokens: usize) -> kernel::Result<Self> {
        let config = &weights.config;
        let zeros = |dims: &[usize]| Tensor::zeros(device, weights.embeddings.dtype(), dims);
        let hidden = config.hidden_size;
        let heads = config.num_attention_heads;
        let qkv_heads = heads + 2 * config.num_key_value_heads;
        Ok(Self {
            residual: zeros(&[tokens, hidden])?,
            normed: zeros(&[tokens, hidden])?,
            qkv: zeros(&[tokens, qkv_heads * config.head_dim])?,
            attended: zeros(&[tokens, heads, config.head_dim])?,
            mlp: Mlp::new(device, weights, tokens)?,
            delta: zeros(&[tokens, hidden])?,
        })
    }
}

/// The tokens of a pass.
enum Pass<'a> {
    /// Their positions, and the offsets of their one sequence.
    Prefill(&'a Tensor, &'a Tensor),
    /// The one at the cursor.
    Decode,
}

/// A model with the cache of one sequence.
pub struct Decoder<'a> {
    pub(crate) device: Device,
    weights: &'a Weights,
    /// Keys and values by layer.
    caches: Vec<[Tensor; 2]>,
    /// The pages in order, so that a token's slot is its position.
    page_table: Tensor,
    cos_sin: Tensor,
    pub(crate) logits: Tensor,
    /// Without one, the best token is taken.
    sampler: Option<Sampler>,
    pub(crate) progress: Progress,
    /// The tokens in the cache.
    pub(crate) len: usize,
}

impl<'a> Decoder<'a> {
    /// Has room for `capacity` tokens.
    pub fn new(device: &Device, weights: &'a Weights, capacity: usize) -> Result<Self> {
        let (config, dtype, pages) = (
            &weights.config,
            weights.embeddings.dtype(),
            capacity.div_ceil(PAGE_SIZE),
        );
        let most = config.max_position_embeddings;
        ensure!(
            capacity <= most,
            "{capacity} tokens are more than the model's limit of {most}"
        );
        let cache = || {
            Tensor::zeros(
                device,
                dtype,
                &[
                    pages,
                    PAGE_SIZE,
                    config.num_key_value_heads,
                    config.head_dim,
                ],
            )
        };
        let row = |position: usize| {
            let angles = config
                .frequencies
                .iter()
                .map(move |frequency| frequency * position as f64);
            angles
                .clone()
                .map(f64::cos)
                .chain(angles.map(f64::sin))
                .map(|value| value as f32)
        };
        let indices = |len| Tensor::zeros(device, DType::I32, &[len]);
        Ok(Self {
            device: device.clone(),
            weights,
            caches: weights
                .layers
                .iter()
                .map(|_| Ok([cache()?, cache()?]))
                .collect::<Result<_>>()?,
            page_table: Tensor::from_slice(device, &Vec::from_iter(0..pages as i32), &[1, pages])?,
            cos_sin: Tensor::from_slice(
                device,
                &Vec::from_iter((0..capacity).flat_map(row)),
                &[capacity, config.head_dim],
            )?,
            logits: Tensor::zeros(device, dtype, &[1, config.vocab_size])?,
            sampler: None,
            progress: Progress {
                cursor: indices(2)?,
                next: indices(1)?,
                tokens: indices(capacity)?,
            },
            len: 0,
        })
    }

    /// Draws each token at random, instead of taking the best.
    pub fn with_sampling(mut self, sampling: Sampling) -> Result<Self> {
        self.sampler = Some(Sampler::new(&self.device, sampling)?);
        Ok(self)
    }

    /// Runs the prompt, which chooses the first new token.
    pub fn prefill(mut self, prompt: &[i32]) -> Result<Generator<'a>> {
        let (_scope, device, vocabulary) = (
            scope("prefill"),
            &self.device.clone(),
            self.weights.config.vocab_size,
        );
        ensure!(
            (1..=self.progress.tokens.len()).contains(&prompt.len()),
            "the prompt is empty, or too long for the cache"
        );
        ensure!(
            prompt.iter().all(|&token| (token as usize) < vocabulary),
            "a token is not below the model's {vocabulary}"
        );
        let (mut activations, len) = (
            Activations::new(device, self.weights, prompt.len())?,
            prompt.len() as i32,
        );
        let rows = prompt
            .iter()
            .map(|&token| embedding(&self.weights.embeddings, token));
        activations
            .residual
            .write_bytes(&rows.collect::<kernel::Result<Vec<_>>>()?.concat())?;
        let upload = |indices: &[i32]| Tensor::from_slice(device, indices, &[indices.len()]);
        (self.len, self.progress.cursor) = (prompt.len(), upload(&[len - 1, len])?);
        self.forward(
            &mut activations,
            &Pass::Prefill(&upload(&Vec::from_iter(0..len))?, &upload(&[0, len])?),
        )?;
        let activations = Activations::new(device, self.weights, 1)?;
        Ok(Generator::new(self, activations))
    }

    /// From the embeddings in `residual` to the next token.
    fn forward(&mut self, x: &mut Activations, pass: &Pass<'_>) -> kernel::Result<()> {
        let (device, weights, tokens) = (&self.device.clone(), self.weights, x.residual.dims()[0]);
        let eps = weights.config.rms_norm_eps;
        let project = |x: View<'_>, matrix: &Tensor, out: ViewMut<'_>| {
            mm(device, Mm::new(x, matrix.view(), out)?)
        };
        let add_and_normalize = |x: &mut Activations, weight: &Tensor| {
            let op = RmsNorm::new(x.delta.view(), weight.view(), x.normed.view_mut(), eps)?;
            rmsnorm(device, op.with_residual(x.residual.view_mut())?)
        };
        for (index, layer) in weights.layers.iter().enumerate() {
            let attention = scope("attention");
            match index {
                0 => rmsnorm(
                    device,
                    RmsNorm::new(
                        x.residual.view(),
                        layer.attention_norm.view(),
                        x.normed.view_mut(),
                        eps,
                    )?,
                )?,
                _ => add_and_normalize(x, &layer.attention_norm)?,
            }
            self.attend(index, x, pass)?;
            project(
                x.attended
                    .view()
                    .reshape(&[tokens, layer.output.dims()[1]])?,
                &layer.output,
                x.delta.view_mut(),
            )?;
            drop(attention);

            let _mlp = scope("mlp");
            add_and_normalize(x, &layer.mlp_norm)?;
            x.mlp
                .run(device, layer, x.normed.view(), x.delta.view_mut())?;
        }
        let _head = scope("head");
        add_and_normalize(x, &weights.final_norm)?;
        project(
            x.normed.view().rows(tokens - 1..tokens)?,
            weights.head(),
            self.logits.view_mut(),
        )?;
        self.choose()
    }

    /// Moves the cursor on, and takes the chosen token through the model: by `step` if there is one.
    pub(crate) fn take_step(
        &mut self,
        x: &mut Activations,
        step: Option<&mut Step>,
    ) -> kernel::Result<()> {
        let embeddings = &self.weights.embeddings;
        // SAFETY: the generator checked that the cache has room, and the last pass chose among the embeddings.
        unsafe {
            begin_step(
                &self.device,
                embeddings,
                &mut self.progress,
                &mut x.residual,
            )
        }?;
        let Some(step) = step else {
            return self.forward(x, &Pass::Decode);
        };
        step.run(self.tasks()?)?;
        self.choose()
    }

    /// Those of the token at the cursor.
    pub(crate) fn tasks(&mut self) -> kernel::Result<Tasks<'_>> {
        let state = State {
            tokens: self.progress.next.view(),
            lens: self.progress.cursor.view().rows(1..2)?,
            page_table: self.page_table.view(),
            cos_sin: self.cos_sin.view(),
            caches: &mut self.caches,
            logits: self.logits.view_mut(),
        };
        tasks::list(self.weights, state)
    }

    /// From the logits to the next token.
    fn choose(&mut self) -> kernel::Result<()> {
        let device = &self.device;
        let logits = self.logits.view();
        let next = self.progress.next.view_mut();
        match &self.sampler {
            Some(sampler) => sampler.draw(
                device,
                logits,
                self.progress.cursor.view().rows(1..2)?,
                next,
            ),
            None => argmax(device, Argmax::new(logits, next)?),
        }
    }

    /// From `normed` to `attended`.
    fn attend(&mut self, layer: usize, x: &mut Activations, pass: &Pass<'_>) -> kernel::Result<()> {
        let device = &self.device;
        let config = &self.weights.config;
        let tokens = x.normed.dims()[0];
        let heads = config.num_attention_heads;
        let kv_heads = config.num_key_value_heads;

        let projection = self.weights.layers[layer].qkv.view();
        mm(
            device,
            Mm::new(x.normed.view(), projection, x.qkv.view_mut())?,
        )?;
        // Strided views of the one product: nothing is copied.
        let qkv = x
            .qkv
            .view_mut()
            .reshape(&[tokens, heads + 2 * kv_heads, config.head_dim])?;
        let (mut q, kv) = qkv.split(1, heads)?;
        let (mut k, v) = kv.split(1, kv_heads)?;
        let v = v.into_view();

        let cursor = self.progress.cursor.view();
        let positions = match pass {
            Pass::Prefill(positions, _) => positions.view(),
            Pass::Decode => cursor.rows(0..1)?,
        };
        let slots = positions.clone();
        let [k_cache, v_cache] = &mut self.caches[layer];
        let mut op = Rope::new(q.reborrow(), k.reborrow(), positions, self.cos_sin.view())?;
        if let Some([q_weight, k_weight]) = &self.weights.layers[layer].qk_norm {
            op = op.with_qk_norm(q_weight.view(), k_weight.view())?;
            op = op.with_norm_eps(config.rms_norm_eps)?;
        }
        let op = op.with_cache_write(v.clone(), slots, k_cache.view_mut(), v_cache.view_mut())?;
        rope(device, op)?;

        let q = q.into_view();
        let out = x.attended.view_mut();
        match pass {
            Pass::Prefill(_, offsets) => {
                let op = MhaPrefill::new(q, k.into_view(), v, offsets.view(), out, tokens)?;
                mha_prefill(device, op)
            }
            Pass::Decode => {
                let table = self.page_table.view();
                let lens = cursor.rows(1..2)?;
                let op = Decode::new(
                    q,
                    k_cache.view(),
                    v_cache.view(),
                    table,
                    lens,
                    out,
                    self.len,
                )?;
                decode(device, op)
            }
        }
    }
}
