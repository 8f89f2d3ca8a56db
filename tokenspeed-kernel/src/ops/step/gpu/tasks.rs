//! The structs and constants of tasks.cuh and the headers around it.

use bytemuck::NoUninit;

use crate::{launch::cuda_struct, megakernel::TraceBuffer};

pub const TASK_BYTES: usize = 256;
/// Where in those a product has its tensor map.
pub const MAP_OFFSET: usize = 128;
pub const VECTOR_WORDS: usize = 4;
pub const CONSUMER_THREADS: usize = 256;
pub const COPY_TILE: usize = 4 * CONSUMER_THREADS;
/// `MMA_M`: the rows of a slab, and the most query heads of a kv head.
pub const SLAB_ROWS: usize = 16;
pub const MAX_STAGE_K: usize = 512;
pub const PANEL_K: usize = 64;
pub const ROW_PADDING: usize = 16;
pub const MAX_TOP_K: usize = 16;
pub const MAX_EXPERTS: usize = 256;
pub const ATTENDING_WARPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Embed,
    Linear,
    Swiglu,
    ExpertsUp,
    ExpertsDown,
    Attention,
    Merge,
    Store,
}

/// In the cycle trace.
pub const KIND_NAMES: &[&str] = &[
    "embed",
    "linear",
    "swiglu",
    "experts_up",
    "experts_down",
    "attention",
    "merge",
    "store",
    "route",
];

cuda_struct! {
    #[derive(NoUninit, Default)]
    pub struct Header {
        pub kind: u32,
        pub tiles: u32,
        pub first_worker: u32,
        pub owner: u32,
    }

    #[derive(NoUninit, Default)]
    pub struct Transfer {
        pub header: Header,
        pub activation: u64,
        pub tensor: u64,
        pub tokens: u64,
        pub tokens_are_wide: u32,
        pub rows: u32,
        pub width: u32,
        pub tiles_per_row: u32,
    }

    #[derive(NoUninit, Default)]
    pub struct Product {
        pub header: Header,
        pub norm_weights: u64,
        pub input: u64,
        pub residual: u64,
        pub router_logits: u64,
        pub output: u64,
        pub columns: u32,
        pub k: u32,
        pub stage_k: u32,
        pub slabs: u32,
        pub experts: u32,
        pub top_k: u32,
        pub renormalizes: u32,
        pub eps: f32,
    }

    #[derive(NoUninit)]
    pub struct Attention {
        pub header: Header,
        pub qkv: u64,
        pub partials: u64,
        pub k_cache: u64,
        pub v_cache: u64,
        pub page_table: u64,
        pub seq_lens: u64,
        pub cos_sin: u64,
        pub q_weight: u64,
        pub k_weight: u64,
        pub group: u32,
        pub kv_heads: u32,
        pub splits: u32,
        pub pages: u32,
        pub page_size: u32,
        pub table_width: u32,
        pub max_len: u32,
        pub table_is_wide: u32,
        pub lens_are_wide: u32,
        pub eps: f32,
    }

    #[derive(NoUninit)]
    pub struct Merge {
        pub header: Header,
        pub partials: u64,
        pub output: u64,
        pub vectors: u32,
        pub splits: u32,
    }

    pub struct Params {
        pub tasks: u64,
        pub steps: u64,
        pub trace: TraceBuffer,
        pub first_task: u32,
        pub end_task: u32,
        pub all_tasks: u32,
        pub sequences: u32,
        pub stages: u32,
        pub stages_in_flight: u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Result, launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let source = source("step/gpu/tasks.cuh");
        check_struct::<Header>(&source)?;
        check_struct::<Transfer>(&source)?;
        check_struct::<Product>(&source)?;
        check_struct::<Attention>(&source)?;
        check_struct::<Merge>(&source)?;
        check_struct::<Params>(&source)
    }
}
