//! A plan as the kernel's argument.

use super::{plan::Plan, tiling::Cluster};
use crate::{launch::cuda_struct, ops::divisor::Divisor};

/// The height of a wave's patch of tiles, as a share of a square's. A square would load the least
/// in one wave, but a lower patch leaves its rows in L2 for the next.
const PATCH_HEIGHT: f64 = 0.6;
/// With so few jobs along one side, all of them go to neighbouring blocks.
const MAX_COLUMNS_ALONG_ROWS: usize = 4;
const MAX_UNDIVIDED_ROWS: usize = 7;
/// Clusters go round the card's groups of multiprocessors, so those this far apart tend to share one.
const GROUP_ROWS_OF_SPLITS: usize = 8;

cuda_struct! {
    /// `Schedule` of schedule.cuh.
    pub struct Schedule {
        stages: u8,
        splits: u8,
        multicast: u8,
        streamed: u8,
        consumers: u8,
        borrowers: u8,
        is_swapped: u8,
        store: u8,
        tile_rows: u16,
        tile_columns: u16,
        jobs: u32,
        last_first_row: i32,
        last_first_column: i32,
        split_steps: i32,
        longer_splits: i32,
        matrix_jobs: Divisor,
        group_jobs: Divisor,
        group_rows: Divisor,
        last_group_rows: Divisor,
        last_group: u32,
        rows_bytes: u32,
        k_block_bytes: u32,
        staging_offset: u32,
        partials_offset: u32,
        split_divisor: Divisor,
        staging_bytes: u32,
        k_blocks: i32,
    }
}

/// `Side` of schedule.cuh.
enum Side {
    Neither,
    Rows,
    Columns,
}

/// `Store` of schedule.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Elements,
    Vectors,
    Boxes,
}

impl Schedule {
    pub fn new(plan: &Plan, store: Store) -> Self {
        let Plan { tiling, memory, .. } = plan;
        let [all_rows, all_columns] = plan.product.extents(tiling.is_swapped);
        let last_first_column = if plan.product.family.has_free_b_rows() {
            all_columns.saturating_sub(plan.columns)
        } else {
            (plan.tiles[1] - 1) * tiling.width
        };
        let splits = tiling.cluster.splits();
        let [job_rows, job_columns] = plan.matrix_jobs;
        let group_rows = group_rows(plan);
        let last_group = (job_rows - 1) / group_rows;

        Self {
            stages: memory.stages as u8,
            splits: splits as u8,
            multicast: (tiling.cluster == Cluster::Multicast).into(),
            streamed: streamed_side(plan) as u8,
            consumers: plan.consumers as u8,
            borrowers: memory.borrowers as u8,
            is_swapped: tiling.is_swapped.into(),
            store: store as u8,
            tile_rows: tiling.rows as u16,
            tile_columns: plan.columns as u16,
            jobs: plan.jobs as u32,
            last_first_row: (all_rows - tiling.rows) as i32,
            last_first_column: last_first_column as i32,
            split_steps: (plan.steps / splits) as i32,
            longer_splits: (plan.steps % splits) as i32,
            matrix_jobs: Divisor::new(job_rows * job_columns),
            group_jobs: Divisor::new(group_rows * job_columns),
            group_rows: Divisor::new(group_rows),
            last_group_rows: Divisor::new(job_rows - last_group * group_rows),
            last_group: last_group as u32,
            rows_bytes: memory.rows_bytes as u32,
            k_block_bytes: memory.k_block_bytes as u32,
            staging_offset: memory.staging_offset as u32,
            partials_offset: memory.partials_offset as u32,
            split_divisor: Divisor::new(splits),
            staging_bytes: memory.staging_bytes as u32,
            k_blocks: plan.product.k_blocks as i32,
        }
    }
}

/// The side of `B`, if one tile has all of M. It then passes through L2 without pushing out the small
/// tensors of the kernels around this one.
fn streamed_side(plan: &Plan) -> Side {
    match (plan.tiling.is_swapped, plan.tiles) {
        (true, [_, 1]) => Side::Rows,
        (false, [1, _]) => Side::Columns,
        _ => Side::Neither,
    }
}

/// The rows of jobs that are counted down before the next column.
///
/// Two neighbouring blocks get the two multiprocessors of a TPC, whose loads of one line merge. So
/// they should have an operand in common, and best the one that comes from memory.
fn group_rows(plan: &Plan) -> usize {
    let [job_rows, job_columns] = plan.matrix_jobs;
    if let Cluster::SplitK(_) = plan.tiling.cluster {
        return if job_rows > job_columns {
            GROUP_ROWS_OF_SPLITS
        } else {
            2
        }
        .min(job_rows);
    }

    let tile_aspect = plan.tiling.width as f64 / plan.tiling.rows as f64;
    let job_aspect = tile_aspect / plan.tiling.cluster.blocks() as f64;
    let square_rows = (plan.clusters as f64 * job_aspect).sqrt();
    let patch_rows = ((PATCH_HEIGHT * square_rows) as usize)
        .next_multiple_of(2)
        .max(2);
    let wave_spans_all_columns = patch_rows * job_columns <= plan.clusters;
    let is_tall = job_rows > job_columns;

    if is_tall && job_columns <= MAX_COLUMNS_ALONG_ROWS {
        1
    } else if job_rows <= MAX_UNDIVIDED_ROWS && !is_tall {
        job_rows
    } else if wave_spans_all_columns {
        if is_tall { 2 } else { 4 }
    } else {
        patch_rows.min(job_rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Result, launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Divisor>(&source("gemm/gpu/wgmma/schedule.cuh"))?;
        check_struct::<Schedule>(&source("gemm/gpu/wgmma/schedule.cuh"))
    }
}
