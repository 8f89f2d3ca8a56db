// How a batch's keys are divided into equal shares. It reads the real lengths on the device, so a
// graph stays balanced as they change.
//
// The sequences are laid end to end on a line, each as long as its cost: its steps of keys, plus
// what starting it takes. A share is one stretch of that line. Positions on it count
// 1 / `shares` of a step, so each share is exactly as many of them as the line has steps.
#pragma once

#include "partials.cuh"

// `Batch` of shares.rs.
struct Batch {
    Indices seq_lens;
    u32 sequences;
    u32 shares;
    // With fewer steps in all, merging would cost more than it saves, and each sequence has one
    // share.
    u32 least_steps_to_split;
    u32 max_len;
    u32 window;  // the last keys that any of a sequence's queries sees

    // Only the first block does it: with every block asking for the same lines, L2 falls behind.
    TS_DEVICE void prefetch_lengths() const {
        if (blockIdx.x > 0 || blockIdx.y > 0) return;
        constexpr u32 SECTOR_LENGTHS = 32 / sizeof(u64);
#pragma unroll 1
        for (u32 first = threadIdx.x * SECTOR_LENGTHS; first < sequences;
             first += blockDim.x * SECTOR_LENGTHS) {
            prefetch_line_to_l2(seq_lens.skip(first).words);
        }
    }
};

// The part of one sequence that lies in one share.
struct Segment {
    u32 sequence;
    // The keys that any of the sequence's queries sees. It has none if its length is out of range.
    KeyRange seen;
    bool is_out_of_range;
    // Whole steps, from a multiple of their size on.
    u32 first_key;
    u32 steps;
    // Where the sequence lies on the line.
    u64 start;
    u64 end;

    // For a kernel that must take a step to have an output: with no keys, one past the last.
    template <int STEP_KEYS>
    TS_DEVICE Segment with_a_step() const {
        Segment stepping = *this;
        if (steps == 0) {
            stepping.first_key = ceil_div(seen.to, STEP_KEYS) * STEP_KEYS;
            stepping.steps = 1;
        }
        return stepping;
    }
};

// A walk through one share. Every warp makes it alike, with all its lanes.
//
// START_COST is the time from the end of one sequence until the next one's keys arrive, in steps.
template <u32 STEP_KEYS, u32 START_COST>
struct Share {
    const Batch& batch;
    u32 index;
    u32 shares;
    u64 length = 0;
    // The next sequence, and where it starts.
    u32 sequence = 0;
    u64 position = 0;

    TS_DEVICE Share(const Batch& batch, u32 index) : batch(batch), index(index) {
        // So many loads are issued before the first is needed.
        constexpr int LOADS = 4;
        // A run is 32 sequences. This is where run number `lane` starts, in steps.
        u64 own_run_start = 0;
#pragma unroll 1
        for (u32 first = 0; first < batch.sequences; first += LOADS * WARP_SIZE) {
            Index lens[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) lens[i] = own_len(first + i * WARP_SIZE);
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                const u32 run = first + i * WARP_SIZE;
                const u32 run_cost = __reduce_add_sync(ALL_LANES, own_cost(run, lens[i]));
                length += run_cost;
                if (run < lane_index() * WARP_SIZE) own_run_start += run_cost;
            }
        }
        const u64 steps = length - u64(START_COST) * batch.sequences;
        shares = steps < batch.least_steps_to_split ? batch.sequences : batch.shares;
        if (index >= shares) {
            sequence = batch.sequences;
        } else if (batch.sequences > 1) {
            if (batch.sequences > WARP_SIZE) skip_earlier_runs(own_run_start * shares);
            skip_earlier_sequences();
        }
    }

    TS_DEVICE u64 start() const { return index * length; }
    TS_DEVICE u64 end() const { return start() + length; }
    TS_DEVICE bool has_next() const { return position < end() && sequence < batch.sequences; }

    TS_DEVICE Segment next() {
        const Index len = batch.seq_lens.load(sequence);
        const KeyRange seen = seen_of(len);
        const u32 steps = steps_of(seen);
        const u64 span = u64(steps + START_COST) * shares;
        // Both shares at a boundary work it out alike, so its rounding does no harm.
        const auto step_at = [&](u64 at) {
            const u64 inside = max(at, position) - position;
            const float part = __fdividef(float(inside), float(span));
            const u32 nearest = min(__float2uint_rn(__fmul_rn(part, steps)), steps);
            return max(nearest, inside >= span ? steps : 0);
        };
        const u32 first_step = step_at(start());
        const Segment segment = {sequence,
                                 seen,
                                 !len.is_below(batch.max_len + 1),
                                 (seen.from / STEP_KEYS + first_step) * STEP_KEYS,
                                 step_at(end()) - first_step,
                                 position,
                                 position + span};
        sequence += 1;
        position = segment.end;
        return segment;
    }

    TS_DEVICE bool has_beginning_of(const Segment& segment) const {
        return segment.start >= start();
    }
    TS_DEVICE bool has_all_of(const Segment& segment) const {
        return has_beginning_of(segment) && segment.end <= end();
    }

    TS_DEVICE Splits splits_of(const Segment& segment) const {
        const u32 first_share = share_at(segment.start);
        const u32 last_share = share_at(segment.end - 1);
        return {first_share, last_share - first_share + 1};
    }

    // Tells the kernel that merges, if there is one. The blocks of one unit call it for each
    // segment.
    TS_DEVICE void report_splits(const Segment& segment, const Partials& partials) const {
        if (partials.splits && has_beginning_of(segment) && lane_index() == 0) {
            partials.splits[segment.sequence] = splits_of(segment);
        }
    }

  private:
    // A division of 64 bits is slow. The quotient is small, so fp32 comes within a half of it.
    TS_DEVICE u32 share_at(u64 at) const {
        const u32 nearest = __float2uint_rn(__fdividef(float(at), float(length)));
        return nearest * length > at ? nearest - 1 : nearest;
    }

    TS_DEVICE KeyRange seen_of(Index len) const {
        const u32 keys = len.is_below(batch.max_len + 1) ? len.low : 0;
        return {int(max(keys, batch.window) - batch.window), int(keys)};
    }
    static TS_DEVICE u32 steps_of(KeyRange seen) {
        return (seen.to + STEP_KEYS - 1) / STEP_KEYS - seen.from / STEP_KEYS;
    }

    // Of the lane's sequence among the 32 from `first` on.
    TS_DEVICE Index own_len(u32 first) const {
        return batch.seq_lens.load(min(first + lane_index(), batch.sequences - 1));
    }
    TS_DEVICE u32 own_cost(u32 first, Index len) const {
        // With a branch, ptxas would put the length's load behind it.
        const u32 exists = first + lane_index() < batch.sequences;
        return exists * (steps_of(seen_of(len)) + START_COST);
    }

    // Moves on to the last of the first 32 runs that starts no later than the share.
    TS_DEVICE void skip_earlier_runs(u64 own_run_position) {
        const u32 skipped = __popc(__ballot_sync(ALL_LANES, own_run_position <= start())) - 1;
        sequence = skipped * WARP_SIZE;
        position = __shfl_sync(ALL_LANES, own_run_position, skipped);
    }

    // Moves on to the first sequence that ends after the share starts.
    TS_DEVICE void skip_earlier_sequences() {
        int skipped;
#pragma unroll 1
        do {
            const u32 cost = own_cost(sequence, own_len(sequence));
            const u32 costs_so_far = warp_inclusive_sum(cost);
            const bool is_earlier = position + u64(costs_so_far) * shares <= start();
            skipped = __popc(__ballot_sync(ALL_LANES, is_earlier && cost > 0));
            sequence += skipped;
            position += u64(__reduce_add_sync(ALL_LANES, is_earlier ? cost : 0)) * shares;
        } while (skipped == WARP_SIZE);
    }
};
