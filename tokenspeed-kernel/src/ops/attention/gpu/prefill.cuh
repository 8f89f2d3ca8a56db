// What the prefill kernels share: their arguments, and which queries a block takes.
#pragma once

#include <tokenspeed/tensors.cuh>

#include "softmax.cuh"

// `Params` of prefill.rs.
struct Params {
    HeadTensor<const u16> q;
    HeadTensor<const u16> k;
    HeadTensor<const u16> v;
    HeadTensor<u16> out;
    Indices cu_seqlens;
    HeadParams heads;
    int batch;
    int tokens;

    // A sequence's first token, kept inside the tensors.
    TS_DEVICE u32 start_of(u32 sequence) const { return cu_seqlens.load(sequence).at_most(tokens); }
};

// ROWS queries of one head of one sequence.
//
// Sequence b has the tiles from cu_seqlens[b] / ROWS + b on, which are enough for any lengths, so
// the grid needs none of them. Late tiles see the most keys, and go first.
template <int ROWS>
struct QueryTile {
    int head;
    int kv_head;
    int sequence_start;
    int sequence_len;
    int first_query;  // within the sequence

    TS_DEVICE QueryTile(const Params& p) {
        const u32 tile = (gridDim.x - 1 - blockIdx.x) / p.heads.q;
        const u32 sequence = sequence_of(p, tile);
        head = blockIdx.x % p.heads.q;
        kv_head = head / (p.heads.q / p.heads.kv);
        sequence_start = p.start_of(sequence);
        sequence_len = max(int(p.start_of(sequence + 1)) - sequence_start, 0);
        const u32 tile_in_sequence = tile - sequence_start / ROWS - sequence;
        first_query = min(tile_in_sequence, u32(ceil_div(sequence_len, ROWS))) * ROWS;
    }

    TS_DEVICE bool is_empty() const { return first_query >= sequence_len; }

    // The start of the first tile of keys that any of these queries sees.
    TS_DEVICE int first_key(const Params& p) const {
        return max(first_query + 1 - p.heads.window, 0) / ROWS * ROWS;
    }

    // A 32-ary search, in which each lane probes one sequence per round.
    static TS_DEVICE u32 sequence_of(const Params& p, u32 tile) {
        const u32 lane = lane_index();
        u32 sequence = 0;
        u32 candidates = p.batch;
#pragma unroll 1
        while (candidates > 1) {
            const u32 step = (candidates + WARP_SIZE - 1) / WARP_SIZE;
            const u32 probe = sequence + lane * step;
            const bool has_started =
                lane > 0 && lane * step < candidates && p.start_of(probe) / ROWS + probe <= tile;
            const u32 skipped = step * __popc(__ballot_sync(ALL_LANES, has_started));
            sequence += skipped;
            candidates = min(step, candidates - skipped);
        }
        return sequence;
    }
};

// The keys that a lane's two queries see, counted from `first_key`.
struct VisibleKeys {
    int from[2];
    int to[2];

    TS_DEVICE VisibleKeys(int warp_first_query, int first_key, int window) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            to[half] = warp_first_query + lane_index() / QUERY_LANES + 8 * half + 1 - first_key;
            from[half] = max(to[half] - window, 0);
        }
    }
};
