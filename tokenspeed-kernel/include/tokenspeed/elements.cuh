// The element types, as tags with conversions to and from fp32.
//
// Each has its storage type `Bits`, and `Out`: the type of a product of two such matrices.
// Narrowing rounds to the nearest value.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

struct Fp32 {
    using Bits = float;
    using Out = Fp32;

    static TS_DEVICE float widen(Bits x) { return x; }
    static TS_DEVICE Bits narrow(float x) { return x; }
};

struct Fp16 {
    using Bits = u16;
    using Out = Fp16;

    static TS_DEVICE float widen(Bits x) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
        return wide;
    }
    static TS_DEVICE u32 narrow_pair(float low, float high) {
        u32 pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static TS_DEVICE Bits narrow(float x) { return narrow_pair(x, 0.f); }
};

struct Bf16 {
    using Bits = u16;
    using Out = Bf16;

    static TS_DEVICE float widen(Bits x) { return __uint_as_float(u32(x) << 16); }
    static TS_DEVICE u32 narrow_pair(float low, float high) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static TS_DEVICE Bits narrow(float x) { return narrow_pair(x, 0.f); }
};

// e4m3. The hardware converts it from sm_89 on.
struct Fp8 {
    using Bits = u8;
    using Out = Bf16;

    static constexpr float LARGEST = 448.f;

    // The two values in bytes 2·HALF and 2·HALF + 1, exactly, as a pair of fp16.
    template <int HALF>
    static TS_DEVICE u32 to_fp16_pair(u32 four) {
        u32 pair;
#if __CUDA_ARCH__ >= 890
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(four >> (16 * HALF))));
#else
        // In fp16's fields the bits read as the value over 256. Only NaN carries into bit 14.
        constexpr int PAIR_OF_256 = 0x5c005c00;
        const u32 high_bytes = __byte_perm(four, 0, HALF ? 0x3424 : 0x1404);
        const u32 magnitudes = (high_bytes & 0x7f007f00) >> 1;
        const u32 signs = high_bytes & 0x80008000;
        const u32 nan_bits = (magnitudes + 0x00800080) & 0x40004000;
        const u32 scaled = signs | magnitudes | nan_bits;
        asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(scaled), "r"(PAIR_OF_256));
#endif
        return pair;
    }

    static TS_DEVICE float widen(Bits x) { return Fp16::widen(to_fp16_pair<0>(x)); }

    // Saturates at ±LARGEST.
    static TS_DEVICE Bits narrow(float x) {
        constexpr u32 FP32_MANTISSA_BITS = 23;
        constexpr u32 MANTISSA_BITS = 3;
        // fp32's biased exponent of 2⁻⁶, the smallest normal e4m3.
        constexpr u32 MIN_EXPONENT = 121;
        constexpr u32 NAN_BITS = 0x7f;

        const float magnitude = fminf(fabsf(x), LARGEST);
        const u32 exponent = max(__float_as_uint(magnitude) >> FP32_MANTISSA_BITS, MIN_EXPONENT);
        // The last place of this power of two is that of e4m3, so adding it rounds.
        const u32 rounder_exponent = exponent + (FP32_MANTISSA_BITS - MANTISSA_BITS);
        const float rounder = __uint_as_float(rounder_exponent << FP32_MANTISSA_BITS);
        const u32 last_places = __float_as_uint(magnitude + rounder) & 31;
        const u32 bits =
            x != x ? NAN_BITS : (exponent - MIN_EXPONENT) * (1 << MANTISSA_BITS) + last_places;
        const u32 sign = (__float_as_uint(x) >> 24) & 0x80;
        return bits | sign;
    }

#if __CUDA_ARCH__ >= 890
    static TS_DEVICE u32 narrow_pair(float low, float high) {
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
    }
#else
    // Too long to inline into unrolled loops.
    static __device__ __noinline__ u32 narrow_pair(float low, float high) {
        return narrow(low) | (narrow(high) << 8);
    }
#endif
};

}  // namespace tokenspeed
