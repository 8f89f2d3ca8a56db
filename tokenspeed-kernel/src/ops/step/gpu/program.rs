//! From a list of tasks to those that the kernel runs: their tiles, workers and memory.

use bytemuck::NoUninit;

use super::{
    super::{Activation, Attention, Experts, Input, Tasks, tasks::Task},
    tasks::{self as device, *},
};
use crate::{
    DType, Device, Error, Layout, Result, Tensor,
    launch::{Indices, TensorMapSpec, VECTOR_BYTES, WARP_SIZE},
    ops::{define::MAX_SIZE, launch::HALF_BYTES},
};

/// Of a line of the cache, so that no two activations share one.
const LINE_WORDS: usize = 32;

#[derive(PartialEq)]
pub struct Program {
    pub dtype: DType,
    pub head_dim: Option<usize>,
    pub kinds: Vec<Kind>,
    /// Without the tensor maps.
    bytes: Vec<u8>,
    /// Each with the offset of its task.
    weights: Vec<(usize, TensorMapSpec)>,
    pub activation_words: usize,
    /// That one worker can add to a cycle trace.
    pub most_records: usize,
    /// The most shared memory that a task needs beside the ring.
    pub scratch_bytes: usize,
    sequences: usize,
}

impl Program {
    /// With its activations from the address `activations` on.
    pub fn new(device: &Device, tasks: &Tasks<'_>, activations: u64) -> Result<Self> {
        if ![DType::F16, DType::BF16].contains(&tasks.dtype) {
            return Err(Error::unsupported(format!(
                "a step takes fp16 and bf16, not {}",
                tasks.dtype
            )));
        }
        let mut encoder = Encoder {
            device,
            activations,
            results: Vec::new(),
            next_worker: 0,
            program: Self {
                dtype: tasks.dtype,
                head_dim: None,
                kinds: Vec::new(),
                bytes: Vec::new(),
                weights: Vec::new(),
                activation_words: 0,
                most_records: 0,
                scratch_bytes: 0,
                sequences: tasks.sequences,
            },
        };
        for (task, width) in &tasks.list {
            let result = encoder.encode(task, *width)?;
            encoder.results.push(result);
        }
        Ok(encoder.program)
    }

    /// The list as the kernel reads it.
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        let mut bytes = self.bytes.clone();
        for (task, weights) in &self.weights {
            let map = weights.encode(device)?;
            bytes[task + MAP_OFFSET..task + TASK_BYTES].copy_from_slice(map.as_bytes());
        }
        Tensor::from_bytes(device, DType::U8, &bytes, &[bytes.len()])
    }
}

struct Encoder<'a> {
    device: &'a Device,
    activations: u64,
    /// The address of what each of the list's tasks gives.
    results: Vec<u64>,
    /// Each task's tiles start where the last one's ended, so all workers get about the same bytes.
    next_worker: usize,
    program: Program,
}

/// The K of a stage: whole panels, and as even as those allow.
fn stage_k(k: usize) -> usize {
    k.div_ceil(k.div_ceil(MAX_STAGE_K))
        .next_multiple_of(PANEL_K)
}

/// As many as give each worker at most one. The merge needs a power of two, up to a warp.
fn splits(units: usize, workers: usize) -> usize {
    1 << (workers / units).clamp(1, WARP_SIZE).ilog2()
}

/// The kernel counts a task's words and tiles in 32 bits.
fn counted(count: usize) -> Result<u32> {
    if count > MAX_SIZE {
        return Err(Error::unsupported("a task is too large for a step"));
    }
    Ok(count as u32)
}

impl Encoder<'_> {
    fn encode(&mut self, task: &Task<'_>, width: usize) -> Result<u64> {
        let result = self.allocate(width)?;
        match task {
            Task::Embed { embeddings, tokens } => {
                let tokens = Indices::new(self.device, tokens)?;
                let task = Transfer {
                    tokens: tokens.words,
                    tokens_are_wide: tokens.is_wide,
                    ..self.transfer(Kind::Embed, result, embeddings)?
                };
                self.push(task);
            }
            Task::Linear {
                input,
                weights,
                is_gated,
                residual,
            } => {
                let kind = if *is_gated {
                    Kind::Swiglu
                } else {
                    Kind::Linear
                };
                let operands = Product {
                    residual: residual.map_or(0, |residual| self.address_of(residual)),
                    output: result,
                    ..self.reading(input)?
                };
                self.push_product(kind, weights, operands)?;
            }
            Task::Attention { qkv, layer } => self.push_attention(*qkv, layer, result)?,
            Task::Experts {
                input,
                experts,
                residual,
            } => self.push_experts(input, experts, *residual, result)?,
            Task::Store { activation, out } => {
                let task = self.transfer(Kind::Store, self.address_of(*activation), out)?;
                self.push(task);
            }
        }
        Ok(result)
    }

    fn address_of(&self, activation: Activation) -> u64 {
        self.results[activation.task]
    }

    /// An activation of so many words for each sequence.
    fn allocate(&mut self, width: usize) -> Result<u64> {
        let words = self.program.sequences * width.next_multiple_of(VECTOR_WORDS);
        let offset = self.program.activation_words * size_of::<u32>();
        self.program.activation_words += (counted(words)? as usize).next_multiple_of(LINE_WORDS);
        Ok(self.activations + offset as u64)
    }

    fn aligned_address(&self, tensor: &Layout) -> Result<u64> {
        let address = tensor.cuda_address(self.device)?;
        if !address.is_multiple_of(VECTOR_BYTES as u64) {
            return Err(Error::unsupported(
                "a step needs weights and caches aligned to 16 bytes",
            ));
        }
        Ok(address)
    }

    /// Of the next task.
    fn header(&mut self, kind: Kind, tiles: usize) -> Result<Header> {
        let workers = self.device.info().processors;
        let header = Header {
            kind: kind as u32,
            tiles: counted(tiles)?,
            first_worker: self.next_worker as u32,
            owner: self.results.len() as u32,
        };
        self.next_worker = (self.next_worker + tiles) % workers;
        self.program.kinds.push(kind);
        // A wait and its work: for each tile, or for a whole product and its routing.
        self.program.most_records += 2 * match kind {
            Kind::Embed | Kind::Attention | Kind::Merge | Kind::Store => tiles.div_ceil(workers),
            _ => 2,
        };
        Ok(header)
    }

    fn push<T: NoUninit>(&mut self, task: T) {
        const { assert!(size_of::<T>() <= MAP_OFFSET) };
        let bytes = &mut self.program.bytes;
        bytes.extend(bytemuck::bytes_of(&task));
        bytes.resize(bytes.len().next_multiple_of(TASK_BYTES), 0);
    }

    fn transfer(&mut self, kind: Kind, activation: u64, tensor: &Layout) -> Result<Transfer> {
        let width = tensor.dims()[1];
        let tiles_per_row = width.div_ceil(COPY_TILE);
        Ok(Transfer {
            header: self.header(kind, self.program.sequences * tiles_per_row)?,
            activation,
            tensor: tensor.cuda_address(self.device)?,
            rows: tensor.dims()[0] as u32,
            width: width as u32,
            tiles_per_row: tiles_per_row as u32,
            ..Transfer::default()
        })
    }

    /// A product without experts, of which only the input is filled in.
    fn reading(&self, input: &Input<'_>) -> Result<Product> {
        let mut product = Product {
            input: self.address_of(input.activation),
            top_k: 1,
            ..Product::default()
        };
        if let Some((weight, eps)) = &input.norm {
            product.norm_weights = self.aligned_address(weight)?;
            product.eps = *eps;
        }
        Ok(product)
    }

    /// Adds to `operands` what follows from the weights.
    fn push_product(&mut self, kind: Kind, weights: &Layout, operands: Product) -> Result<()> {
        let dims = weights.dims();
        let rows = dims[dims.len() - 2];
        let k = dims[dims.len() - 1];
        if !k.is_multiple_of(PANEL_K) {
            return Err(Error::unsupported(format!(
                "a step needs rows of weights that are multiples of {PANEL_K}, not of {k}"
            )));
        }
        let sequences = self.program.sequences;
        let top_k = operands.top_k as usize;
        let (columns, tiles_per_slab, input_width) = match kind {
            Kind::Swiglu => (rows / 2, 1, k),
            Kind::ExpertsUp => (rows / 2, sequences * top_k, k),
            Kind::ExpertsDown => (rows, sequences, top_k * k),
            _ => (rows, 1, k),
        };
        let input_bytes = sequences * (input_width * HALF_BYTES + ROW_PADDING);
        self.program.scratch_bytes = self.program.scratch_bytes.max(input_bytes);

        let map = TensorMapSpec {
            address: self.aligned_address(weights)?,
            element_bytes: HALF_BYTES,
            dims: [PANEL_K, counted(weights.len() / k)? as usize, k / PANEL_K],
            strides: [k, PANEL_K],
            box_dims: [PANEL_K, SLAB_ROWS / 2, stage_k(k) / PANEL_K],
        };
        self.program.weights.push((self.program.bytes.len(), map));

        let slabs = rows.div_ceil(SLAB_ROWS);
        let task = Product {
            header: self.header(kind, slabs * tiles_per_slab)?,
            columns: columns as u32,
            k: k as u32,
            stage_k: stage_k(k) as u32,
            slabs: slabs as u32,
            ..operands
        };
        self.push(task);
        Ok(())
    }

    fn push_experts(
        &mut self,
        input: &Input<'_>,
        experts: &Experts<'_>,
        residual: Activation,
        output: u64,
    ) -> Result<()> {
        let count = experts.router.dims()[0];
        let top_k = experts.top_k;
        if top_k > MAX_TOP_K || count > MAX_EXPERTS {
            return Err(Error::unsupported(format!(
                "a step chooses up to {MAX_TOP_K} of up to {MAX_EXPERTS} experts, not {top_k} of {count}"
            )));
        }
        let router_logits = self.allocate(count)?;
        let activated = self.allocate(top_k * experts.w2.dims()[2])?;

        let router = Product {
            output: router_logits,
            ..self.reading(input)?
        };
        let up = Product {
            router_logits,
            output: activated,
            experts: count as u32,
            top_k: top_k as u32,
            renormalizes: experts.renormalizes.into(),
            ..router
        };
        let down = Product {
            input: activated,
            norm_weights: 0,
            residual: self.address_of(residual),
            output,
            ..up
        };
        self.push_product(Kind::Linear, &experts.router, router)?;
        self.push_product(Kind::ExpertsUp, &experts.w13, up)?;
        self.push_product(Kind::ExpertsDown, &experts.w2, down)
    }

    fn push_attention(
        &mut self,
        qkv: Activation,
        layer: &Attention<'_>,
        output: u64,
    ) -> Result<()> {
        let [pages, page_size, kv_heads, dim] = layer.cache_dims();
        let group = qkv.width / (kv_heads * dim) - 2;
        let is_like_the_others = *self.program.head_dim.get_or_insert(dim) == dim;
        if ![64, 128].contains(&dim) || !is_like_the_others || group > SLAB_ROWS {
            return Err(Error::unsupported(format!(
                "a step needs heads that all have 64 or all have 128 elements, and up to {SLAB_ROWS} \
                 query heads for a kv head; a layer has {dim} and {group}"
            )));
        }
        // What `SplitAttention` of attention.cuh lays out.
        let partial_words = dim + VECTOR_WORDS;
        let partials_bytes = ATTENDING_WARPS * group * partial_words * size_of::<u32>();
        let bytes = (SLAB_ROWS + 2) * dim * HALF_BYTES + partials_bytes;
        self.program.scratch_bytes = self.program.scratch_bytes.max(bytes);

        let units = self.program.sequences * kv_heads;
        let splits = splits(units, self.device.info().processors);
        let partials = self.allocate(kv_heads * group * splits * partial_words)?;
        // `Indices::new` alone would accept gaps between the rows, and the kernel has no pitch for them.
        let page_table = Indices {
            words: layer.page_table.cuda_address(self.device)?,
            ..Indices::new(self.device, &layer.page_table)?
        };
        let seq_lens = Indices::new(self.device, &layer.seq_lens)?;
        let mut task = device::Attention {
            header: self.header(Kind::Attention, units * splits)?,
            qkv: self.address_of(qkv),
            partials,
            k_cache: self.aligned_address(&layer.k_cache)?,
            v_cache: self.aligned_address(&layer.v_cache)?,
            page_table: page_table.words,
            seq_lens: seq_lens.words,
            cos_sin: layer.cos_sin.cuda_address(self.device)?,
            q_weight: 0,
            k_weight: 0,
            group: group as u32,
            kv_heads: kv_heads as u32,
            splits: splits as u32,
            pages: pages as u32,
            page_size: page_size as u32,
            table_width: layer.page_table.dims()[1] as u32,
            max_len: layer.max_len() as u32,
            table_is_wide: page_table.is_wide,
            lens_are_wide: seq_lens.is_wide,
            eps: 0.0,
        };
        if let Some(([q_weight, k_weight], eps)) = &layer.qk_norm {
            task.q_weight = q_weight.cuda_address(self.device)?;
            task.k_weight = k_weight.cuda_address(self.device)?;
            task.eps = *eps;
        }
        self.push(task);

        let vectors = units * group * dim / VECTOR_WORDS;
        let merge = Merge {
            header: self.header(Kind::Merge, (vectors * splits).div_ceil(CONSUMER_THREADS))?,
            partials,
            output,
            vectors: vectors as u32,
            splits: splits as u32,
        };
        self.push(merge);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_takes_the_fewest_stages_and_fills_them_evenly() {
        assert_eq!(
            [64, 512, 576, 768, 2048].map(stage_k),
            [64, 512, 320, 384, 512]
        );
    }

    #[test]
    fn splits_fill_the_workers_with_a_power_of_two() {
        assert_eq!(
            [1, 8, 24, 64, 200].map(|units| splits(units, 132)),
            [32, 16, 4, 2, 1]
        );
    }
}
