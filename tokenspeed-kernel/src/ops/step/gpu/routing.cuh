// Each worker routes every sequence for itself, which is sooner than waiting for another to do it.
#pragma once

#include <tokenspeed/math.cuh>
#include <tokenspeed/reduce.cuh>

#include "../../ranks.cuh"
#include "worker.cuh"

constexpr int MAX_TOP_K = 16;
constexpr u32 MAX_EXPERTS = 256;

// By route: a sequence times `top_k`, plus a place in its choice.
struct Routes {
    u32 experts[MAX_SEQUENCES * MAX_TOP_K];
    float weights[MAX_SEQUENCES * MAX_TOP_K];
};
static __shared__ Routes routes;

// The second product keeps the routes of the first, if that was in this launch.
TS_DEVICE bool needs_routing(const Params& p, const Product& task, u32 task_index) {
    return task.header.kind == Kind::EXPERTS_UP ||
           (task.header.kind == Kind::EXPERTS_DOWN && task_index == p.first_task);
}

// Larger for a larger logit, then for a lower id. The id takes the place of the logit's last bits,
// so that one reduction finds the best. It is never 0, which stands for an expert that is taken.
TS_DEVICE u32 rank_of(float logit, u32 id) {
    return (max(ordered_bits(logit), MAX_EXPERTS) | (MAX_EXPERTS - 1)) - id;
}
TS_DEVICE u32 id_in(u32 rank) { return ~rank % MAX_EXPERTS; }
TS_DEVICE float logit_in(u32 rank) { return from_ordered_bits(rank | (MAX_EXPERTS - 1)); }

// A warp's view of one sequence's logits.
struct Choice {
    static constexpr int LANE_EXPERTS = MAX_EXPERTS / WARP_SIZE;

    u32 ranks[LANE_EXPERTS];  // of those that are not chosen
    u32 chosen = 0;           // the rank of place `lane`

    TS_DEVICE void wait_for_logits(const Exchange& exchange, const u32* logits, u32 experts) {
        const auto id_of = [](int i) { return i * WARP_SIZE + lane_index(); };
        exchange.wait_for_all(
            ranks, [&](int i) { return id_of(i) < experts ? logits + id_of(i) : nullptr; });
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i) {
            ranks[i] = id_of(i) < experts ? rank_of(value_in(ranks[i]), id_of(i)) : 0;
        }
    }

    TS_DEVICE void choose(u32 top_k) {
#pragma unroll 1
        for (u32 place = 0; place < top_k; ++place) {
            u32 best = 0;
#pragma unroll
            for (u32 rank : ranks) best = max(best, rank);
            best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
            for (u32& rank : ranks) rank = rank == best ? 0 : rank;
            if (lane_index() == place) chosen = best;
        }
    }

    // Of place `lane`.
    TS_DEVICE float weight(bool renormalizes) const {
        const float largest = logit_in(__shfl_sync(ALL_LANES, chosen, 0));
        const auto power_of = [&](u32 rank) {
            return rank ? fast_exp2((logit_in(rank) - largest) * LOG2_E) : 0.f;
        };
        float sum = power_of(chosen);
#pragma unroll
        for (u32 rank : ranks) sum += renormalizes ? 0.f : power_of(rank);
        return __fdividef(power_of(chosen), warp_reduce(sum, Sum{}));
    }
};

// A warp takes a sequence. The producer must meet it in `sync_with_producer`.
TS_DEVICE void route(const Consumer& self, const Product& task) {
    const u32 sequence = uniform_warp_index();
    if (sequence >= self.p.sequences) return sync_with_producer();
    self.trace_wait(Kind::ROUTE, task.header);
    Choice choice;
    choice.wait_for_logits(self.exchange, task.router_logits + sequence * pitch_of(task.experts),
                           task.experts);
    self.trace_work(Kind::ROUTE, task.header);
    choice.choose(task.top_k);
    const bool has_place = lane_index() < task.top_k;
    const u32 own_route = sequence * task.top_k + lane_index();
    if (has_place) routes.experts[own_route] = id_in(choice.chosen);
    sync_with_producer();

    // While the first weights are on their way. A tile's own barrier comes before their use.
    const float weight = choice.weight(task.renormalizes);
    if (has_place) routes.weights[own_route] = weight;
}
