// quantization.fp8_with_scale. Values stay in registers between finding a scale and dividing by it,
// except for one scale per tensor, which takes a pass of its own where resident.cu cannot run.
// module: quantize sm_80 sm_89 sm_90
// module: quantize_strided sm_80 sm_89 sm_90 -DSTRIDED

#include <tokenspeed/tensors.cuh>

#include "scale.cuh"

// `Granularity::GROUP`.
constexpr int GROUP = 128;

// `Params` of gpu.rs.
struct Params {
    const u16* x_data;
    u8* out_data;
    float* scales_data;
    float* partials;  // for one scale per tensor: each block's largest magnitude
    u64 len;          // of the whole tensor
    u32 k;            // of a row
    u32 span;         // the part of a row that shares a scale
    // Only the module for strided tensors reads these. See FIRST_PARAM_LINE_BYTES.
    u64 x_pitch;
    u64 out_pitch;
    u64 scales_pitch;

    TS_DEVICE Matrix<const u16> x() const { return {x_data, x_pitch}; }
    TS_DEVICE Matrix<u8> out() const { return {out_data, out_pitch}; }
    TS_DEVICE Matrix<float> scales() const { return {scales_data, scales_pitch}; }
};

// Element `at` of a matrix of `columns` columns, counted as if all its rows were one. Only the
// module for strided tensors pays for the division. A pack never crosses the end of a row.
template <class Element>
TS_DEVICE Element* flat(Matrix<Element> matrix, u32 columns, size_t at) {
#ifdef STRIDED
    return matrix.row(at / columns) + at % columns;
#else
    return matrix.data + at;
#endif
}

// A row of a matrix of `columns` columns.
template <class Element>
TS_DEVICE Element* row_of(Matrix<Element> matrix, u32 columns, u32 row) {
#ifdef STRIDED
    return matrix.row(row);
#else
    return matrix.data + size_t(row) * columns;
#endif
}

// The larger of `amax` and the pack's largest magnitude.
template <class T, int WIDTH>
TS_DEVICE float update_amax(float amax, Pack<T, WIDTH> pack) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) amax = fmaxf(amax, fabsf(pack[i]));
    return amax;
}

template <class T, int WIDTH>
TS_DEVICE void store_quantized(u8* to, Pack<T, WIDTH> pack, float factor) {
    if constexpr (WIDTH == 1) {
        *to = Fp8::narrow(pack[0] * factor);
    } else {
        *reinterpret_cast<uint2*>(to) = quantize_pack(pack, factor);
    }
}

// A block per span.
template <class T, int WIDTH>
TS_DEVICE void quantize_spans(const Params& p) {
    using Tile = RowTile<T, WIDTH>;
    const u32 spans_per_row = (p.k + p.span - 1) / p.span;
    const u32 row = blockIdx.x / spans_per_row;
    const u32 span = blockIdx.x % spans_per_row;
    const u32 first_column = span * p.span;
    const u32 len = min(p.span, p.k - first_column);
    const u16* from = row_of(p.x(), p.k, row) + first_column;
    u8* to = row_of(p.out(), p.k, row) + first_column;

    Tile x;
    float amax = 0;
#pragma unroll 1
    for (u32 first = 0; first < len; first += Tile::length()) {
        x.load(from, first, len);
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) amax = update_amax(amax, x.packs[i]);
    }
    const float scale = scale_for(block_reduce(amax, Max{}));
    const float factor = __frcp_rn(scale);
    if (threadIdx.x == 0) row_of(p.scales(), spans_per_row, row)[span] = scale;

#pragma unroll 1
    for (u32 first = 0; first < len; first += Tile::length()) {
        const bool fits_in_registers = len <= Tile::length();
        if (!fits_in_registers) x.load(from, first, len);
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) {
            const u32 column = Tile::column(first, i);
            if (column < len) store_quantized(to + column, x.packs[i], factor);
        }
    }
}

// For rows of whole, aligned groups: 16 lanes per group.
template <class T, int WIDTH>
TS_DEVICE void quantize_groups(const Params& p) {
    using Tile = RowTile<T, WIDTH>;
    constexpr int GROUP_LANES = GROUP / WIDTH;
    const size_t start = size_t(blockIdx.x) * Tile::length();
    const u32 len = min(u64(Tile::length()), p.len - start);

    Tile x;
#pragma unroll
    for (int i = 0; i < PACKS_PER_THREAD; ++i) {
        x.packs[i] = {};
        if (Tile::column(0, i) < len)
            x.packs[i] = Pack<T, WIDTH>::load(flat(p.x(), p.k, start + Tile::column(0, i)));
    }
#pragma unroll
    for (int i = 0; i < PACKS_PER_THREAD; ++i) {
        const float scale =
            scale_for(warp_reduce<GROUP_LANES>(update_amax(0.f, x.packs[i]), Max{}));
        if (Tile::column(0, i) >= len) continue;
        const size_t at = start + Tile::column(0, i);
        if (at % GROUP == 0) *flat(p.scales(), p.k / GROUP, at / GROUP) = scale;
        store_quantized(flat(p.out(), p.k, at), x.packs[i], __frcp_rn(scale));
    }
}

// The first of two launches for one scale per tensor.
template <class T, int WIDTH>
TS_DEVICE void measure_tensor(const Params& p) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 step = gridDim.x * blockDim.x * WIDTH;
    float amax = 0;
#pragma unroll 4
    for (size_t at = thread * WIDTH; at < p.len; at += step) {
        amax = update_amax(amax, Pack<T, WIDTH>::load(flat(p.x(), p.k, at)));
    }
    p.partials[blockIdx.x] = block_reduce(amax, Max{});
}

// The scale from the first launch, which had the same grid, of no more blocks than a block has
// threads.
TS_DEVICE float tensor_scale(const Params& p) {
    const float partial = threadIdx.x < gridDim.x ? p.partials[threadIdx.x] : 0.f;
    const float scale = scale_for(block_reduce(partial, Max{}));
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.scales_data = scale;
    return scale;
}

// The second launch. It goes backwards, since the end of the tensor is still in L2.
template <class T, int WIDTH>
TS_DEVICE void quantize_tensor(const Params& p) {
    const float scale = tensor_scale(p);
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 step = gridDim.x * blockDim.x * WIDTH;
#pragma unroll 1
    for (size_t from_end = (thread + 1) * WIDTH; from_end <= p.len; from_end += step) {
        const size_t at = p.len - from_end;
        store_quantized(flat(p.out(), p.k, at), Pack<T, WIDTH>::load(flat(p.x(), p.k, at)),
                        __frcp_rn(scale));
    }
}

TS_ROW_KERNELS(quantize_spans, Params)
TS_ROW_KERNELS(measure_tensor, Params)
TS_ROW_KERNELS(quantize_tensor, Params)
TS_PACKED_ROW_KERNELS(quantize_groups, Params)
