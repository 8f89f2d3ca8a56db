// What the prefill kernels share: their arguments, and which queries a block takes.
#pragma once

#include "softmax.cuh"

// `Params` of prefill.rs.
struct Params {
    const u16 *q, *k, *v;
    u16* out;
    const int* cu_seqlens;
    Heads heads;
    int batch, tokens;
};

// ROWS queries of one head of one sequence.
//
// Sequence b has the tiles from cu_seqlens[b] / ROWS + b on, which are enough for any lengths, so
// the grid needs none of them. Late tiles see the most keys, and go first.
template <int ROWS>
struct Tile {
    int head, kv_head;
    int start, len;  // of the sequence
    int first;       // the first query, within the sequence

    INLINE Tile(const Params& p) {
        const u32 index = (gridDim.x - 1 - blockIdx.x) / p.heads.q, lane = threadIdx.x % 32;
        const auto offset = [&](u32 sequence) {
            return min(u32(p.cu_seqlens[sequence]), u32(p.tokens));
        };
        u32 sequence = 0;
#pragma unroll 1
        for (u32 count = p.batch; count > 1;) {
            const u32 step = (count + 31) / 32, probe = sequence + lane * step;
            const u32 skipped =
                step * __popc(__ballot_sync(~0u, lane > 0 && lane * step < count &&
                                                     offset(probe) / ROWS + probe <= index));
            sequence += skipped, count = min(step, count - skipped);
        }
        head = blockIdx.x % p.heads.q, kv_head = head / (p.heads.q / p.heads.kv);
        start = offset(sequence), len = max(int(offset(sequence + 1)) - start, 0);
        first = min(index - start / ROWS - sequence, u32(ceil_div(len, ROWS))) * ROWS;
    }

    INLINE bool is_empty() const { return first >= len; }
    INLINE int first_key(const Params& p) const {
        return max(first + 1 - p.heads.window, 0) / ROWS * ROWS;
    }
};

// The keys, counted from `key`, that a lane's two queries see. The warp's first query is `query`.
struct Visible {
    int from[2], to[2];

    INLINE Visible(int query, int key, int window) {
        UNROLL for (int half = 0; half < 2; ++half) {
            to[half] = query + threadIdx.x % 32 / 4 + 8 * half + 1 - key;
            from[half] = max(to[half] - window, 0);
        }
    }
};
