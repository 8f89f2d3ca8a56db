// GEMM on the tensor cores of sm_80 and later, for any size and alignment.
//
// cp.async keeps two slices of K on their way to shared memory while a third is multiplied.
// module: mma sm_80 sm_90

#include "../../../cuda/include/sm80.cuh"
#include "params.cuh"

constexpr int STAGES = 3, ROW_BYTES = 128, THREADS = 256;

// For rows that cp.async cannot read: the first `count` of 16 bytes, then zeros.
__device__ __noinline__ void copy_bytes(u8* to, const u8* from, int count) {
    u32 words[4] = {};
    UNROLL for (int i = 0; i < 16; ++i) if (i < count) words[i / 4] |= u32(from[i]) << i % 4 * 8;
    *(uint4*)to = {words[0], words[1], words[2], words[3]};
}

template <int TILE>
INLINE void load_slice(u8* to, const u8* matrix, int row0, int rows, long long row_bytes, int slice,
                       bool aligned) {
    const int chunk = threadIdx.x % 8;
    const long long offset = (long long)slice * ROW_BYTES + chunk * 16;
    UNROLL for (int i = 0; i < TILE * 8 / THREADS; ++i) {
        const int row = threadIdx.x / 8 + i * THREADS / 8;
        const bool valid = row0 + row < rows && offset < row_bytes;
        const u8* from = valid ? matrix + (row0 + row) * row_bytes + offset : matrix;
        if (aligned)
            copy_async(shared_address(to + swizzled<ROW_BYTES>(row, chunk)), from, valid);
        else
            copy_bytes(to + swizzled<ROW_BYTES>(row, chunk), from,
                       valid ? min(16ll, row_bytes - offset) : 0);
    }
}

// The 8 warps form 2 rows and 4 columns of the tile.
template <class T, int TILE, bool BY_BLOCK>
INLINE void mma_mm(const Params& all) {
    using Out = typename T::Out;
    constexpr int MMA_ROWS = TILE / 2 / 16, MMA_COLUMNS = TILE / 4 / 8,
                  SLICE_BYTES = TILE * ROW_BYTES;
    extern __shared__ __align__(128) u8 shared[];
    const u32 tile_rows = ceil_div(all.m, TILE), tile_columns = ceil_div(all.n, TILE);
    const Params p = all.matrix<T>(blockIdx.x / (tile_rows * tile_columns));
    const int2 tile =
        grouped_tile(blockIdx.x % (tile_rows * tile_columns), tile_rows, tile_columns);
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 128 * TILE / 2,
              warp_column = threadIdx.x / 32 % 4 * TILE / 4;
    const long long row_bytes = (long long)p.k * sizeof(typename T::Bits);
    const int slices = (row_bytes + ROW_BYTES - 1) / ROW_BYTES;
    const bool aligned = p.rows_are_aligned(sizeof(typename T::Bits));

    // With block scales, `sum` holds one slice, which is one block, and `scaled` the rest.
    float sum[MMA_ROWS][MMA_COLUMNS][4] = {}, scaled[MMA_ROWS][MMA_COLUMNS][4] = {};
    follow_previous_kernel();
#pragma unroll 1
    for (int slice = 1 - STAGES; slice < slices; ++slice) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (const int ahead = slice + STAGES - 1; ahead < slices) {
            u8* stage = shared + ahead % STAGES * 2 * SLICE_BYTES;
            load_slice<TILE>(stage, p.a, tile.y * TILE, p.m, row_bytes, ahead, aligned);
            load_slice<TILE>(stage + SLICE_BYTES, p.b, tile.x * TILE, p.n, row_bytes, ahead,
                             aligned);
        }
        commit_copies();
        if (slice < 0) continue;

        const u32 a_slice = shared_address(shared) + slice % STAGES * 2 * SLICE_BYTES,
                  b_slice = a_slice + SLICE_BYTES;
#pragma unroll(sizeof(typename T::Bits) == 1 ? 1 : 4)
        for (int chunk = 0; chunk < 8; chunk += 2) {
            uint4 b[MMA_COLUMNS / 2];
            UNROLL for (int j = 0; j < MMA_COLUMNS / 2; ++j) b[j] = load_matrices(
                b_slice + swizzled<ROW_BYTES>(warp_column + 16 * j + lane / 16 * 8 + lane % 8,
                                              chunk + lane / 8 % 2));
            UNROLL for (int i = 0; i < MMA_ROWS; ++i) {
                const uint4 a =
                    load_matrices(a_slice + swizzled<ROW_BYTES>(warp_row + 16 * i + lane % 16,
                                                                chunk + lane / 16));
                UNROLL for (int j = 0; j < MMA_COLUMNS / 2; ++j) {
                    mma(T{}, sum[i][2 * j], a, b[j].x, b[j].y);
                    mma(T{}, sum[i][2 * j + 1], a, b[j].z, b[j].w);
                }
            }
        }
        UNROLL for (int i = 0; i < 2 * MMA_ROWS * BY_BLOCK; ++i) {
            const size_t row = min(tile.y * TILE + warp_row + 8 * i + lane / 4, p.m - 1);
            const float scale = p.a_scales[row * slices + slice] *
                                p.b_scales[size_t(tile.x * TILE / 128) * slices + slice];
            UNROLL for (int j = 0; j < 2 * MMA_COLUMNS; ++j) {
                float& part = sum[i / 2][j / 2][i % 2 * 2 + j % 2];
                scaled[i / 2][j / 2][i % 2 * 2 + j % 2] += part * scale, part = 0;
            }
        }
    }

    // Through shared memory, so that neighbouring threads store neighbouring outputs.
    constexpr int PITCH = TILE + 8;
    static_assert(TILE * PITCH * sizeof(float) <= STAGES * 2 * SLICE_BYTES);
    float* sums = (float*)shared;
    __syncthreads();
    UNROLL for (int i = 0; i < 2 * MMA_ROWS; ++i) {
        UNROLL for (int j = 0; j < MMA_COLUMNS; ++j) {
            const float* pair = (BY_BLOCK ? scaled : sum)[i / 2][j] + i % 2 * 2;
            (float2&)
                sums[(warp_row + 8 * i + lane / 4) * PITCH + warp_column + 8 * j + lane % 4 * 2] = {
                    pair[0], pair[1]};
        }
    }
    __syncthreads();
#pragma unroll 2
    for (int at = threadIdx.x; at < TILE * TILE; at += THREADS)
        p.store<Out>(tile.y * TILE + at / TILE, tile.x * TILE + at % TILE,
                     sums[at / TILE * PITCH + at % TILE]);
}

#define KERNEL(name, T, TILE, BY_BLOCK)                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) mma_mm_##name##_##TILE(Params p) { \
        mma_mm<T, TILE, BY_BLOCK>(p);                                                           \
    }

KERNEL(fp16, Fp16, 64, false)
KERNEL(fp16, Fp16, 128, false)
KERNEL(bf16, Bf16, 64, false)
KERNEL(bf16, Bf16, 128, false)
KERNEL(fp8, Fp8, 64, false)
KERNEL(fp8, Fp8, 128, false)
KERNEL(block, Fp8, 64, true)
