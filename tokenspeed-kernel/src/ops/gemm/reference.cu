// The sums behind the reference of gemm.mm, in f64: plain tiles, no tensor cores.
// module: gemm_reference sm_80

#include "../../cuda/include/elements.cuh"

constexpr int TILE = 64, DEPTH = 16, SIDE = 16, PER_THREAD = TILE / SIDE;

struct Tensors {
    const void *a, *b;
    const float *a_scales, *b_scales;  // null unless by block
    double* products;
    float* magnitudes;
};

template <class T>
__device__ void reference_mm(Tensors t, int m, int n, int k) {
    __shared__ double a_tile[DEPTH][TILE + 1], b_tile[DEPTH][TILE + 1];
    const int tiles_n = ceil_div(n, TILE), tiles = ceil_div(m, TILE) * tiles_n;
    const int row0 = blockIdx.x % tiles / tiles_n * TILE, column0 = blockIdx.x % tiles_n * TILE;
    const size_t matrix = blockIdx.x / tiles;
    const auto element = [&](const void* tensor, size_t row, int column, const float* scales,
                             size_t scale_row) {
        const double scale = scales ? scales[scale_row * ceil_div(k, 128) + column / 128] : 1.f;
        return scale * T::widen(((const typename T::Bits*)tensor)[row * k + column]);
    };
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    double sum[PER_THREAD][PER_THREAD] = {}, magnitude[PER_THREAD][PER_THREAD] = {};

    for (int k0 = 0; k0 < k; k0 += DEPTH) {
#pragma unroll 1
        for (int r = y; r < TILE; r += SIDE) {
            a_tile[x][r] = row0 + r < m && k0 + x < k
                               ? element(t.a, matrix * m + row0 + r, k0 + x, t.a_scales, row0 + r)
                               : 0;
            b_tile[x][r] =
                column0 + r < n && k0 + x < k
                    ? element(t.b, matrix * n + column0 + r, k0 + x, t.b_scales, column0 / 128)
                    : 0;
        }
        __syncthreads();
#pragma unroll 1
        for (int d = 0; d < DEPTH; ++d) {
            UNROLL for (int i = 0; i < PER_THREAD; ++i) {
                UNROLL for (int j = 0; j < PER_THREAD; ++j) {
                    const double product = a_tile[d][y + SIDE * i] * b_tile[d][x + SIDE * j];
                    sum[i][j] += product;
                    magnitude[i][j] += fabs(product);
                }
            }
        }
        __syncthreads();
    }

    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        UNROLL for (int j = 0; j < PER_THREAD; ++j) {
            const int row = row0 + y + SIDE * i, column = column0 + x + SIDE * j;
            if (row < m && column < n) {
                t.products[(matrix * m + row) * n + column] = sum[i][j];
                t.magnitudes[(matrix * m + row) * n + column] = magnitude[i][j];
            }
        }
    }
}

#define KERNEL(name, T)                                                              \
    extern "C" __global__ void reference_mm_##name(Tensors t, int m, int n, int k) { \
        reference_mm<T>(t, m, n, k);                                                 \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
KERNEL(fp8, Fp8)
