// Telling L2 what to fetch early, and what to keep.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// Only a hint, so it may come before `wait_for_previous_kernel`. The address and the size must be
// multiples of 16. It does nothing before sm_90.
TS_DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// The same hint for one address, of any alignment and on any architecture. Each lane has its own.
TS_DEVICE void prefetch_line_to_l2(const void* from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

// The cache policy for data that is read once.
TS_DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

TS_DEVICE u64 evict_normal() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// Loads past L1, under a cache policy for L2.
TS_DEVICE uint4 load_global(const uint4* from, u64 policy) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(policy));
    return v;
}

}  // namespace tokenspeed
