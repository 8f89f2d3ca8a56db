// What the bits of mxfp4 mean, for references.
#pragma once

#include <tokenspeed/common.cuh>

TS_DEVICE double fp4_value(int bits) {
    const int exponent = bits / 2 % 4;
    const double fraction = bits % 2 / 2.0;
    const double magnitude = exponent == 0 ? fraction : (1 + fraction) * (1 << (exponent - 1));
    return bits < 8 ? magnitude : -magnitude;
}

TS_DEVICE double e8m0_value(int bits) { return bits == 255 ? nan("") : ldexp(1.0, bits - 127); }
