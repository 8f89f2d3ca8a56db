//! The memory for the partials of split sequences, and the kernel that merges them.

use crate::{
    CudaScratch, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{Indices, cuda_struct, launch},
    ops::{
        attention::gpu::{operands::Operands, params::Outputs, shares::Batch},
        launch::for_later_launches,
    },
};

static ALIGNED: Module = embed_ptx!("merge_splits", sm_80, sm_90);
static UNALIGNED: Module = embed_ptx!("merge_splits_unaligned", sm_80);

// These are the constants of the same names in splits.cu and partials.cuh.
const THREADS: usize = 128;
const PARTIAL_EXTRA_FLOATS: usize = 4;
const MERGED_ELEMENTS: usize = 4;
const IN_FLIGHT: usize = 8;

/// Of `Splits` in partials.cuh.
const SPLITS_BYTES: usize = 8;
/// A team lies within half a warp.
const MAX_TEAM_SIZE: usize = 16;
const BLOCKS_PER_PROCESSOR: usize = 4;

cuda_struct! {
    /// `Partials` of partials.cuh.
    #[derive(Default)]
    pub struct Partials {
        data: u64,
        splits: u64,
        shares: u32,
        queries: u32,
        heads: u32,
        dim: u32,
    }

    /// `Params` of splits.cu.
    struct Params {
        partials: Partials,
        query_offsets: Indices,
        query_tokens: u32,
        team_size_log2: u32,
        outputs: Outputs,
    }
}

/// Where each sequence starts among so many packed tokens. The default is for rows that have a
/// dimension for the sequences.
#[derive(Clone, Copy, Default)]
pub struct QueryOffsets {
    pub offsets: Indices,
    pub tokens: u32,
}

/// For `Team` of partials.cuh: as few threads as load all `splits` at once, if there is room.
pub fn team_size_log2(splits: usize, threads: usize, elements: usize) -> u32 {
    let wanted = splits.div_ceil(IN_FLIGHT).next_power_of_two();
    let room = threads * MERGED_ELEMENTS / elements;
    wanted.min(room).clamp(1, MAX_TEAM_SIZE).ilog2()
}

/// One call's partials.
pub struct Merge<'a> {
    pub partials: Partials,
    pub scratch: CudaScratch<'a>,
    batch: Batch,
}

impl<'a> Merge<'a> {
    /// For sequences of up to `queries`.
    pub fn new(
        device: &'a Device,
        operands: &Operands,
        batch: Batch,
        queries: usize,
    ) -> Result<Self> {
        let heads = operands.heads;
        let sequence_floats = queries * heads.q * (heads.value_dim + PARTIAL_EXTRA_FLOATS);
        if i32::try_from(sequence_floats).is_err() {
            return Err(Error::unsupported("a sequence has too many queries"));
        }
        // A lone share splits no sequence.
        let is_split = batch.shares > 1;
        let segments = if is_split { 2 * batch.shares } else { 0 };
        let data_bytes = segments as usize * sequence_floats * size_of::<f32>();
        let scratch = device.cuda_scratch(data_bytes + batch.sequences as usize * SPLITS_BYTES)?;
        let splits = scratch.address() + data_bytes as u64;
        let partials = Partials {
            data: scratch.address(),
            splits: if is_split { splits } else { 0 },
            shares: batch.shares,
            queries: queries as u32,
            heads: heads.q as u32,
            dim: heads.value_dim as u32,
        };
        Ok(Self {
            partials,
            scratch,
            batch,
        })
    }

    /// For a kernel that merges its own partials.
    pub fn without_second_kernel(mut self) -> Self {
        self.partials.splits = 0;
        self
    }

    /// Queues the second kernel, if there is one.
    ///
    /// # Safety
    /// A kernel that writes the partials for these `operands` must have been queued.
    pub unsafe fn finish(
        self,
        device: &Device,
        operands: &Operands,
        queries: QueryOffsets,
    ) -> Result<()> {
        let partials = self.partials;
        if partials.splits == 0 {
            return Ok(());
        }
        let sequences = self.batch.sequences as usize;
        let elements = (partials.queries * partials.heads * partials.dim) as usize;
        let most_blocks = (BLOCKS_PER_PROCESSOR * device.info().processors).div_ceil(sequences);
        let splits = self.batch.splits_if_even();
        let team_size_log2 = team_size_log2(splits, most_blocks * THREADS, elements);
        let threads = (elements / MERGED_ELEMENTS) << team_size_log2;
        let blocks = threads.div_ceil(THREADS).min(most_blocks);

        let params = Params {
            partials,
            query_offsets: queries.offsets,
            query_tokens: queries.tokens,
            team_size_log2,
            outputs: operands.outputs,
        };
        let is_aligned = operands.outputs.out.is_aligned();
        let module = if is_aligned { &ALIGNED } else { &UNALIGNED };
        let name = format!("merge_splits_{}", operands.dtype);
        let grid = Launch::grid([sequences, blocks, 1], THREADS as u32);
        // SAFETY: the caller vouches for the partials, and the module suits the output's strides.
        unsafe { launch(&for_later_launches(device), module, &name, grid, &[&params]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    fn a_team_grows_with_the_splits_while_there_are_threads() {
        assert_eq!(team_size_log2(8, 256, 128), 0);
        assert_eq!(team_size_log2(17, 256, 128), 2);
        assert_eq!(team_size_log2(132, 256, 512), 1);
        assert_eq!(team_size_log2(132, 128, 2048), 0);
        assert_eq!(team_size_log2(1000, 65536, 64), 4);
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let source = source("attention/gpu/merge/splits.cu");
        check_struct::<Partials>(&source)?;
        check_struct::<Outputs>(&source)?;
        check_struct::<Params>(&source)
    }
}
