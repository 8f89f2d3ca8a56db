// One block of the kernel: its prologue, and the roles of its warps.
#pragma once

#include <tokenspeed/dependent_launch.cuh>

#include "epilogue.cuh"
#include "multiply.cuh"
#include "split_k.cuh"

// The first warpgroup produces, with one thread of each of these warps.
constexpr int ROWS_PRODUCER_WARP = 0;
constexpr int COLUMNS_PRODUCER_WARP = 1;
// These two initialise the barriers meanwhile.
constexpr int FULL_BARRIERS_WARP = 2;
constexpr int EMPTY_BARRIERS_WARP = 3;

template <bool CONDITION, class IfTrue, class IfFalse>
struct Choose {
    using Type = IfFalse;
};
template <class IfTrue, class IfFalse>
struct Choose<true, IfTrue, IfFalse> {
    using Type = IfTrue;
};

struct Maps {
    TensorMap rows;
    TensorMap columns;
    TensorMap out;
};

template <class T, int WIDTH, int K_BLOCKS, bool BLOCK_SCALES>
struct Block {
    using Out = typename T::Out;
    using Stages = Ring<WIDTH, K_BLOCKS>;
    using Writer = SlabWriter<Out, WIDTH>;
    using Scales = typename Choose<BLOCK_SCALES, BlockScales<WIDTH, K_BLOCKS>, NoBlockScales>::Type;

    static constexpr bool IS_FP8 = sizeof(typename T::Bits) == 1;
    // A thread's accumulators, and in fp8 its partial sums.
    static constexpr int SUMS = WIDTH / 2 * (IS_FP8 ? 1 + K_BLOCKS : 1);
    // ptxas fits each wgmma into the registers of the launch, which three consumers cut to 128.
    static constexpr int MAX_CONSUMERS = SUMS <= 128 && WIDTH <= 200 && !BLOCK_SCALES ? 3 : 2;
    static constexpr int MAX_THREADS = (1 + MAX_CONSUMERS) * WARPGROUP_SIZE;
    static constexpr int PRODUCER_REGISTERS = MAX_CONSUMERS == 3 ? 32 : 40;
    static constexpr int CONSUMER_REGISTERS = MAX_CONSUMERS == 3 ? 160 : 232;
    static constexpr bool MOVES_REGISTERS = SUMS > 64;

    static_assert(!IS_B_TRANSPOSED || (!IS_FP8 && WIDTH % PANEL_COLUMNS == 0),
                  "an MN-major tile is whole panels of 16-bit elements");
    static_assert((PRODUCER_REGISTERS + MAX_CONSUMERS * CONSUMER_REGISTERS) * WARPGROUP_SIZE <=
                      64 * 1024,
                  "the registers of one SM");

    const Schedule& schedule;
    const Params& p;
    const Maps& maps;

    TS_DEVICE bool is_swapped() const {
        return !IS_B_TRANSPOSED && !BLOCK_SCALES && !IS_FUSED && schedule.is_swapped;
    }

    // Waits until the barriers are initialised in this block, and in those that the thread signals.
    TS_DEVICE void wait_for_barriers(bool signals_other_blocks) const {
        named_barrier_sync(0, blockDim.x);
        if (gridDim.x == 1) return;
        cluster_arrive();
        if (signals_other_blocks) cluster_wait();
    }

    // Shared memory must not change or end before the warp's stores have read it.
    static TS_DEVICE void wait_for_stores() {
        if (lane_index() == 0) tma_store_wait<0>();
        __syncwarp();
    }

    // Steps over the stages that follow a tile's, and returns where the warpgroup stages its
    // output.
    TS_DEVICE u32 borrow_stages(Stages& ring, int warpgroup) const {
        u32 staging = ring.start() + schedule.staging_offset +
                      (warpgroup - schedule.borrowers) * schedule.staging_bytes;
#pragma unroll 1
        for (int borrower = 0; borrower < schedule.borrowers; ++borrower) {
            if (borrower == warpgroup) {
                staging = ring.address_of(ring.acquire_full());
            } else {
                ring.skip();
            }
        }
        return staging;
    }

    TS_DEVICE void return_stages(const Releaser& releaser, PipelineState first,
                                 int warpgroup) const {
        if (warpgroup < schedule.borrowers) wait_for_stores();
#pragma unroll 1
        for (int borrower = 0; borrower < schedule.borrowers; ++borrower) {
            releaser.release(first.stage);
            first.advance(schedule.stages);
        }
    }

    // `warp` counts from the first consumer.
    TS_DEVICE void consume(const Stages& ring, u32 warp) const {
        const int warpgroup = warp / WARPGROUP_WARPS;
        wait_for_barriers(true);
        if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
        Reader<WIDTH, K_BLOCKS> reader(ring, warpgroup);
        u32 next_index = blockIdx.y;
        Job next_job = job_at<WIDTH>(schedule, next_index);
        follow_previous_kernel();

        Scales scales(p, schedule, next_job, warp);
        PipelineState first_borrowed;
#pragma unroll 1
        do {
            const Job job = next_job;
            const bool is_first = next_index == blockIdx.y;
            next_index += gridDim.y;
            const bool is_last = next_index >= schedule.jobs;
            const auto between_tiles = [&] {
                if (!is_last) next_job = job_at<WIDTH>(schedule, next_index);
                if (!is_first) return_stages(reader.releaser, first_borrowed, warpgroup);
            };

            constexpr bool HAS_CHANNEL_SCALES = IS_FP8 && !BLOCK_SCALES;
            const int first_row = job.first_row + MMA_M * warp;
            const Terms<Out, HAS_CHANNEL_SCALES> terms(p, is_swapped(), first_row);
            if (p.has_residual()) prefetch_residual<WIDTH>(p, first_row, job.first_column);
            float acc[WIDTH / 2] = {};
            fence_registers(acc);
            if constexpr (IS_FP8) {
                multiply_fp8(acc, reader, scales, between_tiles);
            } else {
                multiply_16_bit<T>(acc, reader, between_tiles);
            }
            // The epilogue hides the latency of their first loads.
            if (!is_last) scales = Scales(p, schedule, next_job, warp);

            first_borrowed = reader.ring.next;
            const u32 staging = borrow_stages(reader.ring, warpgroup);
            if (MMA_M * warp >= schedule.tile_rows) continue;
            if (schedule.splits > 1 && !reduce_splits(acc, ring, warp)) continue;
            terms.apply(acc, p, is_swapped(), job.first_column);

            wait_for_stores();
            const Writer writer = {p, schedule, maps.out, job, warp, staging};
            if (is_swapped()) {
                writer.write_swapped(acc);
            } else if (p.is_gated()) {
                writer.write_gated(acc);
            } else {
                writer.write_unswapped(acc);
            }
            // TMA writes a borrowed stage next.
            if (warpgroup < schedule.borrowers && !is_last) fence_async_proxy();
        } while (next_index < schedule.jobs);
        wait_for_stores();
    }

    TS_DEVICE void run_producer(const Stages& ring, Side side) const {
        // The map's latency overlaps the rest of the prologue.
        const TensorMap& map = side == ROWS ? maps.rows : maps.columns;
        if (elect_one()) prefetch_tensor_map(map);
        Job job = job_at<WIDTH>(schedule, blockIdx.y);
        compute_now(job.first_row);
        compute_now(job.first_column);
        wait_for_barriers(schedule.multicast);
        follow_previous_kernel();
        if (elect_one()) produce<T>(ring, map, side, job, p.is_gated());
    }

    TS_DEVICE void set_up(const Stages& ring, int warp) const {
        if (elect_one()) {
            if (warp == FULL_BARRIERS_WARP) {
                ring.init_full_barriers();
            } else {
                ring.init_empty_barriers();
            }
            fence_barrier_init();
        }
        __syncwarp();
        wait_for_barriers(false);
        if (!elect_one()) return;
        if (warp == FULL_BARRIERS_WARP) {
            if (schedule.splits > 1) expect_partials(ring);
        } else if (schedule.store == BOXES) {
            prefetch_tensor_map(maps.out);
        }
    }

    TS_DEVICE void run(u32 shared) const {
        const int warp = uniform_warp_index();
        const Stages ring = {schedule, shared};
        if (warp >= WARPGROUP_WARPS) {
            consume(ring, warp - WARPGROUP_WARPS);
            return;
        }
        if constexpr (MOVES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
        if (warp < PRODUCERS) {
            run_producer(ring, warp == ROWS_PRODUCER_WARP ? ROWS : COLUMNS);
        } else {
            set_up(ring, warp);
        }
    }
};

#define WGMMA_KERNEL(name, T, WIDTH, K_BLOCKS, BLOCK_SCALES)                                    \
    extern "C" __global__ void __launch_bounds__(                                               \
        (Block<T, WIDTH, K_BLOCKS, BLOCK_SCALES>::MAX_THREADS), 1)                              \
        name(const __grid_constant__ Schedule schedule, const __grid_constant__ Params p,       \
             const __grid_constant__ Maps maps) {                                               \
        extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared[];                             \
        Block<T, WIDTH, K_BLOCKS, BLOCK_SCALES>{schedule, p, maps}.run(shared_address(shared)); \
    }
