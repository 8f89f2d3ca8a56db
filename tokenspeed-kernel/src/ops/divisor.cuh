// Division by a number that the host knows. A general division takes over a hundred cycles, which
// would delay a kernel's first load.
#pragma once

#include <tokenspeed/common.cuh>

using namespace tokenspeed;

struct Division {
    u32 quotient;
    u32 remainder;
};

// `Divisor` of divisor.rs.
struct Divisor {
    u32 value;
    u32 reciprocal;  // (2³² - 1) / value

    // The estimate is at most one too small.
    TS_DEVICE Division divide(u32 dividend) const {
        const u32 estimate = __umulhi(dividend, reciprocal);
        const u32 rest = dividend - estimate * value;
        if (rest < value) return {estimate, rest};
        return {estimate + 1, rest - value};
    }
};
