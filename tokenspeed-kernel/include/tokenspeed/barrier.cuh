// Hopper's mbarriers and clusters, for pipelines in which a producer fills stages for consumers.
//
// Each stage has two barriers. Consumers wait for its full barrier, and the producer for its empty
// one.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// An mbarrier in shared memory.
struct Barrier {
    static constexpr int BYTES = 8;

    u32 address;

    TS_DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                     : "memory");
    }

    TS_DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // For `count` threads at once.
    TS_DEVICE void arrive(u32 count) const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count)
                     : "memory");
    }

    // Arrives, and holds the phase open until TMA has delivered `bytes` more.
    TS_DEVICE void arrive_and_expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(address), "r"(bytes)
                     : "memory");
    }

    // Arrives once the copies that this thread has started with cp.async are done.
    TS_DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address)
                     : "memory");
    }

    // Arrives at the barrier of the same address in the cluster's block `rank`.
    TS_DEVICE void arrive_in_block(u32 rank) const {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            " mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
            :
            : "r"(address), "r"(rank)
            : "memory");
    }

    // Waits until the phase of this parity is complete. On a new barrier, parity 1 passes at once.
    TS_DEVICE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            " @!done bra AGAIN; }"
            :
            : "r"(address), "r"(parity)
            : "memory");
    }
};

// A position in a ring of stages. Consumers wait for `parity`, and the producer for its opposite.
struct PipelineState {
    int stage = 0;
    u32 parity = 0;

    TS_DEVICE void advance(int stages) {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// Makes initialised barriers visible to the cluster and to TMA.
TS_DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

TS_DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

TS_DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane, it lets ptxas keep what follows in
// uniform registers.
TS_DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

}  // namespace tokenspeed
