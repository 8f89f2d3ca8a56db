// 4-bit GEMM for sm_80 and later. A block has 64 rows of the weights, WIDTH tokens and a part of K.
//
// Its sums go through global memory, where the last block of a tile adds them in a fixed order.
// clang-format off
// module: w4_mma_int4_fp16 sm_80 sm_90 -DLEVELS=Int4<Fp16>
// module: w4_mma_int4_bf16 sm_80 sm_90 -DLEVELS=Int4<Bf16>
// module: w4_mma_fp4_fp16 sm_80 sm_90 -DLEVELS=Fp4<Fp16>
// module: w4_mma_fp4_bf16 sm_80 sm_90 -DLEVELS=Fp4<Bf16>
// clang-format on

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/sync.cuh>

#include "epilogue.cuh"

constexpr int STAGES = 4;

// Past K there are zeros. The rows of tokens that do not exist keep what they held.
TS_DEVICE void load_a(const Params& p, u32 to, int first_token, int tokens, u32 k_tile) {
    const int vector = threadIdx.x % A_ROW_VECTORS;
    const int k = k_tile * TILE_K + vector * VECTOR_ELEMENTS;
#pragma unroll 1
    for (int token = threadIdx.x / A_ROW_VECTORS; token < tokens;
         token += TILE_THREADS / A_ROW_VECTORS) {
        const u32 address = to + swizzled<A_ROW_BYTES>(token, vector);
        const u16* row = p.a.row(first_token + token);
        if (p.is_a_aligned) {
            copy_async(address, k < p.k ? row + k : row, k < p.k);
            continue;
        }
#pragma unroll
        for (int i = 0; i < VECTOR_ELEMENTS; ++i) {
            shared_pointer<u16>(address)[i] = k + i < p.k ? row[k + i] : 0;
        }
    }
}

TS_DEVICE void load_weights(const Weights& weights, u32 to, u32 row_tile, u32 k_tile) {
    const u8* tile = weights.tile(row_tile, k_tile);
#pragma unroll 1
    for (u32 at = threadIdx.x * VECTOR_BYTES; at < weights.tile_bytes;
         at += TILE_THREADS * VECTOR_BYTES) {
        copy_async(to + at, tile + at, true);
    }
}

// A stage holds the tokens' rows of A, and then the weights.
template <class Levels, int WIDTH>
TS_DEVICE void multiply_stage(float (&acc)[WIDTH / 2], const Weights& weights, u32 stage) {
    using T = typename Levels::T;
    constexpr int VECTORS_PER_STEP = MMA_K_BYTES / VECTOR_BYTES;
    const StagedTile<TILE_THREADS> tile = {weights, stage + WIDTH * A_ROW_BYTES, threadIdx.x};
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
        uint4 fragments[FRAGMENTS_PER_HALF];
        tile.dequantize_half<Levels>(fragments, half);
        // One load of A serves two steps along K.
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_HALF; i += 2) {
            const int vector =
                (half * FRAGMENTS_PER_HALF + i) * VECTORS_PER_STEP + lane_index() / 8;
#pragma unroll
            for (int token = 0; token < WIDTH; token += MMA_N) {
                const uint4 a =
                    load_matrices(stage + swizzled<A_ROW_BYTES>(token + lane_index() % 8, vector));
                auto& of_tokens = reinterpret_cast<float (&)[4]>(acc[token / 2]);
                mma(T{}, of_tokens, fragments[i], a.x, a.y);
                mma(T{}, of_tokens, fragments[i + 1], a.z, a.w);
            }
        }
    }
}

template <class Levels, int WIDTH>
TS_DEVICE void mma_mm_w4(const Params& p, const Splits& splits) {
    using T = typename Levels::T;
    extern __shared__ __align__(128) u8 shared[];

    // Neighbouring blocks have the same weights.
    const u32 token_tiles = ceil_div(p.m, WIDTH);
    const u32 row_tile = blockIdx.x / token_tiles;
    const int first_token = blockIdx.x % token_tiles * WIDTH;
    const int tokens = min(WIDTH, p.m - first_token);
    const KRange range(p, blockIdx.y, gridDim.y);
    const u32 stage_bytes = WIDTH * A_ROW_BYTES + p.weights.tile_bytes;
    const auto stage_of = [&](u32 k_tile) {
        return shared_address(shared) + k_tile % STAGES * stage_bytes;
    };
    const auto load = [&](u32 k_tile) {
        if (k_tile < range.end) {
            load_weights(p.weights, stage_of(k_tile) + WIDTH * A_ROW_BYTES, row_tile, k_tile);
            load_a(p, stage_of(k_tile), first_token, tokens, k_tile);
        }
        commit_copies();
    };
    follow_previous_kernel();

    float acc[WIDTH / 2] = {};
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) load(range.first + ahead);
#pragma unroll 1
    for (u32 k_tile = range.first; k_tile < range.end; ++k_tile) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        load(k_tile + STAGES - 1);
        multiply_stage<Levels, WIDTH>(acc, p.weights, stage_of(k_tile));
    }
    __syncthreads();

    constexpr int TILE_SUMS = WIDTH * TILE_ROWS;
    const bool is_split = gridDim.y > 1;
    float* sums = is_split ? splits.sums + size_t(blockIdx.x) * gridDim.y * TILE_SUMS
                           : reinterpret_cast<float*>(shared);
    float* own_sums = sums + blockIdx.y * TILE_SUMS + warp_index() * SLAB_COLUMNS;
    store_sums(acc, own_sums, TILE_COLUMNS, TILE_ROWS, tokens);
    if (!is_split) {
        __syncthreads();
    } else if (!is_last_block(splits.counters + blockIdx.x, gridDim.y)) {
        return;
    }

    const int in_tile = threadIdx.x % RUNS_PER_TILE * RUN;
    const Epilogue<T> epilogue(p, row_tile * TILE_COLUMNS + in_tile);
    const auto load_run = [&](const float* from) {
        const float4* run = reinterpret_cast<const float4*>(from);
        return is_split ? __ldcg(run) : *run;
    };
#pragma unroll 1
    for (int token = threadIdx.x / RUNS_PER_TILE; token < tokens;
         token += TILE_THREADS / RUNS_PER_TILE) {
        RunPair total = epilogue.biases;
#pragma unroll 4
        for (int split = 0; split < gridDim.y; ++split) {
            const float* part = sums + split * TILE_SUMS + token * TILE_ROWS + in_tile;
            total.first.add(load_run(part));
            total.second.add(load_run(part + TILE_COLUMNS));
        }
        epilogue.store(first_token + token, total);
    }
}

#define KERNEL(WIDTH)                                          \
    extern "C" __global__ void __launch_bounds__(TILE_THREADS) \
        mma_mm_w4_##WIDTH(Params p, Splits splits) {           \
        mma_mm_w4<LEVELS, WIDTH>(p, splits);                   \
    }

KERNEL(32)
KERNEL(64)
