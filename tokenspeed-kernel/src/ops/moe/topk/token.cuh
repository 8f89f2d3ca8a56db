// How one warp routes one token. It lists the best expert first, and the lower id on a tie.
//
// The experts are ranked in fp32. Only the chosen ones' weights are in f64, so each is rounded
// about once.
#pragma once

#include <tokenspeed/math.cuh>
#include <tokenspeed/reduce.cuh>

#include "../../ranks.cuh"

// `SUM_GUARD` of mod.rs.
constexpr float SUM_GUARD = 1e-20f;
// The rank of what is taken or dropped. Every number's is above that of NaN.
constexpr u32 GONE = 0;
constexpr u32 RANK_OF_NAN = 1;

// `ScoreFunction` of mod.rs.
enum class ScoreFunction : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// `Rules` of gpu.rs.
struct Rules {
    const float* bias;  // may be null
    u32 experts;
    u32 top_k;
    u32 groups;
    u32 top_groups;
    ScoreFunction function;
    u32 renormalizes;
    float scale;
};

TS_DEVICE double warp_sum(double value) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

TS_DEVICE u32 rank_of(float score) { return score == score ? ordered_bits(score) : RANK_OF_NAN; }

// The index of the highest rank, which is then gone.
TS_DEVICE u32 take_best(u32* ranks, u32 count) {
    u64 best = 0;
    for (u32 i = lane_index(); i < count; i += WARP_SIZE)
        best = max(best, key_of_bits(ranks[i], i));
    const u32 index = index_of(warp_max(best));
    // Only this lane reads it again.
    if (lane_index() == index % WARP_SIZE) ranks[index] = GONE;
    return index;
}

// The whole warp must call each function.
struct Token {
    const Rules& rules;
    // In shared memory, one after the other. gpu.rs makes room for all four.
    float* logits;
    u32* ranks = reinterpret_cast<u32*>(logits) + rules.experts;
    u32* group_ranks = ranks + rules.experts;
    u32* chosen = group_ranks + rules.groups;
    // Of a softmax.
    float largest = minus_infinity();
    double reciprocal_sum = 1;

    // Each lane must have stored the logits of the ids `lane`, `lane + 32` and so on.
    TS_DEVICE void choose() {
        if (rules.function == ScoreFunction::SOFTMAX) sum_exponentials();
        rank_experts();
        if (rules.top_groups < rules.groups) drop_groups();
        for (u32 place = 0; place < rules.top_k; ++place) {
            const u32 id = take_best(ranks, rules.experts);
            if (lane_index() == place % WARP_SIZE) chosen[place] = id;
        }
    }

    TS_DEVICE void sum_exponentials() {
        for (u32 id = lane_index(); id < rules.experts; id += WARP_SIZE)
            largest = fmaxf(largest, logits[id]);
        largest = warp_reduce(largest, Max{});
        double sum = 0;
        for (u32 id = lane_index(); id < rules.experts; id += WARP_SIZE) {
            sum += expf(logits[id] - largest);
        }
        reciprocal_sum = 1 / warp_sum(sum);
    }

    template <class Real>
    TS_DEVICE Real score(u32 id) const {
        const Real logit = logits[id];
        if (rules.function == ScoreFunction::SOFTMAX)
            return exp(logit - largest) * Real(reciprocal_sum);
        if (rules.function == ScoreFunction::SIGMOID) return 1 / (1 + exp(-logit));
        return sqrt(fmax(logit, Real(0)) + log1p(exp(-fabs(logit))));
    }

    TS_DEVICE void rank_experts() const {
#pragma unroll 4
        for (u32 id = lane_index(); id < rules.experts; id += WARP_SIZE) {
            const float bias = rules.bias ? rules.bias[id] : 0.f;
            ranks[id] = rank_of(score<float>(id) + bias);
        }
        __syncwarp();
    }

    TS_DEVICE u32 rank_of_group(const u32* members, u32 size) const {
        u32 first = GONE;
        u32 second = GONE;
        for (u32 i = 0; i < size; ++i) {
            second = max(second, min(first, members[i]));
            first = max(first, members[i]);
        }
        if (!rules.bias || size == 1) return first;
        return rank_of(from_ordered_bits(first) + from_ordered_bits(second));
    }

    TS_DEVICE void drop_groups() const {
        const u32 size = rules.experts / rules.groups;
        for (u32 group = lane_index(); group < rules.groups; group += WARP_SIZE) {
            group_ranks[group] = rank_of_group(ranks + group * size, size);
        }
        for (u32 i = 0; i < rules.top_groups; ++i) take_best(group_ranks, rules.groups);
        __syncwarp();
        for (u32 id = lane_index(); id < rules.experts; id += WARP_SIZE) {
            const bool is_kept = group_ranks[id / size] == GONE;
            if (!is_kept) ranks[id] = GONE;
        }
    }

    // Calls `visit(place, weight)` for each place of `chosen`, in one lane.
    template <class Visit>
    TS_DEVICE void for_each_weight(Visit visit) const {
        // A lane has one place, unless there are more than 32.
        double last_score = 0;
        double sum = 0;
#pragma unroll 1
        for (u32 place = lane_index(); place < rules.top_k; place += WARP_SIZE) {
            last_score = score<double>(chosen[place]);
            sum += last_score;
        }
        const double factor =
            rules.renormalizes ? rules.scale / (warp_sum(sum) + SUM_GUARD) : rules.scale;
#pragma unroll 1
        for (u32 place = lane_index(); place < rules.top_k; place += WARP_SIZE) {
            const bool is_last = place + WARP_SIZE >= rules.top_k;
            const double own = is_last ? last_score : score<double>(chosen[place]);
            visit(place, float(own * factor));
        }
    }
};
