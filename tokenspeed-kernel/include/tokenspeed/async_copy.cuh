// cp.async: copies from global to shared memory that a thread does not wait for (sm_80 and later).
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// Copies 16 aligned bytes. If not `is_valid`, it writes zeros and reads nothing.
TS_DEVICE void copy_async(u32 to, const void* from, bool is_valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(is_valid ? VECTOR_BYTES : 0)
                 : "memory");
}

// The same under a cache policy for L2.
TS_DEVICE void copy_async(u32 to, const void* from, bool is_valid, u64 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :
                 : "r"(to), "l"(from), "r"(is_valid ? VECTOR_BYTES : 0), "l"(policy)
                 : "memory");
}

// Makes a group of this thread's copies since the last commit.
TS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest STILL_PENDING.
template <int STILL_PENDING>
TS_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

}  // namespace tokenspeed
