//! The decode kernel, and its grid.

use std::str::FromStr;

use super::HeadParams;
use crate::{
    CudaScratch, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{HeadTensor, Indices, PagedCache, WARP_SIZE, cuda_struct, launch, outer_strides},
    ops::{
        attention::Decode,
        launch::{HALF_BYTES, check_shared_memory, numbers_after},
    },
};

static EVEN_SLOTS: Module = embed_ptx!("decode", sm_80, sm_90);
static STRIDED: Module = embed_ptx!("decode_strided", sm_80, sm_90);
static UNALIGNED: Module = embed_ptx!("decode_unaligned", sm_80, sm_90);

// These are the constants of the same names in decode.cu and its headers.
const CHUNK_KEYS: usize = 16;
const STAGES: usize = 3;
const MAX_THREADS: usize = 256;
const UNIT_QUERIES: usize = 16;

/// What a query's partial has besides its accumulators, in floats.
const PARTIAL_EXTRA_FLOATS: usize = 4;

cuda_struct! {
    /// `Batch` of shares.cuh.
    struct Batch {
        seq_lens: Indices,
        sequences: u32,
        shares: u32,
        max_len: u32,
        window: u32,
    }

    /// `Params` of decode.cu.
    struct Params {
        q: HeadTensor,
        k_cache: PagedCache,
        v_cache: PagedCache,
        out: HeadTensor,
        page_table: Indices,
        table_pitch: u64,
        batch: Batch,
        partials: u64,
        counters: u64,
        heads: HeadParams,
        pages: u32,
        page_size: u32,
        stated_len: u64,
    }
}

impl Params {
    /// The fastest module that takes these addresses and strides.
    fn module(&self) -> &'static Module {
        let caches = [self.k_cache, self.v_cache];
        let is_aligned = self.q.is_aligned(HALF_BYTES)
            && self.out.is_aligned(HALF_BYTES)
            && caches.iter().all(|cache| cache.is_aligned(HALF_BYTES));
        if !is_aligned {
            return &UNALIGNED;
        }

        let pages = self.pages as usize;
        let page_size = self.page_size as usize;
        let has_even_slots = caches
            .iter()
            .all(|cache| cache.has_even_slots(pages, page_size))
            && self.k_cache.slot_stride == self.v_cache.slot_stride;
        let fits_32_bits = u32::try_from(self.k_cache.slot_stride).is_ok()
            && i32::try_from(pages * page_size).is_ok();
        if has_even_slots && fits_32_bits {
            &EVEN_SLOTS
        } else {
            &STRIDED
        }
    }
}

struct Config {
    warps: usize,
    /// What splitting aims at.
    blocks_per_processor: usize,
}

impl Config {
    /// Needs fewer splits, whose merging is not hidden.
    const WIDE: Self = Self {
        warps: 8,
        blocks_per_processor: 1,
    };
    /// One block covers the other's gaps between sequences.
    const NARROW: Self = Self {
        warps: 4,
        blocks_per_processor: 2,
    };

    fn choose(device: &Device, units: usize, ring_bytes: usize) -> Self {
        let info = device.info();
        let has_few_units = units <= info.processors;
        let wide_fits = Self::WIDE.warps * ring_bytes <= info.shared_bytes;
        if has_few_units && wide_fits {
            return Self::WIDE;
        }

        // Large heads and small cards have room for fewer rings.
        let rings = (info.shared_bytes / ring_bytes).max(1);
        let warps = Self::NARROW.warps.min(rings);
        Self {
            warps,
            blocks_per_processor: Self::NARROW.blocks_per_processor.min(rings / warps),
        }
    }

    /// The shares of a batch's keys. Each has a block for each of a sequence's `units`.
    fn shares(&self, processors: usize, sequences: usize, units: usize, max_keys: usize) -> usize {
        let resident_blocks = (self.blocks_per_processor * processors).min(CudaScratch::COUNTERS);
        let resident_shares = (resident_blocks / units).max(1);
        if sequences > resident_shares {
            return resident_shares;
        }
        // The shares of an even batch then end where its sequences do, which saves merging.
        let useful_splits = max_keys.div_ceil(self.warps * CHUNK_KEYS).max(1);
        sequences * (resident_shares / sequences).min(useful_splits)
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let [warps, blocks_per_processor] = numbers_after(["w", "b"], name)?;
        if warps * WARP_SIZE > MAX_THREADS {
            return Err(Error::invalid(format!(
                "a block has at most {MAX_THREADS} threads"
            )));
        }
        Ok(Self {
            warps,
            blocks_per_processor,
        })
    }
}

/// A configuration is the warps of a block, and the blocks per multiprocessor that splitting aims at.
#[kernel(
    family = "attention",
    mode = "decode",
    solution = "cuda",
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(head_dim == 64 || head_dim == 128 || head_dim == 256),
    supports = ["window", "scale", "strided", "page_table_dtype", "seq_lens_dtype"],
    configs = ["w2b2", "w2b4", "w4b1", "w4b2", "w4b4", "w8b1", "w8b2"],
)]
fn mma_decode(device: &Device, op: Decode<'_>) -> Result<()> {
    let heads = op.heads();
    let page_size = op.page_size();
    let table_width = op.page_table().dims()[1];
    let sequences = op.seq_lens().len();
    let units = heads.kv * heads.group().div_ceil(UNIT_QUERIES);
    // A warp's stages each hold a chunk's keys and values.
    let ring_bytes = STAGES * 2 * CHUNK_KEYS * heads.dim * HALF_BYTES;
    let config = device
        .config_as()?
        .unwrap_or_else(|| Config::choose(device, sequences * units, ring_bytes));
    let shared_bytes = config.warps * ring_bytes;
    check_shared_memory(device, shared_bytes)?;

    // By the table and not by `seq_len`: a graph keeps its grid while the sequences grow.
    let max_keys = heads.visible(table_width * page_size).len();
    let shares = config.shares(device.info().processors, sequences, units, max_keys);
    let partial_bytes = UNIT_QUERIES * (heads.dim + PARTIAL_EXTRA_FLOATS) * size_of::<f32>();
    // A lone share splits no sequence.
    let merging_blocks = if shares > 1 { shares * units } else { 1 };
    let scratch = device.cuda_scratch(2 * merging_blocks * partial_bytes)?;

    let head_params = HeadParams::from(heads);
    let [table_pitch] = outer_strides(op.page_table())?;
    let params = Params {
        q: HeadTensor::new(device, op.q())?,
        k_cache: PagedCache::new(device, op.k_cache())?,
        v_cache: PagedCache::new(device, op.v_cache())?,
        out: HeadTensor::new(device, op.out())?,
        page_table: Indices::new(device, op.page_table())?,
        table_pitch,
        batch: Batch {
            seq_lens: Indices::new(device, op.seq_lens())?,
            sequences: sequences as u32,
            shares: shares as u32,
            max_len: (table_width * page_size) as u32,
            window: head_params.window as u32,
        },
        partials: scratch.address(),
        counters: scratch.counters(),
        heads: head_params,
        pages: op.k_cache().dims()[0] as u32,
        page_size: page_size as u32,
        stated_len: op.seq_len() as u64,
    };
    let name = format!("decode_{}_{}", op.q().dtype(), heads.dim);
    let threads = config.warps * WARP_SIZE;
    let grid = Launch::grid([units, shares, 1], threads as u32).shared_bytes(shared_bytes as u32);
    // SAFETY: `Decode` checked the sizes, the module suits the strides, the kernel checks each index, and
    // each block of several shares has a counter and room for its partials.
    unsafe { launch(device, params.module(), &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<HeadParams>(&source("attention/gpu/decode.cu"))?;
        check_struct::<Batch>(&source("attention/gpu/shares.cuh"))?;
        check_struct::<Params>(&source("attention/gpu/decode.cu"))
    }
}
