// Adding up a tile whose K is split among the blocks of a cluster.
//
// The blocks take turns at owning a slab: the 16 rows of one consumer warp. The others write their
// partial sums straight into the owner's shared memory, so no block waits for one that may not run.
#pragma once

#include "ring.cuh"

template <int WIDTH>
constexpr int SLAB_BYTES = MMA_M * WIDTH * sizeof(float);

// Tells the barrier what this block receives. A slab with none of the tile's rows is not sent.
template <int WIDTH, int K_BLOCKS>
TS_DEVICE void expect_partials(const Ring<WIDTH, K_BLOCKS>& ring) {
    const Schedule& schedule = ring.schedule;
    const int slabs = ceil_div(schedule.tile_rows, MMA_M);
    const int owned = ceil_div(slabs - schedule.rank(), schedule.splits);
    ring.partials_arrived().arrive_and_expect(owned * (schedule.splits - 1) * SLAB_BYTES<WIDTH>);
}

// Returns whether the warp now holds the whole sums of its slab. They are added in a fixed order.
template <int WIDTH, int K_BLOCKS>
TS_DEVICE bool reduce_splits(float (&acc)[WIDTH / 2], const Ring<WIDTH, K_BLOCKS>& ring, u32 warp) {
    const Schedule& schedule = ring.schedule;
    const Barrier arrived = ring.partials_arrived();
    const int senders = schedule.splits - 1;
    const int rank = schedule.rank();
    const Division slab = schedule.split_divisor.divide(warp);
    const int owner = slab.remainder;
    // The lane's place in the first sender's slab, in the owner's shared memory.
    const u32 inbox = ring.start() + schedule.partials_offset +
                      slab.quotient * senders * SLAB_BYTES<WIDTH> + lane_index() * VECTOR_BYTES;

    if (rank != owner) {
        const int sender = rank - (rank > owner);
        const u32 to = address_in_block(inbox + sender * SLAB_BYTES<WIDTH>, owner);
        const u32 barrier = address_in_block(arrived.address, owner);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i += 4) {
            send(to + i * WARP_SIZE * sizeof(float), acc + i, barrier);
        }
        return false;
    }

    arrived.wait(0);
#pragma unroll 1
    for (int sender = 0; sender < senders; ++sender) {
        const float4* partials = shared_pointer<const float4>(inbox + sender * SLAB_BYTES<WIDTH>);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i += 4) {
            const float4 partial = partials[i / 4 * WARP_SIZE];
            acc[i] += partial.x;
            acc[i + 1] += partial.y;
            acc[i + 2] += partial.z;
            acc[i + 3] += partial.w;
        }
    }
    return true;
}
