// Choosing a scale, and dividing by it.
#pragma once

#include "../../cuda/include/rows.cuh"

INLINE float scale_for(float largest) { return fmaxf(largest * (1.f / 448), 1e-10f); }

template <class T>
INLINE uint2 scaled(Pack<T, 8> pack, float factor) {
    const auto pair = [&](int i) {
        return Fp8::narrow_pair(pack[i] * factor, pack[i + 1] * factor);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}
