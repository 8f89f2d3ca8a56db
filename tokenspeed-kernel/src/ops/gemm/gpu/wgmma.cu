// GEMM for Hopper: persistent blocks in which one thread feeds the copy engine and one or two
// warpgroups multiply.
//
// The blocks of a cluster cover neighbouring tiles. Each loads only its share of the rows that it has
// in common with others, and multicasts them. While the consumers store a tile, the producer is already
// loading the next.
// ptx: wgmma_fp16 sm_90a -DTYPE=Fp16
// ptx: wgmma_bf16 sm_90a -DTYPE=Bf16
// ptx: wgmma_fp8 sm_90a -DTYPE=Fp8

#include "../../../cuda/include/sm90.cuh"
#include "params.cuh"

constexpr int ROW_BYTES = 128;
// A warp stores 16 rows of up to 64 columns at a time, from two alternating buffers.
constexpr int STORE_BYTES = 16 * ROW_BYTES;

// `Schedule` of wgmma.rs.
struct Schedule {
    int cluster_rows, cluster_columns;  // in tiles
    int stages;
    int store_by_copy_engine;  // 0 if the rows of the output are not aligned to 16 bytes
};

// A position in the ring of stages.
struct Cursor {
    int stage = 0;
    u32 parity = 0;
    INLINE void advance(int stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

template <class T, int TILE_M, int TILE_N>
struct Block {
    using Out = typename T::Out;
    static constexpr bool IS_FP8 = sizeof(typename T::Bits) == 1;
    static constexpr int CONSUMER_WARPS = TILE_M / 16, SLICE_K = ROW_BYTES / sizeof(typename T::Bits);
    static constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
    static constexpr int STORE_COLUMNS = TILE_N < 64 ? TILE_N : 64;

    const Params& p;
    const Schedule& schedule;
    // Shared memory holds the store buffers, then the stages, then two barriers per stage.
    u32 store_buffers, stages, barriers;
    int cluster_size, row_in_cluster, column_in_cluster, slices;

    INLINE Block(const Params& p, const Schedule& schedule, u32 shared) : p(p), schedule(schedule) {
        store_buffers = shared;
        stages = store_buffers + CONSUMER_WARPS * 2 * STORE_BYTES;
        barriers = stages + schedule.stages * STAGE_BYTES;
        cluster_size = schedule.cluster_rows * schedule.cluster_columns;
        row_in_cluster = cluster_rank() % schedule.cluster_rows;
        column_in_cluster = cluster_rank() / schedule.cluster_rows;
        slices = ceil_div(p.k, SLICE_K);
    }

    INLINE Barrier filled(int stage) const { return {barriers + 16 * stage}; }
    INLINE Barrier drained(int stage) const { return {barriers + 16 * stage + 8}; }

    // A cluster at the edge may reach past the matrix: its loads give zeros and its stores are dropped.
    template <class Work>
    INLINE void for_each_tile(Work work) const {
        const int rows = ceil_div(p.m, TILE_M * schedule.cluster_rows), columns = ceil_div(p.n, TILE_N * schedule.cluster_columns);
#pragma unroll 1
        for (int index = blockIdx.x / cluster_size; index < rows * columns; index += gridDim.x / cluster_size) {
            const int2 cluster = grouped_tile(index, rows, columns);
            work((cluster.y * schedule.cluster_rows + row_in_cluster) * TILE_M,
                 (cluster.x * schedule.cluster_columns + column_in_cluster) * TILE_N);
        }
    }

    INLINE void produce(const TensorMap& a, const TensorMap& b) const {
        const int a_share = TILE_M / schedule.cluster_columns * column_in_cluster;
        const int b_share = TILE_N / schedule.cluster_rows * row_in_cluster;
        const u16 same_column = ((1 << schedule.cluster_rows) - 1) << column_in_cluster * schedule.cluster_rows;
        const u16 same_row = ((1 << cluster_size) - 1) / ((1 << schedule.cluster_rows) - 1) << row_in_cluster;
        Cursor cursor;
        for_each_tile([&](int row0, int column0) {
#pragma unroll 1
            for (int slice = 0; slice < slices; ++slice, cursor.advance(schedule.stages)) {
                const u32 stage = stages + cursor.stage * STAGE_BYTES;
                const Barrier arrived = filled(cursor.stage);
                drained(cursor.stage).wait(cursor.parity ^ 1);
                arrived.arrive_expecting(STAGE_BYTES);
                load_box(stage + A_BYTES + b_share * ROW_BYTES, b, slice * SLICE_K, column0 + b_share, arrived, same_column);
                load_box(stage + a_share * ROW_BYTES, a, slice * SLICE_K, row0 + a_share, arrived, same_row);
            }
        });
    }

    // Any block of the cluster may write this stage next, so each warp tells them all.
    INLINE void release(int stage) const {
        const int lane = threadIdx.x % 32;
        if (lane >= cluster_size) return;
        if (cluster_size == 1) drained(stage).arrive();
        else drained(stage).arrive_in_block(lane);
    }

    template <int COUNT>
    static INLINE void multiply_slice(float (&sum)[COUNT], u32 a, u32 b, bool accumulate) {
        wgmma_begin();
        UNROLL for (int step = 0; step < ROW_BYTES / 32; ++step)
            wgmma(T{}, sum, describe_tile(a) + 2 * step, describe_tile(b) + 2 * step, accumulate || step > 0);
        wgmma_commit();
    }

    INLINE void multiply_tile(float (&sum)[TILE_N / 2], Cursor& cursor, int warp) const {
        int previous = 0, slice = 0;
        UNROLL for (int i = 0; i < TILE_N / 2; ++i) sum[i] = 0;
        pin(sum);
        // There is always a slice. A loop that might not run would make ptxas serialise the wgmmas.
#pragma unroll 1
        do {
            const u32 stage = stages + cursor.stage * STAGE_BYTES, a = stage + warp / 4 * 64 * ROW_BYTES, b = stage + A_BYTES;
            filled(cursor.stage).wait(cursor.parity);
            if constexpr (IS_FP8) {
                // fp8 tensor cores add with few bits, so each slice's sums move to fp32 registers.
                constexpr int PART = TILE_N < 128 ? TILE_N : 128;
                UNROLL for (int first = 0; first < TILE_N; first += PART) {
                    float part[PART / 2];
                    multiply_slice(part, a, b + first * ROW_BYTES, false);
                    wgmma_wait<0>();
                    pin(part);
                    if (first + PART == TILE_N) release(cursor.stage);
                    UNROLL for (int i = 0; i < PART / 2; ++i) sum[first / 2 + i] += part[i];
                }
            } else {
                multiply_slice(sum, a, b, true);
                wgmma_wait<1>();
                if (slice > 0) release(previous);
                previous = cursor.stage;
            }
            cursor.advance(schedule.stages);
        } while (++slice < slices);
        if constexpr (!IS_FP8) {
            wgmma_wait<0>();
            pin(sum);
            release(previous);
        }
    }

    // Applies the factors and the bias. A lane holds two columns of every eight, in two rows.
    INLINE void finish(float (&sum)[TILE_N / 2], const float (&row_factors)[2], int column0) const {
        UNROLL for (int i = 0; i < TILE_N / 2; ++i) sum[i] *= row_factors[i / 2 % 2];
        if (!p.has_column_terms()) return;
        // Each lane fetches one of 32 columns and shares it.
        UNROLL for (int first = 0; first < TILE_N; first += 32) {
            const int own = column0 + first + threadIdx.x % 32;
            const float own_factor = IS_FP8 ? p.column_factor(own) : 1.f, own_bias = p.column_bias<Out>(own);
            UNROLL for (int j = 0; j < 8; ++j) {
                const int source = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, at = first / 2 + j / 2 * 4 + j % 2;
                const float factor = IS_FP8 ? __shfl_sync(~0u, own_factor, source) : 1.f, bias = __shfl_sync(~0u, own_bias, source);
                sum[at] = sum[at] * factor + bias;
                sum[at + 2] = sum[at + 2] * factor + bias;
            }
        }
    }

    // The copy engine's swizzle for rows of 128 or of 64 bytes.
    static INLINE u32 swizzled(int row, int chunk) {
        return row * 2 * STORE_COLUMNS + (chunk ^ (STORE_COLUMNS == 64 ? row % 8 : row / 2 % 4)) * 16;
    }

    INLINE void store_by_hand(u32 buffer, int row0, int column0) const {
#pragma unroll 1
        for (int at = threadIdx.x % 32; at < 16 * STORE_COLUMNS; at += 32) {
            const int row = at / STORE_COLUMNS, column = at % STORE_COLUMNS;
            const u16 value = *(const u16*)__cvta_shared_to_generic(buffer + swizzled(row, column / 8) + column % 8 * 2);
            if (row0 + row < p.m && column0 + column < p.n) ((u16*)p.out)[size_t(row0 + row) * p.n + column0 + column] = value;
        }
    }

    INLINE void consume(const TensorMap& out, int warp) const {
        const int lane = threadIdx.x % 32;
        Cursor cursor;
        int side = 0;
        for_each_tile([&](int tile_row, int column0) {
            float sum[TILE_N / 2];
            const int row0 = tile_row + 16 * warp;
            const float row_factors[] = {p.row_factor(row0 + lane / 4), p.row_factor(row0 + lane / 4 + 8)};
            multiply_tile(sum, cursor, warp);
            finish(sum, row_factors, column0);
            UNROLL for (int first = 0; first < TILE_N; first += STORE_COLUMNS, side ^= 1) {
                const u32 buffer = store_buffers + (2 * warp + side) * STORE_BYTES;
                if (lane == 0) wait_for_store_sources<1>();
                __syncwarp();
                UNROLL for (int column = 0; column < STORE_COLUMNS; column += 16) {
                    const float* eight = sum + (first + column) / 2;
                    u32 pairs[4];
                    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = Out::narrow_pair(eight[2 * i], eight[2 * i + 1]);
                    store_matrices(buffer + swizzled(lane % 16, column / 8 + lane / 16), pairs);
                }
                fence_for_copy_engine();
                __syncwarp();
                if (!schedule.store_by_copy_engine) store_by_hand(buffer, row0, column0 + first);
                else if (lane == 0) store_box(out, column0 + first, row0, buffer);
            }
        });
        if (lane == 0) wait_for_store_sources<0>();
    }

    INLINE void run(const TensorMap& a, const TensorMap& b, const TensorMap& out) const {
        if (threadIdx.x == 32) prefetch(a), prefetch(b);
        if (threadIdx.x < schedule.stages) {
            filled(threadIdx.x).init(1);
            drained(threadIdx.x).init(CONSUMER_WARPS * cluster_size);
            fence_barrier_init();
        }
        if (cluster_size > 1) cluster_sync();
        else __syncthreads();

        // Only the widest tile needs more registers than an even split gives.
        constexpr bool MOVE_REGISTERS = TILE_M == 128 && TILE_N >= 128;
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        if (warp < 4) {
            if constexpr (MOVE_REGISTERS) release_registers<40>();
            if (threadIdx.x == 0) produce(a, b);
        } else {
            if constexpr (MOVE_REGISTERS) claim_registers<232>();
            consume(out, warp - 4);
        }
        // A block must outlive the arrivals that others send it.
        if (cluster_size > 1) cluster_sync();
    }
};

#define KERNEL(TILE_M, TILE_N)                                                                                        \
    extern "C" __global__ void __launch_bounds__(128 + 2 * TILE_M, 1) wgmma_mm_##TILE_M##x##TILE_N(                   \
        const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,                                     \
        const __grid_constant__ TensorMap out, const __grid_constant__ Params p,                                      \
        const __grid_constant__ Schedule schedule) {                                                                  \
        extern __shared__ u8 shared[];                                                                                \
        Block<TYPE, TILE_M, TILE_N>(p, schedule, (shared_address(shared) + 1023) & ~1023u).run(a, b, out);            \
    }

KERNEL(128, 256)
KERNEL(128, 128)
KERNEL(128, 64)
KERNEL(64, 128)
KERNEL(64, 64)
KERNEL(64, 32)
