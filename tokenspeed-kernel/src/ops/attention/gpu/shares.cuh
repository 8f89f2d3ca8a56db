// How decode divides a batch's keys into equal shares. It reads the real lengths on the device, so
// a graph stays balanced as they change.
//
// The sequences are laid end to end on a line, each as long as its cost: its chunks of keys, plus
// what starting it takes. A share is one stretch of that line. Positions on it count
// 1 / `shares` of a chunk, so each share is exactly as many of them as the line has chunks.
#pragma once

#include <tokenspeed/tensors.cuh>

using namespace tokenspeed;

constexpr int CHUNK_KEYS = 16;
// The time from the end of one sequence until the next one's keys arrive, in chunks.
constexpr int START_COST = 6;

// `Batch` of decode.rs.
struct Batch {
    Indices seq_lens;
    u32 sequences;
    u32 shares;
    u32 max_len;  // that the page table has room for
    u32 window;
};

// The keys of a sequence that its query sees. A length out of range has none.
struct Visible {
    u32 first;
    u32 end;
    bool is_out_of_range;

    TS_DEVICE Visible(const Batch& batch, Index len) {
        is_out_of_range = !len.is_below(batch.max_len + 1);
        end = is_out_of_range ? 0 : len.low;
        first = max(end, batch.window) - batch.window;
    }

    TS_DEVICE u32 chunks() const { return (end - first + CHUNK_KEYS - 1) / CHUNK_KEYS; }
    TS_DEVICE u32 cost() const { return chunks() + START_COST; }
};

// The part of one sequence that lies in one share.
struct Segment {
    u32 sequence;
    u32 first_key;
    u32 end_key;
    bool is_out_of_range;
    // Where the sequence lies on the line.
    u64 start;
    u64 end;
};

// A walk through one share. Every warp makes it alike, with all its lanes.
struct Share {
    const Batch& batch;
    u32 index;
    u64 length = 0;
    // The next sequence, and where it starts.
    u32 sequence = 0;
    u64 position = 0;

    TS_DEVICE Share(const Batch& batch, u32 index) : batch(batch), index(index) {
        // So many loads are issued before the first is needed.
        constexpr int IN_FLIGHT = 4;
#pragma unroll 1
        for (u32 first = 0; first < batch.sequences; first += IN_FLIGHT * WARP_SIZE) {
            Index lens[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) lens[i] = own_len(first + i * WARP_SIZE);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                length += __reduce_add_sync(ALL_LANES, own_cost(first + i * WARP_SIZE, lens[i]));
            }
        }
        if (batch.sequences > 1) skip_earlier_sequences();
    }

    TS_DEVICE u64 start() const { return index * length; }
    TS_DEVICE u64 end() const { return start() + length; }
    TS_DEVICE bool has_next() const { return position < end() && sequence < batch.sequences; }

    TS_DEVICE Segment next() {
        const Visible keys(batch, batch.seq_lens.load(sequence));
        const u64 span = u64(keys.cost()) * batch.shares;
        // Both shares at a boundary work it out alike, so its rounding does no harm.
        const auto key_at = [&](u64 at) {
            if (at <= position) return keys.first;
            if (at >= position + span) return keys.end;
            const float part = __fdividef(float(at - position), float(span));
            const u32 chunk = __float2uint_rn(__fmul_rn(part, keys.chunks()));
            return min(keys.first + chunk * CHUNK_KEYS, keys.end);
        };
        const Segment segment = {sequence, key_at(start()), key_at(end()), keys.is_out_of_range,
                                 position, position + span};
        sequence += 1;
        position = segment.end;
        return segment;
    }

    TS_DEVICE bool has_all_of(const Segment& segment) const {
        return segment.start >= start() && segment.end <= end();
    }
    // The shares that have the other segments of its sequence.
    TS_DEVICE u32 first_share_of(const Segment& segment) const { return segment.start / length; }
    TS_DEVICE u32 last_share_of(const Segment& segment) const { return (segment.end - 1) / length; }

  private:
    // Of the lane's sequence among the 32 from `first` on.
    TS_DEVICE Index own_len(u32 first) const {
        return batch.seq_lens.load(min(first + lane_index(), batch.sequences - 1));
    }
    TS_DEVICE u32 own_cost(u32 first, Index len) const {
        return first + lane_index() < batch.sequences ? Visible(batch, len).cost() : 0;
    }

    // Moves on to the first sequence that ends after the share starts.
    TS_DEVICE void skip_earlier_sequences() {
        int skipped;
#pragma unroll 1
        do {
            const u32 cost = own_cost(sequence, own_len(sequence));
            u32 costs_so_far = cost;
#pragma unroll
            for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
                const u32 earlier = __shfl_up_sync(ALL_LANES, costs_so_far, distance);
                if (lane_index() >= distance) costs_so_far += earlier;
            }
            const bool is_earlier = position + u64(costs_so_far) * batch.shares <= start();
            skipped = __popc(__ballot_sync(ALL_LANES, is_earlier && cost > 0));
            sequence += skipped;
            position += u64(__reduce_add_sync(ALL_LANES, is_earlier ? cost : 0)) * batch.shares;
        } while (skipped == WARP_SIZE);
    }
};
