// One tile of a reference's product, in f64 and without tensor cores.
#pragma once

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

constexpr int TILE = 64;
constexpr int BLOCK_K = 16;
// The threads form a square, and each computes every SIDE-th row and column of the tile.
constexpr int SIDE = 16;
constexpr int PER_THREAD = TILE / SIDE;

static_assert(BLOCK_K == SIDE, "a row of threads loads a K block of one row");

// `terms` has the elements `a(row, k)` and `b(column, k)`, and gives each product's `magnitude`.
// Its `store` gets each output's sum of products, and of their magnitudes.
template <class Terms>
__device__ void multiply_tile(const Terms& terms, int tile, int m, int n, int k) {
    __shared__ double a_tile[BLOCK_K][TILE + 1];
    __shared__ double b_tile[BLOCK_K][TILE + 1];
    const int tile_columns = ceil_div(n, TILE);
    const int first_row = tile / tile_columns * TILE;
    const int first_column = tile % tile_columns * TILE;
    const int x = threadIdx.x % SIDE;
    const int y = threadIdx.x / SIDE;

    double sums[PER_THREAD][PER_THREAD] = {};
    double magnitudes[PER_THREAD][PER_THREAD] = {};
    for (int first_k = 0; first_k < k; first_k += BLOCK_K) {
        const int own_k = first_k + x;
#pragma unroll 1
        for (int row = y; row < TILE; row += SIDE) {
            const bool is_in_a = first_row + row < m && own_k < k;
            a_tile[x][row] = is_in_a ? terms.a(first_row + row, own_k) : 0;
            const bool is_in_b = first_column + row < n && own_k < k;
            b_tile[x][row] = is_in_b ? terms.b(first_column + row, own_k) : 0;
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
                    magnitudes[i][j] += Terms::magnitude(product);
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
            if (row < m && column < n) terms.store(row, column, sums[i][j], magnitudes[i][j]);
        }
    }
}
