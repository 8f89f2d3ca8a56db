//! The arguments and the working memory of a call, and the launches around its products.

use super::{
    super::{Apply, WeightFormat},
    sizes::Sizes,
};
use crate::{
    CudaScratch, DType, Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{
        Indices, Matrix, PACK_WIDTH, VECTOR_BYTES, WARP_SIZE, cuda_struct, launch, outer_strides,
    },
    ops::{
        define::MAX_SIZE,
        divisor::Divisor,
        launch::{HALF_BYTES, SWIZZLE_BYTES, address_or_null, for_later_launches},
    },
};

static SORT: Module = embed_ptx!("moe_sort", sm_80, sm_90);
static SUM: Module = embed_ptx!("moe_sum", sm_80, sm_90);

/// `MMA_M` of mma.cuh.
pub const SLAB_ROWS: usize = 16;
/// That of mma.cuh: the slots of one fragment.
pub const MMA_N: usize = 8;
/// `HALF_ROWS` of product.cuh.
pub const HALF_ROWS: usize = SLAB_ROWS / 2;
/// Of a `Group` of tiles.cuh.
const GROUP_BYTES: usize = 16;
/// That of sort.cu.
const MAX_SHARED_EXPERTS: usize = 2048;
const MAX_SORT_THREADS: usize = 1024;
const SUM_THREADS: usize = 128;

cuda_struct! {
    /// `TileList` of tiles.cuh.
    pub struct TileList {
        groups: u64,
        pub capacity: u32,
        width: u32,
    }

    /// `Swiglu` of product.cuh.
    struct Swiglu {
        alpha: f32,
        beta: f32,
        limit: f32,
    }

    /// `Routes` of routes.cuh.
    struct Routes {
        ids: Indices,
        ids_pitch: u64,
        slots: u64,
        count: u32,
        top_k: Divisor,
        experts: u32,
    }

    /// `Product` of product.cuh.
    pub struct Product {
        pub tiles: TileList,
        pub weights: u64,
        scales: u64,
        biases: u64,
        pub inputs: Matrix,
        tokens: u64,
        outputs: Matrix,
        pub rows: u32,
        pub k: u32,
        is_gated: u32,
        pub slab_step: u32,
        pub half_step: u32,
        pub row_step: u32,
        swiglu: Swiglu,
        sorts_itself: u32,
        routes: Routes,
    }

    /// `Sorting` of sort.cu.
    struct Sorting {
        routes: Routes,
        counts: u64,
        tokens: u64,
        tiles: TileList,
    }

    /// `Summing` of sum.cu.
    struct Summing {
        outputs: Matrix,
        slots: u64,
        weights: Matrix,
        out: Matrix,
        hidden: u32,
        top_k: u32,
        blocks_per_token: Divisor,
    }
}

impl Product {
    pub fn is_gated(&self) -> bool {
        self.is_gated != 0
    }

    pub fn slabs(&self) -> usize {
        (self.rows as usize).div_ceil(SLAB_ROWS)
    }

    /// A kernel counts its tasks in 32 bits.
    pub fn check_tasks(&self, row_blocks: usize) -> Result<()> {
        check_count("tasks", self.tiles.capacity as usize * row_blocks)
    }
}

pub fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_SIZE {
        return Err(Error::unsupported(format!(
            "takes at most {MAX_SIZE} {what}, not {count}"
        )));
    }
    Ok(())
}

/// Whether every row of `x` and of the weights is whole, aligned vectors.
pub fn has_aligned_rows(device: &Device, op: &Apply<'_>) -> Result<bool> {
    let mut is_aligned = Matrix::new(device, op.x())?.is_aligned(HALF_BYTES);
    for weights in [op.w13(), op.w2()] {
        let row_bytes = weights.dtype().bytes_of(weights.dims()[2]);
        let bits = weights.cuda_address(device)? | row_bytes as u64;
        is_aligned &= bits.is_multiple_of(VECTOR_BYTES as u64);
    }
    Ok(is_aligned)
}

/// For each format of the weights, the modules for fp16 and for bf16.
pub struct Modules {
    pub unquantized: [Module; 2],
    pub fp8: [Module; 2],
    pub mxfp4: [Module; 2],
}

impl Modules {
    pub fn of(&self, op: &Apply<'_>) -> &Module {
        let modules = match op.weight_format() {
            WeightFormat::Unquantized => &self.unquantized,
            WeightFormat::Fp8 => &self.fp8,
            WeightFormat::Mxfp4 => &self.mxfp4,
        };
        module_for_dtype(op, modules)
    }
}

pub fn module_for_dtype<'a>(op: &Apply<'_>, [fp16, bf16]: &'a [Module; 2]) -> &'a Module {
    if op.x().dtype() == DType::F16 {
        fp16
    } else {
        bf16
    }
}

/// What the launches pass on to each other.
struct Workspace<'a> {
    _loan: CudaScratch<'a>,
    counts: u64,
    slots: u64,
    tokens: u64,
    tiles: TileList,
    activations: Matrix,
    outputs: Matrix,
}

impl<'a> Workspace<'a> {
    fn new(device: &'a Device, sizes: Sizes, width: usize) -> Result<Self> {
        let routes = sizes.routes();
        let capacity = sizes.most_tiles(width);
        let activations_pitch = sizes.intermediate.next_multiple_of(PACK_WIDTH);
        let outputs_pitch = sizes.hidden.next_multiple_of(PACK_WIDTH);
        let parts = [
            sizes.experts * size_of::<[u32; 2]>(),
            routes * size_of::<u32>(),
            routes * size_of::<u32>(),
            capacity * GROUP_BYTES,
            routes * activations_pitch * HALF_BYTES,
            routes * outputs_pitch * HALF_BYTES,
        ]
        .map(|bytes| bytes.next_multiple_of(SWIZZLE_BYTES));
        let loan = device.cuda_scratch(parts.into_iter().fold(0, usize::saturating_add))?;
        let [counts, slots, tokens, groups, activations, outputs] =
            std::array::from_fn(|part| loan.address() + parts[..part].iter().sum::<usize>() as u64);
        Ok(Self {
            _loan: loan,
            counts,
            slots,
            tokens,
            tiles: TileList {
                groups,
                capacity: capacity as u32,
                width: width as u32,
            },
            activations: Matrix {
                data: activations,
                pitch: activations_pitch as u64,
            },
            outputs: Matrix {
                data: outputs,
                pitch: outputs_pitch as u64,
            },
        })
    }
}

/// Which kernel sorts the routes by expert.
#[derive(Clone, Copy, PartialEq)]
pub enum Sorter {
    OwnLaunch,
    /// Each block of the products, in one warp.
    Products,
}

impl Sorter {
    /// The kernel for wide tiles cannot sort.
    pub fn for_narrow_tiles(sizes: Sizes) -> Self {
        match sizes.routes() {
            ..=WARP_SIZE => Self::Products,
            _ => Self::OwnLaunch,
        }
    }
}

/// Queues a call whose tiles have up to `width` slots. `multiply` queues each product.
pub fn run(
    device: &Device,
    op: &Apply<'_>,
    width: usize,
    sorter: Sorter,
    multiply: impl Fn(&Device, &Product) -> Result<()>,
) -> Result<()> {
    let sizes = Sizes::of(op);
    check_count("routes", sizes.routes())?;
    let workspace = Workspace::new(device, sizes, width)?;
    let routes = routes(device, op, &workspace)?;
    let [gate_and_up, down] = products(device, op, &workspace, routes, sorter)?;

    let later = &for_later_launches(device);
    if sorter == Sorter::OwnLaunch {
        sort(device, routes, &workspace)?;
        multiply(later, &gate_and_up)?;
    } else {
        multiply(device, &gate_and_up)?;
    }
    multiply(later, &down)?;
    sum(later, op, &workspace)
}

fn routes(device: &Device, op: &Apply<'_>, workspace: &Workspace<'_>) -> Result<Routes> {
    let sizes = Sizes::of(op);
    let [ids_pitch] = outer_strides(op.topk_ids())?;
    Ok(Routes {
        ids: Indices::new(device, op.topk_ids())?,
        ids_pitch,
        slots: workspace.slots,
        count: sizes.routes() as u32,
        top_k: Divisor::new(sizes.top_k),
        experts: sizes.experts as u32,
    })
}

fn products(
    device: &Device,
    op: &Apply<'_>,
    workspace: &Workspace<'_>,
    routes: Routes,
    sorter: Sorter,
) -> Result<[Product; 2]> {
    let sizes = Sizes::of(op);
    let down = Product {
        tiles: workspace.tiles,
        weights: op.w2().cuda_address(device)?,
        scales: address_or_null(device, op.scales().map(|all| &all.w2_scales))?,
        biases: address_or_null(device, op.bias().map(|all| &all.b2))?,
        inputs: workspace.activations,
        tokens: workspace.tokens,
        outputs: workspace.outputs,
        rows: sizes.hidden as u32,
        k: sizes.intermediate as u32,
        is_gated: 0,
        slab_step: SLAB_ROWS as u32,
        half_step: HALF_ROWS as u32,
        row_step: 1,
        swiglu: Swiglu {
            alpha: op.swiglu_alpha(),
            beta: op.swiglu_beta(),
            limit: op.swiglu_limit().unwrap_or(f32::INFINITY),
        },
        sorts_itself: (sorter == Sorter::Products).into(),
        routes,
    };
    let (gate_to_gate, gate_to_up) = match op.interleaved() {
        true => (2, 1),
        false => (1, sizes.intermediate as u32),
    };
    let gate_and_up = Product {
        weights: op.w13().cuda_address(device)?,
        scales: address_or_null(device, op.scales().map(|all| &all.w13_scales))?,
        biases: address_or_null(device, op.bias().map(|all| &all.b13))?,
        inputs: Matrix::new(device, op.x())?,
        outputs: workspace.activations,
        rows: 2 * sizes.intermediate as u32,
        k: sizes.hidden as u32,
        is_gated: 1,
        slab_step: HALF_ROWS as u32 * gate_to_gate,
        half_step: gate_to_up,
        row_step: gate_to_gate,
        ..down
    };
    Ok([gate_and_up, down])
}

fn sort(device: &Device, routes: Routes, workspace: &Workspace<'_>) -> Result<()> {
    let params = Sorting {
        routes,
        counts: workspace.counts,
        tokens: workspace.tokens,
        tiles: workspace.tiles,
    };
    let [count, experts] = [routes.count, routes.experts].map(|size| size as usize);
    let threads = count.max(experts).min(MAX_SORT_THREADS);
    let blocks = match experts {
        ..=MAX_SHARED_EXPERTS => count.div_ceil(threads).min(device.info().processors),
        _ => 1,
    };
    let grid = Launch::new(blocks, threads.next_multiple_of(WARP_SIZE) as u32);
    // SAFETY: the argument matches sort.cu, and the list has room for the tiles of any routing.
    unsafe { launch(device, &SORT, "moe_sort", grid, &[&params]) }
}

fn sum(device: &Device, op: &Apply<'_>, workspace: &Workspace<'_>) -> Result<()> {
    let sizes = Sizes::of(op);
    let blocks_per_token = sizes.hidden.div_ceil(SUM_THREADS * PACK_WIDTH);
    let params = Summing {
        outputs: workspace.outputs,
        slots: workspace.slots,
        weights: Matrix::new(device, op.topk_weights())?,
        out: Matrix::new(device, op.out())?,
        hidden: sizes.hidden as u32,
        top_k: sizes.top_k as u32,
        blocks_per_token: Divisor::new(blocks_per_token),
    };
    // sum.cu has kernels for 2, 4 and 8.
    let routes_at_once = sizes.top_k.clamp(2, 8).next_power_of_two();
    let name = format!("moe_sum_{}_{routes_at_once}", op.x().dtype());
    let grid = Launch::new(sizes.tokens * blocks_per_token, SUM_THREADS as u32);
    // SAFETY: the argument matches sum.cu, and `Apply` checked the sizes.
    unsafe { launch(device, &SUM, &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        let product = source("moe/apply/gpu/product.cuh");
        check_struct::<TileList>(&product)?;
        check_struct::<Swiglu>(&product)?;
        check_struct::<Routes>(&product)?;
        check_struct::<Product>(&product)?;
        check_struct::<Sorting>(&source("moe/apply/gpu/sort.cu"))?;
        check_struct::<Summing>(&source("moe/apply/gpu/sum.cu"))
    }
}
