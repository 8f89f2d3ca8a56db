// GEMM for at most 16 rows, where the time is that of reading B once.
//
// Each lane loads 16 bytes of B straight into the registers of an MMA, with several loads in flight
// and no shared memory on the way. A block owns a few rows of B and its warps split K, so that even a
// small N keeps every SM loading.
// ptx: skinny_sm80 sm_80
// ptx: skinny_sm90 sm_90

#include "../../../cuda/include/sm80.cuh"
#include "params.cuh"

constexpr int MAX_WARPS = 16;

// GROUPS: groups of 8 rows of B per block. HALVES: 2 if M > 8. DEPTH: loads in flight per row.
template <class T, int GROUPS, int HALVES, int DEPTH>
INLINE void skinny_mm(const Params& p) {
    __shared__ float partial[MAX_WARPS][8 * HALVES][8 * GROUPS];
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, row = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    const int column0 = blockIdx.x * 8 * GROUPS, chunks = p.k / (16 / sizeof(typename T::Bits));
    const uint4 *a_rows[HALVES], *b_rows[GROUPS];
    UNROLL for (int h = 0; h < HALVES; ++h) a_rows[h] = (const uint4*)p.a + size_t(min(row + 8 * h, p.m - 1)) * chunks;
    UNROLL for (int g = 0; g < GROUPS; ++g)
        b_rows[g] = (const uint4*)p.b + size_t(min(column0 + 8 * g + row, p.n - 1)) * chunks;

    float sum[GROUPS][4] = {};
#pragma unroll 1
    for (int first = warp * 4 * DEPTH; first < chunks; first += warps * 4 * DEPTH) {
        uint4 a[DEPTH][2] = {}, b[DEPTH][GROUPS] = {};
        UNROLL for (int d = 0; d < DEPTH; ++d) {
            const int chunk = first + 4 * d + quad_lane;
            UNROLL for (int g = 0; g < GROUPS; ++g) if (chunk < chunks) b[d][g] = load_streaming(b_rows[g] + chunk);
        }
        UNROLL for (int d = 0; d < DEPTH; ++d) {
            const int chunk = first + 4 * d + quad_lane;
            UNROLL for (int h = 0; h < HALVES; ++h) if (chunk < chunks) a[d][h] = __ldg(a_rows[h] + chunk);
        }
        UNROLL for (int d = 0; d < DEPTH; ++d) {
            const uint4 upper = a[d][0], lower = a[d][1];
            UNROLL for (int g = 0; g < GROUPS; ++g) {
                mma(T{}, sum[g], {upper.x, lower.x, upper.y, lower.y}, b[d][g].x, b[d][g].y);
                mma(T{}, sum[g], {upper.z, lower.z, upper.w, lower.w}, b[d][g].z, b[d][g].w);
            }
        }
    }

    UNROLL for (int g = 0; g < GROUPS; ++g) {
        UNROLL for (int i = 0; i < 2 * HALVES; ++i) partial[warp][row + i / 2 * 8][8 * g + 2 * quad_lane + i % 2] = sum[g][i];
    }
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < p.m * 8 * GROUPS; at += blockDim.x) {
        const int out_row = at / (8 * GROUPS), column = at % (8 * GROUPS);
        float total = 0;
        for (int w = 0; w < warps; ++w) total += partial[w][out_row][column];
        p.store<typename T::Out>(out_row, column0 + column, total);
    }
}

#define KERNEL(name, T, ROWS, COLUMNS, DEPTH)                                                                         \
    extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS) skinny_mm_##name##_##ROWS##x##COLUMNS(Params p) {    \
        skinny_mm<T, COLUMNS / 8, ROWS / 8, DEPTH>(p);                                                                \
    }
#define KERNELS(name, T)                                                                                              \
    KERNEL(name, T, 8, 8, 4)                                                                                          \
    KERNEL(name, T, 8, 16, 4)                                                                                         \
    KERNEL(name, T, 8, 32, 4)                                                                                         \
    KERNEL(name, T, 16, 8, 4)                                                                                         \
    KERNEL(name, T, 16, 16, 4)                                                                                        \
    KERNEL(name, T, 16, 32, 4)

KERNELS(fp16, Fp16)
KERNELS(bf16, Bf16)
KERNELS(fp8, Fp8)
