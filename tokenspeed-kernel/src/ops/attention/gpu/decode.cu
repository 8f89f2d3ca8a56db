// attention.decode, where the time is that of reading the cache once.
//
// The query heads of a kv head are the rows of an MMA. Each warp streams its own chunks of 16 keys
// through its own ring, so no barrier holds up the loads. A block has one share of the batch's keys
// (shares.cuh), and its warps take the chunks in turn. Where a sequence is split among shares, the
// last block to finish merges them.
//
// The first module is for caches whose slots are all evenly spaced, by the same 32-bit stride in
// both. The second takes any aligned strides, and the third any at all.
// module: decode sm_80 sm_90 -DEVEN_SLOTS
// module: decode_strided sm_80 sm_90
// module: decode_unaligned sm_80 sm_90 -DUNALIGNED

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/sync.cuh>
#include <tokenspeed/tensors.cuh>

#include "shares.cuh"
#include "warp.cuh"

constexpr int STAGES = 3;
constexpr int MAX_THREADS = 256;
// A unit is up to this many query heads of one kv head.
constexpr int UNIT_QUERIES = MMA_M;

// `Params` of decode.rs.
struct Params {
    HeadTensor<const u16> q;
    PagedCache<const u16> k_cache;
    PagedCache<const u16> v_cache;
    HeadTensor<u16> out;
    Indices page_table;
    u64 table_pitch;
    Batch batch;
    float* partials;  // for each block, two segments' queries
    u32* counters;    // for each block
    HeadParams heads;
    u32 pages;
    u32 page_size;
    u64 stated_len;  // only a guess
};

// Where a token lies in the caches. The offset of one that is not present is 0.
#ifdef EVEN_SLOTS
// One shuffle and one multiplication serve both caches.
struct CachePlace {
    int slot;  // counted over all pages; -1 if not present

    TS_DEVICE CachePlace(const Params& p, bool is_present, u32 page, u32 slot_in_page)
        : slot(is_present ? int(page * p.page_size + slot_in_page) : -1) {}

    TS_DEVICE CachePlace of_lane(int lane) const {
        CachePlace theirs = *this;
        theirs.slot = __shfl_sync(ALL_LANES, slot, lane);
        return theirs;
    }
    TS_DEVICE bool is_present() const { return slot >= 0; }
    TS_DEVICE u64 key_offset(const Params& p) const {
        return u64(u32(max(slot, 0))) * u32(p.k_cache.slot_stride);
    }
    TS_DEVICE u64 value_offset(const Params& p) const { return key_offset(p); }
};
#else
struct CachePlace {
    int page;  // -1 if not present
    u32 slot_in_page;

    TS_DEVICE CachePlace(const Params&, bool is_present, u32 page, u32 slot_in_page)
        : page(is_present ? int(page) : -1), slot_in_page(is_present ? slot_in_page : 0) {}

    TS_DEVICE CachePlace of_lane(int lane) const {
        CachePlace theirs = *this;
        theirs.page = __shfl_sync(ALL_LANES, page, lane);
        theirs.slot_in_page = __shfl_sync(ALL_LANES, slot_in_page, lane);
        return theirs;
    }
    TS_DEVICE bool is_present() const { return page >= 0; }
    TS_DEVICE u64 offset_in(const PagedCache<const u16>& cache) const {
        return u32(max(page, 0)) * cache.page_stride + slot_in_page * cache.slot_stride;
    }
    TS_DEVICE u64 key_offset(const Params& p) const { return offset_in(p.k_cache); }
    TS_DEVICE u64 value_offset(const Params& p) const { return offset_in(p.v_cache); }
};
#endif

// Four elements of one query's attention over some of the keys.
template <int DIM>
struct Partial {
    // In memory a query has its DIM accumulators, then {row_max, row_sum}, then padding to 16
    // bytes.
    static constexpr int FLOATS = DIM + 4;

    float4 acc = {};
    float row_max = NO_SCORE;
    float row_sum = 0;

    // `stats` is the other's {row_max, row_sum}.
    TS_DEVICE void merge(float4 other, float2 stats) {
        const float new_max = fmaxf(row_max, stats.x);
        const float own_weight = fast_exp2(row_max - new_max);
        const float other_weight = fast_exp2(stats.x - new_max);
        const auto mix = [&](float own, float theirs) {
            return own * own_weight + theirs * other_weight;
        };
        acc = {mix(acc.x, other.x), mix(acc.y, other.y), mix(acc.z, other.z), mix(acc.w, other.w)};
        row_max = new_max;
        row_sum = mix(row_sum, stats.y);
    }

    // A query that saw no key gives zeros.
    template <class T>
    TS_DEVICE void store_normalized(u16* out) const {
        const float factor = row_sum == 0 ? 0 : __frcp_rn(row_sum);
        store_two_pairs(out, {T::narrow_pair(acc.x * factor, acc.y * factor),
                              T::narrow_pair(acc.z * factor, acc.w * factor)});
    }
};

// The heads of one block. Neighbouring blocks read neighbouring heads of the same tokens.
struct Unit {
    u32 index;
    int kv_head;
    int first_head;  // of the queries
    int queries;

    TS_DEVICE Unit(const Params& p) : index(blockIdx.x) {
        const int group = p.heads.q / p.heads.kv;
        const u32 units_per_kv_head = ceil_div(group, UNIT_QUERIES);
        kv_head = index / units_per_kv_head;
        const int first_in_group = index % units_per_kv_head * UNIT_QUERIES;
        first_head = kv_head * group + first_in_group;
        queries = min(UNIT_QUERIES, group - first_in_group);
    }
};

TS_DEVICE void prefetch_line(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T, int DIM>
struct Block {
    using Attention = WarpAttention<T, DIM>;
    // A stage is a chunk's keys and then its values.
    static constexpr int KEYS_BYTES = CHUNK_KEYS * Attention::ROW_BYTES;
    static constexpr int STAGE_BYTES = 2 * KEYS_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static constexpr int PARTIAL_FLOATS = Partial<DIM>::FLOATS;
    static_assert(UNIT_QUERIES * PARTIAL_FLOATS * sizeof(float) <= RING_BYTES,
                  "a warp's ring has room for its partials");

    const Params& p;
    const Unit unit;
    u8* shared;

    // Where element `at` of the unit's queries goes.
    TS_DEVICE u16* out_at(u32 sequence, int at) const {
        return p.out.head(sequence, unit.first_head + at / DIM) + at % DIM;
    }

    // Lane i gives the place in the caches of the chunk's key i % 16. A key that is not present
    // gets zeros.
    TS_DEVICE void copy_chunk(u32 stage, bool is_present, u32 page, u32 slot_in_page) const {
        const int lane = lane_index();
        const int vector = lane % Attention::ROW_VECTORS;
        const u16* keys = p.k_cache.head(0, 0, unit.kv_head) + vector * VECTOR_ELEMENTS;
        const u16* values = p.v_cache.head(0, 0, unit.kv_head) + vector * VECTOR_ELEMENTS;
        const CachePlace own(p, is_present, page, slot_in_page);
#pragma unroll
        for (int i = 0; i < CHUNK_KEYS * Attention::ROW_VECTORS / WARP_SIZE; ++i) {
            const int row = (WARP_SIZE * i + lane) / Attention::ROW_VECTORS;
            const CachePlace place = own.of_lane(row);
            const u32 to = stage + swizzled<Attention::ROW_BYTES>(row, vector);
            copy_vector(to, keys + place.key_offset(p), place.is_present());
            copy_vector(to + KEYS_BYTES, values + place.value_offset(p), place.is_present());
        }
    }

    // The first pages and the queries can be looked up only once the lengths have arrived. This
    // fetches those that the block would need if all lengths were the stated one.
    TS_DEVICE void prefetch_guess() const {
        constexpr u32 LINE_ELEMENTS = 128 / sizeof(u16);
        // The threads' keys lie so far apart, and start a little early.
        constexpr u32 KEY_STEP = 2;
        const Batch& batch = p.batch;
        const float place = __fdividef(float(blockIdx.y) * batch.sequences + 0.01f, batch.shares);
        const u32 sequence = min(u32(place), batch.sequences - 1);
        const u32 len = p.stated_len;
        const u32 visible = min(len, batch.window);
        const u32 first_key = len - visible + u32((place - sequence) * visible);
        const u32 key = max(first_key, CHUNK_KEYS) - CHUNK_KEYS + KEY_STEP * threadIdx.x;
        const u32 entry = min(key, batch.max_len - 1) / p.page_size;
        prefetch_line(p.page_table.skip(sequence * p.table_pitch + entry).words);

        const u32 element = threadIdx.x * LINE_ELEMENTS;
        if (element >= unit.queries * DIM) return;
        prefetch_line(p.q.head(sequence, unit.first_head + element / DIM) + element % DIM);
    }

    // Attends to this warp's chunks. Returns whether this lane met a length or a page out of range.
    TS_DEVICE bool attend_to_chunks(Attention& attention, const Segment& segment) const {
        const int lane = lane_index();
        const int warp = warp_index();
        // In keys, from one of this warp's chunks to its next.
        const u32 chunk_step = blockDim.x / WARP_SIZE * CHUNK_KEYS;
        const u32 ring = shared_address(shared) + warp * RING_BYTES;
        const Indices table = p.page_table.skip(segment.sequence * p.table_pitch);
        const auto page_of = [&](u32 first_key) {
            const u32 key = min(first_key + lane % CHUNK_KEYS, p.batch.max_len - 1);
            return table.load(key / p.page_size);
        };

        const u32 start = segment.first_key + warp * CHUNK_KEYS;
        const u32 end = segment.end_key;
        // Pages are looked up two chunks ahead of their copies.
        Index page = page_of(start);
        Index next_page = page_of(start + chunk_step);
        attention.load_queries(p.q.head(segment.sequence, unit.first_head), p.q.head_stride,
                               unit.queries);
        bool is_out_of_range = segment.is_out_of_range;

        const int chunks = start < end ? (end - start + chunk_step - 1) / chunk_step : 0;
        // The rounds before chunk 0 only fill the pipeline.
        int chunk = 1 - STAGES;
#pragma unroll 1
        do {
            if (const int ahead = chunk + STAGES - 1; ahead < chunks) {
                const u32 first_key = start + ahead * chunk_step;
                const u32 key = first_key + lane % CHUNK_KEYS;
                const bool has_page = page.is_below(p.pages);
                is_out_of_range |= key < end && !has_page;
                copy_chunk(ring + ahead % STAGES * STAGE_BYTES, key < end && has_page, page.low,
                           key % p.page_size);
                page = next_page;
                next_page = page_of(first_key + 2 * chunk_step);
            }
            commit_copies();
            if (chunk < 0) continue;

            wait_for_copies<STAGES - 1>();
            __syncwarp();
            const u32 stage = ring + chunk % STAGES * STAGE_BYTES;
            const int keys_left = end - start - chunk * chunk_step;
            attention.template attend<CHUNK_KEYS>(stage, stage + KEYS_BYTES, {0, 0},
                                                  {keys_left, keys_left}, p.heads.scale_log2);
            __syncwarp();
        } while (++chunk < chunks);
        return is_out_of_range;
    }

    // Leaves the warp's partials in its own ring. An index out of range makes the output NaN.
    TS_DEVICE void publish_partials(const Attention& attention, bool is_out_of_range) const {
        const int lane = lane_index();
        const int warp = warp_index();
        float* partials = reinterpret_cast<float*>(shared + warp * RING_BYTES);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int query = lane / QUERY_LANES + 8 * half;
            float* partial = partials + query * PARTIAL_FLOATS;
            const float row_sum = attention.softmax.row_sum(half);
            if (query >= unit.queries) continue;
#pragma unroll
            for (int i = 0; i < DIM / MMA_N; ++i) {
                const float* pair = attention.acc + 4 * i + 2 * half;
                reinterpret_cast<float2&>(partial[MMA_N * i + lane % QUERY_LANES * 2]) = {pair[0],
                                                                                          pair[1]};
            }
            if (lane % QUERY_LANES == 0) {
                reinterpret_cast<float2&>(partial[DIM]) = {attention.softmax.row_max[half],
                                                           is_out_of_range ? quiet_nan() : row_sum};
            }
        }
    }

    // A share has parts of at most two split sequences: one that ends in it, and one that starts.
    TS_DEVICE float* partial_of(u32 share, bool starts_there, int query) const {
        const size_t segment = 2 * (share * gridDim.x + unit.index) + starts_there;
        return p.partials + (segment * UNIT_QUERIES + query) * PARTIAL_FLOATS;
    }

    // Merges the warps' partials into the output, or into the share's if the sequence is split.
    TS_DEVICE void merge_warps(const Share& share, const Segment& segment) const {
        const int warps = blockDim.x / WARP_SIZE;
#pragma unroll 1
        for (int at = 4 * threadIdx.x; at < unit.queries * DIM; at += 4 * blockDim.x) {
            const int query = at / DIM;
            const int element = at % DIM;
            Partial<DIM> merged;
            const u8* of_warp = shared + query * PARTIAL_FLOATS * sizeof(float);
#pragma unroll 2
            for (int warp = 0; warp < warps; ++warp) {
                merged.merge(reinterpret_cast<const float4*>(of_warp)[element / 4],
                             reinterpret_cast<const float2*>(of_warp)[DIM / 2]);
                of_warp += RING_BYTES;
            }

            if (share.has_all_of(segment)) {
                merged.template store_normalized<T>(out_at(segment.sequence, at));
                continue;
            }
            float* partial = partial_of(share.index, segment.start >= share.start(), query);
            reinterpret_cast<float4&>(partial[element]) = merged.acc;
            if (element == 0) {
                reinterpret_cast<float2&>(partial[DIM]) = {merged.row_max, merged.row_sum};
            }
        }
    }

    // Merges the sequence's segments, if this block is the last to have finished its own.
    TS_DEVICE void merge_shares(const Share& share, const Segment& segment) const {
        const u32 first_share = share.first_share_of(segment);
        const u32 splits = share.last_share_of(segment) - first_share + 1;
        if (!is_last_block(p.counters + first_share * gridDim.x + unit.index, splits)) return;

        // So many splits are loaded before any is merged, to overlap their latencies.
        constexpr int IN_FLIGHT = 16;
#pragma unroll 1
        for (int at = 4 * threadIdx.x; at < unit.queries * DIM; at += 4 * blockDim.x) {
            Partial<DIM> merged;
#pragma unroll 1
            for (u32 first = 0; first < splits; first += IN_FLIGHT) {
                float4 accs[IN_FLIGHT];
                float2 stats[IN_FLIGHT];
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) {
                    const u32 split = min(first + i, splits - 1);
                    const float* partial = partial_of(first_share + split, split == 0, at / DIM);
                    accs[i] = __ldcg(reinterpret_cast<const float4*>(partial + at % DIM));
                    stats[i] = __ldcg(reinterpret_cast<const float2*>(partial + DIM));
                }
                // Past the last split, its repeats get a weight of zero.
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) {
                    merged.merge(accs[i],
                                 {first + i < splits ? stats[i].x : minus_infinity(), stats[i].y});
                }
            }
            merged.template store_normalized<T>(out_at(segment.sequence, at));
        }
    }

    TS_DEVICE void run() const {
        prefetch_guess();
        follow_previous_kernel();
        Share share(p.batch, blockIdx.y);
#pragma unroll 1
        do {
            const Segment segment = share.next();
            Attention attention;
            const bool is_out_of_range = attend_to_chunks(attention, segment);
            publish_partials(attention, __any_sync(ALL_LANES, is_out_of_range));
            __syncthreads();
            merge_warps(share, segment);
            // Either way, no warp fills its ring again before all have read it.
            if (share.has_all_of(segment)) {
                __syncthreads();
            } else {
                merge_shares(share, segment);
            }
        } while (share.has_next());
    }
};

#define KERNEL(name, T, DIM)                                  \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS) \
        decode_##name##_##DIM(const Params p) {               \
        extern __shared__ __align__(128) u8 shared[];         \
        Block<T, DIM>{p, Unit(p), shared}.run();              \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(fp16, Fp16, 256)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
KERNEL(bf16, Bf16, 256)
