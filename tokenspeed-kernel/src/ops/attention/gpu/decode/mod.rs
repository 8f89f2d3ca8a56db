//! The decode kernel, and its grid.

mod plan;

use super::{
    merge::{Merge, Partials, QueryOffsets, team_size_log2},
    operands::Operands,
    params::{Mask, Outputs, Paging, QueryRows, Scoring},
    shares::Batch,
};
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{Indices, PagedCache, cuda_struct, launch},
    ops::{attention::Decode, divisor::Divisor, launch::check_shared_memory},
};
pub use plan::UNIT_ROWS;
use plan::{Card, Plan, Work};

// For heads of 64, 128 and 256 elements.
static ALIGNED: [Module; 3] = [
    embed_ptx!("decode_64", sm_80, sm_90),
    embed_ptx!("decode_128", sm_80, sm_90),
    embed_ptx!("decode_256", sm_80, sm_90),
];
static UNALIGNED: [Module; 3] = [
    embed_ptx!("decode_unaligned_64", sm_80),
    embed_ptx!("decode_unaligned_128", sm_80),
    embed_ptx!("decode_unaligned_256", sm_80),
];

cuda_struct! {
    /// `Params` of block.cuh.
    struct Params {
        batch: Batch,
        stated_len: u32,
        queries: u32,
        group: Divisor,
        units_per_kv_head: Divisor,
        cluster_warps: Divisor,
        cluster_blocks: u32,
        paging: Paging,
        q: QueryRows,
        k_cache: PagedCache,
        v_cache: PagedCache,
        mask: Mask,
        scoring: Scoring,
        slice: Divisor,
        team_size_log2: u32,
        partials: Partials,
        counters: u64,
        outputs: Outputs,
    }
}

fn module_for(operands: &Operands) -> &'static Module {
    let [of_64, of_128, of_256] = if operands.are_aligned() {
        &ALIGNED
    } else {
        &UNALIGNED
    };
    match operands.heads.dim {
        64 => of_64,
        128 => of_128,
        _ => of_256,
    }
}

/// A configuration is the warps of a block, the blocks per multiprocessor that splitting aims at, and
/// optionally either the blocks of a cluster, or `m` for a second kernel that merges the splits.
#[kernel(
    family = "attention",
    mode = "decode",
    solution = "cuda",
    tags = ["latency", "portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    constraints(head_dim == 64 || head_dim == 128 || head_dim == 256),
    supports = [
        "max_seqlen_q", "window", "scale", "logit_cap", "sinks", "lse", "fp8_cache", "k_scale", "v_scale",
        "strided", "page_table_dtype", "seq_lens_dtype",
    ],
    configs = ["w2b2", "w2b4", "w4b1", "w4b2", "w4b4", "w8b1", "w8b2", "w4b2m", "w4b1c3", "w4b1c8"],
)]
fn mma_decode(device: &Device, op: Decode<'_>) -> Result<()> {
    let queries = op.max_seqlen_q();
    let sequences = op.seq_lens().len();
    let operands = Operands::of_decode(device, &op)?.in_sequences_of(queries);
    let heads = operands.heads;
    let paging = Paging::new(device, op.page_table(), op.k_cache())?;
    let seq_lens = Indices::new(device, op.seq_lens())?;
    let work = Work {
        batch: Batch::new(seq_lens, sequences, queries, &heads, &paging),
        kv_heads: heads.kv,
        rows: queries * heads.group(),
        dim: heads.dim,
        row_bytes: operands.row_bytes(),
    };
    // The modules for unaligned rows are built for sm_80 alone.
    let card = Card::of(device, operands.are_aligned())?;
    let plan = match device.config_as()? {
        Some(config) => Plan::new(work, config, &card)?,
        None => Plan::choose(work, &card)?,
    };
    check_shared_memory(device, plan.shared_bytes())?;

    let batch = plan.batch;
    let mut merge = Merge::new(device, &operands, batch, queries)?;
    if !plan.merges_apart() {
        merge = merge.without_second_kernel();
    }
    let params = Params {
        batch,
        stated_len: op.seq_len() as u32,
        queries: queries as u32,
        group: Divisor::new(heads.group()),
        units_per_kv_head: Divisor::new(work.units_per_kv_head()),
        cluster_warps: Divisor::new(plan.cluster_warps()),
        cluster_blocks: plan.cluster_blocks() as u32,
        paging,
        q: operands.q,
        k_cache: operands.k,
        v_cache: operands.v,
        mask: Mask::new(&heads),
        scoring: operands.scoring,
        slice: Divisor::new(plan.slice()),
        team_size_log2: team_size_log2(batch.splits_if_even(), plan.threads(), plan.slice()),
        partials: merge.partials,
        counters: merge.scratch.counters(),
        outputs: operands.outputs,
    };
    let name = format!("decode_{}", operands.type_names());
    let blocks = [
        work.units() * plan.cluster_blocks(),
        batch.shares as usize,
        1,
    ];
    let grid = Launch::grid(blocks, plan.threads() as u32)
        .shared_bytes(plan.shared_bytes() as u32)
        .cluster(plan.cluster_blocks() as u32);
    // SAFETY: `Decode` checked the sizes, the module suits the strides, the kernel checks each index, and
    // each block of several shares has a counter and room for its partials.
    unsafe {
        launch(device, module_for(&operands), &name, grid, &[&params])?;
        merge.finish(device, &operands, QueryOffsets::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let source = source("attention/gpu/decode/decode.cu").define("HEAD_DIM", 64);
        check_struct::<Batch>(&source)?;
        check_struct::<Paging>(&source)?;
        check_struct::<Mask>(&source)?;
        check_struct::<Scoring>(&source)?;
        check_struct::<Params>(&source)
    }
}
