// How a warp copies 16 keys and their values to shared memory, on sm_80 and later. There each key
// is one swizzled row with its value after it.
#pragma once

#include <tokenspeed/swizzle.cuh>
#include <tokenspeed/tensors.cuh>

#include "access.cuh"

constexpr int CHUNK_KEYS = 16;

// Another lane's pointer. The whole warp must call it.
template <class Element>
TS_DEVICE const Element* of_lane(const Element* own, int lane) {
    const u64 address = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), lane);
    return reinterpret_cast<const Element*>(address);
}

template <class Cached, int KEY_DIM, int VALUE_DIM>
struct Chunks {
    using Bits = typename Cached::Bits;

    static constexpr int VECTOR_ELEMENTS = VECTOR_BYTES / sizeof(Bits);
    static constexpr int KEY_VECTORS = KEY_DIM / VECTOR_ELEMENTS;
    static constexpr int VALUE_VECTORS = VALUE_DIM / VECTOR_ELEMENTS;
    static constexpr int ROW_BYTES = (KEY_VECTORS + VALUE_VECTORS) * VECTOR_BYTES;
    static constexpr int BYTES = CHUNK_KEYS * ROW_BYTES;
    // The lanes that copy one row: a line of the cache at a time, if it has one.
    static constexpr int ROW_LANES = KEY_VECTORS < 8 ? KEY_VECTORS : 8;

    // The lower half of the warp finds the keys, and the upper half the values.
    const Bits* head;
    u64 page_stride;
    u64 slot_stride;

    TS_DEVICE Chunks(const PagedCache<const u8>& keys, const PagedCache<const u8>& values,
                     u32 kv_head) {
        const PagedCache<const u8> own = lane_index() < CHUNK_KEYS ? keys : values;
        head = reinterpret_cast<const Bits*>(own.data) + kv_head * own.head_stride;
        page_stride = own.page_stride;
        slot_stride = own.slot_stride;
    }

    // The key of a chunk whose place this lane gives.
    static TS_DEVICE int own_key() { return lane_index() % CHUNK_KEYS; }

    // A key that is not present gets zeros.
    TS_DEVICE void copy(u32 to, bool is_present, u32 page, u32 slot) const {
        const Bits* own = is_present ? head + (page * page_stride + slot * slot_stride) : head;
        const u32 present_rows = __ballot_sync(ALL_LANES, is_present);
#pragma unroll IS_ALIGNED ? CHUNK_KEYS : 1
        for (int first_row = 0; first_row < CHUNK_KEYS; first_row += WARP_SIZE / ROW_LANES) {
            const int row = first_row + lane_index() / ROW_LANES;
            const bool is_valid = present_rows >> row & 1;
            copy_part<0, KEY_VECTORS>(to, first_row, of_lane(own, row), is_valid);
            copy_part<KEY_VECTORS, VALUE_VECTORS>(to, first_row, of_lane(own, CHUNK_KEYS + row),
                                                  is_valid);
        }
    }

  private:
    template <int FIRST_VECTOR, int VECTORS>
    static TS_DEVICE void copy_part(u32 chunk, int first_row, const Bits* from, bool is_valid) {
        const int own_vector = lane_index() % ROW_LANES;
        // The lane's row and vector share no bits with the constant ones, so each pair is swizzled
        // alone. That leaves two registers for all of a chunk's addresses.
        const u32 own_part = swizzled<ROW_BYTES>(lane_index() / ROW_LANES, own_vector);
        const u32 constant_part = swizzled<ROW_BYTES>(first_row, FIRST_VECTOR);
        const u32 in_line = constant_part % SWIZZLE_BYTES;
        const u32 to = chunk + (own_part ^ in_line) + (constant_part - in_line);
        // The swizzle repeats from line to line.
#pragma unroll IS_ALIGNED ? VECTORS : 1
        for (int vector = 0; vector < VECTORS; vector += ROW_LANES) {
            copy_vector(to + vector * VECTOR_BYTES, from + (own_vector + vector) * VECTOR_ELEMENTS,
                        is_valid);
        }
    }
};
