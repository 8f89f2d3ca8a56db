// Causal prefill on sm_80 and later. Four warps share each tile of keys, while the next is on its
// way.
// module: prefill_mma sm_80 sm_90

#include "prefill.cuh"
#include "warp.cuh"

constexpr int ROWS = 64, THREADS = 128, STEP = 32;

template <class T, int DIM>
INLINE void prefill(const Params& p) {
    using Warp = WarpAttention<T, DIM>;
    constexpr int HALF_STAGE = ROWS * Warp::ROW_BYTES;
    extern __shared__ __align__(128) u8 shared[];
    follow_previous_kernel();
    const Tile<ROWS> tile(p);
    if (tile.is_empty()) return;
    const int lane = threadIdx.x % 32, query = tile.first + threadIdx.x / 32 * 16,
              loaded = min(query, tile.len - 1);
    const size_t pitch = size_t(p.heads.q) * DIM;
    Warp attention;
    attention.load_queries(p.q + (tile.start + loaded) * pitch + tile.head * DIM, pitch,
                           tile.len - loaded);

    const auto stage_of = [&](int key) {
        return shared_address(shared) + key / ROWS % 2 * 2 * HALF_STAGE;
    };
#pragma unroll 1
    for (int next = tile.first_key(p); next <= tile.first + ROWS; next += ROWS) {
        wait_for_copies<0>();
        __syncthreads();
#pragma unroll 1
        for (int row = threadIdx.x / Warp::CHUNKS; row < ROWS && next <= tile.first;
             row += THREADS / Warp::CHUNKS) {
            const int chunk = threadIdx.x % Warp::CHUNKS;
            const size_t from =
                (size_t(tile.start + min(next + row, tile.len - 1)) * p.heads.kv + tile.kv_head) *
                    DIM +
                chunk * 8;
            copy_async(stage_of(next) + swizzled<Warp::ROW_BYTES>(row, chunk), p.k + from,
                       next + row < tile.len);
            copy_async(stage_of(next) + HALF_STAGE + swizzled<Warp::ROW_BYTES>(row, chunk),
                       p.v + from, next + row < tile.len);
        }
        commit_copies();
#pragma unroll 1
        for (int key = max(next - ROWS, tile.first_key(p)); key < min(next, query + 16);
             key += STEP) {
            const Visible visible(query, key, p.heads.window);
            const u32 keys = stage_of(key) + key % ROWS * Warp::ROW_BYTES;
            attention.template attend<STEP>(keys, keys + HALF_STAGE, visible.from, visible.to,
                                            p.heads.scale_log2);
        }
    }

    UNROLL for (int half = 0; half < 2; ++half) {
        const float share = __frcp_rn(attention.softmax.whole_total(half));
        const int row = query + lane / 4 + 8 * half;
        if (row >= tile.len) continue;
        u32* out = (u32*)(p.out + (tile.start + row) * pitch + tile.head * DIM) + lane % 4;
        UNROLL for (int i = 0; i < DIM / 8; ++i) out[4 * i] = T::narrow_pair(
            attention.sums[4 * i + 2 * half] * share, attention.sums[4 * i + 2 * half + 1] * share);
    }
}

#define KERNEL(name, T, DIM)                                 \
    extern "C" __global__ void __launch_bounds__(THREADS, 3) \
        mma_prefill_##name##_##DIM(const Params p) {         \
        prefill<T, DIM>(p);                                  \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
