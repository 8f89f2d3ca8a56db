// The boxes in which TMA loads a step's keys from a paged cache. Each lies in one page.
#pragma once

#include "../../tma_4d.cuh"
#include "keys.cuh"

struct Box {
    // Past the last if no query sees its keys, or if it is wrong. A load then gives zeros.
    u32 page;
    u32 slot;
    bool has_wrong_page;

    // Each lane finds one of the 32 boxes from `first_key` on, if it starts before `end_key`.
    static TS_DEVICE Box of_lane(const Paging& paging, u32 sequence, KeyRange seen, u32 first_key,
                                 u32 end_key, u32 box_keys) {
        const u32 key = first_key + lane_index() * box_keys;
        const bool is_used = key < end_key && seen.meets(key, box_keys);
        const Index entry = paging.page_of(sequence, key);
        const u32 page = is_used ? entry.at_most(paging.pages) : paging.pages;
        return {page, paging.slot_of(key), is_used && page == paging.pages};
    }
};
