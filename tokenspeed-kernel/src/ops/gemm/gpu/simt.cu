// GEMM in true fp32, by fused multiply-adds: tensor cores would round the inputs to tf32.
// module: simt sm_80

#include "params.cuh"

// Four values of a row from column k on; zeros outside the matrix.
INLINE float4 load_four(const u8* matrix, int row, int rows, int k, const Params& p, bool aligned) {
    if (row >= rows || k >= p.k) return {};
    const float* from = (const float*)matrix + size_t(row) * p.k + k;
    if (aligned) return __ldg((const float4*)from);
    return {from[0], k + 1 < p.k ? from[1] : 0.f, k + 2 < p.k ? from[2] : 0.f,
            k + 3 < p.k ? from[3] : 0.f};
}

// A block computes 128×128 and a thread 8×8 of it, while the next slice of K is on its way.
extern "C" __global__ void __launch_bounds__(256, 2) simt_mm_tiled(Params p) {
    constexpr int TILE = 128, DEPTH = 8;
    __shared__ alignas(16) float slices[2][2][DEPTH][TILE + 4];
    const int2 tile = grouped_tile(blockIdx.x, ceil_div(p.m, TILE), ceil_div(p.n, TILE));
    const int row0 = tile.y * TILE, column0 = tile.x * TILE, x = threadIdx.x % 16,
              y = threadIdx.x / 16;
    const int load_row = threadIdx.x / 2, load_k = threadIdx.x % 2 * 4;
    const bool aligned = p.rows_are_aligned(4);

    float sum[8][8] = {};
    float4 next[2] = {load_four(p.a, row0 + load_row, p.m, load_k, p, aligned),
                      load_four(p.b, column0 + load_row, p.n, load_k, p, aligned)};
    for (int k0 = 0, side = 0; k0 < p.k; k0 += DEPTH, side ^= 1) {
        UNROLL for (int matrix = 0; matrix < 2; ++matrix) {
            const float four[] = {next[matrix].x, next[matrix].y, next[matrix].z, next[matrix].w};
            UNROLL for (int i = 0; i < 4; ++i) slices[side][matrix][load_k + i][load_row] = four[i];
        }
        __syncthreads();
        next[0] = load_four(p.a, row0 + load_row, p.m, k0 + DEPTH + load_k, p, aligned);
        next[1] = load_four(p.b, column0 + load_row, p.n, k0 + DEPTH + load_k, p, aligned);
        UNROLL for (int d = 0; d < DEPTH; ++d) {
            alignas(16) float a[8], b[8];
            UNROLL for (int half = 0; half < 2; ++half) {
                (float4&)a[4 * half] = (const float4&)slices[side][0][d][64 * half + 4 * y];
                (float4&)b[4 * half] = (const float4&)slices[side][1][d][64 * half + 4 * x];
            }
            UNROLL for (int i = 0; i < 8; ++i) {
                UNROLL for (int j = 0; j < 8; ++j) sum[i][j] = fmaf(a[i], b[j], sum[i][j]);
            }
        }
    }

    UNROLL for (int j = 0; j < 8; ++j) {
        const int column = column0 + j / 4 * 64 + 4 * x + j % 4;
        const float bias = p.column_bias<Fp32>(column);
        UNROLL for (int i = 0; i < 8; ++i) {
            const int row = row0 + i / 4 * 64 + 4 * y + i % 4;
            if (row < p.m && column < p.n)
                ((float*)p.out)[size_t(row) * p.n + column] = sum[i][j] * p.alpha + bias;
        }
    }
}

// For few rows: a block computes 4×4 outputs and its threads split K. Blocks that share rows of B
// are neighbours, so B comes from memory once.
extern "C" __global__ void __launch_bounds__(256) simt_mm_dots(Params p) {
    __shared__ float partial[8][16];
    const int tile_rows = ceil_div(p.m, 4), row0 = blockIdx.x % tile_rows * 4,
              column0 = blockIdx.x / tile_rows * 4;
    const bool aligned = p.rows_are_aligned(4);
    float sum[16] = {};
    for (int k = threadIdx.x * 4; k < p.k; k += 256 * 4) {
        float4 a[4], b[4];
        UNROLL for (int i = 0; i < 4; ++i) b[i] = load_four(p.b, column0 + i, p.n, k, p, aligned);
        UNROLL for (int i = 0; i < 4; ++i) a[i] = load_four(p.a, row0 + i, p.m, k, p, aligned);
        UNROLL for (int i = 0; i < 16; ++i) {
            const float4 x = a[i / 4], y = b[i % 4];
            sum[i] = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, sum[i]))));
        }
    }
    UNROLL for (int i = 0; i < 16; ++i) {
        UNROLL for (int distance = 16; distance; distance /= 2) sum[i] +=
            __shfl_xor_sync(~0u, sum[i], distance);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][i] = sum[i];
    }
    __syncthreads();
    if (threadIdx.x < 16) {
        float total = 0;
        UNROLL for (int warp = 0; warp < 8; ++warp) total += partial[warp][threadIdx.x];
        p.store<Fp32>(row0 + threadIdx.x / 4, column0 + threadIdx.x % 4, total);
    }
}
