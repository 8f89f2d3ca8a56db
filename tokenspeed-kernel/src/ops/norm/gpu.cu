// norm.rmsnorm: a block per row, which it keeps in registers if it fits, and otherwise reads twice.
// module: rmsnorm sm_80 sm_90

#include "../../cuda/include/rows.cuh"

// `Params` of gpu.rs.
struct Params {
    const u16 *x, *weight;
    u16 *out, *residual;
    u32 n;
    float eps;

    // With few rows the time is all latency, so the weights should not wait for the sum.
    INLINE void prefetch() const {
        if (threadIdx.x == 0 && blockIdx.x == 0 && (size_t(weight) | 2 * n) % 16 == 0)
            prefetch_to_l2(weight, 2 * n);
    }
};

template <class T, int WIDTH, bool RESIDUAL>
INLINE void normalize(const Params& p) {
    using Row = Stretch<T, WIDTH>;
    const size_t row = size_t(blockIdx.x) * p.n;
    Row x, residual, weight;
    const auto load = [&](u32 first) {
        x.load(p.x + row, first, p.n);
        if constexpr (RESIDUAL) residual.load(p.residual + row, first, p.n);
    };
    const auto value = [&](int pack, int i) {
        return RESIDUAL ? x.packs[pack][i] + residual.packs[pack][i] : x.packs[pack][i];
    };

    float squares = 0;
#pragma unroll 1
    for (u32 first = 0; first < p.n; first += Row::length()) {
        load(first);
        UNROLL for (int i = 0; i < PACKS * WIDTH; ++i) squares +=
            value(i / WIDTH, i % WIDTH) * value(i / WIDTH, i % WIDTH);
    }
    const float factor = rsqrtf(across_block(squares, Sum{}) / p.n + p.eps);
#pragma unroll 1
    for (u32 first = 0; first < p.n; first += Row::length()) {
        if (p.n > Row::length()) load(first);
        // A residual leaves no registers for all the weights at once.
        if constexpr (!RESIDUAL) weight.load(p.weight, first, p.n);
        UNROLL for (int pack = 0; pack < PACKS; ++pack) {
            if (Row::column(first, pack) >= p.n) break;
            if constexpr (RESIDUAL)
                weight.packs[pack] = Pack<T, WIDTH>::load(p.weight + Row::column(first, pack));
            const size_t at = row + Row::column(first, pack);
            Pack<T, WIDTH>::of([&](int i) {
                return value(pack, i) * factor * weight.packs[pack][i];
            }).store(p.out + at);
            if constexpr (RESIDUAL)
                Pack<T, WIDTH>::of([&](int i) { return value(pack, i); }).store(p.residual + at);
        }
    }
}

template <class T, int WIDTH>
INLINE void rmsnorm(const Params& p) {
    normalize<T, WIDTH, false>(p);
}
template <class T, int WIDTH>
INLINE void add_rmsnorm(const Params& p) {
    normalize<T, WIDTH, true>(p);
}

ROW_KERNELS(rmsnorm, Params)
ROW_KERNELS(add_rmsnorm, Params)
