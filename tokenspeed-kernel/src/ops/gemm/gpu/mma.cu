// GEMM on the tensor cores of sm_80 and later, for any size and alignment.
//
// cp.async keeps two K blocks on their way to shared memory while a third is multiplied.
// module: mma sm_80 sm_90
// module: mma_fused sm_80 sm_90 -DFUSED
// module: mma_transposed sm_80 sm_90 -DFUSED -DB_TRANSPOSED

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/mma.cuh>
#include <tokenspeed/swizzle.cuh>

#include "params.cuh"

constexpr int STAGES = 3;
// What a K block has of each row.
constexpr int K_BLOCK_BYTES = SWIZZLE_BYTES;
constexpr int K_BLOCK_VECTORS = K_BLOCK_BYTES / VECTOR_BYTES;
// How the warps divide the tile.
constexpr int WARP_ROWS = 2;
constexpr int WARP_COLUMNS = 4;
constexpr int THREADS = WARP_ROWS * WARP_COLUMNS * WARP_SIZE;

static_assert(K_BLOCK_BYTES == SCALE_BLOCK, "in fp8, a K block has one block scale");

// For vectors that cp.async cannot read: the first `count` of 16 bytes, then zeros.
__device__ __noinline__ void copy_bytes(u8* to, const u8* from, int count) {
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < VECTOR_BYTES; ++i) {
        if (i < count) words[i / 4] |= u32(from[i]) << (i % 4 * 8);
    }
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

// Loads one K block of TILE rows of A or B, which `row_at` names. Zeros stand for what lies outside
// the matrix.
template <int TILE, class RowAt>
TS_DEVICE void load_tile(u8* tile, const Operand& matrix, RowAt row_at, int rows, i64 row_bytes,
                         int k_block, bool is_aligned) {
    constexpr int ROWS_PER_PASS = THREADS / K_BLOCK_VECTORS;
    const int vector = threadIdx.x % K_BLOCK_VECTORS;
    const i64 offset = i64(k_block) * K_BLOCK_BYTES + vector * VECTOR_BYTES;
#pragma unroll
    for (int pass = 0; pass < TILE / ROWS_PER_PASS; ++pass) {
        const int row = threadIdx.x / K_BLOCK_VECTORS + pass * ROWS_PER_PASS;
        const bool is_inside = row_at(row) < rows && offset < row_bytes;
        const u8* from = is_inside ? matrix.row(row_at(row)) + offset : matrix.data;
        u8* to = tile + swizzled<K_BLOCK_BYTES>(row, vector);
        if (is_aligned) {
            copy_async(shared_address(to), from, is_inside);
        } else {
            copy_bytes(to, from, is_inside ? min(i64(VECTOR_BYTES), row_bytes - offset) : 0);
        }
    }
}

// One vector from a column of a matrix: the first `count` of its elements, then zeros.
template <class Bits>
__device__ __noinline__ void gather_vector(u8* to, const u8* from, u64 pitch_bytes, int count) {
    constexpr int PER_WORD = sizeof(u32) / sizeof(Bits);
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * PER_WORD; ++i) {
        const u32 element = i < count ? *reinterpret_cast<const Bits*>(from + i * pitch_bytes) : 0;
        words[i / PER_WORD] |= element << (i % PER_WORD * 8 * sizeof(Bits));
    }
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

// `load_tile` for a B that is stored as [K, N]. Neighbouring lanes read neighbouring columns.
template <class Bits, int TILE>
TS_DEVICE void load_transposed_tile(u8* tile, const Params& p, int first_column, int k_block) {
    constexpr int VECTOR_ELEMENTS = VECTOR_BYTES / sizeof(Bits);
    const int row = threadIdx.x % TILE;
    const int column = p.b_row<TILE>(first_column, row);
#pragma unroll 1
    for (int vector = threadIdx.x / TILE; vector < K_BLOCK_VECTORS; vector += THREADS / TILE) {
        const int k = (k_block * K_BLOCK_VECTORS + vector) * VECTOR_ELEMENTS;
        const u8* from = p.b.row(k) + column * sizeof(Bits);
        const int count = column < p.n ? p.k - k : 0;
        gather_vector<Bits>(tile + swizzled<K_BLOCK_BYTES>(row, vector), from, p.b.pitch_bytes,
                            count);
    }
}

// Adds one K block to the accumulators of the warp whose part of the tile starts at this row and
// column.
template <class T, int MMA_ROWS, int MMA_COLUMNS>
TS_DEVICE void multiply_k_block(float (&acc)[MMA_ROWS][MMA_COLUMNS][4], u32 a_tile, u32 b_tile,
                                int warp_row, int warp_column) {
    const int lane = lane_index();
    // fp8's conversions are too long to unroll.
#pragma unroll(sizeof(typename T::Bits) == 1 ? 1 : 4)
    for (int vector = 0; vector < K_BLOCK_VECTORS; vector += MMA_K_BYTES / VECTOR_BYTES) {
        // Each holds the fragments of two MMAs.
        uint4 b[MMA_COLUMNS / 2];
#pragma unroll
        for (int j = 0; j < MMA_COLUMNS / 2; ++j) {
            const int row = warp_column + 2 * MMA_N * j + lane / 16 * 8 + lane % 8;
            b[j] = load_matrices(b_tile + swizzled<K_BLOCK_BYTES>(row, vector + lane / 8 % 2));
        }
#pragma unroll
        for (int i = 0; i < MMA_ROWS; ++i) {
            const int row = warp_row + MMA_M * i + lane % 16;
            const uint4 a =
                load_matrices(a_tile + swizzled<K_BLOCK_BYTES>(row, vector + lane / 16));
#pragma unroll
            for (int j = 0; j < MMA_COLUMNS / 2; ++j) {
                mma(T{}, acc[i][2 * j], a, b[j].x, b[j].y);
                mma(T{}, acc[i][2 * j + 1], a, b[j].z, b[j].w);
            }
        }
    }
}

// Stores the tile through shared memory, so that neighbouring threads write neighbouring outputs.
template <class Out, int TILE, int MMA_ROWS, int MMA_COLUMNS>
TS_DEVICE void store_tile(const Params& p, TileIndex tile,
                          const float (&acc)[MMA_ROWS][MMA_COLUMNS][4], float* staged, int warp_row,
                          int warp_column) {
    // The padding keeps a warp's rows in different banks.
    constexpr int PITCH = TILE + 8;
    static_assert(TILE * PITCH * sizeof(float) <= STAGES * 2 * TILE * K_BLOCK_BYTES,
                  "the tile fits in the stages");
    static_assert(THREADS % TILE == 0, "a thread stores one column");
    const int lane = lane_index();

    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * MMA_ROWS; ++i) {
        const int row = warp_row + 8 * i + lane / 4;
#pragma unroll
        for (int j = 0; j < MMA_COLUMNS; ++j) {
            const float* pair = acc[i / 2][j] + i % 2 * 2;
            reinterpret_cast<float2&>(
                staged[row * PITCH + warp_column + MMA_N * j + lane % 4 * 2]) = {pair[0], pair[1]};
        }
    }
    __syncthreads();

    const int outputs = p.is_gated() ? TILE / 2 : TILE;
    const int column_in_tile = threadIdx.x % outputs;
    const int column = tile.column * outputs + column_in_tile;
    if (column >= p.out_columns()) return;
    const float column_factor = p.column_factor(column);
    const float bias = p.column_bias<Out>(column);
    const float up_factor = p.is_gated() ? p.column_factor(p.out_n + column) : 0.f;
    const float up_bias = p.is_gated() ? p.column_bias<Out>(p.out_n + column) : 0.f;
    const int rows = min(TILE, p.m - tile.row * TILE);
#pragma unroll 2
    for (int in_tile = threadIdx.x / outputs; in_tile < rows; in_tile += THREADS / outputs) {
        const int row = tile.row * TILE + in_tile;
        const float* sums = staged + in_tile * PITCH + column_in_tile;
        const float row_factor = p.row_factor(row);
        float value = sums[0] * row_factor * column_factor + bias;
        if (p.is_gated()) value = silu(value) * (sums[outputs] * row_factor * up_factor + up_bias);
        p.store<Out>(row, column, value);
    }
}

template <class T, int TILE, bool BLOCK_SCALES>
TS_DEVICE void mma_mm(const Params& batch) {
    constexpr int MMA_ROWS = TILE / WARP_ROWS / MMA_M;
    constexpr int MMA_COLUMNS = TILE / WARP_COLUMNS / MMA_N;
    // A stage is a tile of A and then one of B.
    constexpr int TILE_BYTES = TILE * K_BLOCK_BYTES;
    constexpr int STAGE_BYTES = 2 * TILE_BYTES;
    static_assert(MMA_COLUMNS % 2 == 0, "one ldmatrix loads B for two MMAs");
    static_assert(SCALE_BLOCK % TILE == 0, "a warp has one scale of B per K block");
    extern __shared__ __align__(128) u8 shared[];

    const u32 tile_rows = ceil_div(batch.m, TILE);
    const u32 tile_columns = ceil_div(batch.n, TILE);
    const Params p = batch.select_batch(blockIdx.x / (tile_rows * tile_columns));
    const TileIndex tile =
        grouped_tile(blockIdx.x % (tile_rows * tile_columns), tile_rows, tile_columns);
    const int lane = lane_index();
    const int warp_row = warp_index() / WARP_COLUMNS * TILE / WARP_ROWS;
    const int warp_column = warp_index() % WARP_COLUMNS * TILE / WARP_COLUMNS;
    const i64 row_bytes = i64(p.k) * sizeof(typename T::Bits);
    const int k_blocks = (row_bytes + K_BLOCK_BYTES - 1) / K_BLOCK_BYTES;
    const bool is_aligned = p.rows_are_aligned(sizeof(typename T::Bits));
    const auto a_row = [&](int in_tile) { return tile.row * TILE + in_tile; };
    const auto b_row = [&](int in_tile) { return p.b_row<TILE>(tile.column * TILE, in_tile); };

    // With block scales, `acc` holds one K block, and `scaled` the sum of the earlier ones.
    float acc[MMA_ROWS][MMA_COLUMNS][4] = {};
    float scaled[MMA_ROWS][MMA_COLUMNS][4] = {};
    follow_previous_kernel();
    // The rounds before K block 0 only fill the pipeline.
#pragma unroll 1
    for (int k_block = 1 - STAGES; k_block < k_blocks; ++k_block) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (const int ahead = k_block + STAGES - 1; ahead < k_blocks) {
            u8* stage = shared + ahead % STAGES * STAGE_BYTES;
            load_tile<TILE>(stage, p.a, a_row, p.m, row_bytes, ahead, is_aligned);
            if constexpr (IS_B_TRANSPOSED) {
                load_transposed_tile<typename T::Bits, TILE>(stage + TILE_BYTES, p,
                                                             tile.column * TILE, ahead);
            } else {
                load_tile<TILE>(stage + TILE_BYTES, p.b, b_row, p.n, row_bytes, ahead, is_aligned);
            }
        }
        commit_copies();
        if (k_block < 0) continue;

        const u32 a_tile = shared_address(shared) + k_block % STAGES * STAGE_BYTES;
        multiply_k_block<T>(acc, a_tile, a_tile + TILE_BYTES, warp_row, warp_column);

        if constexpr (BLOCK_SCALES) {
#pragma unroll
            for (int i = 0; i < 2 * MMA_ROWS; ++i) {
                const u32 row = min(tile.row * TILE + warp_row + 8 * i + lane / 4, p.m - 1);
                const u32 b_block = b_row(p.is_gated() ? warp_column : 0) / SCALE_BLOCK;
                const float scale = p.a_scales.row(row)[k_block] * p.b_scales.row(b_block)[k_block];
#pragma unroll
                for (int j = 0; j < 2 * MMA_COLUMNS; ++j) {
                    const int element = i % 2 * 2 + j % 2;
                    scaled[i / 2][j / 2][element] += acc[i / 2][j / 2][element] * scale;
                    acc[i / 2][j / 2][element] = 0;
                }
            }
        }
    }

    store_tile<typename T::Out, TILE>(p, tile, BLOCK_SCALES ? scaled : acc,
                                      reinterpret_cast<float*>(shared), warp_row, warp_column);
}

// Per SM. Shared memory has room for four small tiles, but fp8's conversions need more registers.
template <class T, int TILE>
constexpr int MIN_BLOCKS = sizeof(typename T::Bits) == 2 && TILE == 64 ? 4 : 2;

#define KERNEL(name, T, TILE, BLOCK_SCALES)                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, (MIN_BLOCKS<T, TILE>)) \
        mma_mm_##name##_##TILE(Params p) {                                       \
        mma_mm<T, TILE, BLOCK_SCALES>(p);                                        \
    }

KERNEL(fp16, Fp16, 64, false)
KERNEL(fp16, Fp16, 128, false)
KERNEL(bf16, Bf16, 64, false)
KERNEL(bf16, Bf16, 128, false)
KERNEL(fp8, Fp8, 64, false)
KERNEL(fp8, Fp8, 128, false)
KERNEL(block, Fp8, 64, true)
