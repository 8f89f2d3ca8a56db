// Causal prefill for Hopper. One producer thread issues the TMA loads, and two consumer warpgroups
// take 64 queries each.
//
// The exponentials need half as long as the products, so they are hidden twice: a warpgroup does
// one tile's softmax while it multiplies the previous tile's values, and the two take turns at the
// tensor cores (ping-pong).
// module: prefill_wgmma sm_90a

#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/sync.cuh>
#include <tokenspeed/tma.cuh>
#include <tokenspeed/wgmma.cuh>

#include "prefill.cuh"

// The queries of a block, and the keys of a step.
constexpr int TILE = 128;
// The steps whose keys and values are in shared memory at once.
constexpr int STAGES = 2;
// A tile is stored as panels of TILE rows of 64 elements.
constexpr int PANEL_COLUMNS = SWIZZLE_BYTES / sizeof(u16);
constexpr int PANEL_BYTES = TILE * SWIZZLE_BYTES;

// The first warpgroup produces.
constexpr int PRODUCER_WARP = 0;
constexpr int FIRST_CONSUMER_WARP = WARPGROUP_WARPS;
constexpr int CONSUMER_WARPS = TILE / MMA_M;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int THREADS = WARPGROUP_SIZE + CONSUMER_THREADS;
constexpr int PRODUCER_REGISTERS = 24;
constexpr int CONSUMER_REGISTERS = 240;

static_assert(CONSUMER_THREADS == 2 * WARPGROUP_SIZE, "two warpgroups take turns");
static_assert(PRODUCER_REGISTERS * WARPGROUP_SIZE + CONSUMER_REGISTERS * CONSUMER_THREADS <=
                  64 * 1024,
              "the registers of one SM");

// The ids of named barriers. The second consumer warpgroup has the next of each.
constexpr int TURN_BARRIER = 1;
constexpr int CLEARED_BARRIER = 3;

template <class T, int DIM>
struct Block {
    static constexpr int PANELS = DIM / PANEL_COLUMNS;
    static constexpr int TILE_BYTES = PANELS * PANEL_BYTES;
    // Tiles of keys and of values alternate in one ring of slots.
    static constexpr int SLOTS = 2 * STAGES;
    static_assert(DIM % PANEL_COLUMNS == 0, "a head is whole panels");

    const Params& p;
    const QueryTile<TILE> tile;
    // Shared memory holds the queries, the slots, two barriers per slot, and one for the queries.
    const u32 queries;

    // Loads are numbered in the order in which they are issued.
    static TS_DEVICE int keys_load(int step) { return 2 * step; }
    static TS_DEVICE int values_load(int step) { return 2 * step + 1; }
    static TS_DEVICE u32 parity_of(int load) { return load / SLOTS % 2; }

    TS_DEVICE u32 slot_of(int load) const { return queries + (1 + load % SLOTS) * TILE_BYTES; }
    TS_DEVICE Barrier full_barrier(int load) const {
        return {queries + (1 + SLOTS) * TILE_BYTES + load % SLOTS * 2 * Barrier::BYTES};
    }
    TS_DEVICE Barrier empty_barrier(int load) const {
        return {full_barrier(load).address + Barrier::BYTES};
    }
    TS_DEVICE Barrier queries_barrier() const {
        return {full_barrier(0).address + SLOTS * 2 * Barrier::BYTES};
    }

    // Waits for a load, and returns its slot.
    TS_DEVICE u32 acquire(int load) const {
        full_barrier(load).wait(parity_of(load));
        return slot_of(load);
    }
    TS_DEVICE void release(int load) const {
        if (lane_index() == 0) empty_barrier(load).arrive();
    }

    // Steps go back from the diagonal, so that only the first needs the causal mask.
    TS_DEVICE int steps() const { return (tile.first_query - tile.first_key(p)) / TILE + 1; }

    static TS_DEVICE void load_tile(u32 to, const TensorMap& map, int head, int token,
                                    Barrier full) {
        full.arrive_and_expect(TILE_BYTES);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            tma_load(to + panel * PANEL_BYTES, map, {PANEL_COLUMNS * panel, head, token}, full);
        }
    }

    TS_DEVICE void produce(const TensorMap& q_map, const TensorMap& k_map,
                           const TensorMap& v_map) const {
        const int diagonal = tile.sequence_start + tile.first_query;
        const auto issue = [&](int load, const TensorMap& map) {
            empty_barrier(load).wait(parity_of(load) ^ 1);
            load_tile(slot_of(load), map, tile.kv_head, diagonal - load / 2 * TILE,
                      full_barrier(load));
        };
        load_tile(queries, q_map, tile.head, diagonal, queries_barrier());
#pragma unroll 1
        for (int step = 0; step < steps(); ++step) {
            issue(keys_load(step), k_map);
            issue(values_load(step), v_map);
        }
    }

    // scores = Q · Kᵀ, as one group of wgmmas.
    TS_DEVICE void issue_scores(float (&scores)[TILE / 2], int warpgroup, int step) const {
        constexpr int MMAS_PER_PANEL = PANEL_COLUMNS / MMA_K;
        const u64 q = k_major_descriptor(queries + warpgroup * WGMMA_M * SWIZZLE_BYTES);
        const u64 k = k_major_descriptor(acquire(keys_load(step)));
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < DIM / MMA_K; ++i) {
            const int offset = descriptor_offset(i / MMAS_PER_PANEL * PANEL_BYTES +
                                                 i % MMAS_PER_PANEL * MMA_K_BYTES);
            wgmma(T{}, scores, q + offset, k + offset, i > 0);
        }
        wgmma_commit();
    }

    // acc += weights · V, as one group of wgmmas.
    TS_DEVICE void issue_values(float (&acc)[DIM / 2], const uint4 (&weights)[TILE / MMA_K],
                                int step) const {
        const u64 v = mn_major_descriptor(acquire(values_load(step)), PANEL_BYTES);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < TILE / MMA_K; ++i) {
            wgmma_mn_major_b(T{}, acc, weights[i],
                             v + descriptor_offset(i * MMA_K * SWIZZLE_BYTES));
        }
        wgmma_commit();
    }

    // Values past the sequence's end are another's, and a weight of zero would not stop a NaN
    // there.
    TS_DEVICE void clear_foreign_values(int warpgroup) const {
        const int own_bytes = (tile.sequence_len - tile.first_query) * SWIZZLE_BYTES;
        if (own_bytes >= PANEL_BYTES) return;
        u8* values = shared_pointer<u8>(acquire(values_load(0)));
        const u32 thread_offset = threadIdx.x % WARPGROUP_SIZE * VECTOR_BYTES;
#pragma unroll 1
        for (int at = own_bytes + thread_offset; at < PANEL_BYTES;
             at += WARPGROUP_SIZE * VECTOR_BYTES) {
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel)
                reinterpret_cast<uint4&>(values[panel * PANEL_BYTES + at]) = {};
        }
        fence_async_proxy();
        named_barrier_sync(CLEARED_BARRIER + warpgroup, WARPGROUP_SIZE);
    }

    // The output passes through the warp's own queries in shared memory, so that each lane stores
    // 16 bytes.
    TS_DEVICE void store(const float (&acc)[DIM / 2], const Softmax& softmax, int warp) const {
        constexpr int ROW_VECTORS = DIM * sizeof(u16) / VECTOR_BYTES;
        constexpr int PANEL_VECTORS = SWIZZLE_BYTES / VECTOR_BYTES;
        const int lane = lane_index();
        const int first_query = tile.first_query + MMA_M * warp;
        const float factors[] = {__frcp_rn(softmax.row_sum(0)), __frcp_rn(softmax.row_sum(1))};
        const auto staged = [&](int row, int vector) {
            const u32 panel = queries + vector / PANEL_VECTORS * PANEL_BYTES;
            return panel + (MMA_M * warp + row) * SWIZZLE_BYTES +
                   ((vector % PANEL_VECTORS) ^ (row % SWIZZLE_ROWS)) * VECTOR_BYTES;
        };

#pragma unroll
        for (int i = 0; i < DIM / (2 * MMA_N); ++i) {
            u32 pairs[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float* pair = acc + 8 * i + 2 * j;
                pairs[j] = T::narrow_pair(pair[0] * factors[j % 2], pair[1] * factors[j % 2]);
            }
            store_matrices(staged(lane % 16, 2 * i + lane / 16), pairs);
        }
        __syncwarp();

        const int vector = lane % ROW_VECTORS;
#pragma unroll 2
        for (int row = lane / ROW_VECTORS; row < min(MMA_M, tile.sequence_len - first_query);
             row += WARP_SIZE / ROW_VECTORS) {
            const u32 token = tile.sequence_start + first_query + row;
            uint4* out = reinterpret_cast<uint4*>(p.out.head(token, tile.head));
            out[vector] = *shared_pointer<const uint4>(staged(row, vector));
        }
    }

    // `warp` counts from the first consumer.
    TS_DEVICE void consume(int warp) const {
        const int warpgroup = warp / WARPGROUP_WARPS;
        const int first_query = tile.first_query + MMA_M * warp;
        const int step_count = steps();
        float scores[TILE / 2];
        float acc[DIM / 2] = {};
        uint4 weights[TILE / MMA_K];
        Softmax softmax;

        const auto update_softmax = [&](int step, bool needs_mask) {
            fence_registers(scores);
            release(keys_load(step));
            const VisibleKeys visible(first_query, tile.first_query - step * TILE, p.heads.window);
            if (needs_mask) mask_scores(scores, visible.from, visible.to);
            softmax.update(scores, p.heads.scale_log2);
        };
        const auto prepare_weights = [&] {
#pragma unroll
            for (int i = 0; i < TILE / MMA_K; ++i) weights[i] = round_weights<T>(scores + 8 * i);
            fence_registers(weights);
            fence_registers(acc);
        };

        // The first warpgroup has the first turn.
        if (warpgroup == 1) named_barrier_arrive(TURN_BARRIER, CONSUMER_THREADS);
        queries_barrier().wait(0);
        issue_scores(scores, warpgroup, 0);
        wgmma_wait<0>();
        update_softmax(0, true);
        prepare_weights();
        clear_foreign_values(warpgroup);

#pragma unroll 1
        for (int step = 1; step < step_count; ++step) {
            named_barrier_sync(TURN_BARRIER + warpgroup, CONSUMER_THREADS);
            issue_scores(scores, warpgroup, step);
            issue_values(acc, weights, step - 1);
            named_barrier_arrive(TURN_BARRIER + (warpgroup ^ 1), CONSUMER_THREADS);

            wgmma_wait<1>();
            const bool reaches_window_edge = (step + 1) * TILE > p.heads.window;
            update_softmax(step, reaches_window_edge);
            fence_registers(scores);

            wgmma_wait<0>();
            fence_registers(acc);
            release(values_load(step - 1));
            softmax.rescale(acc);
            prepare_weights();
        }

        issue_values(acc, weights, step_count - 1);
        // Takes the last turn that was offered, so that no arrival is left over.
        if (warpgroup == 0) named_barrier_sync(TURN_BARRIER, CONSUMER_THREADS);
        wgmma_wait<0>();
        fence_registers(acc);
        store(acc, softmax, warp);
    }

    TS_DEVICE void run(const TensorMap& q_map, const TensorMap& k_map,
                       const TensorMap& v_map) const {
        if (tile.is_empty()) return;
        if (threadIdx.x < SLOTS) {
            full_barrier(threadIdx.x).init(1);
            empty_barrier(threadIdx.x).init(CONSUMER_WARPS);
        }
        if (threadIdx.x == 0) queries_barrier().init(1);
        fence_barrier_init();
        __syncthreads();

        const int warp = uniform_warp_index();
        if (warp < FIRST_CONSUMER_WARP) {
            release_registers<PRODUCER_REGISTERS>();
            if (warp == PRODUCER_WARP && elect_one()) produce(q_map, k_map, v_map);
        } else {
            claim_registers<CONSUMER_REGISTERS>();
            consume(warp - FIRST_CONSUMER_WARP);
        }
    }
};

template <class T, int DIM>
TS_DEVICE void prefill(const Params& p, const TensorMap& q_map, const TensorMap& k_map,
                       const TensorMap& v_map) {
    extern __shared__ u8 shared[];
    // The tensor maps do not depend on the previous kernel.
    if (threadIdx.x == 0) {
        prefetch_tensor_map(q_map);
        prefetch_tensor_map(k_map);
        prefetch_tensor_map(v_map);
    }
    follow_previous_kernel();
    const Block<T, DIM> block{p, QueryTile<TILE>(p), align_for_swizzle(shared)};
    block.run(q_map, k_map, v_map);
}

#define KERNEL(name, T, DIM)                                                                \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) wgmma_prefill_##name##_##DIM(  \
        const __grid_constant__ Params p, const __grid_constant__ TensorMap q_map,          \
        const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) { \
        prefill<T, DIM>(p, q_map, k_map, v_map);                                            \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
