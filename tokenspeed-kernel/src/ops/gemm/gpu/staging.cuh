// How a block of a bandwidth-bound kernel streams its rows of B.
#pragma once

// `Staging` of staging.rs.
struct Staging {
    int rows;  // per block
    int stages;
    int prefetch_bytes;  // of each row, into L2, while the previous kernel runs
};
