// sampling.sample, in two kernels. The first fills the device, and finds each chunk's largest
// logit. The second has a block for each row.
//
// A row's first k tokens lie in its k best chunks, so with a small top-k the block reads only
// those. Top-p is met by rejection: if too much mass ranks before the winner, those tokens race
// again.
// clang-format off
// module: sample_fp32 sm_80 sm_90 -DLOGIT=Fp32
// module: sample_fp16 sm_80 sm_90 -DLOGIT=Fp16
// module: sample_bf16 sm_80 sm_90 -DLOGIT=Bf16
// clang-format on

#include <tokenspeed/dependent_launch.cuh>
#include <tokenspeed/reduce.cuh>

#include "params.cuh"

using LogitRow = Row<LOGIT>;

constexpr int MAXIMA_THREADS = 256;
constexpr int VECTORS_PER_THREAD = 4;
constexpr u32 THREADS = 1024;
// A shortlist is little work, and every further warp would only add to each barrier and reduction.
constexpr u32 SHORTLIST_THREADS = 256;
// The most that the shortlist is tried for, and the keys that it holds.
constexpr u32 MAX_SHORT_TOP_K = 1024;
constexpr u32 SHORTLIST_KEYS = 3072;
// The significant bits of a widened logit: those of fp16 reach further than those of bf16.
constexpr int VALUE_BITS = sizeof(LOGIT::Bits) == 2 ? 19 : 32;

extern "C" __global__ void __launch_bounds__(MAXIMA_THREADS)
    chunk_maxima(const Logits logits, u32 blocks_per_row) {
    // In this order, so that the second kernel may read its settings before it waits.
    wait_for_previous_kernel();
    let_next_kernel_start();
    const u32 row_index = blockIdx.x / blocks_per_row;
    const LogitRow row(logits, row_index);
    const u32 first =
        blockIdx.x % blocks_per_row * VECTORS_PER_THREAD * MAXIMA_THREADS + threadIdx.x;
    LogitRow::Vector loaded[VECTORS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) loaded[i] = row.load(first + i * MAXIMA_THREADS);
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
        float largest = minus_infinity();
#pragma unroll
        for (int j = 0; j < LogitRow::WIDTH; ++j) largest = fmaxf(largest, loaded[i][j]);
        largest = warp_reduce<CHUNK_VECTORS>(largest, Max{});
        const u32 chunk = (first + i * MAXIMA_THREADS) / CHUNK_VECTORS;
        if (threadIdx.x % CHUNK_VECTORS == 0 && chunk < logits.chunks) {
            logits.maxima[size_t(row_index) * logits.chunks + chunk] = bits_of(largest);
        }
    }
}

// The row's chunks as a set. A chunk's key has its last id, so no key of its best token is lower.
struct Chunks {
    Team team;
    const LogitRow& row;
    const u32* maxima;
    u32 count;

    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
        for (u32 first = threadIdx.x; first < count; first += AT_ONCE * team.threads) {
            u32 bits[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const u32 chunk = first + i * team.threads;
                bits[i] = chunk < count ? maxima[chunk] : 0;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const u32 chunk = first + i * team.threads;
                const u32 last_id = row.id((chunk + 1) * CHUNK_VECTORS - 1, LogitRow::WIDTH - 1);
                if (bits[i]) visit(key_of_bits(bits[i], last_id));
            }
        }
    }

    TS_DEVICE u32 first_vector(u64 key) const {
        return (index_of(key) + row.lead) / LogitRow::WIDTH - (CHUNK_VECTORS - 1);
    }

    // 0 if no token can be drawn.
    TS_DEVICE u64 highest() const {
        Heat heat;
        for_each([&](u64 key) { heat.winner = max(heat.winner, key); });
        heat.merge_threads(team);
        return heat.winner;
    }
};

// Keys in shared memory, in no order.
struct Shortlist {
    Team team;
    const u64* keys;
    u32 count;

    TS_DEVICE bool has_overflowed() const { return count > SHORTLIST_KEYS; }

    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
        for (u32 i = threadIdx.x; i < count; i += team.threads) visit(keys[i]);
    }
};

// Tokens among which are the first `top_k`.
TS_DEVICE Shortlist shortlist(const Chunks& chunks, u32 top_k, KeyBits bits) {
    __shared__ u32 first_vectors[MAX_SHORT_TOP_K];
    __shared__ u64 keys[SHORTLIST_KEYS];
    __shared__ u32 chunk_count;
    __shared__ u32 key_count;
    if (threadIdx.x == 0) chunk_count = key_count = 0;
    const Cut cut = select_highest(chunks, top_k, bits);
    chunks.for_each([&](u64 key) {
        if (cut.keeps(key)) first_vectors[atomicAdd(&chunk_count, 1)] = chunks.first_vector(key);
    });
    chunks.team.sync();
    const auto list = [&](u64 key) {
        if (!cut.keeps(key)) return;
        const u32 place = atomicAdd(&key_count, 1);
        if (place < SHORTLIST_KEYS) keys[place] = key;
    };
    const u32 threads = chunks.team.threads;
    const u32 count = chunk_count * CHUNK_VECTORS;
    const auto vector_at = [&](u32 i) {
        return i < count ? first_vectors[i / CHUNK_VECTORS] + i % CHUNK_VECTORS
                         : chunks.row.vectors();
    };
    LogitRow::Vector next = chunks.row.load(vector_at(threadIdx.x));
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += threads) {
        const LogitRow::Vector loaded = next;
        next = chunks.row.load(vector_at(i + threads));
        chunks.row.for_each_in(loaded, vector_at(i), list);
    }
    chunks.team.sync();
    return {chunks.team, keys, key_count};
}

template <class Set>
TS_DEVICE u32 draw_from(const Set& tokens, const LogitRow& row, const Settings& settings, Race race,
                        KeyBits bits) {
    if (settings.top_k < row.n) race.top_k = select_highest(tokens, settings.top_k, bits);
    u32 drawn = Indices::NONE;
    float wanted_mass;
#pragma unroll 1
    while (true) {
        const Heat heat = race.run(tokens);
        if (race.bar == 0) {
            wanted_mass = settings.top_p * heat.mass;
        } else if (heat.mass == 0 || heat.mass < wanted_mass) {
            return drawn;
        }
        drawn = index_of(heat.winner);
        // It has no winner only if another stream changes the logits meanwhile.
        if (settings.top_p == 1 || heat.winner == 0) return drawn;
        race.bar = key_of_bits(bits_of(LOGIT::widen(row.logits[drawn])), drawn);
    }
}

TS_DEVICE u32 draw(Team team, const Params& p, const Settings& settings) {
    const LogitRow row(p.logits, blockIdx.x);
    const u32* maxima = p.logits.maxima + size_t(blockIdx.x) * p.logits.chunks;
    const Chunks chunks = {team, row, maxima, p.logits.chunks};
    const u64 highest = chunks.highest();
    if (highest == 0 || !settings.is_valid()) return Indices::NONE;

    const int id_bits = 32 - __clz(chunks.count * CHUNK_VECTORS * LogitRow::WIDTH - 1);
    const KeyBits bits = {VALUE_BITS, id_bits};
    const float unit_mass = 1ull << (63 - id_bits);
    const Race race = {settings.stream, value_of(highest), LOG2_E / settings.temperature,
                       settings.min_p, unit_mass};
    if (settings.top_k <= MAX_SHORT_TOP_K) {
        const Shortlist best = shortlist(chunks, settings.top_k, bits);
        if (!best.has_overflowed()) return draw_from(best, row, settings, race, bits);
    }
    return draw_from(WholeRow<LOGIT>{team, row}, row, settings, race, bits);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    draw_tokens(const __grid_constant__ Params p) {
    let_next_kernel_start();
    const Settings settings(p);
    const Team team = {settings.top_k <= MAX_SHORT_TOP_K ? SHORTLIST_THREADS : THREADS};
    if (threadIdx.x >= team.threads) return;
    wait_for_previous_kernel();
    const u32 token = draw(team, p, settings);
    if (threadIdx.x == 0) p.out.store(blockIdx.x, token);
}
