// sampling.argmax. A row is split among enough blocks to fill the device, and the last to finish
// merges them.
// module: argmax sm_80 sm_90

#include <tokenspeed/math.cuh>
#include <tokenspeed/rows.cuh>
#include <tokenspeed/sync.cuh>
#include <tokenspeed/tensors.cuh>

#include "../../ranks.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int BLOCKS_PER_SM = 8;
// What a block loads at once.
constexpr int BLOCK_PACKS = PACKS_PER_THREAD * THREADS;

// `Params` of gpu.rs.
struct Params {
    Matrix<const void> logits;
    u32* out;
    u64* partials;  // each block's best key
    u32* counters;  // one per row
    u32 n;
    u16 splits;  // at most 32
    u16 out_is_wide;
};
static_assert(sizeof(Params) <= FIRST_PARAM_LINE_BYTES);

// That of NaN is 0, which reads as `Indices::NONE`.
TS_DEVICE u64 key_of(float value, u32 index) {
    return value != value ? 0 : key_of_bits(ordered_bits(value), index);
}

// The best key among this thread's elements of a row, which may start at any address.
template <class T>
TS_DEVICE u64 scan_row(const typename T::Bits* logits, u32 split, const Params& p) {
    using Bits = typename T::Bits;
    constexpr u32 WIDTH = VECTOR_BYTES / sizeof(Bits);
    // The first split takes the elements before and after those that aligned loads reach.
    const u32 head_len = min(p.n, u32(-size_t(logits) % VECTOR_BYTES / sizeof(Bits)));
    const u32 packs = (p.n - head_len) / WIDTH;

    float best = quiet_nan();
    u32 best_index = 0;
    const auto visit = [&](Bits bits, u32 index) {
        const float value = T::widen(bits);
        // Any number replaces the initial NaN.
        if (value == value && !(value <= best)) {
            best = value;
            best_index = index;
        }
    };

    if (split == 0 && threadIdx.x < head_len) visit(logits[threadIdx.x], threadIdx.x);
#pragma unroll 1
    for (u32 first = split * BLOCK_PACKS + threadIdx.x; first < packs;
         first += p.splits * BLOCK_PACKS) {
        union {
            uint4 whole;
            Bits elements[WIDTH];
        } loaded[PACKS_PER_THREAD];
        // Past the end the last pack repeats under its own indices, which changes nothing.
        const auto pack_of = [&](int i) { return min(first + i * THREADS, packs - 1); };
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) {
            loaded[i].whole = reinterpret_cast<const uint4*>(logits + head_len)[pack_of(i)];
        }
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD * WIDTH; ++i) {
            visit(loaded[i / WIDTH].elements[i % WIDTH],
                  head_len + pack_of(i / WIDTH) * WIDTH + i % WIDTH);
        }
    }
    const u32 tail_index = head_len + packs * WIDTH + threadIdx.x;
    if (split == 0 && tail_index < p.n) visit(logits[tail_index], tail_index);
    return key_of(best, best_index);
}

template <class T>
TS_DEVICE void argmax(const Params& p) {
    __shared__ u64 warp_keys[WARPS];
    const u32 row = blockIdx.x / p.splits;
    const u32 split = blockIdx.x % p.splits;
    const auto* logits = static_cast<const typename T::Bits*>(p.logits.data) + row * p.logits.pitch;

    warp_keys[warp_index()] = warp_max(scan_row<T>(logits, split, p));
    __syncthreads();
    u64 key = warp_max(warp_keys[threadIdx.x % WARPS]);
    if (p.splits > 1) {
        if (threadIdx.x == 0) p.partials[blockIdx.x] = key;
        if (!is_last_block(p.counters + row, p.splits)) return;
        key = warp_max(__ldcg(p.partials + row * p.splits + min(lane_index(), p.splits - 1u)));
    }
    if (threadIdx.x == 0) Indices{p.out, p.out_is_wide}.store(row, index_of(key));
}

#define KERNEL(name, T)                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) \
        argmax_##name(const Params p) {                                  \
        follow_previous_kernel();                                        \
        argmax<T>(p);                                                    \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
