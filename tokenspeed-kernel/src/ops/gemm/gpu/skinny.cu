// GEMM for at most 16 rows, where the time is that of reading B once.
//
// A block owns up to 32 whole rows of B, so that even a small N keeps every SM loading, and no sums
// cross blocks. It copies them in long segments through a deep ring, and its warps split each segment.
// ptx: skinny_sm80 sm_80
// ptx: skinny_sm89 sm_89

#include "../../../cuda/include/sm80.cuh"
#include "params.cuh"

constexpr int WARPS = 8, MAX_ROWS = 32;

// `Staging` of skinny.rs.
struct Staging {
    int rows;           // of B, per block
    int segment_shift;  // log2 of the bytes of a row in one stage, from 9 to 12
    int stages;         // 3, 4, 6 or 8
    int prefetch_bytes;  // of a block's rows, while the previous kernel runs
};

INLINE void wait_for_oldest_stage(int stages) {
    if (stages == 8) wait_for_copies<6>();
    else if (stages == 6) wait_for_copies<4>();
    else if (stages == 4) wait_for_copies<2>();
    else wait_for_copies<1>();
}

// Rows of B are the 16 rows of an MMA, and rows of A its 8 columns. HALVES is 2 if M > 8.
template <class T, int HALVES>
INLINE void skinny_mm(const Params& all, const Staging& staging) {
    extern __shared__ __align__(128) u8 shared[];
    const int blocks_per_matrix = ceil_div(all.n, staging.rows), column0 = blockIdx.x % blocks_per_matrix * staging.rows;
    const Params p = all.matrix<T>(blockIdx.x / blocks_per_matrix);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = min(staging.rows, p.n - column0);
    const u32 row_bytes = p.k * u32(sizeof(typename T::Bits)), segment = 1 << staging.segment_shift;
    // The 16 extra bytes put neighbouring rows in different banks.
    const u32 pitch = segment + 16, stage_bytes = (rows + p.m) * pitch, ring = shared_address(shared);
    const int slices = (row_bytes + segment - 1) >> staging.segment_shift;
    const u8* b = p.b + size_t(column0) * row_bytes;

    let_next_kernel_start();
    if (staging.prefetch_bytes && threadIdx.x < rows) prefetch_to_l2(b + size_t(threadIdx.x) * row_bytes, min(row_bytes, staging.prefetch_bytes));
    wait_for_previous_kernel();

    const u32 own_byte = 16 * threadIdx.x & segment - 1, own_row = 16 * threadIdx.x >> staging.segment_shift;
    const u32 row_step = 16 * 32 * WARPS >> staging.segment_shift;
    const auto copy_rows = [&](u32 to, const u8* from, int count, u32 offset) {
        const bool valid = offset < row_bytes;
        from += size_t(own_row) * row_bytes + (valid ? offset : 0), to += own_row * pitch + own_byte;
#pragma unroll 2
        for (int row = own_row; row < count; row += row_step, from += size_t(row_step) * row_bytes, to += row_step * pitch)
            copy_async(to, from, valid);
    };
    // Rows that do not exist repeat the last one, and their sums are not stored.
    u32 b_lanes[2], a_lanes[HALVES];
    UNROLL for (int g = 0; g < 2; ++g) b_lanes[g] = min(16 * g + lane % 16, rows - 1) * pitch + lane / 16 * 16;
    UNROLL for (int h = 0; h < HALVES; ++h) a_lanes[h] = (rows + min(8 * h + lane % 8, p.m - 1)) * pitch + lane / 8 * 16;

    float sum[2][HALVES][4] = {};
    int stage = 0;  // the one to fill; the next is the one to multiply
#pragma unroll 1
    for (int slice = 1 - staging.stages; slice < slices; ++slice) {
        if (slice >= 0) wait_for_oldest_stage(staging.stages), __syncthreads();
        if (const int ahead = slice + staging.stages - 1; ahead < slices) {
            copy_rows(ring + stage * stage_bytes, b, rows, ahead * segment + own_byte);
            copy_rows(ring + stage * stage_bytes + rows * pitch, p.a, p.m, ahead * segment + own_byte);
        }
        commit_copies();
        if (++stage == staging.stages) stage = 0;
        if (slice < 0) continue;
#pragma unroll 1
        for (u32 byte = 64 * warp; byte < min(segment, row_bytes - slice * segment); byte += 64 * WARPS) {
            const u32 at = ring + stage * stage_bytes + byte;
            uint4 a[HALVES];
            UNROLL for (int h = 0; h < HALVES; ++h) a[h] = load_matrices(at + a_lanes[h]);
            UNROLL for (int g = 0; g < 2; ++g) {
                if (16 * g >= rows) break;
                const uint4 first = load_matrices(at + b_lanes[g]), second = load_matrices(at + b_lanes[g] + 32);
                UNROLL for (int h = 0; h < HALVES; ++h) mma(T{}, sum[g][h], first, a[h].x, a[h].y);
                UNROLL for (int h = 0; h < HALVES; ++h) mma(T{}, sum[g][h], second, a[h].z, a[h].w);
            }
        }
    }

    const auto partials = (float(*)[8 * HALVES][MAX_ROWS + 4])shared;
    __syncthreads();
    UNROLL for (int i = 0; i < 8 * HALVES; ++i) {
        const int g = i / 4 % 2, h = i / 8;
        partials[warp][8 * h + lane % 4 * 2 + i % 2][16 * g + i / 2 % 2 * 8 + lane / 4] = sum[g][h][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int row = warp; row < p.m && lane < rows; row += WARPS) {
        float total = 0;
        UNROLL for (int w = 0; w < WARPS; ++w) total += partials[w][row][lane];
        p.store<typename T::Out>(row, column0 + lane, total);
    }
}

#define KERNEL(name, T, M)                                                                                            \
    extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) skinny_mm_##name##_##M(Params p, Staging staging) {   \
        skinny_mm<T, M / 8>(p, staging);                                                                              \
    }

KERNEL(fp8, Fp8, 8)
KERNEL(fp8, Fp8, 16)
// Only fp8 gains from the instructions of sm_89.
#if __CUDA_ARCH__ < 890
KERNEL(fp16, Fp16, 8)
KERNEL(fp16, Fp16, 16)
KERNEL(bf16, Bf16, 8)
KERNEL(bf16, Bf16, 16)
#endif
