// How the partials of a segment become outputs: merged over a block's warps, over its cluster, and
// over the shares.
#pragma once

#include <tokenspeed/sync.cuh>

#include "inbox.cuh"

// Each warp has left its partials at the start of its ring.
template <class T, int STEP_KEYS, int RING_BYTES>
struct Merger {
    static_assert(MAX_THREADS / WARP_SIZE <= IN_FLIGHT,
                  "a thread loads all warps' partials at once");
    static_assert(UNIT_ROWS * PARTIAL_FLOATS * sizeof(float) <= RING_BYTES,
                  "a warp's ring has room for its partials");

    const Params& p;
    const Unit& unit;
    const StepShare<STEP_KEYS>& share;
    const Segment& segment;
    u8* shared;

    // Every thread of the cluster must call it. On return the block may fill its rings again.
    TS_DEVICE void run(Inbox& inbox) const {
        inbox.wait_until_open();
        __syncthreads();
#pragma unroll 1
        for (u32 at = MERGED_ELEMENTS * threadIdx.x; at < elements();
             at += MERGED_ELEMENTS * blockDim.x) {
            const Partial merged = of_warps(at);
            if (inbox.is_used()) {
                inbox.post(merged, at);
            } else {
                deliver(merged, at);
            }
        }
        if (inbox.is_used()) {
            inbox.wait_until_full(slice_end() - slice_start());
            for_own_elements(Team{0},
                             [&](u32 at) { deliver(inbox.merged(at - slice_start()), at); });
        }

        if (!share.has_all_of(segment) && !p.partials.splits) {
            merge_shares();
        } else if (share.has_next()) {
            __syncthreads();
        }
    }

  private:
    // The unit's elements are numbered row after row.
    TS_DEVICE u32 elements() const { return unit.rows * DIM; }
    TS_DEVICE QueryRow row_of(u32 at) const {
        return unit.query_row(p, segment.sequence, at / DIM);
    }
    TS_DEVICE float* partial_of(u32 warp, u32 at) const {
        return reinterpret_cast<float*>(shared + warp * RING_BYTES) + at / DIM * PARTIAL_FLOATS;
    }

    TS_DEVICE u32 slice_start() const { return min(unit.rank * p.slice.value, elements()); }
    TS_DEVICE u32 slice_end() const { return min(slice_start() + p.slice.value, elements()); }

    // Calls `visit` for the team's elements of the block's slice.
    template <class Visit>
    TS_DEVICE void for_own_elements(Team team, Visit visit) const {
#pragma unroll 1
        for (u32 at = slice_start() + MERGED_ELEMENTS * team.index(); at < slice_end();
             at += MERGED_ELEMENTS * blockDim.x >> team.size_log2) {
            visit(at);
        }
    }

    TS_DEVICE Partial of_warps(u32 at) const {
        Partial merged;
        merged.merge_some(blockDim.x / WARP_SIZE, [&](u32 warp) {
            const float* partial = partial_of(warp, at);
            const float2 stats = reinterpret_cast<const float2&>(partial[DIM]);
            return Partial{reinterpret_cast<const float4&>(partial[at % DIM]), {stats.x, stats.y}};
        });
        return merged;
    }

    // To the output, or to the share's partials if the sequence is split.
    TS_DEVICE void deliver(const Partial& merged, u32 at) const {
        const QueryRow row = row_of(at);
        if (share.has_all_of(segment)) {
            merged.finish<T>(p.outputs, row, at % DIM);
            return;
        }
        float* partial =
            p.partials.of(share.index, share.has_beginning_of(segment), row.token, row.head);
        reinterpret_cast<float4&>(partial[at % DIM]) = merged.sums;
        // Each slice of a row needs its RowStats before the others may be there.
        store_stats(partial + DIM, merged.stats);
    }

    // Merges the slice of the sequence's segments, if this block is the last to have finished its
    // own.
    TS_DEVICE void merge_shares() const {
        const Splits splits = share.splits_of(segment);
        u32* counter = p.counters + splits.first_share * gridDim.x + blockIdx.x;
        if (!is_last_block(counter, splits.count)) return;

        const Team team = {p.team_size_log2};
        for_own_elements(team, [&](u32 at) {
            const QueryRow row = row_of(at);
            const Partial merged = team.merge(p.partials, splits, row.token, row.head, at % DIM);
            if (team.member() == 0) merged.finish<T>(p.outputs, row, at % DIM);
        });
    }
};
