// Radix selection: finds the highest keys of a set, without sorting it.
//
// A set has a `team`, and `for_each(visit)`, which gives each of its keys to one thread of that.
#pragma once

#include "../../../scan.cuh"

constexpr int DIGIT_BITS = 11;
constexpr u32 BINS = 1 << DIGIT_BITS;

// Keeps the keys whose digits under `mask` are at least `least`. By default that is all.
struct Cut {
    u64 mask = 0;
    u64 least = 0;

    TS_DEVICE bool keeps(u64 key) const { return (key & mask) >= least; }
    TS_DEVICE bool is_undecided(u64 key) const { return (key & mask) == least; }
};

// The bits in which keys can differ: the top of the value, and the bottom of the index.
struct KeyBits {
    int of_value;
    int of_index;

    TS_DEVICE int value_digits() const { return ceil_div(of_value, DIGIT_BITS); }
    TS_DEVICE int digits() const { return value_digits() + ceil_div(of_index, DIGIT_BITS); }

    // From the most significant digit on. Two digits may overlap.
    TS_DEVICE int shift(int digit) const {
        if (digit < value_digits()) return max(64 - (digit + 1) * DIGIT_BITS, 32);
        return (digits() - 1 - digit) * DIGIT_BITS;
    }
};

// The bin that has the last of the wanted keys.
struct Boundary {
    u32 bin;
    u32 keys;
    u32 wanted;
};

// Bins count from the highest down. With no more keys than are wanted, it is an empty bin 0.
TS_DEVICE Boundary find_boundary(Team team, const u32* histogram, u32 wanted) {
    __shared__ Boundary found;
    const u32 own_bins = BINS / team.threads;
    const u32 first_bin = BINS - 1 - threadIdx.x * own_bins;
    u32 own_keys = 0;
    for (u32 i = 0; i < own_bins; i += 2) {
        const uint2 pair = reinterpret_cast<const uint2&>(histogram[first_bin - i - 1]);
        own_keys += pair.x + pair.y;
    }
    const Scan scan = prefix_sum(team, own_keys);
    if (scan.total <= wanted) return {};

    if (scan.before < wanted && wanted <= scan.before + own_keys) {
        u32 bin = first_bin;
        u32 still_wanted = wanted - scan.before;
        while (histogram[bin] < still_wanted) still_wanted -= histogram[bin--];
        found = {bin, histogram[bin], still_wanted};
    }
    team.sync();
    return found;
}

// The cut that keeps the `count` highest keys, which all differ.
template <class Set>
TS_DEVICE Cut select_highest(const Set& set, u32 count, KeyBits bits) {
    __shared__ __align__(VECTOR_BYTES) u32 histogram[BINS];
    const Team team = set.team;
    Cut cut;
#pragma unroll 1
    for (int digit = 0; digit < bits.digits(); ++digit) {
        const int shift = bits.shift(digit);
        for (u32 i = threadIdx.x; i < BINS / 4; i += team.threads) {
            reinterpret_cast<uint4*>(histogram)[i] = {};
        }
        team.sync();
        set.for_each([&](u64 key) {
            if (cut.is_undecided(key)) atomicAdd(&histogram[(key >> shift) % BINS], 1);
        });
        team.sync();
        const Boundary boundary = find_boundary(team, histogram, count);
        cut.mask |= u64(BINS - 1) << shift;
        cut.least |= u64(boundary.bin) << shift;
        if (boundary.wanted == boundary.keys) break;
        count = boundary.wanted;
    }
    return cut;
}
