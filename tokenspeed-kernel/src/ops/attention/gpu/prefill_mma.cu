// Causal prefill on sm_80 and later. Four warps share each tile of keys, while the next is on its
// way.
// module: prefill_mma sm_80 sm_90
// module: prefill_mma_unaligned sm_80 sm_90 -DUNALIGNED

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/dependent_launch.cuh>

#include "prefill.cuh"
#include "warp.cuh"

// The queries of a block, and the keys of a stage.
constexpr int TILE = 64;
constexpr int THREADS = TILE / MMA_M * WARP_SIZE;
constexpr int STAGES = 2;
// The keys whose scores a warp holds at once.
constexpr int STEP_KEYS = 32;

static_assert(TILE % STEP_KEYS == 0, "a step stays inside one stage");

// Fills a stage, from the sequence's key `first_key` on. Rows past its end become zeros.
template <class Attention>
TS_DEVICE void copy_keys_and_values(u32 stage, const Params& p, const QueryTile<TILE>& tile,
                                    int first_key) {
    constexpr int KEYS_BYTES = TILE * Attention::ROW_BYTES;
    constexpr int ROWS_PER_PASS = THREADS / Attention::ROW_VECTORS;
    const int first_row = threadIdx.x / Attention::ROW_VECTORS;
    const int vector = threadIdx.x % Attention::ROW_VECTORS;
    const u32 token = tile.sequence_start + first_key + first_row;
    const u16* key = p.k.head(token, tile.kv_head) + vector * VECTOR_ELEMENTS;
    const u16* value = p.v.head(token, tile.kv_head) + vector * VECTOR_ELEMENTS;
#pragma unroll
    for (int pass = 0; pass < TILE / ROWS_PER_PASS; ++pass) {
        const int row = first_row + pass * ROWS_PER_PASS;
        const bool is_inside = first_key + row < tile.sequence_len;
        const u32 to = stage + swizzled<Attention::ROW_BYTES>(row, vector);
        copy_vector(to, is_inside ? key : p.k.data, is_inside);
        copy_vector(to + KEYS_BYTES, is_inside ? value : p.v.data, is_inside);
        key += ROWS_PER_PASS * p.k.token_stride;
        value += ROWS_PER_PASS * p.v.token_stride;
    }
}

template <class T, int DIM>
TS_DEVICE void prefill(const Params& p) {
    using Attention = WarpAttention<T, DIM>;
    // A stage is a tile of keys and then their values.
    constexpr int KEYS_BYTES = TILE * Attention::ROW_BYTES;
    extern __shared__ __align__(128) u8 shared[];
    const auto stage_of = [&](int key) {
        return shared_address(shared) + key / TILE % STAGES * 2 * KEYS_BYTES;
    };

    follow_previous_kernel();
    const QueryTile<TILE> tile(p);
    if (tile.is_empty()) return;
    const int lane = lane_index();
    const int first_query = tile.first_query + warp_index() * MMA_M;
    // A warp past the sequence's end repeats its last query.
    const int first_loaded = min(first_query, tile.sequence_len - 1);
    Attention attention;
    attention.load_queries(p.q.head(tile.sequence_start + first_loaded, tile.head),
                           p.q.token_stride, tile.sequence_len - first_loaded);

    // Each round loads the tile of keys from `next` on, and attends to the one before it.
#pragma unroll 1
    for (int next = tile.first_key(p); next <= tile.first_query + TILE; next += TILE) {
        wait_for_copies<0>();
        __syncthreads();
        const bool has_next = next <= tile.first_query;
        if (has_next) copy_keys_and_values<Attention>(stage_of(next), p, tile, next);
        commit_copies();

#pragma unroll 1
        for (int key = max(next - TILE, tile.first_key(p)); key < min(next, first_query + MMA_M);
             key += STEP_KEYS) {
            const VisibleKeys visible(first_query, key, p.heads.window);
            const u32 keys = stage_of(key) + key % TILE * Attention::ROW_BYTES;
            attention.template attend<STEP_KEYS>(keys, keys + KEYS_BYTES, visible.from, visible.to,
                                                 p.heads.scale_log2);
        }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float factor = __frcp_rn(attention.softmax.row_sum(half));
        const int query = first_query + lane / QUERY_LANES + 8 * half;
        if (query >= tile.sequence_len) continue;
        u16* out = p.out.head(tile.sequence_start + query, tile.head) + lane % QUERY_LANES * 2;
#pragma unroll
        for (int i = 0; i < DIM / MMA_N; ++i) {
            const float* pair = attention.acc + 4 * i + 2 * half;
            store_pair(out + MMA_N * i, T::narrow_pair(pair[0] * factor, pair[1] * factor));
        }
    }
}

#define KERNEL(name, T, DIM)                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS, DIM > 128 ? 1 : 3) \
        mma_prefill_##name##_##DIM(const Params p) {                         \
        prefill<T, DIM>(p);                                                  \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(fp16, Fp16, 256)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
KERNEL(bf16, Bf16, 256)
