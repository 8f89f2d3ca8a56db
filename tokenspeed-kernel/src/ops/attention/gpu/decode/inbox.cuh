// Where a block of a cluster receives every block's partial of its slice. It lies after the rings:
// a barrier, and then each sender's entries.
#pragma once

#include "../../../clusters/cluster.cuh"
#include "block.cuh"

// Every thread of the cluster must call `init`, and for each segment `open` and `wait_until_open`.
struct Inbox {
    // The sums of a Partial, and then its RowStats.
    static constexpr int ENTRY_BYTES = 2 * VECTOR_BYTES;

    const Params& p;
    u32 start;
    u32 parity = 0;

#if __CUDA_ARCH__ >= 900
    TS_DEVICE bool is_used() const { return p.cluster_blocks > 1; }

    TS_DEVICE void init() const {
        if (!is_used() || threadIdx.x > 0) return;
        Barrier{start}.init(1);
        fence_barrier_init();
    }

    // Tells the others that this block runs, and has read the previous segment's entries.
    TS_DEVICE void open() const {
        if (is_used()) cluster_arrive();
    }
    TS_DEVICE void wait_until_open() const {
        if (is_used()) cluster_wait();
    }

    // `at` counts the unit's elements.
    TS_DEVICE void post(const Partial& partial, u32 at) const {
        const Division in_slice = p.slice.divide(at);
        const u32 owner = in_slice.quotient;
        const u32 to = address_in_block(entry_of(cluster_rank(), in_slice.remainder), owner);
        const u32 barrier = address_in_block(start, owner);
        const float stats[] = {partial.stats.max, partial.stats.sum, 0, 0};
        send(to, &partial.sums.x, barrier);
        send(to + VECTOR_BYTES, stats, barrier);
    }

    // For so many elements from each block.
    TS_DEVICE void wait_until_full(u32 elements) {
        const u32 bytes = p.cluster_blocks * elements / MERGED_ELEMENTS * ENTRY_BYTES;
        if (threadIdx.x == 0) Barrier{start}.arrive_and_expect(bytes);
        Barrier{start}.wait(parity);
        parity ^= 1;
    }
#else
    TS_DEVICE bool is_used() const { return false; }
    TS_DEVICE void init() const {}
    TS_DEVICE void open() const {}
    TS_DEVICE void wait_until_open() const {}
    TS_DEVICE void post(const Partial&, u32) const {}
    TS_DEVICE void wait_until_full(u32) {}
#endif

    TS_DEVICE Partial merged(u32 in_slice) const {
        Partial partial;
        partial.merge_some(p.cluster_blocks, [&](u32 sender) {
            const float4* entry = shared_pointer<const float4>(entry_of(sender, in_slice));
            return Partial{entry[0], {entry[1].x, entry[1].y}};
        });
        return partial;
    }

  private:
    // Slices and `in_slice` are whole entries.
    TS_DEVICE u32 entry_of(u32 sender, u32 in_slice) const {
        constexpr u32 ELEMENT_BYTES = ENTRY_BYTES / MERGED_ELEMENTS;
        return start + VECTOR_BYTES + (sender * p.slice.value + in_slice) * ELEMENT_BYTES;
    }
};
