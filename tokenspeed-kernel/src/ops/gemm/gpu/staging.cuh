// How a block of a bandwidth-bound kernel streams its rows of B.
#pragma once

#include <tokenspeed/async_copy.cuh>

using namespace tokenspeed;

// `Staging` of staging.rs.
struct Staging {
    int rows;  // per block
    int stages;
    int prefetch_bytes;  // of each row, into L2, while the previous kernel runs
};

// Waits for the oldest stage of a ring of 2, 3 or 4, each of which is one group of copies.
TS_DEVICE void wait_for_oldest_copies(int stages) {
    if (stages == 2) {
        wait_for_copies<1>();
    } else if (stages == 3) {
        wait_for_copies<2>();
    } else {
        wait_for_copies<3>();
    }
}
