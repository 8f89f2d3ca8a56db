// Causal prefill for Hopper. One thread feeds the copy engine, and two warpgroups take 64 queries
// each.
//
// The exponentials need half as long as the products, so they are hidden twice: a warpgroup weighs
// one tile's scores while it multiplies the previous tile's values, and the two take turns at the
// tensor cores.
// module: prefill_wgmma sm_90a

#include "../../../cuda/include/sm90.cuh"
#include "prefill.cuh"

constexpr int ROWS = 128, STAGES = 2;
// A tile is stored as panels of 64 elements by ROWS.
constexpr int PANEL_BYTES = ROWS * 128;
// Named barriers, one of each per warpgroup.
constexpr int TURN = 1, CLEARED = 3;

template <class T, int DIM>
struct Block {
    static constexpr int PANELS = DIM / 64, TILE_BYTES = PANELS * PANEL_BYTES;
    // Shared memory holds the queries, the slots, then two barriers per slot and one for the
    // queries. The keys of step s are in slot 2s, and its values in slot 2s + 1, modulo SLOTS.
    static constexpr int SLOTS = 2 * STAGES;

    const Params& p;
    const Tile<ROWS> tile;
    const u32 queries;

    INLINE u32 slot(int load) const { return queries + (1 + load % SLOTS) * TILE_BYTES; }
    INLINE Barrier filled(int load) const {
        return {queries + (1 + SLOTS) * TILE_BYTES + load % SLOTS * 16};
    }
    INLINE Barrier drained(int load) const { return {filled(load).address + 8}; }
    INLINE Barrier queries_filled() const { return {filled(0).address + SLOTS * 16}; }
    INLINE u32 wait_for(int load) const { return filled(load).wait(load / SLOTS % 2), slot(load); }
    INLINE void release(int load) const {
        if (threadIdx.x % 32 == 0) drained(load).arrive();
    }
    // Steps go back from the diagonal, so that only the first needs the causal mask.
    INLINE int steps() const { return (tile.first - tile.first_key(p)) / ROWS + 1; }

    static INLINE void load_tile(u32 to, const TensorMap& map, int head, int token,
                                 Barrier arrived) {
        arrived.arrive_expecting(TILE_BYTES);
        UNROLL for (int panel = 0; panel < PANELS; ++panel)
            load_box(to + panel * PANEL_BYTES, map, {64 * panel, head, token}, arrived);
    }

    INLINE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v) const {
        const auto load = [&](int index, const TensorMap& map) {
            drained(index).wait(index / SLOTS % 2 ^ 1);
            load_tile(slot(index), map, tile.kv_head, tile.start + tile.first - index / 2 * ROWS,
                      filled(index));
        };
        load_tile(queries, q, tile.head, tile.start + tile.first, queries_filled());
#pragma unroll 1
        for (int step = 0; step < steps(); ++step) load(2 * step, k), load(2 * step + 1, v);
    }

    INLINE void start_scores(float (&scores)[ROWS / 2], int group, int step) const {
        const u64 a = describe_tile(queries + group * 64 * 128),
                  b = describe_tile(wait_for(2 * step));
        wgmma_begin();
        UNROLL for (int i = 0; i < DIM / 16; ++i) {
            const int offset = (i / 4 * PANEL_BYTES + i % 4 * 32) / 16;
            wgmma(T{}, scores, a + offset, b + offset, i > 0);
        }
        wgmma_commit();
    }

    INLINE void start_sums(float (&sums)[DIM / 2], const uint4 (&weights)[ROWS / 16],
                           int step) const {
        const u64 values = describe_transposed_tile(wait_for(2 * step + 1), PANEL_BYTES);
        wgmma_begin();
        UNROLL for (int i = 0; i < ROWS / 16; ++i)
            wgmma_transposed(T{}, sums, weights[i], values + i * 16 * 128 / 16);
        wgmma_commit();
    }

    // Values past the sequence's end are another's, and a weight of zero would not stop a NaN
    // there.
    INLINE void clear_foreign_values(int group) const {
        const int own_bytes = (tile.len - tile.first) * 128;
        if (own_bytes >= PANEL_BYTES) return;
        u8* values = (u8*)__cvta_shared_to_generic(wait_for(1));
#pragma unroll 1
        for (int at = own_bytes + threadIdx.x % 128 * 16; at < PANEL_BYTES; at += 128 * 16) {
            UNROLL for (int panel = 0; panel < PANELS; ++panel)(uint4&)
                values[panel * PANEL_BYTES + at] = {};
        }
        fence_for_copy_engine();
        sync_named(CLEARED + group, 128);
    }

    // Through the warp's own queries in shared memory, so that each lane stores 16 bytes.
    INLINE void store(const float (&sums)[DIM / 2], const Softmax& softmax, int warp) const {
        const int lane = threadIdx.x % 32, first = tile.first + 16 * warp;
        const float shares[] = {__frcp_rn(softmax.whole_total(0)),
                                __frcp_rn(softmax.whole_total(1))};
        const auto place = [&](int row, int chunk) {
            return queries + chunk / 8 * PANEL_BYTES + (16 * warp + row) * 128 +
                   (chunk % 8 ^ row % 8) * 16;
        };
        UNROLL for (int i = 0; i < DIM / 16; ++i) {
            u32 pairs[4];
            UNROLL for (int j = 0; j < 4; ++j) pairs[j] = T::narrow_pair(
                sums[8 * i + 2 * j] * shares[j % 2], sums[8 * i + 2 * j + 1] * shares[j % 2]);
            store_matrices(place(lane % 16, 2 * i + lane / 16), pairs);
        }
        __syncwarp();
#pragma unroll 2
        for (int row = lane / (DIM / 8); row < min(16, tile.len - first); row += 32 / (DIM / 8)) {
            uint4* out =
                (uint4*)(p.out + (size_t(tile.start + first + row) * p.heads.q + tile.head) * DIM);
            out[lane % (DIM / 8)] =
                *(const uint4*)__cvta_shared_to_generic(place(row, lane % (DIM / 8)));
        }
    }

    INLINE void consume(int warp) const {
        const int group = warp / 4, query = tile.first + 16 * warp, count = steps();
        float scores[ROWS / 2], sums[DIM / 2] = {};
        uint4 weights[ROWS / 16];
        Softmax softmax;
        const auto weigh = [&](int step, bool is_masked) {
            pin(scores);
            release(2 * step);
            if (const Visible visible(query, tile.first - step * ROWS, p.heads.window); is_masked)
                mask(scores, visible.from, visible.to);
            softmax.weigh(scores, p.heads.scale_log2);
        };
        const auto round = [&] {
            UNROLL for (int i = 0; i < ROWS / 16; ++i) weights[i] =
                round_weights<T>(scores + 8 * i);
            pin(weights), pin(sums);
        };

        if (group == 1) arrive_named(TURN, 256);
        queries_filled().wait(0);
        start_scores(scores, group, 0);
        wgmma_wait<0>();
        weigh(0, true);
        round();
        clear_foreign_values(group);
#pragma unroll 1
        for (int step = 1; step < count; ++step) {
            sync_named(TURN + group, 256);
            start_scores(scores, group, step);
            start_sums(sums, weights, step - 1);
            arrive_named(TURN + (group ^ 1), 256);
            wgmma_wait<1>();
            weigh(step, (step + 1) * ROWS > p.heads.window);
            pin(scores);
            wgmma_wait<0>();
            pin(sums);
            release(2 * step - 1);
            softmax.rescale(sums);
            round();
        }
        start_sums(sums, weights, count - 1);
        // Takes the last turn that was offered.
        if (group == 0) sync_named(TURN, 256);
        wgmma_wait<0>();
        pin(sums);
        store(sums, softmax, warp);
    }

    INLINE void run(const TensorMap& q, const TensorMap& k, const TensorMap& v) const {
        if (tile.is_empty()) return;
        if (threadIdx.x < SLOTS) filled(threadIdx.x).init(1), drained(threadIdx.x).init(8);
        if (threadIdx.x == 0) queries_filled().init(1);
        fence_barrier_init();
        __syncthreads();
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        if (warp < 4) {
            release_registers<24>();
            if (warp == 0 && elect_one()) produce(q, k, v);
        } else {
            claim_registers<240>();
            consume(warp - 4);
        }
    }
};

#define KERNEL(name, T, DIM)                                                                    \
    extern "C" __global__ void __launch_bounds__(384, 1) wgmma_prefill_##name##_##DIM(          \
        const __grid_constant__ Params p, const __grid_constant__ TensorMap q,                  \
        const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v) {             \
        extern __shared__ u8 shared[];                                                          \
        if (threadIdx.x == 0) prefetch(q), prefetch(k), prefetch(v);                            \
        follow_previous_kernel();                                                               \
        Block<T, DIM>{p, Tile<ROWS>(p), (shared_address(shared) + 1023) & ~1023u}.run(q, k, v); \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
