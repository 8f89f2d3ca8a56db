// attention.decode, where the time is that of reading the cache once.
//
// The query heads of a kv head are the rows of an MMA. Each warp streams its own chunks of 16 keys
// through its own ring, so no barrier holds up the loads. Chunks are dealt in turn to the warps of
// several blocks, which is even for any length; the last block to finish joins their sums.
// module: decode sm_80 sm_90

#include "warp.cuh"

constexpr int KEYS = 16, STAGES = 3;

// `Params` of decode.rs.
struct Params {
    const u16 *q, *k, *v;
    u16* out;
    const int *page_table, *seq_lens;
    float* partials;
    u32* counters;
    Heads heads;
    u32 pages, page_size, table_width, splits;
};

// Four elements of one query's weighted sum, with its highest score and its sum of weights. In
// memory a query has its DIM sums, and then those two.
template <int DIM>
struct Partial {
    static constexpr int PITCH = DIM + 4;
    float4 sums = {};
    float top = -1e38f, total = 0;

    INLINE void join(float4 other, float2 state) {
        const float new_top = fmaxf(top, state.x), own = fast_exp2(top - new_top),
                    theirs = fast_exp2(state.x - new_top);
        sums = {sums.x * own + other.x * theirs, sums.y * own + other.y * theirs,
                sums.z * own + other.z * theirs, sums.w * own + other.w * theirs};
        top = new_top, total = total * own + state.y * theirs;
    }

    template <class T>
    INLINE void finish(u16* out) const {
        const float share = total == 0 ? 0 : __frcp_rn(total);
        *(uint2*)out = {T::narrow_pair(sums.x * share, sums.y * share),
                        T::narrow_pair(sums.z * share, sums.w * share)};
    }
};

template <class T, int DIM>
INLINE void decode(const Params& p) {
    using Warp = WarpAttention<T, DIM>;
    constexpr int HALF_STAGE = KEYS * Warp::ROW_BYTES, RING_BYTES = STAGES * 2 * HALF_STAGE,
                  PITCH = Partial<DIM>::PITCH;
    extern __shared__ __align__(128) u8 shared[];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    // A unit is up to 16 query heads of one kv head. Neighbouring blocks read neighbouring heads of
    // the same tokens.
    const int group = p.heads.q / p.heads.kv, units_per_head = ceil_div(group, 16),
              units = p.heads.kv * units_per_head;
    const u32 unit = blockIdx.x % units, split = blockIdx.x / units % p.splits,
              sequence = blockIdx.x / units / p.splits;
    const int kv_head = unit / units_per_head, first_query = unit % units_per_head * 16,
              queries = min(16, group - first_query);
    const size_t q_start = (size_t(sequence) * p.heads.q + kv_head * group + first_query) * DIM;
    const u32 room = p.table_width * p.page_size, stride = p.splits * warps * KEYS,
              ring = shared_address(shared) + warp * RING_BYTES;
    const int* table = p.page_table + size_t(sequence) * p.table_width;
    follow_previous_kernel();

    // Without a window the first pages are looked up without waiting for the length.
    u32 start = (split * warps + warp) * KEYS;
    if (p.heads.window != NO_WINDOW)
        start += max(*(volatile int*)(p.seq_lens + sequence), p.heads.window) - p.heads.window;
    const auto page_of = [&](u32 first) -> u32 {
        return table[min(first + lane % KEYS, room - 1) / p.page_size];
    };
    u32 page = page_of(start), next_page = page_of(start + stride), len = p.seq_lens[sequence];
    Warp attention;
    attention.load_queries(p.q + q_start, DIM, queries);
    bool is_bad = len > room;
    if (is_bad) len = 0;

    const int chunks = start < len ? (len - start + stride - 1) / stride : 0;
#pragma unroll 1
    for (int chunk = 1 - STAGES; chunk < chunks; ++chunk) {
        if (const int ahead = chunk + STAGES - 1; ahead < chunks) {
            const u32 first = start + ahead * stride, key = first + lane % KEYS,
                      stage = ring + ahead % STAGES * 2 * HALF_STAGE;
            const int own_slot =
                key < len && page < p.pages ? page * p.page_size + key % p.page_size : -1;
            is_bad |= key < len && page >= p.pages;
            UNROLL for (int i = 0; i < KEYS * Warp::CHUNKS / 32; ++i) {
                const int row = (32 * i + lane) / Warp::CHUNKS,
                          slot = __shfl_sync(~0u, own_slot, row);
                const size_t from = size_t(max(slot, 0)) * (p.heads.kv * DIM) +
                                    (kv_head * DIM + lane % Warp::CHUNKS * 8);
                const u32 to = stage + swizzled<Warp::ROW_BYTES>(row, lane % Warp::CHUNKS);
                copy_async(to, p.k + from, slot >= 0);
                copy_async(to + HALF_STAGE, p.v + from, slot >= 0);
            }
            page = next_page, next_page = page_of(first + 2 * stride);
        }
        commit_copies();
        if (chunk < 0) continue;
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        const u32 stage = ring + chunk % STAGES * 2 * HALF_STAGE;
        const int left = len - start - chunk * stride;
        attention.template attend<KEYS>(stage, stage + HALF_STAGE, {0, 0}, {left, left},
                                        p.heads.scale_log2);
        __syncwarp();
    }

    is_bad = __any_sync(~0u, is_bad);
    UNROLL for (int half = 0; half < 2; ++half) {
        float* own = (float*)(shared + warp * RING_BYTES) + (lane / 4 + 8 * half) * PITCH;
        const float total = attention.softmax.whole_total(half);
        if (lane / 4 + 8 * half >= queries) continue;
        UNROLL for (int i = 0; i < DIM / 8; ++i)(float2&) own[8 * i + lane % 4 * 2] = {
            attention.sums[4 * i + 2 * half], attention.sums[4 * i + 2 * half + 1]};
        if (lane % 4 == 0)
            (float2&)own[DIM] = {attention.softmax.top[half], is_bad ? NOT_A_NUMBER : total};
    }
    __syncthreads();

    float* of_splits = p.partials + size_t(sequence * units + unit) * p.splits * 16 * PITCH;
#pragma unroll 1
    for (int at = 4 * threadIdx.x; at < queries * DIM; at += 4 * blockDim.x) {
        Partial<DIM> joined;
        const u8* of_warp = shared + at / DIM * PITCH * sizeof(float);
#pragma unroll 2
        for (int w = 0; w < warps; ++w, of_warp += RING_BYTES)
            joined.join(((const float4*)of_warp)[at % DIM / 4], ((const float2*)of_warp)[DIM / 2]);
        float* own = of_splits + (split * 16 + at / DIM) * PITCH;
        if (p.splits == 1)
            joined.template finish<T>(p.out + q_start + at);
        else
            (float4&)own[at % DIM] = joined.sums;
        if (p.splits > 1 && at % DIM == 0) (float2&)own[DIM] = {joined.top, joined.total};
    }
    if (p.splits == 1 || !is_last_block(p.counters + sequence * units + unit, p.splits)) return;

    constexpr int BATCH = 16;
#pragma unroll 1
    for (int at = 4 * threadIdx.x; at < queries * DIM; at += 4 * blockDim.x) {
        Partial<DIM> joined;
#pragma unroll 1
        for (u32 first = 0; first < p.splits; first += BATCH) {
            float4 sums[BATCH];
            float2 states[BATCH];
            UNROLL for (int i = 0; i < BATCH; ++i) {
                const float* theirs =
                    of_splits + (min(first + i, p.splits - 1) * 16 + at / DIM) * PITCH;
                sums[i] = __ldcg((const float4*)(theirs + at % DIM)),
                states[i] = __ldcg((const float2*)(theirs + DIM));
            }
            UNROLL for (int i = 0; i < BATCH; ++i) joined.join(
                sums[i], {first + i < p.splits ? states[i].x : MINUS_INFINITY, states[i].y});
        }
        joined.template finish<T>(p.out + q_start + at);
    }
}

#define KERNEL(name, T, DIM)                                                                  \
    extern "C" __global__ void __launch_bounds__(256) decode_##name##_##DIM(const Params p) { \
        decode<T, DIM>(p);                                                                    \
    }

KERNEL(fp16, Fp16, 64)
KERNEL(fp16, Fp16, 128)
KERNEL(bf16, Bf16, 64)
KERNEL(bf16, Bf16, 128)
