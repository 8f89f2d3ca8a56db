// Hopper's barriers, copy engine (TMA) and warpgroup MMA, behind small named functions.
#pragma once

#include "sm80.cuh"

struct alignas(64) TensorMap {
    u64 opaque[16];
};

INLINE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}
INLINE void cluster_sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane, it lets ptxas keep what follows in
// uniform registers.
INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

template <int REGISTERS>
INLINE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
INLINE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// An mbarrier in shared memory.
struct Barrier {
    u32 address;

    INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                     : "memory");
    }
    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }
    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    INLINE void arrive_in_block(u32 rank) const {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
            "r"(rank)
            : "memory");
    }
    INLINE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
            " @!done bra AGAIN; }" ::"r"(address),
            "r"(parity)
            : "memory");
    }
};

// A position in a ring of stages that barriers guard.
struct Cursor {
    int stage = 0;
    u32 parity = 0;
    INLINE void advance(int stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// Makes initialised barriers visible to the cluster and to the copy engine.
INLINE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// Makes this thread's writes to shared memory visible to the copy engine.
INLINE void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void prefetch(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void load_box(u32 to, const TensorMap& map, int3 at, Barrier arrived) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(arrived.address)
        : "memory");
}
// The same under a policy for L2.
INLINE void load_box(u32 to, const TensorMap& map, int3 at, Barrier arrived, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(arrived.address), "l"(policy)
        : "memory");
}
// The same into both blocks of a cluster of two.
INLINE void load_box_for_pair(u32 to, const TensorMap& map, int3 at, Barrier arrived) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(arrived.address), "h"(u16(3))
        : "memory");
}

INLINE void load_bytes(u32 to, const void* from, u32 bytes, Barrier arrived, u64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(arrived.address), "l"(policy)
        : "memory");
}

INLINE void store_box(const TensorMap& map, int3 at, u32 from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
        : "memory");
}
template <int STILL_READING>
INLINE void wait_for_store_sources() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}

// The reverse of load_matrices.
INLINE void store_matrices(u32 row_address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address),
                 "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

// Describes rows of 128 bytes with the 128-byte swizzle, in groups of 8 rows.
INLINE u64 describe_tile(u32 address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// The same rows as a matrix whose rows are k. Each further 64 columns are `panel_bytes` away.
INLINE u64 describe_transposed_tile(u32 address, u32 panel_bytes) {
    return (address & 0x3ffff) >> 4 | u64(panel_bytes >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_PENDING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}
// Keeps the compiler from moving uses of the sums across a wait.
template <int COUNT>
INLINE void pin(float (&sum)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sum[i])::"memory");
}

template <int COUNT>
INLINE void pin(uint4 (&operands)[COUNT]) {
    UNROLL for (uint4& v : operands) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z),
                                                  "+r"(v.w)::"memory");
}

#define SUM_LIST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUM_LIST_32                  \
    SUM_LIST_8                       \
    ",%8,%9,%10,%11,%12,%13,%14,%15" \
    ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUM_LIST_64                                                    \
    SUM_LIST_32                                                        \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUM_LIST_80 \
    SUM_LIST_64     \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define SUM_LIST_88 SUM_LIST_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SUM_LIST_96 \
    SUM_LIST_80     \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUM_LIST_112 \
    SUM_LIST_96      \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define SUM_LIST_128 \
    SUM_LIST_112     \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 64)
#define SUMS_88(i) SUMS_80(i), SUMS_8(i + 80)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)
#define SUMS_112(i) SUMS_96(i), SUMS_16(i + 96)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

// sum[64×N] (+)= a[64 × 32 bytes] · b[N × 32 bytes]ᵀ. `inputs` numbers the operands after the sums.
#define WGMMA(T, N, COUNT, inputs, types, layouts)                             \
    INLINE void wgmma(T, float (&sum)[COUNT], u64 a, u64 b, bool accumulate) { \
        if (accumulate)                                                        \
            WGMMA_ASM(N, COUNT, types, inputs ", 1, 1, 1" layouts);            \
        else                                                                   \
            WGMMA_ASM(N, COUNT, types, inputs ", 0, 1, 1" layouts);            \
    }
#define WGMMA_ASM(N, COUNT, types, rest)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" SUM_LIST_##COUNT "}, " rest ";" \
                 : SUMS_##COUNT(0)                                                                 \
                 : "l"(a), "l"(b))
#define WGMMA_ALL_TYPES(N, COUNT, inputs)                        \
    WGMMA(Fp16, N, COUNT, inputs, "k16.f32.f16.f16", ", 0, 0")   \
    WGMMA(Bf16, N, COUNT, inputs, "k16.f32.bf16.bf16", ", 0, 0") \
    WGMMA(Fp8, N, COUNT, inputs, "k32.f32.e4m3.e4m3", "")

WGMMA_ALL_TYPES(16, 8, "%8, %9")
WGMMA_ALL_TYPES(64, 32, "%32, %33")
WGMMA_ALL_TYPES(128, 64, "%64, %65")
WGMMA_ALL_TYPES(160, 80, "%80, %81")
WGMMA_ALL_TYPES(176, 88, "%88, %89")
WGMMA_ALL_TYPES(192, 96, "%96, %97")
WGMMA_ALL_TYPES(224, 112, "%112, %113")
WGMMA_ALL_TYPES(256, 128, "%128, %129")

// sum[64×N] += a[64×16] · b[16×N], with `a` in registers as for `mma`.
#define WGMMA_TRANSPOSED(T, type, N, COUNT, inputs)                                  \
    INLINE void wgmma_transposed(T, float (&sum)[COUNT], uint4 a, u64 b) {           \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type \
                     " {" SUM_LIST_##COUNT "}, " inputs ", 1, 1, 1, 1;"              \
                     : SUMS_##COUNT(0)                                               \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));              \
    }

WGMMA_TRANSPOSED(Fp16, "f16", 64, 32, "{%32,%33,%34,%35}, %36")
WGMMA_TRANSPOSED(Bf16, "bf16", 64, 32, "{%32,%33,%34,%35}, %36")
WGMMA_TRANSPOSED(Fp16, "f16", 128, 64, "{%64,%65,%66,%67}, %68")
WGMMA_TRANSPOSED(Bf16, "bf16", 128, 64, "{%64,%65,%66,%67}, %68")
