// attention.decode, where the time is that of reading the cache once.
//
// The queries of a kv head are the rows of an MMA. Each warp streams its own steps of keys through
// its own ring, so no barrier holds up the loads. A cluster of blocks has one share of the batch's
// keys (shares.cuh), and its warps take the steps in turn.
// module: decode_64 sm_80 sm_90 -DHEAD_DIM=64
// module: decode_128 sm_80 sm_90 -DHEAD_DIM=128
// module: decode_256 sm_80 sm_90 -DHEAD_DIM=256
// module: decode_unaligned_64 sm_80 -DHEAD_DIM=64 -DUNALIGNED
// module: decode_unaligned_128 sm_80 -DHEAD_DIM=128 -DUNALIGNED
// module: decode_unaligned_256 sm_80 -DHEAD_DIM=256 -DUNALIGNED

#include <tokenspeed/dependent_launch.cuh>

#include "../warp.cuh"
#include "merge.cuh"

template <class T, class Cached>
struct Block {
    using Attention = WarpAttention<T, Cached, DIM, DIM>;
    using Rows = typename Attention::Rows;
    // Small rows come in twice as many, or a step's fixed costs would set the pace.
    static constexpr int STEP_KEYS =
        Rows::ROW_BYTES <= SMALL_ROW_BYTES ? 2 * CHUNK_KEYS : CHUNK_KEYS;
    static constexpr int STAGE_BYTES = STEP_KEYS * Rows::ROW_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;

    const Params& p;
    const Unit unit;
    u8* shared;

    // The first pages and the queries can be looked up only once the lengths have arrived. This
    // fetches those that the block would need if all lengths were the stated one.
    TS_DEVICE void prefetch_guess() const {
        constexpr u32 LINE_ELEMENTS = 128 / sizeof(u16);
        const Batch& batch = p.batch;
        const u32 len = p.stated_len;
        const u32 visible = min(len, batch.window);
        const bool is_split = visible / STEP_KEYS * batch.sequences >= batch.least_steps_to_split;
        const float place = __fdividef(float(blockIdx.y) * batch.sequences + 0.01f,
                                       is_split ? batch.shares : batch.sequences);
        const u32 sequence = min(u32(place), batch.sequences - 1);
        const u32 first_key = len - visible + u32((place - sequence) * visible);
        // The threads' keys cover at least the cluster's first two rounds of steps.
        const u32 own_key = 2 * threadIdx.x * p.cluster_blocks;
        const u32 key = max(first_key, STEP_KEYS) - STEP_KEYS + own_key;
        prefetch_line_to_l2(p.paging.entry_of(sequence, key).words);

        const u32 element = threadIdx.x * LINE_ELEMENTS;
        if (element >= unit.rows * DIM) return;
        prefetch_line_to_l2(p.q.at(unit.query_row(p, sequence, element / DIM)) + element % DIM);
    }

    // Into a stage of the warp's ring. Loads straight into the fragments would each touch many
    // lines, and hold up the keys' copies.
    TS_DEVICE void copy_queries(u32 stage, u32 sequence) const {
        constexpr int ROW_BYTES = DIM * sizeof(u16);
        constexpr int ROW_VECTORS = ROW_BYTES / VECTOR_BYTES;
        static_assert(UNIT_ROWS * ROW_BYTES <= STAGE_BYTES, "they fit a stage");
        const int vector = lane_index() % ROW_VECTORS;
        const u16* own_row = p.q.at(unit.query_row(p, sequence, lane_index()));
#pragma unroll IS_ALIGNED ? UNIT_ROWS : 1
        for (int first_row = 0; first_row < UNIT_ROWS; first_row += WARP_SIZE / ROW_VECTORS) {
            // A branch at every row would cost more than the copies that it skips.
            const bool may_stop = first_row % 4 == 0;
            if (may_stop && first_row >= unit.rows) break;
            const int row = first_row + lane_index() / ROW_VECTORS;
            copy_vector(stage + swizzled<ROW_BYTES>(row, vector),
                        of_lane(own_row, row) + vector * (VECTOR_BYTES / sizeof(u16)), true);
        }
        commit_copies();
    }

    // Each lane gives the place of the step's key `lane % STEP_KEYS`.
    static TS_DEVICE void copy_step(const Rows& rows, u32 stage, bool is_present, u32 page,
                                    u32 slot) {
        if constexpr (STEP_KEYS == CHUNK_KEYS) {
            rows.copy(stage, is_present, page, slot);
        } else {
            const u32 present_keys = __ballot_sync(ALL_LANES, is_present);
#pragma unroll
            for (int first = 0; first < STEP_KEYS; first += CHUNK_KEYS) {
                const int key = first + Rows::own_key();
                rows.copy(stage + first * Rows::ROW_BYTES, present_keys >> key & 1,
                          __shfl_sync(ALL_LANES, page, key), __shfl_sync(ALL_LANES, slot, key));
            }
        }
    }

    // Attends to this warp's steps. Returns whether this lane met a length or a page out of range.
    TS_DEVICE bool attend_to_steps(Attention& attention, const Segment& segment) const {
        // Of the cluster.
        const u32 warps = p.cluster_warps.value;
        const u32 warp = warp_index() * p.cluster_blocks + unit.rank;
        const u32 ring = shared_address(shared) + warp_index() * RING_BYTES;
        const auto stage_of = [&](int step) { return ring + step % STAGES * STAGE_BYTES; };
        const auto first_key_of = [&](int step) {
            return segment.first_key + (step * warps + warp) * STEP_KEYS;
        };
        const auto own_key_of = [&](int step) {
            return first_key_of(step) + lane_index() % STEP_KEYS;
        };

        // Pages are looked up two steps ahead of their copies.
        Index page = p.paging.page_of(segment.sequence, own_key_of(0));
        Index next_page = p.paging.page_of(segment.sequence, own_key_of(1));
        copy_queries(stage_of(STAGES - 1), segment.sequence);

        const Rows rows(p.k_cache, p.v_cache, unit.kv_head);
        const int steps = p.cluster_warps.divide(segment.steps + (warps - 1 - warp)).quotient;
        bool is_out_of_range = segment.is_out_of_range;
        const auto copy = [&](int step) {
            if (step < steps) {
                const u32 key = own_key_of(step);
                const bool is_seen = segment.seen.has(key);
                const bool has_page = page.is_below(p.paging.pages);
                const u32 own_page = page.low;
                is_out_of_range |= is_seen && !has_page;
                // After the copies, this lookup would wait behind them.
                page = next_page;
                next_page = p.paging.page_of(segment.sequence, own_key_of(step + 2));
                copy_step(rows, stage_of(step), is_seen && has_page, own_page,
                          p.paging.slot_of(key));
            }
            commit_copies();
        };
#pragma unroll 1
        for (int step = 0; step < STAGES - 1; ++step) copy(step);

        KeyRange visible[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 query = unit.query_row(p, segment.sequence, own_query(half)).token;
            visible[half] = p.mask.visible(segment.seen.to, p.queries - 1 - query);
        }
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        attention.load_shared_queries(stage_of(STAGES - 1), unit.rows);
        __syncwarp();

#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            copy(step + STAGES - 1);
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            attention.template attend<STEP_KEYS>(stage_of(step), p.scoring, visible,
                                                 first_key_of(step));
            __syncwarp();
        }
        return is_out_of_range;
    }

    // Leaves the warp's partials in its own ring.
    TS_DEVICE void publish_partials(const Attention& attention) const {
        float* partials = reinterpret_cast<float*>(shared + warp_index() * RING_BYTES);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const RowStats stats = attention.softmax.stats(half);
            if (own_query(half) >= unit.rows) continue;
            float* partial = partials + own_query(half) * PARTIAL_FLOATS;
            attention.sums.store_unrounded(half, partial);
            if (threadIdx.x % QUERY_LANES == 0) store_stats(partial + DIM, stats);
        }
    }

    TS_DEVICE void run() const {
        prefetch_guess();
        Inbox inbox = {p, shared_address(shared) + blockDim.x / WARP_SIZE * RING_BYTES};
        inbox.init();
        follow_previous_kernel();
        StepShare<STEP_KEYS> share(p.batch, blockIdx.y);
#pragma unroll 1
        while (share.has_next()) {
            const Segment segment = share.next();
            inbox.open();
            Attention attention;
            const bool is_out_of_range = attend_to_steps(attention, segment);
            if (__any_sync(ALL_LANES, is_out_of_range)) attention.softmax.poison();
            publish_partials(attention);
            Merger<T, STEP_KEYS, RING_BYTES>{p, unit, share, segment, shared}.run(inbox);
            if (blockIdx.x == 0 && warp_index() == 0) share.report_splits(segment, p.partials);
        }
    }
};

// Only the smallest rows leave shared memory for a second block of the most threads.
template <class Cached>
constexpr int MIN_BLOCKS = DIM * sizeof(typename Cached::Bits) == 64 ? 2 : 1;

#define KERNEL(name, T, Cached)                                                     \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, (MIN_BLOCKS<Cached>)) \
        decode_##name(const Params p) {                                             \
        extern __shared__ __align__(128) u8 shared[];                               \
        p.batch.prefetch_lengths();                                                 \
        Block<T, Cached>{p, Unit(p), shared}.run();                                 \
    }

FOR_EACH_CACHE_TYPE(KERNEL)
