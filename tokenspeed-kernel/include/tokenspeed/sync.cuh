// Named barriers within a block, and counters in global memory between blocks.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// A barrier of `threads` threads. Id 0 is that of __syncthreads.
TS_DEVICE void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TS_DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TS_DEVICE void add_release(u32* counter, u32 value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}
TS_DEVICE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// Whether this thread is the last of `count` to get here. It then sees, through __ldcg, what the
// others wrote before, and the counter is zero again.
TS_DEVICE bool arrives_last(u32* counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}

// The same for whole blocks. Every thread of the block must call it.
TS_DEVICE bool is_last_block(u32* counter, int blocks) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(counter, blocks));
}

}  // namespace tokenspeed
