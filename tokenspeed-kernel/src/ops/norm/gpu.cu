// norm.rmsnorm: a block per row, which it keeps in registers if it fits, and otherwise reads twice.
// module: rmsnorm sm_80 sm_90
// module: rmsnorm_strided sm_80 sm_90 -DSTRIDED

#include <tokenspeed/cache.cuh>
#include <tokenspeed/reduce.cuh>
#include <tokenspeed/rows.cuh>

using namespace tokenspeed;

// `Params` of gpu.rs.
struct Params {
    const u16* x;
    u16* out;
    u16* residual;
    const u16* weight;
    u32 n;
    float eps;
    // Only the module for strided tensors reads these. See FIRST_PARAM_LINE_BYTES.
    u64 x_pitch;
    u64 out_pitch;
    u64 residual_pitch;
};

// With few rows the time is all latency, so the weights should not wait for the sum.
TS_DEVICE void prefetch_inputs(const Params& p) {
    if (threadIdx.x != 0 || blockIdx.x != 0) return;
    const u32 bytes = 2 * p.n;
    if ((size_t(p.weight) | bytes) % VECTOR_BYTES == 0) prefetch_to_l2(p.weight, bytes);
}

// An element of this block's row. Contiguous tensors share one offset, which saves registers.
template <class Element>
TS_DEVICE Element* element_of(Element* data, u64 pitch, const Params& p, u32 column = 0) {
#ifdef STRIDED
    return data + (blockIdx.x * pitch + column);
#else
    return data + (size_t(blockIdx.x) * p.n + column);
#endif
}

template <class T, int WIDTH, bool HAS_RESIDUAL>
TS_DEVICE void normalize(const Params& p) {
    using Tile = RowTile<T, WIDTH>;
    using Values = Pack<T, WIDTH>;
    Tile x;
    Tile residual;
    const auto load = [&](u32 first) {
        x.load(element_of(p.x, p.x_pitch, p), first, p.n);
        if constexpr (HAS_RESIDUAL)
            residual.load(element_of(p.residual, p.residual_pitch, p), first, p.n);
    };
    const auto value = [&](int pack, int i) {
        return HAS_RESIDUAL ? x.packs[pack][i] + residual.packs[pack][i] : x.packs[pack][i];
    };

    float squares = 0;
#pragma unroll 1
    for (u32 first = 0; first < p.n; first += Tile::length()) {
        load(first);
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD * WIDTH; ++i) {
            const float element = value(i / WIDTH, i % WIDTH);
            squares += element * element;
        }
    }
    const float factor = rsqrtf(block_reduce(squares, Sum{}) / p.n + p.eps);

    Tile weight;
#pragma unroll 1
    for (u32 first = 0; first < p.n; first += Tile::length()) {
        const bool fits_in_registers = p.n <= Tile::length();
        if (!fits_in_registers) load(first);
        // A residual leaves no registers for all the weights at once.
        if constexpr (!HAS_RESIDUAL) weight.load(p.weight, first, p.n);
#pragma unroll
        for (int pack = 0; pack < PACKS_PER_THREAD; ++pack) {
            const u32 column = Tile::column(first, pack);
            if (column >= p.n) break;
            if constexpr (HAS_RESIDUAL) weight.packs[pack] = Values::load(p.weight + column);
            const Values normalized =
                Values::of([&](int i) { return value(pack, i) * factor * weight.packs[pack][i]; });
            normalized.store(element_of(p.out, p.out_pitch, p, column));
            if constexpr (HAS_RESIDUAL) {
                const Values sum = Values::of([&](int i) { return value(pack, i); });
                sum.store(element_of(p.residual, p.residual_pitch, p, column));
            }
        }
    }
}

template <class T, int WIDTH>
TS_DEVICE void rmsnorm(const Params& p) {
    normalize<T, WIDTH, false>(p);
}

template <class T, int WIDTH>
TS_DEVICE void add_rmsnorm(const Params& p) {
    normalize<T, WIDTH, true>(p);
}

TS_ROW_KERNELS(rmsnorm, Params)
TS_ROW_KERNELS(add_rmsnorm, Params)
