//! A step's tasks, each by the ops that define it.

use super::{Attention, Experts, Input, Tasks, tasks::Task};
use crate::{
    DType, Device, Error, Layout, Result, Tensor, View, ViewMut,
    ops::{
        attention::{Decode, decode},
        embedding::{Rope, rope},
        gemm::{Mm, mm},
        moe::{Apply, TopK, apply, topk},
        norm::{RmsNorm, rmsnorm},
    },
};

impl Tasks<'_> {
    /// Runs the list on any device, one op at a time. It waits for the device between tasks, so use
    /// it to check a [`Step`](super::Step), not to serve. An index that is out of range is an error.
    pub fn run_by_ops(self, device: &Device) -> Result<()> {
        let mut runner = Runner {
            device,
            sequences: self.sequences,
            dtype: self.dtype,
            results: Vec::new(),
        };
        for (task, width) in self.list {
            let result = runner.run(task, width)?;
            runner.results.push(result);
        }
        Ok(())
    }
}

struct Runner<'a> {
    device: &'a Device,
    sequences: usize,
    dtype: DType,
    /// By task.
    results: Vec<Tensor>,
}

fn checked_index(name: &str, value: f64, range: std::ops::Range<usize>) -> Result<usize> {
    if value >= range.start as f64 && value < range.end as f64 {
        return Ok(value as usize);
    }
    Err(Error::invalid(format!(
        "{name} {value} is not from {} to {}",
        range.start,
        range.end - 1
    )))
}

impl Runner<'_> {
    fn run(&self, task: Task<'_>, width: usize) -> Result<Tensor> {
        let mut result = self.zeros(self.dtype, width)?;
        match task {
            Task::Embed { embeddings, tokens } => self.embed(&embeddings, &tokens, &mut result)?,
            Task::Linear {
                input,
                weights,
                is_gated,
                residual,
            } => {
                let x = self.read(&input)?;
                let multiply = if is_gated { Mm::swiglu } else { Mm::new };
                let mut op = multiply(x.view(), weights.reborrow(), result.view_mut())?;
                if let Some(residual) = residual {
                    op = op.with_residual(self.results[residual.task].view())?;
                }
                mm(self.device, op)?;
            }
            Task::Attention { qkv, layer } => {
                let mut qkv = self.copy_of(&self.results[qkv.task])?;
                self.attend(qkv.view_mut(), *layer, result.view_mut())?;
            }
            Task::Experts {
                input,
                experts,
                residual,
            } => {
                self.mix(&self.read(&input)?, &experts, result.view_mut())?;
                self.add_to(result.view_mut(), &self.results[residual.task])?;
            }
            Task::Store {
                activation,
                mut out,
            } => out.copy_from(self.device, &self.results[activation.task])?,
        }
        Ok(result)
    }

    fn zeros(&self, dtype: DType, width: usize) -> Result<Tensor> {
        Tensor::zeros(self.device, dtype, &[self.sequences, width])
    }

    fn copy_of(&self, tensor: &Layout) -> Result<Tensor> {
        Tensor::copy_of(self.device, tensor)
    }

    fn embed(&self, embeddings: &View<'_>, tokens: &View<'_>, rows: &mut Tensor) -> Result<()> {
        let mut bytes = Vec::new();
        for token in self.copy_of(tokens)?.to_f64()? {
            let token = checked_index("the token", token, 0..embeddings.dims()[0])?;
            let row = embeddings.rows(token..token + 1)?;
            bytes.extend(self.copy_of(&row)?.to_bytes()?);
        }
        rows.write_bytes(&bytes)
    }

    fn read(&self, input: &Input<'_>) -> Result<Tensor> {
        let x = &self.results[input.activation.task];
        let mut read = self.copy_of(x)?;
        if let Some((weight, eps)) = &input.norm {
            let op = RmsNorm::new(x.view(), weight.reborrow(), read.view_mut(), *eps)?;
            rmsnorm(self.device, op)?;
        }
        Ok(read)
    }

    /// Each sequence's position, and its slot in the cache.
    fn places(&self, layer: &Attention<'_>) -> Result<[Tensor; 2]> {
        let [pages, page_size, ..] = layer.cache_dims();
        let table = self.copy_of(&layer.page_table)?.to_f64()?;
        let lens = self.copy_of(&layer.seq_lens)?.to_f64()?;
        let mut positions = Vec::new();
        let mut slots = Vec::new();
        for (len, own_pages) in lens
            .into_iter()
            .zip(table.chunks(layer.page_table.dims()[1]))
        {
            let position = checked_index("the length", len, 1..layer.max_len() + 1)? - 1;
            let page = checked_index("the page", own_pages[position / page_size], 0..pages)?;
            positions.push(position as i64);
            slots.push((page * page_size + position % page_size) as i64);
        }
        let upload = |indices: &[i64]| Tensor::from_slice(self.device, indices, &[self.sequences]);
        Ok([upload(&positions)?, upload(&slots)?])
    }

    fn attend(&self, qkv: ViewMut<'_>, mut layer: Attention<'_>, out: ViewMut<'_>) -> Result<()> {
        let [_, _, kv_heads, dim] = layer.cache_dims();
        let heads = out.dims()[1] / dim;
        let max_len = layer.max_len();
        let [positions, slots] = self.places(&layer)?;
        let qkv = qkv.reshape(&[self.sequences, heads + 2 * kv_heads, dim])?;
        let (mut q, kv) = qkv.split(1, heads)?;
        let (k, v) = kv.split(1, kv_heads)?;

        let mut op = Rope::new(q.reborrow(), k, positions.view(), layer.cos_sin)?;
        if let Some(([q_weight, k_weight], eps)) = layer.qk_norm {
            op = op.with_qk_norm(q_weight, k_weight)?.with_norm_eps(eps)?;
        }
        let k_cache = layer.k_cache.reborrow();
        let v_cache = layer.v_cache.reborrow();
        let op = op.with_cache_write(v.into_view(), slots.view(), k_cache, v_cache)?;
        rope(self.device, op)?;

        let op = Decode::new(
            q.into_view(),
            layer.k_cache.as_view(),
            layer.v_cache.as_view(),
            layer.page_table,
            layer.seq_lens,
            out.reshape(&[self.sequences, heads, dim])?,
            max_len,
        )?;
        decode(self.device, op)
    }

    fn mix(&self, x: &Tensor, experts: &Experts<'_>, out: ViewMut<'_>) -> Result<()> {
        let mut logits = self.zeros(self.dtype, experts.router.dims()[0])?;
        let mut weights = self.zeros(DType::F32, experts.top_k)?;
        let mut ids = self.zeros(DType::I32, experts.top_k)?;
        let op = Mm::new(x.view(), experts.router.reborrow(), logits.view_mut())?;
        mm(self.device, op)?;
        let op = TopK::new(logits.view(), weights.view_mut(), ids.view_mut())?;
        topk(self.device, op.with_renormalize(experts.renormalizes)?)?;
        let w13 = experts.w13.reborrow();
        let w2 = experts.w2.reborrow();
        let op = Apply::new(x.view(), w13, w2, weights.view(), ids.view(), out)?;
        apply(self.device, op)
    }

    /// No op only adds, so this drops the norm of the sum.
    fn add_to(&self, sum: ViewMut<'_>, term: &Tensor) -> Result<()> {
        let width = term.dims()[1];
        let weight = Tensor::zeros(self.device, self.dtype, &[width])?;
        let mut norm = self.zeros(self.dtype, width)?;
        let op = RmsNorm::new(term.view(), weight.view(), norm.view_mut(), 1.0)?;
        rmsnorm(self.device, op.with_residual(sum)?)
    }
}
