// Constants and fast functions in fp32.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

constexpr float LOG2_E = 1.44269504f;

TS_DEVICE float quiet_nan() { return __uint_as_float(0x7fc00000); }
TS_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

TS_DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

TS_DEVICE float silu(float x) { return __fdividef(x, 1.f + fast_exp2(-LOG2_E * x)); }

}  // namespace tokenspeed
