// Which keys a query sees, and where they lie in a paged cache.
#pragma once

#include <tokenspeed/tensors.cuh>

#include "../../divisor.cuh"

// Keys of one sequence, from `from` up to but not including `to`.
struct KeyRange {
    int from;
    int to;

    TS_DEVICE bool has(int key) const { return key >= from && key < to; }
    TS_DEVICE bool meets(int first, int count) const { return first + count > from && first < to; }
};

// `Mask` of params.rs.
struct Mask {
    int window;  // with none, longer than any sequence
    int is_causal;

    // `Heads::visible_to`, for a query that has `later_queries` after it.
    TS_DEVICE KeyRange visible(int keys, int later_queries) const {
        const int up_to_own = max(keys - later_queries, 0);
        return {max(up_to_own - window, 0), is_causal ? up_to_own : keys};
    }
};

// `Paging` of params.rs.
struct Paging {
    Indices table;  // null if the keys are packed
    u64 table_pitch;
    u32 pages;
    Divisor page_size;
    u32 max_len;  // that the table has room for

    TS_DEVICE bool has_table() const { return table.words; }

    // A key past the table's room gives the last entry.
    TS_DEVICE Indices entry_of(u32 sequence, u32 key) const {
        const u32 column = page_size.divide(min(key, max_len - 1)).quotient;
        return table.skip(sequence * table_pitch + column);
    }
    TS_DEVICE Index page_of(u32 sequence, u32 key) const { return entry_of(sequence, key).load(0); }
    TS_DEVICE u32 slot_of(u32 key) const { return page_size.divide(key).remainder; }
};
