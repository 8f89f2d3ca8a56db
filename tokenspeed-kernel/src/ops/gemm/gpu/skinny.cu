// GEMM for at most 16 rows, where the time is that of reading B once.
//
// A block owns up to 32 whole rows of B, so that even a small N keeps every SM loading, and no sums
// cross blocks. Its warps take turns along K, and each streams its chunks through a ring of its
// own, of 2, 3 or 4 stages.
// module: skinny sm_80 sm_89 sm_90

#include "../../../cuda/include/sm80.cuh"
#include "params.cuh"
#include "staging.cuh"

constexpr int MAX_ROWS = 32, CHUNK_BYTES = 256;

// Half a warp per row. cp.async runs at half its rate unless 128 bytes land on one line, so rows
// are swizzled and not padded.
template <int MOST_ROWS, class... Policy>
INLINE void copy_chunk(u32 to, const u8* matrix, int rows, size_t row_bytes, u32 chunk,
                       Policy... policy) {
    const int piece = threadIdx.x % 16, half = threadIdx.x / 16 % 2;
    const u32 offset = chunk * CHUNK_BYTES + 16 * piece;
    const u8* from = matrix + half * row_bytes + (offset < row_bytes ? offset : 0);
    UNROLL for (int row = 0; row < MOST_ROWS; row += 2, from += 2 * row_bytes) {
        if ((row == 2 || row % 8 == 0) && row >= rows) return;
        if (row + half < rows)
            copy_async(to + (swizzled<CHUNK_BYTES>(half, piece) ^ row % 8 * 16) + row * CHUNK_BYTES,
                       from, offset < row_bytes, policy...);
    }
}

// A group of 16 rows of B are the rows of an MMA, and 8 rows of A its columns. Rows that do not
// exist repeat the last one, and their sums are not stored.
template <class T, int GROUPS, int HALVES>
INLINE void multiply_chunk(float (&sum)[2][HALVES][4], u32 stage, int rows, int m) {
    const int lane = threadIdx.x % 32;
#pragma unroll(sizeof(typename T::Bits) == 1 && __CUDA_ARCH__ < 890 ? 1 : 2)
    for (int byte = 0; byte < CHUNK_BYTES; byte += 64) {
        uint4 a[HALVES], first[GROUPS], second[GROUPS];
        UNROLL for (int h = 0; h < HALVES; ++h) a[h] =
            load_matrices(stage + rows * CHUNK_BYTES +
                          (swizzled<CHUNK_BYTES>(min(8 * h + lane % 8, m - 1), lane / 8) ^ byte));
        UNROLL for (int g = 0; g < GROUPS; ++g) {
            const u32 at =
                swizzled<CHUNK_BYTES>(min(16 * g + lane % 16, rows - 1), lane / 16) ^ byte;
            first[g] = load_matrices(stage + at), second[g] = load_matrices(stage + (at ^ 32));
        }
        UNROLL for (int i = 0; i < GROUPS * HALVES; ++i) mma(
            T{}, sum[i % GROUPS][i / GROUPS], first[i % GROUPS], a[i / GROUPS].x, a[i / GROUPS].y);
        UNROLL for (int i = 0; i < GROUPS * HALVES; ++i) mma(
            T{}, sum[i % GROUPS][i / GROUPS], second[i % GROUPS], a[i / GROUPS].z, a[i / GROUPS].w);
    }
}

// HALVES is 2 if M > 8.
template <class T, int HALVES>
INLINE void skinny_mm(const Params& all, const Staging& staging) {
    using Out = typename T::Out;
    extern __shared__ __align__(128) u8 shared[];
    const Params p = all.matrix<T>(blockIdx.y);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int column0 = blockIdx.x * staging.rows, rows = min(staging.rows, p.n - column0);
    const size_t row_bytes = size_t(p.k) * sizeof(typename T::Bits);
    const int chunks = (row_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES,
              lead = (staging.stages - 1) * warps;
    const u32 stage_bytes = (rows + p.m) * CHUNK_BYTES, ring_bytes = staging.stages * stage_bytes;
    const u32 ring = shared_address(shared) + warp * ring_bytes;
    const u8* b = p.b + column0 * row_bytes;

    if (staging.prefetch_bytes && threadIdx.x < rows)
        prefetch_to_l2(b + threadIdx.x * row_bytes, min(row_bytes, size_t(staging.prefetch_bytes)));
    wait_for_previous_kernel();

    // B passes through without pushing the small tensors of the kernels around this one out of L2.
    const u64 policy = evict_first();
    float sum[2][HALVES][4] = {}, row_factor, column_factor, bias;
    u32 stage = 0;  // the one to fill; the next is the one to multiply
#pragma unroll 1
    for (int chunk = warp - lead; chunk < chunks; chunk += warps) {
        if (chunk + lead < chunks) {
            copy_chunk<MAX_ROWS>(ring + stage, b, rows, row_bytes, chunk + lead, policy);
            copy_chunk<8 * HALVES>(ring + stage + rows * CHUNK_BYTES, p.a, p.m, row_bytes,
                                   chunk + lead);
        }
        commit_copies();
        stage = stage + stage_bytes == ring_bytes ? 0 : stage + stage_bytes;
        // These come from memory too, and do so while the first chunks are on their way.
        if (chunk == warp - warps)
            bias = p.column_bias<Out>(column0 + lane),
            column_factor = p.column_factor(column0 + lane), row_factor = p.row_factor(lane);
        // No earlier, or what the next kernel prefetches would leave L2 before it is used.
        if (chunk + lead + warps >= chunks) let_next_kernel_start();
        if (chunk < 0) continue;
        if (staging.stages == 2)
            wait_for_copies<1>();
        else if (staging.stages == 3)
            wait_for_copies<2>();
        else
            wait_for_copies<3>();
        __syncwarp();
        if (rows > 16)
            multiply_chunk<T, 2>(sum, ring + stage, rows, p.m);
        else
            multiply_chunk<T, 1>(sum, ring + stage, rows, p.m);
        __syncwarp();
    }

    // A warp's ring has room for its sums, in rows of 36 floats.
    UNROLL for (int i = 0; i < 8 * HALVES; ++i) {
        const int g = i / 4 % 2, h = i / 8, row = 8 * h + lane % 4 * 2 + i % 2;
        if (row < p.m)
            ((float*)(shared + warp * ring_bytes))[36 * row + 16 * g + i / 2 % 2 * 8 + lane / 4] =
                sum[g][h][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int row = warp; row < p.m; row += warps) {
        float total = 0;
#pragma unroll 1
        for (int w = 0; w < warps; w += 4) {
            UNROLL for (int i = 0; i < 4; ++i) total +=
                ((const float*)(shared + (w + i) * ring_bytes))[36 * row + lane];
        }
        total = total * __shfl_sync(~0u, row_factor, row) * column_factor + bias;
        if (lane < rows) ((u16*)p.out)[size_t(row) * p.n + column0 + lane] = Out::narrow(total);
    }
}

// A block has 4, 8 or 16 warps.
#define KERNEL(name, T, M)                                  \
    extern "C" __global__ void __launch_bounds__(512, 1)    \
        skinny_mm_##name##_##M(Params p, Staging staging) { \
        skinny_mm<T, M / 8>(p, staging);                    \
    }

// Only fp8 gains from the instructions of sm_89. Without them its conversions are so long that one
// kernel has to do.
KERNEL(fp8, Fp8, 16)
#if __CUDA_ARCH__ >= 890
KERNEL(fp8, Fp8, 8)
#endif
KERNEL(fp16, Fp16, 8)
KERNEL(fp16, Fp16, 16)
KERNEL(bf16, Bf16, 8)
KERNEL(bf16, Bf16, 16)
