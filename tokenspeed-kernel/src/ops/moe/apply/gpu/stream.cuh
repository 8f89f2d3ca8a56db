// How a warp of mma.cu brings its slabs through shared memory, a step at a time.
#pragma once

#include <tokenspeed/async_copy.cuh>

#include "formats.cuh"

// What a step has of each row. Eight lanes copy it, as half lines take twice the requests in L2.
constexpr int STEP_BYTES = 128;
constexpr int ROW_LANES = STEP_BYTES / VECTOR_BYTES;
// What a lane reads of each of its rows.
constexpr int STEP_VECTORS = ROW_LANES / QUAD;

// The bytes of a row from `offset` on, with zeros past its end. The row may start anywhere.
static __device__ __noinline__ uint4 load_bytes(const u8* row, u32 offset, u32 row_bytes) {
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < VECTOR_BYTES; ++i) {
        if (offset + i < row_bytes) words[i / 4] |= u32(row[offset + i]) << (i % 4 * 8);
    }
    return {words[0], words[1], words[2], words[3]};
}

// Keeps the compiler from taking an address apart, and adding its parts up again at every step.
template <class Element>
TS_DEVICE const Element* computed_once(const Element* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// Odd rows swap their halves, so that two quads read from different banks.
TS_DEVICE u32 in_stage(u32 row, u32 vector) {
    return row * STEP_BYTES + (vector ^ row % 2 * QUAD) * VECTOR_BYTES;
}

// A step has SLABS neighbouring slabs, and so twice as many halves.
template <class Weights, int SLABS, bool IS_ALIGNED>
class WeightStream {
  public:
    static constexpr int ALL_HALVES = SLABS * HALVES;
    static constexpr int STAGE_BYTES = SLABS * MMA_M * STEP_BYTES;
    static constexpr int RING_BYTES = 2 * STAGE_BYTES;
    static constexpr int VECTOR_K = VECTOR_BYTES * 8 / Weights::BITS;
    static constexpr int STEP_K = ROW_LANES * VECTOR_K;
    static constexpr int STEP_SCALES = STEP_K > Weights::SCALE_K ? STEP_VECTORS : 1;

    // Where a lane's first vector starts in a step.
    static TS_DEVICE u32 own_k() { return lane_index() % QUAD * VECTOR_K; }

    // A lane's view of a step.
    struct Step {
        u32 first_k;
        u32 stage;
        u32 scales[STEP_SCALES][ALL_HALVES];

        static TS_DEVICE u32 own_vector(int i) { return i * QUAD + lane_index() % QUAD; }

        TS_DEVICE u32 k_of(int i) const { return first_k + own_vector(i) * VECTOR_K; }
        TS_DEVICE u32 scale(int i, int half) const { return scales[i % STEP_SCALES][half]; }
        TS_DEVICE uint4 vector(int i, int half) const {
            const u32 in_half = in_stage(lane_index() / QUAD, own_vector(i));
            return *shared_pointer<const uint4>(stage + half * HALF_ROWS * STEP_BYTES + in_half);
        }
    };

    TS_DEVICE WeightStream(const Product& p, const Task& task, u32 ring, u32 slab)
        : p(p),
          expert(task.expert),
          weights(computed_once(p.weights + size_t(expert) * p.rows * row_bytes())),
          policy(task.weights_policy()),
          ring(ring) {
        move_to(slab);
    }

    TS_DEVICE void move_to(u32 slab) {
#pragma unroll
        for (int i = 0; i < SLABS; ++i) scale_rows[i] = ScaleRows<Weights>(p, expert, slab + i);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
            const u32 half = i * ROWS_AT_ONCE / HALF_ROWS;
            const u32 in_half = i * ROWS_AT_ONCE % HALF_ROWS + lane_index() / ROW_LANES;
            row_offsets[i] = p.row(slab + half / HALVES, half % HALVES, in_half) * row_bytes();
        }
    }

    // It takes the stage of the request before the last. Past a row's end, it gives zeros.
    TS_DEVICE Step request(u32 first_k) {
        stage_offset ^= STAGE_BYTES;
        Step step = {first_k, ring + stage_offset};
        const u32 vector = lane_index() % ROW_LANES;
        const u32 offset = (first_k / VECTOR_K + vector) * VECTOR_BYTES;
        const bool is_inside = offset < row_bytes();
        const u8* column = computed_once(weights + (is_inside ? offset : 0));
        const u32 first_to = step.stage + in_stage(lane_index() / ROW_LANES, vector);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
            const u32 to = first_to + i * ROWS_AT_ONCE * STEP_BYTES;
            if constexpr (IS_ALIGNED) {
                copy_async(to, column + row_offsets[i], is_inside, policy);
            } else {
                *shared_pointer<uint4>(to) =
                    load_bytes(weights + row_offsets[i], offset, row_bytes());
            }
        }
        commit_copies();
#pragma unroll
        for (int i = 0; i < STEP_SCALES * ALL_HALVES; ++i) {
            const int vector = i / ALL_HALVES;
            const int half = i % ALL_HALVES;
            const u32 k = STEP_SCALES > 1 ? step.k_of(vector) : first_k;
            step.scales[vector][half] = scale_rows[half / HALVES].load(p, half % HALVES, k);
        }
        return step;
    }

    TS_DEVICE void request_nothing() const { commit_copies(); }

    TS_DEVICE void wait_for_older_request() const {
        wait_for_copies<1>();
        __syncwarp();
    }

  private:
    static constexpr int ROWS_AT_ONCE = WARP_SIZE / ROW_LANES;
    static constexpr int COPIES = SLABS * MMA_M / ROWS_AT_ONCE;

    TS_DEVICE u32 row_bytes() const { return p.k * u64(Weights::BITS) / 8; }

    const Product& p;
    const u32 expert;
    const u8* const weights;
    const u64 policy;
    const u32 ring;
    u32 stage_offset = 0;
    u32 row_offsets[COPIES];
    ScaleRows<Weights> scale_rows[SLABS];
};
