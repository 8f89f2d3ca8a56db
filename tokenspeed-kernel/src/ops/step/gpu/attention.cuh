// Attention of the new token. A tile is one split of the keys of one sequence and kv head.
//
// The cached keys and values come through the ring. The last split also rotates the new key, and
// stores it and its value. Each tile leaves a partial for each of its heads, for merge.cuh.
#pragma once

#include "../../attention/gpu/warp.cuh"
#include "worker.cuh"

constexpr int DIM = HEAD_DIM;
// A partial is the sums of weight · value, and a vector that starts with the `RowStats`.
constexpr int PARTIAL_WORDS = DIM + VECTOR_WORDS;
// They take the chunks in turn. More would only have more to merge.
constexpr int ATTENDING_WARPS = 4;

using Attender = WarpAttention<T, T, DIM, DIM>;
using KeyRows = Attender::Rows;
constexpr int STAGE_CHUNKS = STAGE_BYTES / KeyRows::BYTES;
constexpr int HEAD_BYTES = DIM * sizeof(u16);

// The producer and the consumers each work it out.
struct Split {
    u32 index;
    u32 kv_head;
    u32 sequence;
    u32 len;  // with the new token; 0 if it is out of range
    u32 first_chunk;
    u32 end_chunk;

    TS_DEVICE Split(const Attention& task, u32 tile)
        : index(tile % task.splits),
          kv_head(tile / task.splits % task.kv_heads),
          sequence(tile / task.splits / task.kv_heads) {
        const Index stated = Indices{task.seq_lens, task.lens_are_wide}.load(sequence);
        len = stated.is_below(task.max_len + 1) ? stated.low : 0;
        const u32 chunks = (len + CHUNK_KEYS - 1) / CHUNK_KEYS;
        const u32 share = (chunks + task.splits - 1) / task.splits;
        first_chunk = min(index * share, chunks);
        end_chunk = min(first_chunk + share, chunks);
    }

    TS_DEVICE bool has_new_token() const {
        return first_chunk < end_chunk && end_chunk * CHUNK_KEYS >= len;
    }

    // A key past the last gives the last one's.
    TS_DEVICE Index page_of(const Attention& task, u32 key) const {
        const Indices table = {task.page_table, task.table_is_wide};
        return table.skip(size_t(sequence) * task.table_width)
            .load(min(key, len - 1) / task.page_size);
    }
};

TS_DEVICE PagedCache<const u8> paged(const Attention& task, const u16* cache) {
    const u64 slot_stride = task.kv_heads * DIM;
    return {reinterpret_cast<const u8*>(cache), task.page_size * slot_stride, slot_stride, DIM};
}

TS_DEVICE void load_keys(Producer& self, const Attention& task, const Split& split) {
    const KeyRows rows(paged(task, task.k_cache), paged(task, task.v_cache), split.kv_head);
#pragma unroll 1
    for (u32 first = split.first_chunk; first < split.end_chunk; first += STAGE_CHUNKS) {
        const auto own_key = [&](int i) { return (first + i) * CHUNK_KEYS + KeyRows::own_key(); };
        Index pages[STAGE_CHUNKS];
#pragma unroll
        for (int i = 0; i < STAGE_CHUNKS; ++i) pages[i] = split.page_of(task, own_key(i));
        const u32 stage = self.acquire();
#pragma unroll
        for (int i = 0; i < STAGE_CHUNKS; ++i) {
            if (first + i >= split.end_chunk) break;
            const bool is_cached = own_key(i) < split.len - 1 && pages[i].is_below(task.pages);
            rows.copy(stage + i * KeyRows::BYTES, is_cached, pages[i].low,
                      own_key(i) % task.page_size);
        }
        self.full().arrive_after_copies();
        self.advance();
    }
}

// The scratch holds the queries, the new key and value, and then each warp's partials.
struct SplitAttention {
    // A lane has so many elements of each half of a head.
    static constexpr int LANE_PAIRS = DIM / 2 / WARP_SIZE;

    Consumer& self;
    const Attention& task;
    const Split split;

    TS_DEVICE u32 queries() const { return self.scratch(); }
    TS_DEVICE u32 new_row() const { return queries() + MMA_M * HEAD_BYTES; }
    TS_DEVICE float* partial(u32 warp, u32 head) const {
        return shared_pointer<float>(new_row() + 2 * HEAD_BYTES) +
               (warp * task.group + head) * PARTIAL_WORDS;
    }

    // The lane's element `i` of a head. The second half of them pair with the first.
    static TS_DEVICE u32 element(int i) { return i * WARP_SIZE + lane_index(); }

    // `weights` may be null.
    TS_DEVICE void read_head(float (&x)[2 * LANE_PAIRS], u32 head, const u16* weights,
                             bool rotates) const {
        const float* angles = task.cos_sin + size_t(split.len - 1) * DIM;
        float cos_sin[2 * LANE_PAIRS];
        float factors[2 * LANE_PAIRS];
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
            cos_sin[i] = __ldg(angles + element(i));
            factors[i] = weights ? T::widen(__ldg(weights + element(i))) : 1.f;
        }
        const u32* from =
            task.qkv + (split.sequence * (task.group + 2) * task.kv_heads + head) * DIM;
        u32 words[2 * LANE_PAIRS];
        self.exchange.wait_for_all(words, [&](int i) { return from + element(i); });
        __syncwarp();

        float squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; ++i) squares += value_in(words[i]) * value_in(words[i]);
        const float norm = weights ? rsqrtf(warp_reduce(squares, Sum{}) / DIM + task.eps) : 1.f;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; ++i) {
            const int pair = LANE_PAIRS + i;
            const float first = value_in(words[i]) * norm * factors[i];
            const float second = value_in(words[pair]) * norm * factors[pair];
            x[i] = rotates ? first * cos_sin[i] - second * cos_sin[pair] : first;
            x[pair] = rotates ? second * cos_sin[i] + first * cos_sin[pair] : second;
        }
    }

    // The rows of the queries are followed by that of the key and that of the value.
    TS_DEVICE void prepare_row(u32 row) const {
        const bool is_query = row < task.group;
        const bool is_value = row > task.group;
        const u32 head =
            is_query ? split.kv_head * task.group + row : row * task.kv_heads + split.kv_head;
        const u16* weights = is_query ? task.q_weight : is_value ? nullptr : task.k_weight;
        const Index page = split.page_of(task, split.len - 1);
        float x[2 * LANE_PAIRS];
        read_head(x, head, weights, !is_value);

        const size_t slot = size_t(page.low) * task.page_size + (split.len - 1) % task.page_size;
        u16* cached =
            (is_value ? task.v_cache : task.k_cache) + (slot * task.kv_heads + split.kv_head) * DIM;
#pragma unroll
        for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
            const u32 byte = element(i) * sizeof(u16);
            const u32 of_query =
                queries() + swizzled<HEAD_BYTES>(row, byte / VECTOR_BYTES) + byte % VECTOR_BYTES;
            *shared_pointer<u16>(is_query ? of_query : new_row() + is_value * HEAD_BYTES + byte) =
                T::narrow(x[i]);
            if (!is_query && page.is_below(task.pages)) cached[element(i)] = T::narrow(x[i]);
        }
    }

    // The producer left zeros in its place.
    TS_DEVICE void insert_new_row(u32 chunk) const {
        const u32 vector = lane_index();
        if (vector < KeyRows::ROW_BYTES / VECTOR_BYTES) {
            const u32 to =
                chunk + swizzled<KeyRows::ROW_BYTES>((split.len - 1) % CHUNK_KEYS, vector);
            *shared_pointer<uint4>(to) = shared_pointer<const uint4>(new_row())[vector];
        }
        // TMA writes the stage next.
        fence_async_proxy();
        __syncwarp();
    }

    TS_DEVICE void attend() const {
        const u32 warp = uniform_warp_index();
        const Scoring scoring = {LOG2_E * rsqrtf(DIM)};
        const KeyRange visible[] = {{0, int(split.len)}, {0, int(split.len)}};
        Attender attender;
        attender.load_shared_queries(queries(), task.group);
        bool is_out_of_range = split.len == 0;
#pragma unroll 1
        for (u32 first = split.first_chunk; first < split.end_chunk; first += STAGE_CHUNKS) {
            const u32 in_stage = (warp + split.first_chunk - first) % ATTENDING_WARPS;
            const u32 chunk = first + in_stage;
            const u32 rows = self.wait_for_stage() + in_stage * KeyRows::BYTES;
            if (warp < ATTENDING_WARPS && in_stage < STAGE_CHUNKS && chunk < split.end_chunk) {
                const Index page = split.page_of(task, chunk * CHUNK_KEYS + KeyRows::own_key());
                if ((chunk + 1) * CHUNK_KEYS >= split.len) insert_new_row(rows);
                attender.attend<CHUNK_KEYS>(rows, scoring, visible, chunk * CHUNK_KEYS);
                is_out_of_range |= !page.is_below(task.pages);
            }
            self.release_stage();
        }
        if (warp >= ATTENDING_WARPS) return;

        if (__any_sync(ALL_LANES, is_out_of_range)) attender.softmax.poison();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const RowStats stats = attender.softmax.stats(half);
            if (own_query(half) >= task.group) continue;
            float* own = partial(warp, own_query(half));
            attender.sums.store_unrounded(half, own);
            if (lane_index() % QUERY_LANES == 0) reinterpret_cast<RowStats&>(own[DIM]) = stats;
        }
    }

    // A thread merges one vector of the warps' partials.
    TS_DEVICE void publish_partials() const {
        constexpr int HEAD_VECTORS = DIM / VECTOR_WORDS;
#pragma unroll 1
        for (u32 at = threadIdx.x; at < task.group * HEAD_VECTORS; at += CONSUMER_THREADS) {
            const u32 head = at / HEAD_VECTORS;
            const u32 first = at % HEAD_VECTORS * VECTOR_WORDS;
            RowStats merged;
#pragma unroll
            for (int warp = 0; warp < ATTENDING_WARPS; ++warp)
                merged.max = fmaxf(merged.max, partial(warp, head)[DIM]);
            float4 sums = {};
#pragma unroll
            for (int warp = 0; warp < ATTENDING_WARPS; ++warp) {
                const float* own = partial(warp, head);
                const float weight = fast_exp2(own[DIM] - merged.max);
                const float4 v = reinterpret_cast<const float4&>(own[first]);
                sums = {sums.x + weight * v.x, sums.y + weight * v.y, sums.z + weight * v.z,
                        sums.w + weight * v.w};
                merged.sum += weight * own[DIM + 1];
            }
            const u32 of_all_heads =
                (split.sequence * task.kv_heads + split.kv_head) * task.group + head;
            u32* to = task.partials + (of_all_heads * task.splits + split.index) * PARTIAL_WORDS;
            self.exchange.publish(to + first, sums);
            if (first == 0) self.exchange.publish(to + DIM, float4{merged.max, merged.sum});
        }
    }

    TS_DEVICE void run() const {
        self.trace_wait(Kind::ATTENTION, task.header);
        const u32 rows = task.group + (split.has_new_token() ? 2 : 0);
        if (split.first_chunk < split.end_chunk) {
#pragma unroll 1
            for (u32 row = warp_index(); row < rows; row += CONSUMER_WARPS) prepare_row(row);
        }
        sync_consumers();
        self.trace_work(Kind::ATTENTION, task.header);
        attend();
        sync_consumers();
        publish_partials();
    }
};
