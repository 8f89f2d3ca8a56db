// Hopper's warpgroup MMA (sm_90a), on tiles in shared memory with the 128-byte swizzle.
//
// Each of a warpgroup's four warps holds 16 rows of the 64×N accumulator, as N / 8 accumulators of
// `mma` one after another.
#pragma once

#include <tokenspeed/mma.cuh>
#include <tokenspeed/swizzle.cuh>

namespace tokenspeed {

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP_SIZE = WARPGROUP_WARPS * WARP_SIZE;
constexpr int WGMMA_M = 64;

// setmaxnreg: producer warpgroups hand registers over to the consumers. Both give the new count.
template <int REGISTERS>
TS_DEVICE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
TS_DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A matrix descriptor counts in units of 16 bytes. Adding this to one moves its start by `bytes`.
TS_DEVICE constexpr int descriptor_offset(int bytes) { return bytes / 16; }

// The descriptor of an MN-major tile: each row of 128 bytes is 64 columns at one K. Every further
// 64 columns are a panel that lies `panel_bytes` on.
TS_DEVICE u64 mn_major_descriptor(u32 address, u32 panel_bytes) {
    constexpr u64 STRIDE_OFFSET = u64(descriptor_offset(SWIZZLE_ALIGNMENT)) << 32;
    constexpr u64 SWIZZLE_128B = 1ull << 62;
    const u64 start = (address & 0x3ffff) >> 4;
    const u64 leading_offset = u64(panel_bytes >> 4) << 16;
    return start | leading_offset | STRIDE_OFFSET | SWIZZLE_128B;
}

// The descriptor of a K-major tile: each row is 128 bytes of K. Its leading offset is unused.
TS_DEVICE u64 k_major_descriptor(u32 address) { return mn_major_descriptor(address, VECTOR_BYTES); }

// Comes before a batch of wgmmas.
TS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Makes a group of the wgmmas since the last commit.
TS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all groups but the newest STILL_PENDING.
template <int STILL_PENDING>
TS_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// Keeps the compiler from moving uses of a wgmma's registers across a fence or a wait.
template <int COUNT>
TS_DEVICE void fence_registers(float (&acc)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}
template <int COUNT>
TS_DEVICE void fence_registers(uint4 (&fragments)[COUNT]) {
#pragma unroll
    for (uint4& v : fragments) {
        asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory");
    }
}

// An instruction names each register of its accumulator, so macros spell out one overload per
// width.
// clang-format off
#define TS_ACC_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TS_ACC_NAMES_32 TS_ACC_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15" \
    ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TS_ACC_NAMES_64 TS_ACC_NAMES_32 \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TS_ACC_NAMES_80 TS_ACC_NAMES_64 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TS_ACC_NAMES_88 TS_ACC_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TS_ACC_NAMES_96 TS_ACC_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TS_ACC_NAMES_112 TS_ACC_NAMES_96 \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TS_ACC_NAMES_128 TS_ACC_NAMES_112 \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define TS_ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define TS_ACC_8(i) TS_ACC_4(i), TS_ACC_4(i + 4)
#define TS_ACC_16(i) TS_ACC_8(i), TS_ACC_8(i + 8)
#define TS_ACC_32(i) TS_ACC_16(i), TS_ACC_16(i + 16)
#define TS_ACC_64(i) TS_ACC_32(i), TS_ACC_32(i + 32)
#define TS_ACC_80(i) TS_ACC_64(i), TS_ACC_16(i + 64)
#define TS_ACC_88(i) TS_ACC_80(i), TS_ACC_8(i + 80)
#define TS_ACC_96(i) TS_ACC_64(i), TS_ACC_32(i + 64)
#define TS_ACC_112(i) TS_ACC_96(i), TS_ACC_16(i + 96)
#define TS_ACC_128(i) TS_ACC_64(i), TS_ACC_64(i + 64)

// `rest` is what follows the accumulator: A, B, whether to accumulate, the scales of A and B, and for
// 16-bit types whether A and B are MN-major.
#define TS_WGMMA_ASM(N, COUNT, types, rest, ...)                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types                                      \
                 " {" TS_ACC_NAMES_##COUNT "}, " rest ";"                                          \
                 : TS_ACC_##COUNT(0) : __VA_ARGS__)

#define TS_WGMMA_FROM_SHARED(name, T, N, COUNT, types, inputs, majors)                             \
    TS_DEVICE void name(T, float (&acc)[COUNT], u64 a, u64 b, bool accumulate) {                   \
        if (accumulate) TS_WGMMA_ASM(N, COUNT, types, inputs ", 1, 1, 1" majors, "l"(a), "l"(b));  \
        else TS_WGMMA_ASM(N, COUNT, types, inputs ", 0, 1, 1" majors, "l"(a), "l"(b));             \
    }

// wgmma(T{}, acc, a, b, accumulate): acc[64×N] (+)= a[64 × 32 bytes] · b[N × 32 bytes]ᵀ, from two
// K-major descriptors.
// wgmma_mn_major_b(T{}, acc, a, b, accumulate): the same for 16-bit types, with an MN-major b[16×N].
#define TS_WGMMA(N, COUNT, inputs)                                                                 \
    TS_WGMMA_FROM_SHARED(wgmma, Fp16, N, COUNT, "k16.f32.f16.f16", inputs, ", 0, 0")               \
    TS_WGMMA_FROM_SHARED(wgmma, Bf16, N, COUNT, "k16.f32.bf16.bf16", inputs, ", 0, 0")             \
    TS_WGMMA_FROM_SHARED(wgmma, Fp8, N, COUNT, "k32.f32.e4m3.e4m3", inputs, "")                    \
    TS_WGMMA_FROM_SHARED(wgmma_mn_major_b, Fp16, N, COUNT, "k16.f32.f16.f16", inputs, ", 0, 1")    \
    TS_WGMMA_FROM_SHARED(wgmma_mn_major_b, Bf16, N, COUNT, "k16.f32.bf16.bf16", inputs, ", 0, 1")

TS_WGMMA(16, 8, "%8, %9")
TS_WGMMA(64, 32, "%32, %33")
TS_WGMMA(128, 64, "%64, %65")
TS_WGMMA(160, 80, "%80, %81")
TS_WGMMA(176, 88, "%88, %89")
TS_WGMMA(192, 96, "%96, %97")
TS_WGMMA(224, 112, "%112, %113")
TS_WGMMA(256, 128, "%128, %129")

// wgmma_mn_major_b(T{}, acc, a, b): acc[64×N] += a[64×16] · b[16×N], with `a` in registers as for `mma`.
#define TS_WGMMA_FROM_REGISTERS(T, N, COUNT, types, inputs)                                        \
    TS_DEVICE void wgmma_mn_major_b(T, float (&acc)[COUNT], uint4 a, u64 b) {                      \
        TS_WGMMA_ASM(N, COUNT, types, inputs ", 1, 1, 1, 1",                                       \
                     "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                              \
    }

TS_WGMMA_FROM_REGISTERS(Fp16, 64, 32, "k16.f32.f16.f16", "{%32,%33,%34,%35}, %36")
TS_WGMMA_FROM_REGISTERS(Bf16, 64, 32, "k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36")
TS_WGMMA_FROM_REGISTERS(Fp16, 128, 64, "k16.f32.f16.f16", "{%64,%65,%66,%67}, %68")
TS_WGMMA_FROM_REGISTERS(Bf16, 128, 64, "k16.f32.bf16.bf16", "{%64,%65,%66,%67}, %68")
// clang-format on

}  // namespace tokenspeed
