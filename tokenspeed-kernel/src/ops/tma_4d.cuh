// TMA for a tensor map with a fourth dimension.
#pragma once

#include <tokenspeed/tma.cuh>

using namespace tokenspeed;

TS_DEVICE void tma_load(u32 to, const TensorMap& map, int4 at, Barrier full) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address)
        : "memory");
}

// The same under a cache policy for L2.
TS_DEVICE void tma_load(u32 to, const TensorMap& map, int4 at, Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address),
          "l"(policy)
        : "memory");
}
