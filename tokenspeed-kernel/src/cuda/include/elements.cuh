// The element types as raw bits, so that no kernel needs the toolkit's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define UNROLL _Pragma("unroll")
#define INLINE __device__ __forceinline__

INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

#define NOT_A_NUMBER __uint_as_float(0x7fc00000)
#define MINUS_INFINITY __uint_as_float(0xff800000)
constexpr float LOG2_E = 1.44269504f;

// Each type has its storage `Bits`, and `Out`: the type of a product of two such matrices.
struct Fp32 {
    using Bits = float;
    using Out = Fp32;
    static INLINE float widen(Bits x) { return x; }
    static INLINE Bits narrow(float x) { return x; }
};

struct Fp16 {
    using Bits = u16;
    using Out = Fp16;
    static INLINE float widen(Bits x) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
        return wide;
    }
    static INLINE u32 narrow_pair(float low, float high) {
        u32 pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static INLINE Bits narrow(float x) { return narrow_pair(x, 0.f); }
};

struct Bf16 {
    using Bits = u16;
    using Out = Bf16;
    static INLINE float widen(Bits x) { return __uint_as_float(u32(x) << 16); }
    static INLINE u32 narrow_pair(float low, float high) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static INLINE Bits narrow(float x) { return narrow_pair(x, 0.f); }
};

struct Fp8 {
    using Bits = u8;
    using Out = Bf16;

    // The two e4m3 values in bytes 2·HALF and 2·HALF + 1, exactly, as a pair of fp16.
    template <int HALF>
    static INLINE u32 to_fp16_pair(u32 four) {
        u32 pair;
#if __CUDA_ARCH__ >= 890
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(four >> 16 * HALF)));
#else
        // In fp16's fields the bits read as the value over 256. Only NaN carries into bit 14.
        const u32 spread = __byte_perm(four, 0, HALF ? 0x3424 : 0x1404);
        const u32 magnitude = (spread & 0x7f007f00) >> 1;
        const u32 scaled =
            (spread & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
        asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(scaled), "r"(0x5c005c00));
#endif
        return pair;
    }
    static INLINE float widen(Bits x) { return Fp16::widen(to_fp16_pair<0>(x)); }

    // The nearest value, stopping at ±448.
    static INLINE Bits narrow(float x) {
        // The last place of the power of two that is added is that of e4m3, so the addition rounds.
        const float magnitude = fminf(fabsf(x), 448.f);
        const u32 exponent = max(__float_as_uint(magnitude) >> 23, 121u);
        const u32 steps = __float_as_uint(magnitude + __uint_as_float(exponent + 20 << 23)) & 31;
        return (x != x ? 0x7f : (exponent - 121) * 8 + steps) | __float_as_uint(x) >> 24 & 0x80;
    }
#if __CUDA_ARCH__ >= 890
    static INLINE u32 narrow_pair(float low, float high) {
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
    }
#else
    static __device__ __noinline__ u32 narrow_pair(float low, float high) {
        return narrow(low) | narrow(high) << 8;
    }
#endif
};
