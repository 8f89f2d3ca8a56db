// Attention of many queries on sm_80 and later. A block's four warps have one tile at a time. They
// share each stage of keys, while the next is on its way.
// module: tiles_mma_64 sm_80 sm_90 -DQK_DIM=64 -DV_DIM=64
// module: tiles_mma_128 sm_80 sm_90 -DQK_DIM=128 -DV_DIM=128
// module: tiles_mma_192 sm_80 sm_90 -DQK_DIM=192 -DV_DIM=128
// module: tiles_mma_256 sm_80 sm_90 -DQK_DIM=256 -DV_DIM=256
// module: tiles_mma_unaligned_64 sm_80 -DQK_DIM=64 -DV_DIM=64 -DUNALIGNED
// module: tiles_mma_unaligned_128 sm_80 -DQK_DIM=128 -DV_DIM=128 -DUNALIGNED
// module: tiles_mma_unaligned_192 sm_80 -DQK_DIM=192 -DV_DIM=128 -DUNALIGNED
// module: tiles_mma_unaligned_256 sm_80 -DQK_DIM=256 -DV_DIM=256 -DUNALIGNED

#include <tokenspeed/dependent_launch.cuh>

#include "../warp.cuh"
#include "order.cuh"

constexpr int WARPS = SLAB_ROWS / MMA_M;
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int STAGES = 2;
// Each warp copies one chunk of a stage.
constexpr int STAGE_KEYS = WARPS * CHUNK_KEYS;
// The keys whose scores a warp holds at once.
constexpr int PASS_KEYS = 32;

// `Inputs` of mma.rs. Packed keys and values are one page.
struct Inputs {
    QueryRows<const u16> q;
    PagedCache<const u8> k;
    PagedCache<const u8> v;
};

template <class T, class Cached>
struct Block {
    using Attention = WarpAttention<T, Cached, QK_DIM, V_DIM>;
    using Rows = typename Attention::Rows;

    const Params& p;
    const Inputs& inputs;
    const Tile& tile;
    u32 shared;

    TS_DEVICE u32 stage_of(int step) const { return shared + step % STAGES * WARPS * Rows::BYTES; }
    TS_DEVICE int first_key_of(int step) const { return tile.first_key + step * STAGE_KEYS; }
    TS_DEVICE int own_key_of(int step) const {
        return first_key_of(step) + warp_index() * CHUNK_KEYS + Rows::own_key();
    }
    TS_DEVICE Index own_page_of(int step) const {
        return p.paging.has_table() ? p.paging.page_of(tile.sequence, own_key_of(step)) : Index{};
    }

    // Returns whether this lane met a page out of range.
    TS_DEVICE bool attend_to_stages(Attention& attention, const KeyRange (&visible)[2]) const {
        const Rows rows(inputs.k, inputs.v, tile.kv_head);
        const int warp_from = __reduce_min_sync(ALL_LANES, min(visible[0].from, visible[1].from));
        const int warp_to = __reduce_max_sync(ALL_LANES, max(visible[0].to, visible[1].to));
        Index page = own_page_of(0);
        bool is_out_of_range = false;

        // Each round loads the stage `next`, and attends to the one before it.
#pragma unroll 1
        for (int next = 0; next <= tile.steps; ++next) {
            wait_for_copies<0>();
            __syncthreads();
            if (next < tile.steps) {
                const u32 key = own_key_of(next);
                const bool is_seen = tile.seen.has(key);
                const bool has_page = page.is_below(p.paging.pages);
                const u32 slot = tile.key_offset + p.paging.slot_of(key);
                is_out_of_range |= is_seen && !has_page;
                rows.copy(stage_of(next) + warp_index() * Rows::BYTES, is_seen && has_page,
                          page.low, slot);
                page = own_page_of(next + 1);
            }
            commit_copies();
            if (next == 0) continue;

#pragma unroll 1
            for (int row = 0; row < STAGE_KEYS; row += PASS_KEYS) {
                const int key = first_key_of(next - 1) + row;
                if (!KeyRange{warp_from, warp_to}.meets(key, PASS_KEYS)) continue;
                attention.template attend<PASS_KEYS>(stage_of(next - 1) + row * Rows::ROW_BYTES,
                                                     p.scoring, visible, key);
            }
        }
        return is_out_of_range;
    }

    TS_DEVICE void store(const Attention& attention, const TileRow& own, int half) const {
        const RowStats stats = attention.softmax.stats(half);
        if (!own.is_real) return;
        const QueryRow row = own.in_tensors(tile);
        const Normalizer normalizer = p.outputs.normalizer(row.head, stats);
        const auto& sums = attention.sums;
        u16* out = p.outputs.out.at(row) + sums.lane_offset();
#pragma unroll
        for (int pair = 0; pair < sums.PAIRS; ++pair) {
            store_pair(out + sums.pair_offset(pair),
                       sums.template rounded_pair_of<T>(half, pair, normalizer));
        }
        if (threadIdx.x % QUERY_LANES == 0) p.outputs.store_lse(row, normalizer.lse);
    }

    TS_DEVICE void run() const {
        const TileRow own[] = {{p, tile, warp_index(), 0}, {p, tile, warp_index(), 1}};
        const auto query_of = [&](const TileRow& row) {
            return row.is_real ? inputs.q.at(row.in_tensors(tile)) : inputs.q.data;
        };
        Attention attention;
        attention.load_queries(query_of(own[0]), query_of(own[1]));

        const KeyRange visible[] = {tile.visible_to(p, own[0].token),
                                    tile.visible_to(p, own[1].token)};
        const bool has_wrong_page = __syncthreads_or(attend_to_stages(attention, visible));
        if (has_wrong_page || tile.is_out_of_range) attention.softmax.poison();
#pragma unroll
        for (int half = 0; half < 2; ++half) store(attention, own[half], half);
    }
};

template <class T, class Cached>
TS_DEVICE void attend(const Params& p, const Inputs& inputs) {
    extern __shared__ __align__(128) u8 shared[];
    follow_previous_kernel();
    TileOrder<STAGE_KEYS> order = {p};
    Tile tile;
#pragma unroll 1
    for (u32 index = blockIdx.x; order.find(index, tile); index += gridDim.x) {
        Block<T, Cached>{p, inputs, tile, shared_address(shared)}.run();
    }
}

#define KERNEL(name, T, Cached)                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS, QK_DIM > 128 ? 1 : 3) \
        mma_tiles_##name(const Params p, const Inputs inputs) {                 \
        attend<T, Cached>(p, inputs);                                           \
    }

#if QK_DIM == V_DIM
FOR_EACH_CACHE_TYPE(KERNEL)
#else
KERNEL(fp16_fp16, Fp16, Fp16)
KERNEL(bf16_bf16, Bf16, Bf16)
#endif
