// quantization.fp8_with_scale. Values stay in registers between finding a scale and dividing by it,
// except for one scale per tensor, which takes a pass of its own where resident.cu cannot run.
// module: quantize sm_80 sm_89 sm_90

#include "scale.cuh"

constexpr int GROUP = 128;

// `Params` of gpu.rs.
struct Params : NoPrefetch {
    const u16* x;
    u8* out;
    float* scales;
    float* partials;  // for one scale per tensor: each block's largest magnitude
    u64 len;
    u32 k, span;  // a row, and the part of it that shares a scale
};

template <class T, int WIDTH>
INLINE float largest_of(Pack<T, WIDTH> pack, float largest) {
    UNROLL for (int i = 0; i < WIDTH; ++i) largest = fmaxf(largest, fabsf(pack[i]));
    return largest;
}

template <class T, int WIDTH>
INLINE void store_scaled(u8* to, Pack<T, WIDTH> pack, float factor) {
    if constexpr (WIDTH == 1)
        *to = Fp8::narrow(pack[0] * factor);
    else
        *(uint2*)to = scaled(pack, factor);
}

// A block per span.
template <class T, int WIDTH>
INLINE void quantize_spans(const Params& p) {
    using Row = Stretch<T, WIDTH>;
    const u32 spans_per_row = (p.k + p.span - 1) / p.span,
              column = blockIdx.x % spans_per_row * p.span;
    const u32 len = min(p.span, p.k - column);
    const size_t start = size_t(blockIdx.x / spans_per_row) * p.k + column;
    Row x;
    float largest = 0;
#pragma unroll 1
    for (u32 first = 0; first < len; first += Row::length()) {
        x.load(p.x + start, first, len);
        UNROLL for (int i = 0; i < PACKS; ++i) largest = largest_of(x.packs[i], largest);
    }
    const float scale = scale_for(across_block(largest, Max{})), factor = __frcp_rn(scale);
    if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;
#pragma unroll 1
    for (u32 first = 0; first < len; first += Row::length()) {
        if (len > Row::length()) x.load(p.x + start, first, len);
        UNROLL for (int i = 0; i < PACKS; ++i) if (Row::column(first, i) < len)
            store_scaled(p.out + start + Row::column(first, i), x.packs[i], factor);
    }
}

// For rows of whole, aligned groups: 16 lanes per group.
template <class T, int WIDTH>
INLINE void quantize_groups(const Params& p) {
    using Row = Stretch<T, WIDTH>;
    const size_t start = size_t(blockIdx.x) * Row::length();
    const u32 len = min(u64(Row::length()), p.len - start);
    Row x;
    x.load(p.x + start, 0, len);
    UNROLL for (int i = 0; i < PACKS; ++i) {
        const float scale =
            scale_for(across_lanes<GROUP / WIDTH>(largest_of(x.packs[i], 0.f), Max{}));
        if (Row::column(0, i) >= len) continue;
        const size_t at = start + Row::column(0, i);
        if (at % GROUP == 0) p.scales[at / GROUP] = scale;
        store_scaled(p.out + at, x.packs[i], __frcp_rn(scale));
    }
}

template <class T, int WIDTH>
INLINE void measure_tensor(const Params& p) {
    float largest = 0;
#pragma unroll 4
    for (size_t at = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH; at < p.len;
         at += gridDim.x * blockDim.x * WIDTH)
        largest = largest_of(Pack<T, WIDTH>::load(p.x + at), largest);
    p.partials[blockIdx.x] = across_block(largest, Max{});
}

// It goes backwards, since the end of the tensor is still in L2. The grid is that of
// measure_tensor.
template <class T, int WIDTH>
INLINE void quantize_tensor(const Params& p) {
    const float scale =
        scale_for(across_block(threadIdx.x < gridDim.x ? p.partials[threadIdx.x] : 0.f, Max{}));
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.scales = scale;
#pragma unroll 1
    for (size_t done = (blockIdx.x * blockDim.x + threadIdx.x + 1) * WIDTH; done <= p.len;
         done += gridDim.x * blockDim.x * WIDTH)
        store_scaled(p.out + p.len - done, Pack<T, WIDTH>::load(p.x + p.len - done),
                     __frcp_rn(scale));
}

ROW_KERNELS(quantize_spans, Params)
ROW_KERNELS(measure_tensor, Params)
ROW_KERNELS(quantize_tensor, Params)
PACKED_ROW_KERNELS(quantize_groups, Params)
