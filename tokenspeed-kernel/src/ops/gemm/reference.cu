// The sums behind the reference of gemm.mm, in f64: plain tiles, no tensor cores.
// module: gemm_reference sm_80

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

constexpr int TILE = 64;
constexpr int BLOCK_K = 16;
// The threads form a square, and each computes every SIDE-th row and column of the tile.
constexpr int SIDE = 16;
constexpr int PER_THREAD = TILE / SIDE;
// A block scale covers this many elements of K, and for B as many rows.
constexpr int SCALE_BLOCK = 128;

static_assert(BLOCK_K == SIDE, "a row of threads loads a K block of one row");

// What `sums_on_gpu` of reference.rs passes.
struct Tensors {
    const void* a;
    const void* b;
    const float* a_scales;  // null unless by block
    const float* b_scales;
    double* products;
    float* magnitudes;  // the sums of the terms' absolute values
};

template <class T>
__device__ void reference_mm(Tensors t, int m, int n, int k) {
    __shared__ double a_tile[BLOCK_K][TILE + 1];
    __shared__ double b_tile[BLOCK_K][TILE + 1];
    const int tile_columns = ceil_div(n, TILE);
    const int tiles = ceil_div(m, TILE) * tile_columns;
    const int first_row = blockIdx.x % tiles / tile_columns * TILE;
    const int first_column = blockIdx.x % tile_columns * TILE;
    const size_t batch = blockIdx.x / tiles;
    const auto element = [&](const void* tensor, size_t row, int column, const float* scales,
                             size_t scale_row) {
        const double scale =
            scales ? scales[scale_row * ceil_div(k, SCALE_BLOCK) + column / SCALE_BLOCK] : 1.f;
        return scale * T::widen(static_cast<const typename T::Bits*>(tensor)[row * k + column]);
    };
    const int x = threadIdx.x % SIDE;
    const int y = threadIdx.x / SIDE;

    double sums[PER_THREAD][PER_THREAD] = {};
    double magnitudes[PER_THREAD][PER_THREAD] = {};
    for (int first_k = 0; first_k < k; first_k += BLOCK_K) {
        const int own_k = first_k + x;
#pragma unroll 1
        for (int row = y; row < TILE; row += SIDE) {
            const bool is_in_a = first_row + row < m && own_k < k;
            a_tile[x][row] = is_in_a ? element(t.a, batch * m + first_row + row, own_k, t.a_scales,
                                               first_row + row)
                                     : 0;
            const bool is_in_b = first_column + row < n && own_k < k;
            b_tile[x][row] = is_in_b ? element(t.b, batch * n + first_column + row, own_k,
                                               t.b_scales, first_column / SCALE_BLOCK)
                                     : 0;
        }
        __syncthreads();
#pragma unroll 1
        for (int step = 0; step < BLOCK_K; ++step) {
#pragma unroll
            for (int i = 0; i < PER_THREAD; ++i) {
#pragma unroll
                for (int j = 0; j < PER_THREAD; ++j) {
                    const double product = a_tile[step][y + SIDE * i] * b_tile[step][x + SIDE * j];
                    sums[i][j] += product;
                    magnitudes[i][j] += fabs(product);
                }
            }
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
#pragma unroll
        for (int j = 0; j < PER_THREAD; ++j) {
            const int row = first_row + y + SIDE * i;
            const int column = first_column + x + SIDE * j;
            if (row < m && column < n) {
                const size_t at = (batch * m + row) * n + column;
                t.products[at] = sums[i][j];
                t.magnitudes[at] = magnitudes[i][j];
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
