//! The products for quantized weights and narrow tiles, on Hopper.

mod plan;

pub use self::plan::choose_width;
use self::plan::{CONSUMERS, MAX_WIDTH, Plan, UNIT_K, Work};
use super::{
    super::{Apply, WeightFormat},
    call::{self, Product, Sorter},
    sizes::Sizes,
    weights_map,
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::{WARP_SIZE, cuda_struct, launch},
    ops::divisor::Divisor,
};

static FP8_MODULES: [Module; 2] = [
    embed_ptx!("moe_narrow_fp8_fp16", sm_90),
    embed_ptx!("moe_narrow_fp8_bf16", sm_90),
];
static MXFP4_MODULES: [Module; 2] = [
    embed_ptx!("moe_narrow_fp4_fp16", sm_90),
    embed_ptx!("moe_narrow_fp4_bf16", sm_90),
];

// These are the constants of the same names in kernel.cu.
const PRODUCERS: usize = 2;
const TEAM_THREADS: usize = (PRODUCERS + CONSUMERS) * WARP_SIZE;

cuda_struct! {
    /// `Schedule` of stages.cuh.
    struct Schedule {
        row_blocks: Divisor,
        expert_slabs: u32,
        task_slabs: u32,
        splits: u32,
        slot_bytes: u32,
        scales_offset: u32,
        stage_bytes: u32,
        stages: u32,
    }
}

impl Schedule {
    fn of(plan: &Plan, product: &Product) -> Self {
        Self {
            row_blocks: Divisor::new(plan.row_blocks()),
            expert_slabs: weights_map::expert_slabs(product) as u32,
            task_slabs: plan.task_slabs() as u32,
            splits: plan.splits as u32,
            slot_bytes: plan.slot_bytes() as u32,
            scales_offset: plan.scales_offset() as u32,
            stage_bytes: plan.stage_bytes() as u32,
            stages: plan.stages() as u32,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Config {
    /// Below 8, or a multiple of it.
    pub width: usize,
    /// With `None`, each product has its own best.
    pub splits: Option<usize>,
}

pub fn check(device: &Device, op: &Apply<'_>) -> Result<()> {
    let sizes = Sizes::of(op);
    let Some(scales) = op.scales() else {
        return Err(Error::unsupported("takes only quantized weights"));
    };
    if !sizes.hidden.is_multiple_of(UNIT_K) || !sizes.intermediate.is_multiple_of(UNIT_K) {
        return Err(Error::unsupported(format!(
            "needs hidden and intermediate sizes that are multiples of {UNIT_K}"
        )));
    }
    let bits = scales.w13_scales.cuda_address(device)? | scales.w2_scales.cuda_address(device)?;
    if !bits.is_multiple_of(size_of::<u32>() as u64) {
        return Err(Error::unsupported(
            "needs scales that are aligned to 4 bytes",
        ));
    }
    // The kernel has 32 bits for a place in a tile's outputs, and in a task's scales.
    let longest_row = sizes.hidden.max(sizes.intermediate);
    call::check_count("elements in a tile", MAX_WIDTH * longest_row)?;
    weights_map::check(device, op)
}

pub fn run(device: &Device, op: &Apply<'_>, config: Config) -> Result<()> {
    check(device, op)?;
    let sizes = Sizes::of(op);
    let info = device.info();
    let modules = match sizes.format {
        WeightFormat::Mxfp4 => &MXFP4_MODULES,
        _ => &FP8_MODULES,
    };
    let module = call::module_for_dtype(op, modules);
    let plan_of = |rows: usize, k: usize| {
        let work = Work {
            format: sizes.format,
            width: config.width,
            // At this width, nearly every active expert has one tile.
            tiles: sizes.active_experts().round() as usize,
            slabs: rows / call::SLAB_ROWS,
            k,
            processors: info.processors,
            shared_bytes: info.shared_bytes,
        };
        Plan::choose(work, config.splits)
            .ok_or_else(|| Error::unsupported("cannot split these weights that way"))
    };
    // Both are made before any launch.
    let gate_and_up = plan_of(2 * sizes.intermediate, sizes.hidden)?;
    let down = plan_of(sizes.hidden, sizes.intermediate)?;

    let sorter = Sorter::for_narrow_tiles(sizes);
    call::run(device, op, config.width, sorter, |device, product| {
        let plan = if product.is_gated() {
            gate_and_up
        } else {
            down
        };
        product.check_tasks(plan.row_blocks())?;
        let schedule = Schedule::of(&plan, product);
        let map = weights_map::encode(device, op, product, plan.task_slabs())?;
        let blocks = (product.tiles.capacity as usize * plan.row_blocks()).min(info.processors);
        let grid = Launch::new(blocks, (plan.teams() * TEAM_THREADS) as u32)
            .shared_bytes(plan.dynamic_shared_bytes() as u32);
        // SAFETY: the arguments match kernel.cu, `check` has passed, and the plan's stages fit.
        unsafe {
            launch(
                device,
                module,
                "moe_narrow",
                grid,
                &[product, &schedule, &map],
            )
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_struct_matches_the_cuda_source() -> Result<()> {
        check_struct::<Schedule>(&source("moe/apply/gpu/narrow/stages.cuh"))
    }
}
