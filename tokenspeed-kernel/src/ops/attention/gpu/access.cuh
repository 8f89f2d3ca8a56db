// How the kernels for sm_80 and later touch global memory: by vectors, or in a module that is built
// with -DUNALIGNED by single elements, which takes any address and stride.
#pragma once

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>

using namespace tokenspeed;

#ifdef UNALIGNED
constexpr bool IS_ALIGNED = false;
#else
constexpr bool IS_ALIGNED = true;
#endif

TS_DEVICE u32 load_pair(const u16* from) {
    if constexpr (IS_ALIGNED) {
        return *reinterpret_cast<const u32*>(from);
    } else {
        return from[0] | (u32(from[1]) << 16);
    }
}

TS_DEVICE void store_pair(u16* to, u32 pair) {
    if constexpr (IS_ALIGNED) {
        *reinterpret_cast<u32*>(to) = pair;
    } else {
        to[0] = u16(pair);
        to[1] = u16(pair >> 16);
    }
}

TS_DEVICE void store_two_pairs(u16* to, uint2 pairs) {
    if constexpr (IS_ALIGNED) {
        *reinterpret_cast<uint2*>(to) = pairs;
    } else {
        store_pair(to, pairs.x);
        store_pair(to + 2, pairs.y);
    }
}

// As `copy_async`. By elements it is done on return, which the waits and barriers for cp.async also
// cover.
template <class Bits>
TS_DEVICE void copy_vector(u32 to, const Bits* from, bool is_valid) {
    if constexpr (IS_ALIGNED) {
        copy_async(to, from, is_valid);
    } else {
        constexpr int PER_WORD = sizeof(u32) / sizeof(Bits);
        u32 words[4] = {};
        if (is_valid) {
#pragma unroll
            for (int i = 0; i < 4 * PER_WORD; ++i) {
                words[i / PER_WORD] |= u32(from[i]) << (i % PER_WORD * 8 * sizeof(Bits));
            }
        }
        *shared_pointer<uint4>(to) = {words[0], words[1], words[2], words[3]};
    }
}
