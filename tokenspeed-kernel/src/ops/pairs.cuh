// Arithmetic on pairs of 16-bit floats, by which quantized weights are unpacked.
#pragma once

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

// What the kernels need to know of a 16-bit type's bits.
template <class T>
struct Format;

template <>
struct Format<Fp16> {
    static constexpr u32 MANTISSA_BITS = 10;
    static constexpr u32 EXPONENT_BIAS = 15;

    static TS_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static TS_DEVICE u32 from_bf16_pair(u32 pair) {
        return Fp16::narrow_pair(Bf16::widen(pair), Bf16::widen(pair >> 16));
    }
};

template <>
struct Format<Bf16> {
    static constexpr u32 MANTISSA_BITS = 7;
    static constexpr u32 EXPONENT_BIAS = 127;

    static TS_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static TS_DEVICE u32 from_bf16_pair(u32 pair) { return pair; }
};

constexpr u32 BOTH_HALVES = 0x00010001;
constexpr u32 NEGATIVE_ZEROS = 0x8000 * BOTH_HALVES;

template <class T>
TS_DEVICE constexpr u32 power_of_two_pair(u32 exponent) {
    return ((Format<T>::EXPONENT_BIAS + exponent) << Format<T>::MANTISSA_BITS) * BOTH_HALVES;
}

// The two fp8 values in bytes 2·HALF and 2·HALF + 1, exactly.
template <int HALF>
TS_DEVICE u32 widen_fp8_pair(Fp16, u32 four) {
    return Fp8::to_fp16_pair<HALF>(four);
}
template <int HALF>
TS_DEVICE u32 widen_fp8_pair(Bf16, u32 four) {
    constexpr u32 UPPER_HALVES = 0x7632;
    const u32 pair = Fp8::to_fp16_pair<HALF>(four);
    const u32 low = __float_as_uint(Fp16::widen(pair));
    const u32 high = __float_as_uint(Fp16::widen(pair >> 16));
    return __byte_perm(low, high, UPPER_HALVES);
}
