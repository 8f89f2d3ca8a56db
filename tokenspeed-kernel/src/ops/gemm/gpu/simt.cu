// GEMM in true fp32, by fused multiply-adds: tensor cores would round the inputs to tf32.
// module: simt sm_80 -DFUSED
// module: simt_transposed sm_80 -DFUSED -DB_TRANSPOSED

#include <tokenspeed/reduce.cuh>

#include "params.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

// Four values of a row from column k on. Zeros stand for what lies outside the matrix.
TS_DEVICE float4 load_four(const Operand& matrix, int row, int rows, int k, const Params& p,
                           bool is_aligned) {
    if (row >= rows || k >= p.k) return {};
    const float* from = reinterpret_cast<const float*>(matrix.row(row)) + k;
    if (is_aligned) return __ldg(reinterpret_cast<const float4*>(from));
    const auto element = [&](int i) { return k + i < p.k ? from[i] : 0.f; };
    return {from[0], element(1), element(2), element(3)};
}

// The same of B, which has a row for each column of the output.
TS_DEVICE float4 load_four_of_b(int column, int k, const Params& p, bool is_aligned) {
    if constexpr (IS_B_TRANSPOSED) {
        const auto element = [&](int i) {
            const bool is_inside = column < p.n && k + i < p.k;
            return is_inside ? reinterpret_cast<const float*>(p.b.row(k + i))[column] : 0.f;
        };
        return {element(0), element(1), element(2), element(3)};
    } else {
        return load_four(p.b, column, p.n, k, p, is_aligned);
    }
}

// A block computes 128×128 outputs, while the next K block is on its way. A thread takes 4×4 of
// each quarter of them.
extern "C" __global__ void __launch_bounds__(THREADS, 2) simt_mm_tiled(Params p) {
    constexpr int TILE = 128;
    constexpr int HALF_TILE = TILE / 2;
    constexpr int BLOCK_K = 8;
    // A thread's rows and columns.
    constexpr int OWN = 8;
    constexpr int THREAD_COLUMNS = TILE / OWN;
    static_assert(THREAD_COLUMNS * THREAD_COLUMNS == THREADS, "the threads cover the tile");
    static_assert(TILE * BLOCK_K == 4 * THREADS, "a thread loads four values of each operand");
    enum Operand { A, B, OPERANDS };
    // Two stages, transposed. The padding keeps the stores free of bank conflicts.
    __shared__ alignas(16) float stages[2][OPERANDS][BLOCK_K][TILE + 4];

    const TileIndex tile = grouped_tile(blockIdx.x, ceil_div(p.m, TILE), ceil_div(p.n, TILE));
    const int first_row = tile.row * TILE;
    const int first_column = tile.column * TILE;
    const int thread_column = threadIdx.x % THREAD_COLUMNS;
    const int thread_row = threadIdx.x / THREAD_COLUMNS;
    const int load_row = threadIdx.x / 2;
    const int load_k = threadIdx.x % 2 * 4;
    const bool is_aligned = p.rows_are_aligned(sizeof(float));
    const int b_row = p.b_row<TILE>(first_column, load_row);

    float4 next[OPERANDS];
    const auto load_next = [&](int k) {
        next[A] = load_four(p.a, first_row + load_row, p.m, k + load_k, p, is_aligned);
        next[B] = load_four_of_b(b_row, k + load_k, p, is_aligned);
    };

    float acc[OWN][OWN] = {};
    int stage = 0;
    load_next(0);
    // Twice, so that each stage's addresses are constants.
#pragma unroll 2
    for (int k = 0; k < p.k; k += BLOCK_K) {
#pragma unroll
        for (int operand = 0; operand < OPERANDS; ++operand) {
            const float four[] = {next[operand].x, next[operand].y, next[operand].z,
                                  next[operand].w};
#pragma unroll
            for (int i = 0; i < 4; ++i) stages[stage][operand][load_k + i][load_row] = four[i];
        }
        __syncthreads();
        load_next(k + BLOCK_K);
#pragma unroll
        for (int step = 0; step < BLOCK_K; ++step) {
            alignas(16) float a[OWN];
            alignas(16) float b[OWN];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                reinterpret_cast<float4&>(a[4 * half]) = reinterpret_cast<const float4&>(
                    stages[stage][A][step][HALF_TILE * half + 4 * thread_row]);
                reinterpret_cast<float4&>(b[4 * half]) = reinterpret_cast<const float4&>(
                    stages[stage][B][step][HALF_TILE * half + 4 * thread_column]);
            }
#pragma unroll
            for (int i = 0; i < OWN; ++i) {
#pragma unroll
                for (int j = 0; j < OWN; ++j) acc[i][j] = fmaf(a[i], b[j], acc[i][j]);
            }
        }
        stage ^= 1;
    }

    const auto in_tile = [&](int j) { return j / 4 * HALF_TILE + 4 * thread_column + j % 4; };
#pragma unroll
    for (int j = 0; j < OWN; ++j) {
        const float bias = p.column_bias<Fp32>(p.b_row<TILE>(first_column, in_tile(j)));
#pragma unroll
        for (int i = 0; i < OWN; ++i) acc[i][j] = acc[i][j] * p.alpha + bias;
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int row = first_row + i / 4 * HALF_TILE + 4 * thread_row + i % 4;
#pragma unroll
        for (int j = 0; j < OWN; ++j) {
            if (!p.is_gated()) {
                p.store<Fp32>(row, first_column + in_tile(j), acc[i][j]);
            } else if (j < OWN / 2) {
                const float up = acc[i][j + OWN / 2];
                p.store<Fp32>(row, first_column / 2 + in_tile(j), silu(acc[i][j]) * up);
            }
        }
    }
}

// For few rows: a block computes 4×4 outputs and its threads split K. Blocks that share rows of B
// are neighbours, so B comes from memory once.
extern "C" __global__ void __launch_bounds__(THREADS) simt_mm_dots(Params p) {
    constexpr int TILE = 4;
    constexpr int OUTPUTS = TILE * TILE;
    __shared__ float warp_sums[WARPS][OUTPUTS];

    const int tile_rows = ceil_div(p.m, TILE);
    const int first_row = blockIdx.x % tile_rows * TILE;
    const int first_column = blockIdx.x / tile_rows * TILE;
    const bool is_aligned = p.rows_are_aligned(sizeof(float));

    float acc[OUTPUTS] = {};
    for (int k = threadIdx.x * 4; k < p.k; k += THREADS * 4) {
        float4 a[TILE];
        float4 b[TILE];
#pragma unroll
        for (int i = 0; i < TILE; ++i) {
            b[i] = load_four_of_b(p.b_row<TILE>(first_column, i), k, p, is_aligned);
        }
#pragma unroll
        for (int i = 0; i < TILE; ++i) a[i] = load_four(p.a, first_row + i, p.m, k, p, is_aligned);
#pragma unroll
        for (int i = 0; i < OUTPUTS; ++i) {
            const float4 x = a[i / TILE];
            const float4 y = b[i % TILE];
            acc[i] = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, acc[i]))));
        }
    }

#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
        const float sum = warp_reduce(acc[i], Sum{});
        if (lane_index() == 0) warp_sums[warp_index()][i] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= OUTPUTS) return;

    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += warp_sums[warp][threadIdx.x];
    const int row = first_row + threadIdx.x / TILE;
    const int in_tile = threadIdx.x % TILE;
    total = total * p.alpha + p.column_bias<Fp32>(p.b_row<TILE>(first_column, in_tile));
    const float up = __shfl_down_sync((1u << OUTPUTS) - 1, total, TILE / 2);
    if (!p.is_gated()) {
        p.store<Fp32>(row, first_column + in_tile, total);
    } else if (in_tile < TILE / 2) {
        p.store<Fp32>(row, first_column / 2 + in_tile, silu(total) * up);
    }
}
