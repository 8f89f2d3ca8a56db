// Strided tensors as kernel arguments. The Rust structs of the same names, in `launch`, fill them.
//
// Strides count elements, and the innermost is 1. That of a dimension of size 1 means nothing.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// [rows, columns]
template <class Element>
struct Matrix {
    Element* data;
    u64 pitch;

    TS_DEVICE Element* row(size_t index) const { return data + index * pitch; }
};

// [tokens, heads, head size]
template <class Element>
struct HeadTensor {
    Element* data;
    u64 token_stride;
    u64 head_stride;

    TS_DEVICE Element* head(u32 token, u32 index) const {
        return data + (token * token_stride + index * head_stride);
    }
};

// [pages, slots of a page, heads, head size]
template <class Element>
struct PagedCache {
    Element* data;
    u64 page_stride;
    u64 slot_stride;
    u64 head_stride;

    TS_DEVICE Element* head(u32 page, u32 slot, u32 index) const {
        return data + (index * head_stride + slot * slot_stride + page * page_stride);
    }
};

// An index that may have had 64 bits. Nothing looks at its words before it is used, so that a
// kernel can load it well ahead.
struct Index {
    u32 low;
    u32 high;

    // A negative int32 reads as 2³¹ or more.
    TS_DEVICE bool is_below(u32 limit) const { return high == 0 && low < limit; }
    TS_DEVICE u32 at_most(u32 limit) const { return high == 0 ? min(low, limit) : limit; }
};

// A tensor of int32, uint32 or int64.
struct Indices {
    // As int32 and as int64, it is stored as -1.
    static constexpr u32 NONE = ~0u;

    u32* words;
    u32 is_wide;  // 1 for int64, else 0

    // The same tensor from element `count` on.
    TS_DEVICE Indices skip(size_t count) const { return {words + (count << is_wide), is_wide}; }

    // In assembly, so that the compiler neither branches for the high word nor moves a load towards
    // its use.
    TS_DEVICE Index load(u32 at) const {
        Index index = {};
        asm volatile(
            "{ .reg .pred wide; setp.ne.u32 wide, %3, 0;"
            " ld.global.u32 %0, [%2]; @wide ld.global.u32 %1, [%2+4]; }"
            : "=r"(index.low), "+r"(index.high)
            : "l"(__cvta_generic_to_global(words + size_t(at) * (1 + is_wide))), "r"(is_wide)
            : "memory");
        return index;
    }

    TS_DEVICE void store(u32 at, u32 value) const {
        u32* index = words + size_t(at) * (1 + is_wide);
        index[0] = value;
        if (is_wide) index[1] = value == NONE ? NONE : 0;
    }
};

}  // namespace tokenspeed
