// GEMM for Hopper: persistent blocks in which two threads feed the copy engine and one or two
// warpgroups multiply. While those store a tile, the next is already being loaded.
//
// A pair of blocks may take two tiles of the same columns, and load half of B each for both. Where
// the tiles are too few for the device, K is split, and the last warp to finish its rows adds the
// parts.
// module: wgmma_fp16 sm_90a -DTYPE=Fp16
// module: wgmma_bf16 sm_90a -DTYPE=Bf16
// module: wgmma_fp8 sm_90a -DTYPE=Fp8 -DHAS_BLOCK_SCALES

#include "../../../cuda/include/sm90.cuh"
#include "params.cuh"

constexpr int ROW_BYTES = 128;
// A warp stores 16 rows of 64 columns at a time, from two alternating buffers.
constexpr int STORE_COLUMNS = 64, STORE_BYTES = 16 * ROW_BYTES;

// `Schedule` of wgmma.rs.
struct Schedule {
    float4* partials;
    u32* counters;
    int pair;  // the blocks of a cluster: 1 or 2
    int splits, stages;
    int a_rows;                // that are loaded: fewer than a tile if A has fewer
    int store_by_copy_engine;  // 0 if the rows of the output are not aligned to 16 bytes
};

// One tile, and the slices of K that this block multiplies for it: at least one.
struct Job {
    int tile, split, matrix, row0, column0, first_slice, end_slice;
};

template <class T, int TILE_M, int TILE_N, bool BY_BLOCK>
struct Block {
    using Out = typename T::Out;
    static constexpr bool IS_FP8 = sizeof(typename T::Bits) == 1;
    static constexpr int CONSUMER_WARPS = TILE_M / 16,
                         SLICE_K = ROW_BYTES / sizeof(typename T::Bits), SUMS = TILE_N / 2;
    static constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;

    const Params& p;
    const Schedule& schedule;
    // Shared memory holds the store buffers, then the stages, then two barriers per stage.
    u32 store_buffers, stages, barriers;

    INLINE Block(const Params& p, const Schedule& schedule, u32 shared) : p(p), schedule(schedule) {
        store_buffers = shared;
        stages = store_buffers + CONSUMER_WARPS * 2 * STORE_BYTES;
        barriers = stages + schedule.stages * STAGE_BYTES;
    }

    INLINE Barrier filled(int stage) const { return {barriers + 16 * stage}; }
    INLINE Barrier drained(int stage) const { return {barriers + 16 * stage + 8}; }

    // The copy engine is slow to make up rows that do not exist, so a tile at the edge moves back
    // into the matrix if it can. Both tiles that then cover an output store the same value.
    template <class Work>
    INLINE void for_each_job(Work work) const {
        const u32 shift = schedule.pair - 1, rows = ceil_div(p.m, TILE_M) + shift >> shift,
                  columns = ceil_div(p.n, TILE_N);
        const u32 tiles = p.batch * rows * columns, slices = ceil_div(p.k, SLICE_K),
                  splits = schedule.splits;
#pragma unroll 1
        for (u32 index = blockIdx.x >> shift; index < tiles * splits; index += gridDim.x >> shift) {
            const u32 tile = index / splits, split = index % splits;
            const int2 at = grouped_tile(tile % (rows * columns), rows, columns, 16 >> shift);
            const int row0 =
                min(int((at.y << shift) + (blockIdx.x & shift)) * TILE_M, max(p.m - TILE_M, 0));
            const int column0 = BY_BLOCK ? at.x * TILE_N : min(at.x * TILE_N, max(p.n - TILE_N, 0));
            work(Job{int(tile), int(split), int(tile / (rows * columns)), row0, column0,
                     int(slices * split / splits), int(slices * (split + 1) / splits)});
        }
    }

    INLINE void produce(const TensorMap& map, bool is_b) const {
        const bool is_shared = is_b && schedule.pair == 2;
        const int share = is_shared ? TILE_N / 2 * cluster_rank() : 0,
                  bytes = (is_b ? TILE_N : schedule.a_rows) * ROW_BYTES;
        const u32 first_stage = stages + (is_b ? A_BYTES : 0) + share * ROW_BYTES;
        Cursor cursor;
        for_each_job([&](const Job& job) {
#pragma unroll 1
            for (int slice = job.first_slice; slice < job.end_slice;
                 ++slice, cursor.advance(schedule.stages)) {
                const int3 at = {slice * SLICE_K, is_b ? job.column0 + share : job.row0,
                                 job.matrix};
                drained(cursor.stage).wait(cursor.parity ^ 1);
                filled(cursor.stage).arrive_expecting(bytes);
                if (is_shared)
                    load_box_for_pair(first_stage + cursor.stage * STAGE_BYTES, map, at,
                                      filled(cursor.stage));
                else
                    load_box(first_stage + cursor.stage * STAGE_BYTES, map, at,
                             filled(cursor.stage));
            }
        });
    }

    // Both blocks of a pair write this stage next, so each warp tells both.
    INLINE void release(int stage) const {
        const int lane = threadIdx.x % 32;
        if (lane >= schedule.pair) return;
        if (schedule.pair == 1)
            drained(stage).arrive();
        else
            drained(stage).arrive_in_block(lane);
    }

    template <int COUNT>
    INLINE void start_slice(float (&sum)[COUNT], int stage, int warp, int column,
                            bool accumulate) const {
        const u32 a = stages + stage * STAGE_BYTES;
        const u64 a_tile = describe_tile(a + warp / 4 * 64 * ROW_BYTES),
                  b_tile = describe_tile(a + A_BYTES + column * ROW_BYTES);
        wgmma_begin();
        UNROLL for (int step = 0; step < ROW_BYTES / 32; ++step)
            wgmma(T{}, sum, a_tile + 2 * step, b_tile + 2 * step, accumulate || step > 0);
        wgmma_commit();
    }

    // Waits for the next stage, and returns it.
    INLINE int take(Cursor& cursor) const {
        const int stage = cursor.stage;
        filled(stage).wait(cursor.parity);
        cursor.advance(schedule.stages);
        return stage;
    }

    // Each loop here runs at least once: one that might not would make ptxas serialise the wgmmas.
    INLINE void multiply_wide(float (&sum)[SUMS], const Job& job, Cursor& cursor, int warp) const {
        int previous = 0, slice = job.first_slice;
#pragma unroll 1
        do {
            const int stage = take(cursor);
            start_slice(sum, stage, warp, 0, true);
            wgmma_wait<1>();
            if (slice > job.first_slice) release(previous);
            previous = stage;
        } while (++slice < job.end_slice);
        wgmma_wait<0>();
        pin(sum);
        release(previous);
    }

    // fp8 tensor cores add with few bits, so each slice's sums move to fp32 registers, scaled if by
    // block.
    INLINE void multiply_fp8(float (&sum)[SUMS], const Job& job, Cursor& cursor, int warp) const {
        constexpr int PART = TILE_N < 128 ? TILE_N : 128, PARTS = TILE_N / PART;
        const int slices = ceil_div(p.k, SLICE_K),
                  row = job.row0 + 16 * warp + threadIdx.x % 32 / 4;
        const float *a_scales[2], *b_scales[PARTS];
        UNROLL for (int i = 0; i < 2; ++i) a_scales[i] =
            p.a_scales + size_t(min(row + 8 * i, p.m - 1)) * slices;
        UNROLL for (int i = 0; i < PARTS; ++i) b_scales[i] =
            p.b_scales + size_t(min(job.column0 + PART * i, p.n - 1) / 128) * slices;
        // Scales are loaded a slice ahead, since every eighth comes from L2.
        float next_a[2], next_b[PARTS];
        const auto load_scales = [&](int slice) {
            UNROLL for (int i = 0; i < 2; ++i) next_a[i] = a_scales[i][slice];
            UNROLL for (int i = 0; i < PARTS; ++i) next_b[i] = b_scales[i][slice];
        };
        int slice = job.first_slice;
        if constexpr (BY_BLOCK) load_scales(slice);
#pragma unroll 1
        do {
            float scales[PARTS][2];
            UNROLL for (int i = 0; i < 2 * PARTS; ++i) scales[i / 2][i % 2] =
                BY_BLOCK ? next_b[i / 2] * next_a[i % 2] : 1.f;
            if constexpr (BY_BLOCK) load_scales(min(slice + 1, slices - 1));
            const int stage = take(cursor);
            UNROLL for (int index = 0; index < PARTS; ++index) {
                float part[PART / 2];
                start_slice(part, stage, warp, index * PART, false);
                wgmma_wait<0>();
                pin(part);
                if (index == PARTS - 1) release(stage);
                UNROLL for (int i = 0; i < PART / 2; ++i) sum[index * PART / 2 + i] +=
                    part[i] * scales[index][i / 2 % 2];
            }
        } while (++slice < job.end_slice);
    }

    // The same for two slices at a time, of which one is added while the other is multiplied. ptxas
    // serialises wgmmas that are in flight from one round of such a loop to the next.
    INLINE void multiply_fp8_in_twos(float (&sum)[SUMS], Job job, Cursor& cursor, int warp) const {
#pragma unroll 1
        for (; job.first_slice + 2 <= job.end_slice; job.first_slice += 2) {
            float parts[2][SUMS];
            int stages[2];
            UNROLL for (int i = 0; i < 2; ++i) stages[i] = take(cursor),
                                               start_slice(parts[i], stages[i], warp, 0, false);
            UNROLL for (int i = 0; i < 2; ++i) {
                if (i == 0)
                    wgmma_wait<1>();
                else
                    wgmma_wait<0>();
                pin(parts[i]);
                release(stages[i]);
                UNROLL for (int j = 0; j < SUMS; ++j) sum[j] += parts[i][j];
                pin(sum);
            }
        }
        if (job.first_slice < job.end_slice) multiply_fp8(sum, job, cursor, warp);
    }

    // Whether this warp was the last of its rows, and now has the whole sums. They are added in a
    // fixed order.
    INLINE bool join_splits(float (&sum)[SUMS], const Job& job, int warp) const {
        const int lane = threadIdx.x % 32, rows = job.tile * CONSUMER_WARPS + warp;
        float4* parts = schedule.partials + size_t(rows) * schedule.splits * (SUMS / 4 * 32) + lane;
        UNROLL for (int i = 0; i < SUMS; i += 4) __stcg(
            parts + (job.split * SUMS + i) * 8, float4{sum[i], sum[i + 1], sum[i + 2], sum[i + 3]});
        __syncwarp();
        if (!__any_sync(~0u, lane == 0 && arrives_last(schedule.counters + rows, schedule.splits)))
            return false;
        UNROLL for (float& value : sum) value = 0;
#pragma unroll 1
        for (int split = 0; split < schedule.splits; ++split) {
            UNROLL for (int i = 0; i < SUMS; i += 4) {
                const float4 part = __ldcg(parts + (split * SUMS + i) * 8);
                sum[i] += part.x, sum[i + 1] += part.y, sum[i + 2] += part.z, sum[i + 3] += part.w;
            }
        }
        return true;
    }

    // Applies the factors and the bias. A lane holds two columns of every eight, in two rows.
    INLINE void finish(float (&sum)[SUMS], const float (&row_factors)[2], int column0) const {
        UNROLL for (int i = 0; i < SUMS; ++i) sum[i] *= row_factors[i / 2 % 2];
        if (!p.has_column_terms()) return;
        // Each lane fetches one of 32 columns and shares it.
        constexpr bool HAS_FACTORS = IS_FP8 && !BY_BLOCK;
        UNROLL for (int first = 0; first < TILE_N; first += 32) {
            const int own = column0 + first + threadIdx.x % 32;
            const float own_factor = HAS_FACTORS ? p.column_factor(own) : 1.f,
                        own_bias = p.column_bias<Out>(own);
            UNROLL for (int j = 0; j < 8; ++j) {
                if (first + j / 2 * 8 >= TILE_N) continue;
                const int source = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2,
                          at = first / 2 + j / 2 * 4 + j % 2;
                const float factor = HAS_FACTORS ? __shfl_sync(~0u, own_factor, source) : 1.f,
                            bias = __shfl_sync(~0u, own_bias, source);
                sum[at] = sum[at] * factor + bias;
                sum[at + 2] = sum[at + 2] * factor + bias;
            }
        }
    }

    INLINE void store_by_hand(u32 buffer, int3 at) const {
        u16* out = (u16*)p.out + (size_t(at.z) * p.m + at.y) * p.n + at.x;
#pragma unroll 1
        for (int i = threadIdx.x % 32; i < min(16, p.m - at.y) * STORE_COLUMNS; i += 32) {
            const int row = i / STORE_COLUMNS, column = i % STORE_COLUMNS;
            const u16 value = *(const u16*)__cvta_shared_to_generic(
                buffer + swizzled<ROW_BYTES>(row, column / 8) + column % 8 * 2);
            if (at.x + column < p.n) out[size_t(row) * p.n + column] = value;
        }
    }

    INLINE void consume(const TensorMap& out, int warp) const {
        const int lane = threadIdx.x % 32;
        Cursor cursor;
        int side = 0;
        for_each_job([&](const Job& job) {
            float sum[SUMS] = {};
            const int row0 = job.row0 + 16 * warp;
            const auto row_factor = [&](int half) {
                return IS_FP8 && !BY_BLOCK ? p.row_factor(row0 + lane / 4 + 8 * half) : p.alpha;
            };
            const float row_factors[] = {row_factor(0), row_factor(1)};
            pin(sum);
            if constexpr (IS_FP8 && (BY_BLOCK || TILE_N > 128))
                multiply_fp8(sum, job, cursor, warp);
            else if constexpr (IS_FP8)
                multiply_fp8_in_twos(sum, job, cursor, warp);
            else
                multiply_wide(sum, job, cursor, warp);
            if (row0 >= p.m ||
                (TILE_N <= 128 && schedule.splits > 1 && !join_splits(sum, job, warp)))
                return;
            finish(sum, row_factors, job.column0);
            UNROLL for (int piece = 0; piece < ceil_div(TILE_N, STORE_COLUMNS);
                        ++piece, side ^= 1) {
                const int first = min(piece * STORE_COLUMNS, TILE_N - STORE_COLUMNS);
                const u32 buffer = store_buffers + (2 * warp + side) * STORE_BYTES;
                if (lane == 0) wait_for_store_sources<1>();
                __syncwarp();
                UNROLL for (int column = 0; column < STORE_COLUMNS; column += 16) {
                    const float* eight = sum + (first + column) / 2;
                    u32 pairs[4];
                    UNROLL for (int i = 0; i < 4; ++i) pairs[i] =
                        Out::narrow_pair(eight[2 * i], eight[2 * i + 1]);
                    store_matrices(buffer + swizzled<ROW_BYTES>(lane % 16, column / 8 + lane / 16),
                                   pairs);
                }
                fence_for_copy_engine();
                __syncwarp();
                if (!schedule.store_by_copy_engine)
                    store_by_hand(buffer, {job.column0 + first, row0, job.matrix});
                else if (lane == 0)
                    store_box(out, {job.column0 + first, row0, job.matrix}, buffer);
            }
        });
        if (lane == 0) wait_for_store_sources<0>();
    }

    INLINE void run(const TensorMap& a, const TensorMap& b, const TensorMap& out) const {
        // Before the barriers are ready, each description starts on its way.
        if (threadIdx.x % 32 == 0 && threadIdx.x / 32 - 1 < 3)
            prefetch(threadIdx.x == 32 ? b : threadIdx.x == 64 ? a : out);
        if (threadIdx.x < schedule.stages) {
            filled(threadIdx.x).init(2);
            drained(threadIdx.x).init(CONSUMER_WARPS * schedule.pair);
            fence_barrier_init();
        }
        if (schedule.pair == 2)
            cluster_sync();
        else
            __syncthreads();
        follow_previous_kernel();

        // Only the large tiles need more registers than an even split gives.
        constexpr bool MOVE_REGISTERS = TILE_M == 128 && TILE_N >= 128;
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        if (warp < 4) {
            if constexpr (MOVE_REGISTERS) release_registers<40>();
            if (warp < 2 && elect_one()) produce(warp ? a : b, warp == 0);
        } else {
            if constexpr (MOVE_REGISTERS) claim_registers<232>();
            consume(out, warp - 4);
        }
        // A block must outlive the arrivals that the other sends it.
        if (schedule.pair == 2) cluster_sync();
    }
};

#define KERNEL(name, TILE_M, TILE_N, BY_BLOCK)                                                    \
    extern "C" __global__ void __launch_bounds__(128 + 2 * TILE_M, 1) name##_##TILE_M##x##TILE_N( \
        const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,                 \
        const __grid_constant__ TensorMap out, const __grid_constant__ Params p,                  \
        const __grid_constant__ Schedule schedule) {                                              \
        extern __shared__ u8 shared[];                                                            \
        Block<TYPE, TILE_M, TILE_N, BY_BLOCK>(p, schedule,                                        \
                                              (shared_address(shared) + 1023) & ~1023u)           \
            .run(a, b, out);                                                                      \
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
KERNEL(wgmma_mm, 128, 224, false)
KERNEL(wgmma_mm, 128, 192, false)
KERNEL(wgmma_mm, 128, 176, false)
KERNEL(wgmma_mm, 128, 160, false)
#endif
