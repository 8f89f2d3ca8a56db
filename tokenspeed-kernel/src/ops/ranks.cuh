// Floats as integers that order alike, for the warp's integer reductions and for radix selection.
#pragma once

#include <tokenspeed/common.cuh>

using namespace tokenspeed;

constexpr u32 SIGN_BIT = 1u << 31;

// Larger for a larger value. That of NaN means nothing.
TS_DEVICE u32 ordered_bits(float value) {
    const u32 bits = __float_as_uint(value + 0.f);  // -0 becomes 0
    const bool is_negative = bits >> 31;
    return is_negative ? ~bits : bits | SIGN_BIT;
}

TS_DEVICE float from_ordered_bits(u32 bits) {
    return __uint_as_float(bits & SIGN_BIT ? bits ^ SIGN_BIT : ~bits);
}

// A sort key: larger for larger bits, then for a lower index.
TS_DEVICE u64 key_of_bits(u32 bits, u32 index) { return (u64(bits) << 32) | ~index; }
TS_DEVICE u32 index_of(u64 key) { return ~u32(key); }
TS_DEVICE float value_of(u64 key) { return from_ordered_bits(key >> 32); }

TS_DEVICE u64 warp_max(u64 key) {
    const u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
    const u32 low = __reduce_max_sync(ALL_LANES, (key >> 32) == high ? u32(key) : 0u);
    return (u64(high) << 32) | low;
}
