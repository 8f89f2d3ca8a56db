// The layout of tiles in shared memory.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// The 128-byte swizzle of TMA and wgmma: rows of 128 bytes, in a pattern that repeats every 8 rows.
constexpr int SWIZZLE_BYTES = 128;
constexpr int SWIZZLE_ROWS = 8;
constexpr u32 SWIZZLE_ALIGNMENT = SWIZZLE_ROWS * SWIZZLE_BYTES;

// The offset of a row's 16-byte vector in a tile, such that ldmatrix meets no bank conflict.
template <int ROW_BYTES>
TS_DEVICE u32 swizzled(int row, int vector) {
    static_assert(ROW_BYTES % SWIZZLE_BYTES == 0, "a row holds whole swizzle patterns");
    return row * ROW_BYTES + (vector ^ (row % SWIZZLE_ROWS)) * VECTOR_BYTES;
}

// The first address from `shared` on at which TMA and wgmma can have a swizzled tile.
TS_DEVICE u32 align_for_swizzle(const void* shared) {
    return (shared_address(shared) + (SWIZZLE_ALIGNMENT - 1)) & ~(SWIZZLE_ALIGNMENT - 1);
}

}  // namespace tokenspeed
