//! Hopper's kernel.

use super::{call::Call, plan::Plan, tiling::Sizes};
use crate::{
    DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{OuterDimension, PagedCache, TensorMap, TensorMapSpec, cuda_struct, launch},
    ops::{
        attention::gpu::{
            merge::{Merge, Partials, QueryOffsets},
            operands::Operands,
            params::QueryRows,
            shares::Batch,
        },
        launch::{HALF_BYTES, SWIZZLE_BYTES, SWIZZLE_ROWS, WARPGROUP_SIZE},
    },
};

// For queries of 64, 128, 192 and 256 elements.
static FP16: [Module; 4] = [
    embed_ptx!("tiles_wgmma_fp16_64", sm_90a),
    embed_ptx!("tiles_wgmma_fp16_128", sm_90a),
    embed_ptx!("tiles_wgmma_fp16_192", sm_90a),
    embed_ptx!("tiles_wgmma_fp16_256", sm_90a),
];
static BF16: [Module; 4] = [
    embed_ptx!("tiles_wgmma_bf16_64", sm_90a),
    embed_ptx!("tiles_wgmma_bf16_128", sm_90a),
    embed_ptx!("tiles_wgmma_bf16_192", sm_90a),
    embed_ptx!("tiles_wgmma_bf16_256", sm_90a),
];

/// `PANEL_COLUMNS` of panels.cuh.
const PANEL_COLUMNS: usize = SWIZZLE_BYTES / HALF_BYTES;

cuda_struct! {
    /// `Schedule` of producers.cuh.
    #[derive(Default)]
    struct Schedule {
        counters: u64,
        box_keys: u32,
        batch: Batch,
        partials: Partials,
    }
}

fn module_for(operands: &Operands) -> &'static Module {
    let [of_64, of_128, of_192, of_256] = match operands.dtype {
        DType::F16 => &FP16,
        _ => &BF16,
    };
    match operands.heads.dim {
        64 => of_64,
        128 => of_128,
        192 => of_192,
        _ => of_256,
    }
}

pub fn run(device: &Device, call: &Call) -> Result<()> {
    if !call.operands.are_aligned() {
        return Err(Error::unsupported("needs each head aligned to 16 bytes"));
    }
    let info = device.info();
    let sizes = call.sizes();
    let plan = Plan::choose(
        &sizes,
        info.processors,
        info.cache_bytes as usize,
        device.config_as()?,
    )?;
    let box_keys = call.paging.box_keys(plan.build.keys);
    if !box_keys.is_multiple_of(SWIZZLE_ROWS) {
        return Err(Error::unsupported(format!(
            "needs pages of a multiple of {SWIZZLE_ROWS} tokens"
        )));
    }
    let kernel = Kernel {
        device,
        call,
        plan,
        box_keys,
    };
    if plan.is_split {
        kernel.run_in_shares(&sizes)
    } else {
        kernel.run_whole_tiles(&sizes)
    }
}

struct Kernel<'a> {
    device: &'a Device,
    call: &'a Call,
    plan: Plan,
    box_keys: usize,
}

impl Kernel<'_> {
    fn run_whole_tiles(&self, sizes: &Sizes) -> Result<()> {
        let tiles = self.plan.tiling.max_tiles(sizes)?;
        let blocks = tiles.min(self.device.info().processors);
        let scratch = self.device.cuda_scratch(0)?;
        let schedule = Schedule {
            counters: scratch.counters(),
            ..Schedule::default()
        };
        self.launch([blocks, 1], schedule)
    }

    fn run_in_shares(&self, sizes: &Sizes) -> Result<()> {
        let Self { device, call, .. } = *self;
        let queries = sizes.max_queries;
        let resident_shares = self.plan.resident_shares(sizes, device.info().processors);
        let lens = call.sequences.keys;
        let batch = Batch::new(lens, sizes.sequences, queries, &sizes.heads, &call.paging)
            .divided(resident_shares, self.plan.build.keys);
        let merge = Merge::new(device, &call.operands, batch, queries)?;
        let schedule = Schedule {
            batch,
            partials: merge.partials,
            ..Schedule::default()
        };
        let tiles = self.plan.tiling.tiles_of_longest(sizes);
        self.launch([tiles, batch.shares as usize], schedule)?;

        let offsets = QueryOffsets {
            offsets: call.sequences.query_offsets,
            tokens: call.sequences.query_tokens,
        };
        // SAFETY: that launch writes the partials.
        unsafe { merge.finish(device, &call.operands.in_sequences_of(queries), offsets) }
    }

    fn launch(&self, [columns, rows]: [usize; 2], mut schedule: Schedule) -> Result<()> {
        let Self { device, call, .. } = *self;
        let build = self.plan.build;
        schedule.box_keys = self.box_keys as u32;
        let mut tiling = self.plan.tiling;
        if call.paging.has_table() {
            tiling.key_alignment = schedule.box_keys;
        }
        let params = call.params(tiling);
        let heads = call.operands.heads;
        // `Maps` of memory.cuh.
        let maps = [
            self.slab_map(&call.operands.q, heads.dim)?,
            self.cache_map(&call.operands.k, heads.dim)?,
            self.cache_map(&call.operands.v, heads.value_dim)?,
            self.slab_map(&call.operands.outputs.out, heads.value_dim)?,
        ];

        let shared_bytes = build.shared_bytes(heads.value_dim);
        // One warpgroup produces.
        let threads = (1 + build.slabs()) * WARPGROUP_SIZE;
        let grid =
            Launch::grid([columns, rows, 1], threads as u32).shared_bytes(shared_bytes as u32);
        let name = format!("wgmma_tiles_{}x{}", build.rows, build.keys);
        let module = module_for(&call.operands);
        // SAFETY: the op checked the sizes, the maps describe its tensors, the output is aligned, and the
        // kernel keeps the offsets inside it.
        unsafe { launch(device, module, &name, grid, &[&params, &schedule, &maps]) }
    }

    fn slab_map(&self, rows: &QueryRows, dim: usize) -> Result<TensorMap> {
        let tiling = self.plan.tiling;
        let tokens = self.call.sequences.query_tokens as usize;
        let spec = TensorMapSpec {
            address: rows.data,
            element_bytes: HALF_BYTES,
            dims: [dim, self.call.operands.heads.q, tokens],
            strides: [rows.head_stride as usize, rows.token_stride as usize],
            box_dims: [
                PANEL_COLUMNS,
                tiling.heads as usize,
                tiling.slab_tokens as usize,
            ],
        };
        spec.encode(self.device)
    }

    fn cache_map(&self, cache: &PagedCache, dim: usize) -> Result<TensorMap> {
        let paging = &self.call.paging;
        let slots = if paging.has_table() {
            paging.page_size.value
        } else {
            self.call.sequences.key_tokens
        };
        let spec = TensorMapSpec {
            address: cache.data,
            element_bytes: HALF_BYTES,
            dims: [dim, self.call.operands.heads.kv, slots as usize],
            strides: [cache.head_stride as usize, cache.slot_stride as usize],
            box_dims: [PANEL_COLUMNS, 1, self.box_keys],
        };
        let pages = OuterDimension {
            size: paging.pages as usize,
            stride: cache.page_stride as usize,
            box_size: 1,
        };
        spec.encode_with_outer(self.device, pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_struct_matches_the_cuda_source() -> Result<()> {
        let source = source("attention/gpu/tiles/wgmma.cu")
            .define("TYPE", "Bf16")
            .define("QK_DIM", 192)
            .define("V_DIM", 128);
        check_struct::<Schedule>(&source)
    }
}
