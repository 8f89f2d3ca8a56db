// How the persistent blocks of wgmma.cu divide a product among themselves.
#pragma once

#include "params.cuh"

// `Schedule` of wgmma.rs.
struct Schedule {
    float4* partials;  // for split K: each job's accumulators
    u32* counters;     // for split K: one per tile and consumer warp
    int cluster_size;  // 1 or 2
    int splits;        // of K
    int stages;
    int a_rows;         // that are loaded: fewer than a tile if A has fewer
    int stores_by_tma;  // 0 if the rows of the output are not aligned to 16 bytes
};

// One tile, and the K blocks that this block multiplies for it: at least one.
struct Job {
    int tile;
    int split;
    int batch;
    int first_row;
    int first_column;
    int first_k_block;
    int end_k_block;
};

// Calls `work` with each of this block's jobs. The blocks of a cluster take tiles of the same
// columns.
//
// TMA is slow to fill in rows that do not exist, so a tile at the edge moves back into the matrix
// if it can. Both tiles that then cover an output store the same value. With FIXED_COLUMNS, only
// its rows move.
template <int TILE_M, int TILE_N, int BLOCK_K, bool FIXED_COLUMNS, class Work>
TS_DEVICE void for_each_job(const Params& p, const Schedule& schedule, Work work) {
    constexpr int GROUP_TILE_ROWS = 16;
    // For a cluster of 1 or 2, this is both its logarithm and the mask of a block's rank.
    const u32 cluster_shift = schedule.cluster_size - 1;
    const u32 cluster_rows = (ceil_div(p.m, TILE_M) + cluster_shift) >> cluster_shift;
    const u32 columns = ceil_div(p.n, TILE_N);
    const u32 tiles = p.batch * cluster_rows * columns;
    const u32 k_blocks = ceil_div(p.k, BLOCK_K);
    const u32 splits = schedule.splits;
#pragma unroll 1
    for (u32 index = blockIdx.x >> cluster_shift; index < tiles * splits;
         index += gridDim.x >> cluster_shift) {
        const u32 tile = index / splits;
        const u32 split = index % splits;
        const TileIndex at = grouped_tile(tile % (cluster_rows * columns), cluster_rows, columns,
                                          GROUP_TILE_ROWS >> cluster_shift);
        const int tile_row = (at.row << cluster_shift) + (blockIdx.x & cluster_shift);

        Job job;
        job.first_row = min(tile_row * TILE_M, max(p.m - TILE_M, 0));
        job.first_column =
            FIXED_COLUMNS ? at.column * TILE_N : min(at.column * TILE_N, max(p.n - TILE_N, 0));
        job.tile = tile;
        job.split = split;
        job.batch = tile / (cluster_rows * columns);
        job.first_k_block = k_blocks * split / splits;
        job.end_k_block = k_blocks * (split + 1) / splits;
        work(job);
    }
}
