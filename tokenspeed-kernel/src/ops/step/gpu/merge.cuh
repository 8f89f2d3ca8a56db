// Merges the splits of attention.cuh. A team of lanes has one vector of the output, and each lane
// one split of it.
#pragma once

#include "attention.cuh"

template <class Op>
TS_DEVICE float team_reduce(float value, u32 lanes, Op op) {
#pragma unroll
    for (u32 distance = WARP_SIZE / 2; distance; distance /= 2) {
        if (distance < lanes) value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// `splits` is a power of two, up to 32.
TS_DEVICE void merge(const Consumer& self, const Merge& task, u32 tile) {
    self.trace_wait(Kind::MERGE, task.header);
    const u32 splits = task.splits;
    const u32 thread = tile * CONSUMER_THREADS + threadIdx.x;
    const u32 split = thread & (splits - 1);
    const u32 vector = thread >> (__ffs(splits) - 1);
    const u32 first = min(vector, task.vectors - 1) * VECTOR_WORDS;
    const u32* partial = task.partials + (first / DIM * splits + split) * PARTIAL_WORDS;
    uint4 words[2];
    self.exchange.wait_for_all(words,
                               [&](int i) { return partial + (i == 0 ? first % DIM : DIM); });
    __syncwarp();

    self.trace_work(Kind::MERGE, task.header);
    const RowStats stats = {value_in(words[1].x), value_in(words[1].y)};
    const float weight = fast_exp2(stats.max - team_reduce(stats.max, splits, Max{}));
    const auto total = [&](float own) { return team_reduce(weight * own, splits, Sum{}); };
    const float4 own = values_in(words[0]);
    const float factor = __fdividef(1, total(stats.sum));
    const float4 out = {total(own.x) * factor, total(own.y) * factor, total(own.z) * factor,
                        total(own.w) * factor};
    if (split == 0 && vector < task.vectors) self.exchange.publish(task.output + first, out);
}
