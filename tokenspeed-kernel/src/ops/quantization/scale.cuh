// Choosing a scale, and dividing by it.
#pragma once

#include <tokenspeed/reduce.cuh>
#include <tokenspeed/rows.cuh>

using namespace tokenspeed;

// Keeps the reciprocal finite where all values are zero.
constexpr float MIN_SCALE = 1e-10f;

// The scale that maps the largest magnitude to fp8's.
TS_DEVICE float scale_for(float amax) { return fmaxf(amax * (1.f / Fp8::LARGEST), MIN_SCALE); }

// Eight fp8 values. `factor` is the scale's reciprocal.
template <class T>
TS_DEVICE uint2 quantize_pack(Pack<T, PACK_WIDTH> pack, float factor) {
    const auto pair = [&](int i) {
        return Fp8::narrow_pair(pack[i] * factor, pack[i + 1] * factor);
    };
    return {pair(0) | (pair(2) << 16), pair(4) | (pair(6) << 16)};
}
