// The arguments of a call, and what one row asks for.
#pragma once

#include "race.cuh"

// `Params` of mod.rs. A setting that the call lacks is null.
struct Params {
    Logits logits;
    const u64* seeds;
    Indices offsets;
    const float* temperature;
    Indices top_k;
    const float* top_p;
    const float* min_p;
    Indices out;
};

// Those of this block's row.
struct Settings {
    float temperature;
    u32 top_k;  // at most the row's length
    float top_p;
    float min_p;
    u64 stream;

    TS_DEVICE explicit Settings(const Params& p) {
        const u32 row = blockIdx.x;
        const Index offset = p.offsets.load(row);
        const Index stated_k = p.top_k.words ? p.top_k.load(row) : Index{};
        temperature = p.temperature ? p.temperature[row] : 1.f;
        top_p = p.top_p ? p.top_p[row] : 1.f;
        min_p = p.min_p ? p.min_p[row] : 0.f;
        // The seed is mixed first, so that a step in it is not a step in the offset.
        stream = random_bits(random_bits(p.seeds[row], 0), u64(offset.high) << 32 | offset.low);
        top_k = stated_k.low == 0 ? p.logits.n : stated_k.at_most(p.logits.n);
        if (temperature == 0) {
            temperature = 1;
            top_k = 1;
        }
    }

    TS_DEVICE bool is_valid() const {
        const auto is_share = [](float value) { return value >= 0 && value <= 1; };
        return temperature > 0 && isfinite(temperature) && is_share(top_p) && is_share(min_p);
    }
};
