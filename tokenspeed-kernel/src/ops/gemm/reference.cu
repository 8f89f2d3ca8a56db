// The sums behind the reference of gemm.mm, in f64: plain tiles, no tensor cores.
// ptx: reference sm_80

#include "../../cuda/include/elements.cuh"

constexpr int TILE = 64, DEPTH = 16, SIDE = 16, PER_THREAD = TILE / SIDE;

template <class T>
__device__ void reference_mm(const typename T::Bits* a, const typename T::Bits* b, double* products, float* magnitudes,
                             int m, int n, int k) {
    __shared__ double a_tile[DEPTH][TILE + 1], b_tile[DEPTH][TILE + 1];
    const int tiles_n = ceil_div(n, TILE);
    const int row0 = blockIdx.x / tiles_n * TILE, column0 = blockIdx.x % tiles_n * TILE;
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    double sum[PER_THREAD][PER_THREAD] = {}, magnitude[PER_THREAD][PER_THREAD] = {};

    for (int k0 = 0; k0 < k; k0 += DEPTH) {
        for (int r = y; r < TILE; r += SIDE) {
            a_tile[x][r] = row0 + r < m && k0 + x < k ? T::widen(a[size_t(row0 + r) * k + k0 + x]) : 0.f;
            b_tile[x][r] = column0 + r < n && k0 + x < k ? T::widen(b[size_t(column0 + r) * k + k0 + x]) : 0.f;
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
                products[size_t(row) * n + column] = sum[i][j];
                magnitudes[size_t(row) * n + column] = magnitude[i][j];
            }
        }
    }
}

#define KERNEL(name, T)                                                                                               \
    extern "C" __global__ void reference_mm_##name(const T::Bits* a, const T::Bits* b, double* products,              \
                                                   float* magnitudes, int m, int n, int k) {                          \
        reference_mm<T>(a, b, products, magnitudes, m, n, k);                                                         \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
KERNEL(fp8, Fp8)
