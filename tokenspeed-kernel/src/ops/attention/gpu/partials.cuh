// Attention over a part of a sequence's keys, and the merging of such parts.
#pragma once

#include "outputs.cuh"

// In memory a query's partial has its sums, then its RowStats, then padding to 16 bytes.
constexpr int PARTIAL_EXTRA_FLOATS = 4;
// The elements that one thread merges.
constexpr int MERGED_ELEMENTS = 4;
// It loads so many partials before it merges any, to overlap their latencies.
constexpr int IN_FLIGHT = 8;

// The shares (shares.cuh) that have the segments of one sequence.
struct alignas(8) Splits {
    u32 first_share;
    u32 count;
};

// `Partials` of merge/splits.rs. A share has segments of at most two split sequences: one that
// began earlier, and one that begins in it.
struct Partials {
    float* data;     // [2, shares, queries of a sequence, heads, floats]
    Splits* splits;  // of each sequence, for the kernel that merges; may be null
    u32 shares;
    u32 queries;
    u32 heads;
    u32 dim;

    TS_DEVICE u32 row_floats() const { return dim + PARTIAL_EXTRA_FLOATS; }

    // `query` counts within the sequence.
    TS_DEVICE float* of(u32 share, bool begins_there, u32 query, u32 head) const {
        const u32 segment = share + (begins_there ? shares : 0);
        const u32 row = (segment * queries + query) * heads + head;
        return data + size_t(row) * row_floats();
    }
};

// With the padding, as L2 must fetch a partly written sector from memory before it can be read.
TS_DEVICE void store_stats(float* to, RowStats stats) {
    *reinterpret_cast<float4*>(to) = {stats.max, stats.sum, 0, 0};
}

// MERGED_ELEMENTS of one query's partial.
struct Partial {
    float4 sums = {};
    RowStats stats;

    // Adds `load(0)` up to `load(count - 1)`, but no more than IN_FLIGHT.
    template <class Load>
    TS_DEVICE void merge_some(u32 count, Load load) {
        Partial parts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (i < count) parts[i] = load(i);
        }
        float new_max = stats.max;
#pragma unroll
        for (const Partial& part : parts) new_max = fmaxf(new_max, part.stats.max);
        rebase(new_max);
#pragma unroll
        for (Partial& part : parts) {
            part.rebase(new_max);
            add(part.sums, part.stats.sum);
        }
    }

    // Among the lanes that are multiples of `distance` apart. The whole warp must call it.
    TS_DEVICE void merge_lanes(u32 distance) {
        float new_max = stats.max;
#pragma unroll 1
        for (u32 apart = distance; apart < WARP_SIZE; apart *= 2) {
            new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, apart));
        }
        rebase(new_max);
#pragma unroll 1
        for (u32 apart = distance; apart < WARP_SIZE; apart *= 2) {
            const auto theirs = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, apart); };
            add({theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)},
                theirs(stats.sum));
        }
    }

    template <class T>
    TS_DEVICE void finish(const Outputs& outputs, const QueryRow& row, u32 element) const {
        const Normalizer normalizer = outputs.normalizer(row.head, stats);
        store_two_pairs(outputs.out.at(row) + element,
                        {normalizer.rounded_pair<T>(sums.x, sums.y),
                         normalizer.rounded_pair<T>(sums.z, sums.w)});
        if (element == 0) outputs.store_lse(row, normalizer.lse);
    }

  private:
    TS_DEVICE void rebase(float new_max) {
        const float factor = fast_exp2(stats.max - new_max);
        sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
        stats = {new_max, stats.sum * factor};
    }

    TS_DEVICE void add(float4 other, float other_sum) {
        sums = {sums.x + other.x, sums.y + other.y, sums.z + other.z, sums.w + other.w};
        stats.sum += other_sum;
    }
};

// The lanes of a warp that merge the same elements, each from some of the splits.
struct Team {
    u32 size_log2;  // at most 4

    TS_DEVICE u32 size() const { return 1 << size_log2; }
    TS_DEVICE u32 per_warp() const { return WARP_SIZE >> size_log2; }
    // Of this thread's team in its block, and of the thread in its team.
    TS_DEVICE u32 index() const {
        return warp_index() * per_warp() + (lane_index() & (per_warp() - 1));
    }
    TS_DEVICE u32 member() const { return (lane_index() << size_log2) / WARP_SIZE; }

    // The first member gets the result.
    TS_DEVICE Partial merge(const Partials& partials, Splits splits, u32 query, u32 head,
                            u32 element) const {
        // Only the first split begins in its share. The later ones lie at equal distances.
        const float* beginning = partials.of(splits.first_share, true, query, head);
        const float* continued = partials.of(splits.first_share, false, query, head);
        const u32 share_floats = partials.queries * partials.heads * partials.row_floats();
        Partial merged;
#pragma unroll 1
        for (u32 first = member(); first < splits.count; first += IN_FLIGHT * size()) {
            const u32 own_splits = (splits.count - first + size() - 1) >> size_log2;
            merged.merge_some(own_splits, [&](u32 i) {
                const u32 split = first + i * size();
                const float* from = split == 0 ? beginning : continued + u64(split) * share_floats;
                const float2 stats = __ldcg(reinterpret_cast<const float2*>(from + partials.dim));
                const float4 sums = __ldcg(reinterpret_cast<const float4*>(from + element));
                return Partial{sums, {stats.x, stats.y}};
            });
        }
        merged.merge_lanes(per_warp());
        return merged;
    }
};
