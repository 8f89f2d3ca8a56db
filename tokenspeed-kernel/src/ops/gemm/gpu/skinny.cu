// GEMM for at most 16 rows, where the time is that of reading B once.
//
// A block owns up to 32 whole rows of B, so that even a small N keeps every SM loading, and no sums
// cross blocks. Its warps take K blocks in turn, and each streams them through a ring of its own,
// of 2, 3 or 4 stages. A stage holds the K block of the rows of B, and then of A.
//
// With SwiGLU, a block's rows of B are gates and their ups in turn.
// module: skinny sm_80 sm_89 sm_90
// module: skinny_fused sm_80 sm_89 sm_90 -DFUSED

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/mma.cuh>
#include <tokenspeed/swizzle.cuh>

#include "params.cuh"
#include "staging.cuh"

constexpr int MAX_B_ROWS = 32;
constexpr int MAX_B_FRAGMENTS = MAX_B_ROWS / MMA_M;
// What a K block has of each row.
constexpr int K_BLOCK_BYTES = 256;
constexpr int K_BLOCK_VECTORS = K_BLOCK_BYTES / VECTOR_BYTES;
// A block has 4, 8 or 16 warps.
constexpr int MIN_WARPS = 4;
constexpr int MAX_WARPS = 16;
// In floats, between the rows of a warp's partial sums. The padding avoids bank conflicts.
constexpr int PARTIAL_PITCH = MAX_B_ROWS + 4;

static_assert(MAX_B_ROWS == WARP_SIZE, "each lane finishes one column of the output");
static_assert(2 * K_BLOCK_VECTORS == WARP_SIZE, "half a warp copies a row");
static_assert(PARTIAL_PITCH * sizeof(float) <= K_BLOCK_BYTES,
              "a warp's ring has room for its sums");

// Rows in global memory, which lie in pairs.
struct RowPairs {
    const u8* first;
    u64 within_pair_bytes;
    u64 between_pairs_bytes;

    static TS_DEVICE RowPairs neighbours(const Operand& matrix, int first_row) {
        return {matrix.row(first_row), matrix.pitch_bytes, 2 * matrix.pitch_bytes};
    }
    static TS_DEVICE RowPairs of_b(const Params& p, int first_column) {
        if (!p.is_gated()) return neighbours(p.b, first_column);
        return {p.b.row(first_column / 2), p.out_n * p.b.pitch_bytes, p.b.pitch_bytes};
    }

    TS_DEVICE const u8* row(u32 index) const {
        return first + index % 2 * within_pair_bytes + index / 2 * between_pairs_bytes;
    }
};

// Copies one K block of `rows` rows, under a cache policy if one is given. cp.async runs at half
// its rate unless 128 bytes land on one line, so rows are swizzled and not padded.
template <int MAX_ROWS, class... Policy>
TS_DEVICE void copy_k_block(u32 tile, const RowPairs& matrix, int rows, size_t row_bytes,
                            u32 k_block, Policy... policy) {
    const int vector = threadIdx.x % K_BLOCK_VECTORS;
    const int half_warp = threadIdx.x / K_BLOCK_VECTORS % 2;
    const u32 offset = k_block * K_BLOCK_BYTES + VECTOR_BYTES * vector;
    const bool is_inside = offset < row_bytes;
    const u8* from = matrix.first + half_warp * matrix.within_pair_bytes + (is_inside ? offset : 0);
#pragma unroll
    for (int row = 0; row < MAX_ROWS; row += 2) {
        // A branch at every row would cost more than the predicated copies that it skips.
        const bool may_stop = row == 2 || row % 8 == 0;
        if (may_stop && row >= rows) return;
        // swizzled(row + half_warp, vector), with the lane's part apart from the constant one.
        const u32 in_row_pair =
            swizzled<K_BLOCK_BYTES>(half_warp, vector) ^ (row % SWIZZLE_ROWS * VECTOR_BYTES);
        if (row + half_warp < rows)
            copy_async(tile + in_row_pair + row * K_BLOCK_BYTES, from, is_inside, policy...);
        from += matrix.between_pairs_bytes;
    }
}

// The operands swap places: 16 rows of B are the rows of an MMA, and 8 rows of A its columns. Rows
// that do not exist repeat the last one, and their sums are not stored.
template <class T, int B_FRAGMENTS, int A_FRAGMENTS>
TS_DEVICE void multiply_k_block(float (&acc)[MAX_B_FRAGMENTS][A_FRAGMENTS][4], u32 stage,
                                int b_rows, int a_rows) {
    const int lane = lane_index();
    // fp8 unrolls as far as the registers allow. Without sm_89's instructions, its conversions are
    // too long for that.
    constexpr int FP8_UNROLL = __CUDA_ARCH__ < 890 ? 1 : 4 / A_FRAGMENTS;
#pragma unroll(sizeof(typename T::Bits) == 1 ? FP8_UNROLL : 2)
    for (int byte = 0; byte < K_BLOCK_BYTES; byte += 2 * MMA_K_BYTES) {
        // Two steps along K: each of `a` has both.
        uint4 a[A_FRAGMENTS];
        uint4 b_first[B_FRAGMENTS];
        uint4 b_second[B_FRAGMENTS];
#pragma unroll
        for (int j = 0; j < A_FRAGMENTS; ++j) {
            const int row = min(MMA_N * j + lane % 8, a_rows - 1);
            a[j] = load_matrices(stage + b_rows * K_BLOCK_BYTES +
                                 (swizzled<K_BLOCK_BYTES>(row, lane / 8) ^ byte));
        }
#pragma unroll
        for (int i = 0; i < B_FRAGMENTS; ++i) {
            const int row = min(MMA_M * i + lane % 16, b_rows - 1);
            const u32 offset = swizzled<K_BLOCK_BYTES>(row, lane / 16) ^ byte;
            b_first[i] = load_matrices(stage + offset);
            b_second[i] = load_matrices(stage + (offset ^ MMA_K_BYTES));
        }
        // All first steps go before all second ones, so that neighbouring MMAs are independent.
#pragma unroll
        for (int j = 0; j < A_FRAGMENTS; ++j) {
#pragma unroll
            for (int i = 0; i < B_FRAGMENTS; ++i) mma(T{}, acc[i][j], b_first[i], a[j].x, a[j].y);
        }
#pragma unroll
        for (int j = 0; j < A_FRAGMENTS; ++j) {
#pragma unroll
            for (int i = 0; i < B_FRAGMENTS; ++i) mma(T{}, acc[i][j], b_second[i], a[j].z, a[j].w);
        }
    }
}

template <class T, int MAX_M>
TS_DEVICE void skinny_mm(const Params& batch, const Staging& staging) {
    using Out = typename T::Out;
    constexpr int A_FRAGMENTS = MAX_M / MMA_N;
    extern __shared__ __align__(128) u8 shared[];

    const Params p = batch.select_batch(blockIdx.y);
    const int lane = lane_index();
    const int warp = warp_index();
    const int warps = blockDim.x / WARP_SIZE;
    const int first_column = blockIdx.x * staging.rows;
    const int b_rows = min(staging.rows, p.n - first_column);
    const size_t row_bytes = size_t(p.k) * sizeof(typename T::Bits);
    const int k_blocks = (row_bytes + K_BLOCK_BYTES - 1) / K_BLOCK_BYTES;
    // How many K blocks the copies are ahead of the products.
    const int lead = (staging.stages - 1) * warps;
    const u32 stage_bytes = (b_rows + p.m) * K_BLOCK_BYTES;
    const u32 ring_bytes = staging.stages * stage_bytes;
    const u32 ring = shared_address(shared) + warp * ring_bytes;
    const RowPairs a = RowPairs::neighbours(p.a, 0);
    const RowPairs b = RowPairs::of_b(p, first_column);
    // The output that the lane has a part in, and its row of B.
    const int column = p.is_gated() ? (first_column + lane) / 2 : first_column + lane;
    const bool is_up = p.is_gated() && lane % 2 == 1;
    const int b_row = is_up ? p.out_n + column : column;

    if (staging.prefetch_bytes && threadIdx.x < b_rows) {
        prefetch_to_l2(b.row(threadIdx.x), min(row_bytes, size_t(staging.prefetch_bytes)));
    }
    wait_for_previous_kernel();

    // B passes through without pushing the small tensors of the kernels around this one out of L2.
    const u64 b_policy = evict_first();
    float acc[MAX_B_FRAGMENTS][A_FRAGMENTS][4] = {};
    // Each lane holds those of one row and one column.
    float row_factor;
    float column_factor;
    float bias;
    // Of the warp's first row.
    float residual;
    // The stage to fill. The next in the ring is the one to multiply.
    u32 stage_offset = 0;
#pragma unroll 1
    for (int k_block = warp - lead; k_block < k_blocks; k_block += warps) {
        if (const int ahead = k_block + lead; ahead < k_blocks) {
            const u32 stage = ring + stage_offset;
            copy_k_block<MAX_B_ROWS>(stage, b, b_rows, row_bytes, ahead, b_policy);
            copy_k_block<MAX_M>(stage + b_rows * K_BLOCK_BYTES, a, p.m, row_bytes, ahead);
        }
        commit_copies();
        stage_offset = stage_offset + stage_bytes == ring_bytes ? 0 : stage_offset + stage_bytes;

        // The epilogue's terms are loaded while the first K blocks are on their way.
        const bool has_filled_ring = k_block == warp - warps;
        if (has_filled_ring) {
            bias = p.column_bias<Out>(b_row);
            column_factor = p.column_factor(b_row);
            row_factor = p.row_factor(lane);
            residual = p.residual_at<Out>(warp, column);
        }
        // No earlier, or what the next kernel prefetches would leave L2 before it is used.
        const bool has_issued_all_copies = k_block + lead + warps >= k_blocks;
        if (has_issued_all_copies) let_next_kernel_start();
        if (k_block < 0) continue;

        wait_for_oldest_copies(staging.stages);
        __syncwarp();
        if (b_rows > MMA_M) {
            multiply_k_block<T, 2>(acc, ring + stage_offset, b_rows, p.m);
        } else {
            multiply_k_block<T, 1>(acc, ring + stage_offset, b_rows, p.m);
        }
        __syncwarp();
    }

    // Each warp leaves its partial sums in its own ring.
    const auto partials_of = [&](int owner) {
        return reinterpret_cast<float*>(shared + owner * ring_bytes);
    };
#pragma unroll
    for (int j = 0; j < A_FRAGMENTS; ++j) {
#pragma unroll
        for (int i = 0; i < MAX_B_FRAGMENTS; ++i) {
#pragma unroll
            for (int element = 0; element < 4; ++element) {
                const int row = MMA_N * j + lane % 4 * 2 + element % 2;
                const int in_block = MMA_M * i + element / 2 * 8 + lane / 4;
                if (row < p.m)
                    partials_of(warp)[PARTIAL_PITCH * row + in_block] = acc[i][j][element];
            }
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int row = warp; row < p.m; row += warps) {
        float total = 0;
#pragma unroll 1
        for (int first_warp = 0; first_warp < warps; first_warp += MIN_WARPS) {
#pragma unroll
            for (int i = 0; i < MIN_WARPS; ++i)
                total += partials_of(first_warp + i)[PARTIAL_PITCH * row + lane];
        }
        total = total * __shfl_sync(ALL_LANES, row_factor, row) * column_factor + bias;
        if (p.is_gated()) total = silu(total) * __shfl_down_sync(ALL_LANES, total, 1);
        if (p.has_residual()) total += row == warp ? residual : p.residual_at<Out>(row, column);
        if (lane < b_rows && !is_up) p.out_row<Out>(row)[column] = Out::narrow(total);
    }
}

// Per SM. Where registers allow two of the largest blocks, the next kernel can start beside this
// one.
template <class T, int MAX_M>
constexpr int MIN_BLOCKS = sizeof(typename T::Bits) == 2 && MAX_M == MMA_N ? 2 : 1;

// After `p`, `staging` would take one more line of the constant cache.
#define KERNEL(name, T, MAX_M)                                                                 \
    extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP_SIZE, (MIN_BLOCKS<T, MAX_M>)) \
        skinny_mm_##name##_##MAX_M(Staging staging, Params p) {                                \
        skinny_mm<T, MAX_M>(p, staging);                                                       \
    }

KERNEL(fp16, Fp16, 8)
KERNEL(fp16, Fp16, 16)
KERNEL(bf16, Bf16, 8)
KERNEL(bf16, Bf16, 16)
KERNEL(fp8, Fp8, 16)
// Without sm_89's instructions, fp8's conversions are so long that one kernel has to do.
#if __CUDA_ARCH__ >= 890
KERNEL(fp8, Fp8, 8)
#endif
