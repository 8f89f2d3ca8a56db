// sampling.argmax. A row is split among enough blocks to fill the device, and the last to finish
// joins them.
// module: argmax sm_80 sm_90

#include "../../cuda/include/rows.cuh"

constexpr int THREADS = 256;

// `Params` of gpu.rs.
struct Params {
    const void* logits;
    int* out;
    u64* partials;
    u32* counters;
    u32 n, splits;
};

// Larger for a larger value, then for a lower index. NaN is 0, which reads as the index -1.
INLINE u64 rank_of(float value, u32 index) {
    const u32 bits = __float_as_uint(value + 0.f);  // -0 becomes 0
    return value != value ? 0 : u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

INLINE u64 best_of_warp(u64 rank) {
    const u32 high = __reduce_max_sync(~0u, u32(rank >> 32));
    return u64(high) << 32 | __reduce_max_sync(~0u, rank >> 32 == high ? u32(rank) : 0u);
}

template <class T>
INLINE void argmax(const Params& p) {
    using Bits = typename T::Bits;
    constexpr u32 WIDTH = 16 / sizeof(Bits);
    const u32 row = blockIdx.x / p.splits, split = blockIdx.x % p.splits;
    const Bits* logits = (const Bits*)p.logits + size_t(row) * p.n;
    // The elements before and after those that aligned loads reach.
    const u32 head = min(p.n, u32(-size_t(logits) % 16 / sizeof(Bits))),
              packs = (p.n - head) / WIDTH;

    float best = NOT_A_NUMBER;
    u32 best_index = 0;
    const auto visit = [&](Bits bits, u32 index) {
        const float value = T::widen(bits);
        if (value == value && !(value <= best)) best = value, best_index = index;
    };
    if (split == 0 && threadIdx.x < head) visit(logits[threadIdx.x], threadIdx.x);
#pragma unroll 1
    for (u32 first = split * PACKS * THREADS + threadIdx.x; first < packs;
         first += p.splits * PACKS * THREADS) {
        union {
            uint4 whole;
            Bits elements[WIDTH];
        } loaded[PACKS];
        // Past the end the last pack repeats under its own indices, which changes nothing.
        const auto pack = [&](int i) { return min(first + i * THREADS, packs - 1); };
        UNROLL for (int i = 0; i < PACKS; ++i) loaded[i].whole =
            ((const uint4*)(logits + head))[pack(i)];
        UNROLL for (int i = 0; i < PACKS * WIDTH; ++i) visit(
            loaded[i / WIDTH].elements[i % WIDTH], head + pack(i / WIDTH) * WIDTH + i % WIDTH);
    }
    if (const u32 index = head + packs * WIDTH + threadIdx.x; split == 0 && index < p.n)
        visit(logits[index], index);

    __shared__ u64 of_warps[THREADS / 32];
    of_warps[threadIdx.x / 32] = best_of_warp(rank_of(best, best_index));
    __syncthreads();
    u64 rank = best_of_warp(of_warps[threadIdx.x % (THREADS / 32)]);
    if (p.splits > 1) {
        if (threadIdx.x == 0) p.partials[blockIdx.x] = rank;
        if (!is_last_block(p.counters + row, p.splits)) return;
        rank =
            best_of_warp(__ldcg(p.partials + row * p.splits + min(threadIdx.x % 32, p.splits - 1)));
    }
    if (threadIdx.x == 0) p.out[row] = ~u32(rank);
}

#define KERNEL(name, T)                                                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, 8) argmax_##name(const Params p) { \
        follow_previous_kernel();                                                            \
        argmax<T>(p);                                                                        \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
