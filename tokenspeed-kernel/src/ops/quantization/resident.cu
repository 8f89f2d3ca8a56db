// One scale for a whole tensor, in one launch whose blocks all run at once and meet in the middle.
//
// The input is needed twice, so what fits stays on the chip in between: its start in registers, its
// end in the ring that it streamed through, and what came before that in L2. The second pass goes
// backwards.
// module: quantize_resident sm_90

#include "scale.cuh"

constexpr int THREADS = 512, HELD = 26, STAGES = 28;

// `Params` of resident.rs.
struct Params {
    const uint4* x;
    uint2* out;
    float* scale;
    float* partials;  // each block's largest magnitude
    u32* counter;
    u32 packs;  // of 8 elements
};

// Keeps the larger magnitude of each half, with any sign. Like fmaxf, it passes over NaN.
INLINE void keep_larger(Fp16, u32& pair, u32 other) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
}
INLINE void keep_larger(Bf16, u32& pair, u32 other) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
}

// The largest `value` of all threads. The counter counts arrivals, then departures, and wraps to
// zero.
INLINE float across_grid(float value, const Params& p) {
    value = across_block(value, Max{});
    if (threadIdx.x == 0) {
        p.partials[blockIdx.x] = value;
        add_release(p.counter, 1);
        while (load_acquire(p.counter) < gridDim.x) {
        }
    }
    __syncthreads();
    if (threadIdx.x == 32) atomicInc(p.counter, 2 * gridDim.x - 1);
    return across_block(threadIdx.x < gridDim.x ? __ldcg(p.partials + threadIdx.x) : 0.f, Max{});
}

// In a round, each thread takes one pack. The HELD rounds before round 0 stay in registers. A
// thread has its own place in each stage of the ring, so no barrier guards those.
template <class T>
INLINE void quantize_resident(const Params& p) {
    extern __shared__ uint4 ring[];
    const u32 step = gridDim.x * THREADS, own = blockIdx.x * THREADS + threadIdx.x;
    const int rounds = int((p.packs + step - 1) / step) - HELD;
    const auto pack_of = [&](int round) { return own + (HELD + round) * step; };
    const auto place_of = [&](u32 round) { return ring + round % STAGES * THREADS + threadIdx.x; };
    const auto fetch = [&](int round, u64 policy) {
        copy_async(shared_address(place_of(round)), p.x + min(pack_of(round), p.packs - 1),
                   pack_of(round) < p.packs, policy);
    };
    // L2 is for what will be read again.
    const u64 read_once = evict_first(), read_again = evict_normal();

    uint4 held[HELD];
    UNROLL for (int i = 0; i < HELD; ++i) held[i] =
        pack_of(i - HELD) < p.packs ? load_global(p.x + pack_of(i - HELD), read_once) : uint4{};
    u32 largest = 0;
    const auto measure = [&](uint4 v) {
        keep_larger(T{}, v.x, v.y), keep_larger(T{}, v.z, v.w), keep_larger(T{}, largest, v.x),
            keep_larger(T{}, largest, v.z);
    };
#pragma unroll 1
    for (int round = -STAGES; round < rounds; ++round) {
        wait_for_copies<STAGES - 1>();
        if (round >= 0) measure(*place_of(round));
        if (round + STAGES < rounds)
            fetch(round + STAGES, round + 2 * STAGES < rounds ? read_again : read_once);
        commit_copies();
    }
    UNROLL for (const uint4& v : held) measure(v);

    const float scale =
        scale_for(across_grid(fmaxf(fabsf(T::widen(largest)), fabsf(T::widen(largest >> 16))), p));
    const float factor = __frcp_rn(scale);
    if (own == 0) *p.scale = scale;
    const auto store = [&](int round, uint4 v) {
        if (pack_of(round) < p.packs)
            p.out[pack_of(round)] = scaled(Pack<T, 8>{v.x, v.y, v.z, v.w}, factor);
    };
#pragma unroll 1
    for (int round = rounds - 1; round >= 0; --round) {
        wait_for_copies<STAGES - 1>();
        store(round, *place_of(round));
        if (round >= STAGES) fetch(round - STAGES, read_once);
        commit_copies();
    }
    UNROLL for (int i = 0; i < HELD; ++i) store(i - HELD, held[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) quantize_resident_fp16(const Params p) {
    quantize_resident<Fp16>(p);
}
extern "C" __global__ void __launch_bounds__(THREADS, 1) quantize_resident_bf16(const Params p) {
    quantize_resident<Bf16>(p);
}
