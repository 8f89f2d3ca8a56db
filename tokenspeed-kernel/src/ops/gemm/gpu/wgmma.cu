// GEMM for Hopper: persistent blocks in which two producer threads issue TMA loads, and one or two
// consumer warpgroups multiply. While those store a tile, the next is already being loaded.
//
// A cluster of two blocks takes two tiles of the same columns, and each multicasts half of B. Where
// the tiles are too few for the device, K is split, and the last warp to finish its rows adds the
// parts.
//
// A B that is stored as [K, N] stays so in shared memory, in panels of 64 columns, and wgmma reads
// it MN-major.
// module: wgmma_fp16 sm_90a -DTYPE=Fp16
// module: wgmma_bf16 sm_90a -DTYPE=Bf16
// module: wgmma_fp8 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES
// module: wgmma_fp16_transposed sm_90a -DTYPE=Fp16 -DB_TRANSPOSED
// module: wgmma_bf16_transposed sm_90a -DTYPE=Bf16 -DB_TRANSPOSED

#include <tokenspeed/dependent_launch.cuh>

#include "wgmma_epilogue.cuh"

// What a K block has of each row.
constexpr int K_BLOCK_BYTES = SWIZZLE_BYTES;

// Of a transposed B. A panel takes the bytes that its columns would take as rows.
constexpr int PANEL_COLUMNS = SWIZZLE_BYTES / sizeof(u16);
constexpr int PANEL_BYTES = PANEL_COLUMNS * K_BLOCK_BYTES;

// The first warpgroup produces, with one thread of each of these warps.
constexpr int B_PRODUCER_WARP = 0;
constexpr int A_PRODUCER_WARP = 1;
constexpr int PRODUCERS = 2;
constexpr int FIRST_CONSUMER_WARP = WARPGROUP_WARPS;
// Warp 0 initialises the barriers, while the first lanes of these prefetch the tensor maps.
constexpr int B_PREFETCH_WARP = 1;
constexpr int A_PREFETCH_WARP = 2;
constexpr int OUT_PREFETCH_WARP = 3;

// For the large tiles, which need more registers than an even split gives.
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
static_assert((PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS) * WARPGROUP_SIZE <= 64 * 1024,
              "the registers of one SM");

constexpr u16 BOTH_BLOCKS = 0b11;
// The widest tile for which K can be split.
constexpr int MAX_SPLIT_TILE_N = 128;

// A row of block scales. The compiler cannot see how its address came about, or the main loop would
// work it out again for each K block.
TS_DEVICE const float* scales_of(const Matrix<const float>& scales, u32 row) {
    const float* first = scales.row(row);
    asm("" : "+l"(first));
    __builtin_assume(__isGlobal(first));
    return first;
}

template <class T, int TILE_M, int TILE_N, bool BLOCK_SCALES>
struct Block {
    using Out = typename T::Out;
    static constexpr bool IS_FP8 = sizeof(typename T::Bits) == 1;
    static constexpr bool HAS_CHANNEL_SCALES = IS_FP8 && !BLOCK_SCALES;
    static constexpr int BLOCK_K = K_BLOCK_BYTES / sizeof(typename T::Bits);
    static constexpr int CONSUMER_WARPS = TILE_M / MMA_M;
    static constexpr int ACCUMULATORS = WGMMA_M * TILE_N / WARPGROUP_SIZE;
    // A stage is a tile of A and then one of B.
    static constexpr int A_TILE_BYTES = TILE_M * K_BLOCK_BYTES;
    static constexpr int STAGE_BYTES = (TILE_M + TILE_N) * K_BLOCK_BYTES;

    static_assert(TILE_M == WGMMA_M || TILE_M == 2 * WGMMA_M, "one or two consumer warpgroups");
    static_assert(TILE_N >= STORE_COLUMNS && TILE_N % (2 * SWIZZLE_ROWS) == 0,
                  "each half of B's tile is whole swizzle patterns");
    static_assert(!BLOCK_SCALES || BLOCK_K == SCALE_BLOCK, "a K block has one block scale");
    static_assert(!IS_B_TRANSPOSED || (!IS_FP8 && TILE_N % PANEL_COLUMNS == 0),
                  "an MN-major tile is whole panels of 16-bit elements");

    const Params& p;
    const Schedule& schedule;
    // Shared memory holds these three, in this order.
    u32 store_buffers;
    u32 stages;
    u32 barriers;

    TS_DEVICE Block(const Params& p, const Schedule& schedule, u32 shared)
        : p(p), schedule(schedule) {
        store_buffers = shared;
        stages = store_buffers + CONSUMER_WARPS * STORE_BUFFERS * STORE_BUFFER_BYTES;
        barriers = stages + schedule.stages * STAGE_BYTES;
    }

    TS_DEVICE Barrier full_barrier(int stage) const {
        return {barriers + 2 * Barrier::BYTES * stage};
    }
    TS_DEVICE Barrier empty_barrier(int stage) const {
        return {barriers + 2 * Barrier::BYTES * stage + Barrier::BYTES};
    }

    template <class Work>
    TS_DEVICE void for_each_own_job(Work work) const {
        // A tile must start where a block scale of B does, and TMA's innermost coordinate on 16
        // bytes.
        constexpr bool FIXED_COLUMNS = BLOCK_SCALES || IS_B_TRANSPOSED;
        for_each_job<TILE_M, TILE_N, BLOCK_K, FIXED_COLUMNS>(p, schedule, work);
    }

    static TS_DEVICE void load_box(u32 to, const TensorMap& map, int3 at, Barrier full,
                                   bool multicasts) {
        if (multicasts) {
            tma_load_multicast(to, map, at, full, BOTH_BLOCKS);
        } else {
            tma_load(to, map, at, full);
        }
    }

    // The same part of a transposed B. `at` is {k, column, batch}, as it would be for a B that is
    // not.
    static TS_DEVICE void load_panels(u32 to, const TensorMap& map, int3 at, Barrier full,
                                      bool multicasts) {
        const int own_columns = multicasts ? TILE_N / 2 : TILE_N;
#pragma unroll
        for (int column = 0; column < TILE_N; column += PANEL_COLUMNS) {
            if (column >= own_columns) break;
            load_box(to + column / PANEL_COLUMNS * PANEL_BYTES, map, {at.y + column, at.x, at.z},
                     full, multicasts);
        }
    }

    // Loads every tile of A, or every tile of B.
    TS_DEVICE void produce(const TensorMap& map, bool loads_b) const {
        const bool multicasts = loads_b && schedule.cluster_size == 2;
        const int first_own_row = multicasts ? TILE_N / 2 * cluster_rank() : 0;
        const int tile_bytes = (loads_b ? TILE_N : schedule.a_rows) * K_BLOCK_BYTES;
        const u32 in_first_stage =
            stages + (loads_b ? A_TILE_BYTES : 0) + first_own_row * K_BLOCK_BYTES;
        PipelineState pipeline;
        for_each_own_job([&](const Job& job) {
#pragma unroll 1
            for (int k_block = job.first_k_block; k_block < job.end_k_block; ++k_block) {
                const int row = loads_b ? job.first_column + first_own_row : job.first_row;
                const int3 at = {k_block * BLOCK_K, row, job.batch};
                empty_barrier(pipeline.stage).wait(pipeline.parity ^ 1);
                const Barrier full = full_barrier(pipeline.stage);
                full.arrive_and_expect(tile_bytes);
                const u32 to = in_first_stage + pipeline.stage * STAGE_BYTES;
                if (IS_B_TRANSPOSED && loads_b) {
                    load_panels(to, map, at, full, multicasts);
                } else {
                    load_box(to, map, at, full, multicasts);
                }
                pipeline.advance(schedule.stages);
            }
        });
    }

    // Waits until the next stage is full, and returns it.
    TS_DEVICE int acquire(PipelineState& pipeline) const {
        const int stage = pipeline.stage;
        full_barrier(stage).wait(pipeline.parity);
        pipeline.advance(schedule.stages);
        return stage;
    }

    // Both blocks of a cluster write this stage next, so each warp tells both.
    TS_DEVICE void release(int stage) const {
        const int lane = lane_index();
        if (lane >= schedule.cluster_size) return;
        if (schedule.cluster_size == 1) {
            empty_barrier(stage).arrive();
        } else {
            empty_barrier(stage).arrive_in_block(lane);
        }
    }

    // Issues the wgmmas of one K block as one group, for the tile's columns from `column` on.
    template <int COUNT>
    TS_DEVICE void issue_k_block(float (&acc)[COUNT], int stage, int warp, int column,
                                 bool accumulate) const {
        const u32 a_tile = stages + stage * STAGE_BYTES;
        const u64 a = k_major_descriptor(a_tile + warp / WARPGROUP_WARPS * WGMMA_M * K_BLOCK_BYTES);
        const u32 b_tile = a_tile + A_TILE_BYTES + column * K_BLOCK_BYTES;
        const u64 b =
            IS_B_TRANSPOSED ? mn_major_descriptor(b_tile, PANEL_BYTES) : k_major_descriptor(b_tile);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < K_BLOCK_BYTES / MMA_K_BYTES; ++step) {
            const int offset = descriptor_offset(step * MMA_K_BYTES);
            if constexpr (IS_B_TRANSPOSED) {
                constexpr int STEP_ROWS = MMA_K_BYTES / sizeof(u16);
                const int b_offset = descriptor_offset(step * STEP_ROWS * SWIZZLE_BYTES);
                wgmma_mn_major_b(T{}, acc, a + offset, b + b_offset, accumulate || step > 0);
            } else {
                wgmma(T{}, acc, a + offset, b + offset, accumulate || step > 0);
            }
        }
        wgmma_commit();
    }

    // The main loops are do-while: one that might not run would make ptxas serialise the wgmmas.
    TS_DEVICE void multiply_16_bit(float (&acc)[ACCUMULATORS], const Job& job,
                                   PipelineState& pipeline, int warp) const {
        int previous_stage = 0;
        int k_block = job.first_k_block;
#pragma unroll 1
        do {
            const int stage = acquire(pipeline);
            issue_k_block(acc, stage, warp, 0, true);
            wgmma_wait<1>();
            if (k_block > job.first_k_block) release(previous_stage);
            previous_stage = stage;
        } while (++k_block < job.end_k_block);
        wgmma_wait<0>();
        fence_registers(acc);
        release(previous_stage);
    }

    // fp8 tensor cores add with few bits, so each K block's partial sums are promoted: added to
    // fp32 registers, times their block scales. A wide tile goes in parts, for want of registers.
    TS_DEVICE void multiply_fp8(float (&acc)[ACCUMULATORS], const Job& job, PipelineState& pipeline,
                                int warp) const {
        constexpr int PART_N = TILE_N < SCALE_BLOCK ? TILE_N : SCALE_BLOCK;
        constexpr int PARTS = TILE_N / PART_N;
        constexpr int PART_ACCUMULATORS = ACCUMULATORS / PARTS;
        static_assert(TILE_N % PART_N == 0, "the parts cover the tile");

        const int upper_row = job.first_row + MMA_M * warp + lane_index() / 4;
        const float* a_scales[2];
        const float* b_scales[PARTS];
        if constexpr (BLOCK_SCALES) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                a_scales[half] = scales_of(p.a_scales, min(upper_row + 8 * half, p.m - 1));
            }
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                const int column = min(job.first_column + PART_N * part, p.n - 1);
                b_scales[part] = scales_of(p.b_scales, column / SCALE_BLOCK);
            }
        }

        // Scales are loaded a K block ahead, since every eighth comes from L2.
        float next_a_scales[2];
        float next_b_scales[PARTS];
        const auto load_scales = [&](int k_block) {
#pragma unroll
            for (int half = 0; half < 2; ++half) next_a_scales[half] = a_scales[half][k_block];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) next_b_scales[part] = b_scales[part][k_block];
        };

        int k_block = job.first_k_block;
        int last_k_block = job.end_k_block - 1;
        if constexpr (BLOCK_SCALES) {
            load_scales(k_block);
            // Opaque, or the main loop would work it out again for each K block.
            asm("" : "+r"(last_k_block));
        }
#pragma unroll 1
        do {
            float scales[PARTS][2];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    scales[part][half] =
                        BLOCK_SCALES ? next_b_scales[part] * next_a_scales[half] : 1.f;
                }
            }
            if constexpr (BLOCK_SCALES) load_scales(min(k_block + 1, last_k_block));

            const int stage = acquire(pipeline);
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                float partial[PART_ACCUMULATORS];
                issue_k_block(partial, stage, warp, part * PART_N, false);
                wgmma_wait<0>();
                fence_registers(partial);
                if (part == PARTS - 1) release(stage);
#pragma unroll
                for (int i = 0; i < PART_ACCUMULATORS; ++i) {
                    acc[part * PART_ACCUMULATORS + i] += partial[i] * scales[part][i / 2 % 2];
                }
            }
        } while (++k_block < job.end_k_block);
    }

    // The same for two K blocks at a time, of which one is promoted while the other is multiplied.
    // None stays in flight from one round to the next, or ptxas would serialise the wgmmas.
    TS_DEVICE void multiply_fp8_in_twos(float (&acc)[ACCUMULATORS], Job job,
                                        PipelineState& pipeline, int warp) const {
#pragma unroll 1
        for (; job.first_k_block + 2 <= job.end_k_block; job.first_k_block += 2) {
            float partials[2][ACCUMULATORS];
            int acquired[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                acquired[i] = acquire(pipeline);
                issue_k_block(partials[i], acquired[i], warp, 0, false);
            }
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                if (i == 0) {
                    wgmma_wait<1>();
                } else {
                    wgmma_wait<0>();
                }
                fence_registers(partials[i]);
                release(acquired[i]);
#pragma unroll
                for (int j = 0; j < ACCUMULATORS; ++j) acc[j] += partials[i][j];
                fence_registers(acc);
            }
        }
        if (job.first_k_block < job.end_k_block) multiply_fp8(acc, job, pipeline, warp);
    }

    // `warp` counts from the first consumer.
    TS_DEVICE void consume(const TensorMap& out_map, int warp) const {
        const int lane = lane_index();
        PipelineState pipeline;
        int store_buffer = 0;
        for_each_own_job([&](const Job& job) {
            const int first_row = job.first_row + MMA_M * warp;
            // Loaded before the main loop, which hides their latency.
            const auto row_factor = [&](int half) {
                return HAS_CHANNEL_SCALES ? p.row_factor(first_row + lane / 4 + 8 * half) : p.alpha;
            };
            const float row_factors[] = {row_factor(0), row_factor(1)};

            float acc[ACCUMULATORS] = {};
            fence_registers(acc);
            if constexpr (!IS_FP8) {
                multiply_16_bit(acc, job, pipeline, warp);
            } else if constexpr (BLOCK_SCALES || TILE_N > SCALE_BLOCK) {
                multiply_fp8(acc, job, pipeline, warp);
            } else {
                multiply_fp8_in_twos(acc, job, pipeline, warp);
            }

            if (first_row >= p.m) return;
            if (TILE_N <= MAX_SPLIT_TILE_N && schedule.splits > 1) {
                if (!reduce_splits(acc, schedule, job.tile * CONSUMER_WARPS + warp, job.split))
                    return;
            }
            apply_factors_and_bias<Out, HAS_CHANNEL_SCALES>(acc, p, row_factors, job.first_column);
#pragma unroll
            for (int box = 0; box < ceil_div(TILE_N, STORE_COLUMNS); ++box) {
                // The last box moves back into the tile.
                const int column = min(box * STORE_COLUMNS, TILE_N - STORE_COLUMNS);
                const u32 buffer =
                    store_buffers + (STORE_BUFFERS * warp + store_buffer) * STORE_BUFFER_BYTES;
                store_box<Out>(acc + column / 2, buffer, p, schedule, out_map,
                               {job.first_column + column, first_row, job.batch});
                store_buffer ^= 1;
            }
        });
        // Shared memory must outlive the stores that read it.
        if (lane == 0) tma_store_wait<0>();
    }

    TS_DEVICE void run(const TensorMap& a_map, const TensorMap& b_map,
                       const TensorMap& out_map) const {
        // The tensor maps are prefetched here, so that their latency overlaps the barriers' setup.
        const bool is_prefetch_warp =
            warp_index() >= B_PREFETCH_WARP && warp_index() <= OUT_PREFETCH_WARP;
        if (lane_index() == 0 && is_prefetch_warp) {
            const bool takes_b = threadIdx.x == B_PREFETCH_WARP * WARP_SIZE;
            const bool takes_a = threadIdx.x == A_PREFETCH_WARP * WARP_SIZE;
            prefetch_tensor_map(takes_b ? b_map : takes_a ? a_map : out_map);
        }
        if (threadIdx.x < schedule.stages) {
            full_barrier(threadIdx.x).init(PRODUCERS);
            empty_barrier(threadIdx.x).init(CONSUMER_WARPS * schedule.cluster_size);
            fence_barrier_init();
        }
        if (schedule.cluster_size == 2) {
            cluster_sync();
        } else {
            __syncthreads();
        }
        follow_previous_kernel();

        constexpr bool MOVES_REGISTERS = TILE_M == 128 && TILE_N >= 128;
        const int warp = uniform_warp_index();
        if (warp < FIRST_CONSUMER_WARP) {
            if constexpr (MOVES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
            const bool is_producer_warp = warp <= A_PRODUCER_WARP;
            const bool loads_b = warp == B_PRODUCER_WARP;
            if (is_producer_warp && elect_one()) produce(loads_b ? b_map : a_map, loads_b);
        } else {
            if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
            consume(out_map, warp - FIRST_CONSUMER_WARP);
        }
        // A block must outlive the arrivals that the other sends it.
        if (schedule.cluster_size == 2) cluster_sync();
    }
};

#define KERNEL(name, TILE_M, TILE_N, BLOCK_SCALES)                                            \
    extern "C" __global__ void __launch_bounds__((1 + TILE_M / WGMMA_M) * WARPGROUP_SIZE, 1)  \
        name##_##TILE_M##x##TILE_N(                                                           \
            const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map, \
            const __grid_constant__ TensorMap out_map, const __grid_constant__ Params p,      \
            const __grid_constant__ Schedule schedule) {                                      \
        extern __shared__ u8 shared[];                                                        \
        const Block<TYPE, TILE_M, TILE_N, BLOCK_SCALES> block(p, schedule,                    \
                                                              align_for_swizzle(shared));     \
        block.run(a_map, b_map, out_map);                                                     \
    }

KERNEL(wgmma_mm, 128, 256, false)
KERNEL(wgmma_mm, 128, 128, false)
KERNEL(wgmma_mm, 128, 64, false)
KERNEL(wgmma_mm, 64, 128, false)
KERNEL(wgmma_mm, 64, 64, false)
#ifdef HAS_BLOCK_SCALES
KERNEL(wgmma_block_mm, 128, 256, true)
KERNEL(wgmma_block_mm, 128, 128, true)
KERNEL(wgmma_block_mm, 64, 64, true)
#else
KERNEL(wgmma_mm, 128, 192, false)
#endif
#if !defined(HAS_BLOCK_SCALES) && !defined(B_TRANSPOSED)
KERNEL(wgmma_mm, 128, 224, false)
KERNEL(wgmma_mm, 128, 176, false)
KERNEL(wgmma_mm, 128, 160, false)
#endif
