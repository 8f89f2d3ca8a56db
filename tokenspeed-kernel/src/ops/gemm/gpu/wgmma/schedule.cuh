// How the blocks divide a product among themselves.
//
// A tile's rows are those of a wgmma's accumulator, and so are its columns. The rows come from A
// and the columns from B, unless the operands are swapped.
#pragma once

#include <tokenspeed/wgmma.cuh>

#include "../../../divisor.cuh"
#include "../params.cuh"

// What a K block has of each row.
constexpr int K_BLOCK_BYTES = SWIZZLE_BYTES;

// The two operands of a tile, each of which has a producer.
enum Side { NEITHER, ROWS, COLUMNS };

// The widest means by which the output can be stored.
enum Store { ELEMENTS, VECTORS, BOXES };

// `Schedule` of schedule.rs. What the first load needs comes first.
struct Schedule {
    u8 stages;
    u8 splits;      // of K, among the blocks of a cluster
    u8 multicast;   // the two blocks of a cluster have their columns in common
    u8 streamed;    // the `Side` that is read only once
    u8 consumers;   // warpgroups
    u8 borrowers;   // how many of them stage their output in the ring
    u8 is_swapped;  // the rows come from B
    u8 store;       // a `Store`
    // What is loaded of a tile. The rest of a wgmma's rows and columns hold anything.
    u16 tile_rows;
    u16 tile_columns;
    u32 jobs;
    // Where the last tiles start. TMA is slow to fill in rows that do not exist, so a tile at the
    // edge moves back into the matrix.
    int last_first_row;
    int last_first_column;
    // Each split has so many stages' worth of K, and the first `longer_splits` have one more.
    int split_steps;
    int longer_splits;
    // Jobs are counted down groups of tile rows, so that concurrent blocks share inputs in L2.
    Divisor matrix_jobs;
    Divisor group_jobs;
    Divisor group_rows;
    Divisor last_group_rows;
    u32 last_group;
    // The layout of shared memory. Offsets count from the start of the ring.
    u32 rows_bytes;
    u32 k_block_bytes;
    u32 staging_offset;
    u32 partials_offset;
    Divisor split_divisor;
    u32 staging_bytes;  // of one warpgroup
    // Of all of K. In fp8, those past it in the last stage are neither loaded nor added.
    int k_blocks;

    // A cluster is a row of the grid.
    static TS_DEVICE int rank() { return blockIdx.x; }
    TS_DEVICE int split() const { return splits > 1 ? rank() : 0; }
    TS_DEVICE int first_step() const { return split() * split_steps + min(split(), longer_splits); }
    TS_DEVICE int steps() const { return split_steps + (split() < longer_splits); }
};

// One tile.
struct Job {
    int batch;
    int first_row;
    int first_column;
    // If the tile has moved back, the rows before this one are another tile's too.
    int first_own_row;
};

template <int WIDTH>
TS_DEVICE Job job_at(const Schedule& schedule, u32 index) {
    const Division in_batch = schedule.matrix_jobs.divide(index);
    const Division in_matrix = schedule.group_jobs.divide(in_batch.remainder);
    const bool is_last_group = in_matrix.quotient == schedule.last_group;
    const Divisor rows = is_last_group ? schedule.last_group_rows : schedule.group_rows;
    const Division in_group = rows.divide(in_matrix.remainder);

    u32 row = in_matrix.quotient * schedule.group_rows.value + in_group.remainder;
    if (schedule.multicast) row = 2 * row + schedule.rank();

    Job job;
    job.batch = in_batch.quotient;
    job.first_own_row = row * schedule.tile_rows;
    job.first_row = min(job.first_own_row, schedule.last_first_row);
    job.first_column = min(int(in_group.quotient * WIDTH), schedule.last_first_column);
    return job;
}

// Keeps the compiler from putting off the work on a value, or doing it again, to save a register.
template <class Integer>
TS_DEVICE void compute_now(Integer& value) {
    asm volatile("" : "+r"(value));
}
