// A warp that loads every second panel of one part of the stages.
#pragma once

#include <tokenspeed/cache.cuh>

#include "../boxes.cuh"
#include "block.cuh"

template <class Part, class Parts, int FIRST_PANEL>
struct Producer {
    const Params& p;
    const TensorMap& cache;  // [pages, slots of a page, elements]
    const Memory memory;
    const int warp;  // among the part's loaders

    TS_DEVICE bool reports() const { return FIRST_PANEL == 0 && warp == 0; }

    // From `row` of a step on.
    TS_DEVICE Box own_box(const Segment& segment, u32 step, u32 row) const {
        const u32 first_key = segment.first_key + step * STEP_KEYS;
        return Box::of_lane(p.paging, segment.sequence, segment.seen, first_key + row,
                            first_key + STEP_KEYS, p.box_keys);
    }

    TS_DEVICE void load(Parts& stages, const Segment& segment, u32 step) const {
        const u64 policy = evict_first();
        Box own = own_box(segment, step, 0);
        bool has_wrong_page = own.has_wrong_page;
        const u32 stage = stages.wait_until_empty();
        int box = 0;
#pragma unroll 1
        for (u32 row = 0; row < STEP_KEYS; row += p.box_keys, ++box) {
            if (box == WARP_SIZE) {
                own = own_box(segment, step, row);
                has_wrong_page |= own.has_wrong_page;
            }
            const int slot = __shfl_sync(ALL_LANES, own.slot, box);
            const int page = __shfl_sync(ALL_LANES, own.page, box);
            if (!elect_one()) continue;
#pragma unroll 1
            for (int panel = warp; panel < Part::COUNT; panel += LOADERS_PER_PART) {
                tma_load(stage + panel * Part::PANEL_BYTES + row * SWIZZLE_BYTES, cache,
                         int3{(FIRST_PANEL + panel) * PANEL_COLUMNS, slot, page}, stages.full(),
                         policy);
            }
        }

        has_wrong_page = __any_sync(ALL_LANES, has_wrong_page);
        if (elect_one()) {
            if (reports()) memory.notes(stages.next.stage).has_wrong_page = has_wrong_page;
            const int own_panels = ceil_div(Part::COUNT - warp, LOADERS_PER_PART);
            stages.full().arrive_and_expect(own_panels * Part::PANEL_BYTES);
        }
        stages.advance();
    }

    TS_DEVICE void run(Parts stages) const {
        StepShare share(p.batch, blockIdx.y);
#pragma unroll 1
        while (share.has_next()) {
            const Segment segment = share.next().with_a_step<STEP_KEYS>();
#pragma unroll 1
            for (u32 step = 0; step < segment.steps; ++step) load(stages, segment, step);
            if (blockIdx.x == 0 && reports()) share.report_splits(segment, p.partials);
        }
    }
};
