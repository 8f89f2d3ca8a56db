// Drawing a token by a race. Each token has an exponential time of its own, over its weight, and
// the earliest wins. So the winner of any subset is a right draw from that subset.
//
// Masses are integers, so that no sum depends on the order in which a set gives its keys.
#pragma once

#include "row.cuh"
#include "select.cuh"

// SplitMix64's output number `position` of the stream `stream`.
TS_DEVICE u64 random_bits(u64 stream, u64 position) {
    u64 bits = stream + (position + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// −ln(1 − u) for a uniform u. Small times win, and the fast logarithm is poor for those.
TS_DEVICE float exponential_time(u32 random) {
    const float uniform = fminf((random + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    const float series = uniform * (1 + uniform * (0.5f + uniform * (1.f / 3)));
    return uniform < 0x1p-6f ? series : -__logf(1 - uniform);
}

// What a pass over some tokens finds.
struct Heat {
    u64 mass = 0;
    // The winner's weight over its time, as a key with its id. 0 if none ran.
    u64 winner = 0;

    TS_DEVICE void merge_lanes() {
#pragma unroll
        for (int distance = WARP_SIZE / 2; distance; distance /= 2) {
            mass += __shfl_xor_sync(ALL_LANES, mass, distance);
        }
        winner = warp_max(winner);
    }

    TS_DEVICE void merge_threads(Team team) {
        __shared__ u64 masses[WARP_SIZE];
        __shared__ u64 winners[WARP_SIZE];
        merge_lanes();
        if (lane_index() == 0) {
            masses[warp_index()] = mass;
            winners[warp_index()] = winner;
        }
        team.sync();
        const bool has_warp = lane_index() < team.warps();
        mass = has_warp ? masses[lane_index()] : 0;
        winner = has_warp ? winners[lane_index()] : 0;
        team.sync();
        merge_lanes();
    }
};

struct Race {
    u64 stream;
    float largest;  // logit
    float scale_log2;
    float min_p;
    float unit_mass;  // of a weight of 1
    // Only the tokens that it keeps, and that rank before the key `bar`, take part. Those under
    // min-p add their mass, but do not run.
    Cut top_k;
    u64 bar = 0;

    // Its probability over that of the first token, or 0 if it takes no part.
    TS_DEVICE float weight(u64 key) const {
        const float logit = value_of(key);
        const float own = logit == largest ? 1.f : fast_exp2((logit - largest) * scale_log2);
        return key > bar && top_k.keeps(key) ? own : 0;
    }

    TS_DEVICE u64 mass_of(float weight) const { return __float2ull_rn(weight * unit_mass); }

    // Of a runner of this weight, for `Heat::winner`.
    TS_DEVICE u64 result(u32 runner, float weight) const {
        const float time = exponential_time(random_bits(stream, runner) >> 32);
        return weight > 0 ? key_of_bits(__float_as_uint(__fdividef(weight, time)), runner) : 0;
    }

    // Each heat has other times.
    template <class Set>
    TS_DEVICE Heat run(const Set& tokens) {
        stream = random_bits(stream, ~0u);
        Heat heat;
        tokens.for_each([&](u64 key) {
            const float own = weight(key);
            heat.mass += mass_of(own);
            if (own >= min_p) heat.winner = max(heat.winner, result(index_of(key), own));
        });
        heat.merge_threads(tokens.team);
        return heat;
    }

    // A time costs more than a weight. So the threads race first, each with all its tokens' weight.
    template <class T>
    TS_DEVICE Heat run(const WholeRow<T>& tokens) {
        stream = random_bits(stream, ~0u);
        float all = 0;
        float running = 0;
        tokens.for_each([&](u64 key) {
            const float own = weight(key);
            all += own;
            running += own >= min_p ? own : 0;
        });
        Heat heat = {mass_of(all), result(threadIdx.x, running)};
        heat.merge_threads(tokens.team);
        if (heat.winner == 0) return heat;
        const ThreadShare<T> of_winner = {tokens.team, tokens.row, index_of(heat.winner)};
        return {heat.mass, run(of_winner).winner};
    }
};
