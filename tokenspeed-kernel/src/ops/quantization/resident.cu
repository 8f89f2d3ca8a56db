// One scale for a whole tensor, in one cooperative launch with a grid-wide barrier in the middle.
//
// The input is needed twice, so what fits stays on the chip in between: its start in registers, its
// end in the ring that it streamed through, and what came before that in L2. The second pass goes
// backwards.
// module: quantize_resident sm_90

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/sync.cuh>

#include "scale.cuh"

constexpr int THREADS = 512;
// In a round, each thread takes one pack. So many rounds stay in registers, and so many in the
// ring.
constexpr int HELD_ROUNDS = 26;
constexpr int STAGES = 28;

static_assert(HELD_ROUNDS * THREADS * VECTOR_BYTES < 256 * 1024, "the registers of one SM");
static_assert(STAGES * THREADS * VECTOR_BYTES < 227 * 1024, "the shared memory of one block");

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
TS_DEVICE void keep_larger(Fp16, u32& pair, u32 other) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
}
TS_DEVICE void keep_larger(Bf16, u32& pair, u32 other) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
}

// The largest `value` of all threads. The counter counts arrivals, then departures, and wraps to
// zero.
TS_DEVICE float grid_max(float value, const Params& p) {
    // In different warps, so that departing does not delay the load of the partials.
    constexpr int ARRIVING_THREAD = 0;
    constexpr int DEPARTING_THREAD = WARP_SIZE;

    value = block_reduce(value, Max{});
    if (threadIdx.x == ARRIVING_THREAD) {
        p.partials[blockIdx.x] = value;
        add_release(p.counter, 1);
        while (load_acquire(p.counter) < gridDim.x) {
        }
    }
    __syncthreads();
    if (threadIdx.x == DEPARTING_THREAD) atomicInc(p.counter, 2 * gridDim.x - 1);
    return block_reduce(threadIdx.x < gridDim.x ? __ldcg(p.partials + threadIdx.x) : 0.f, Max{});
}

// The rounds in registers have the numbers before 0. A thread has its own place in each stage of
// the ring, so no barrier guards those.
template <class T>
TS_DEVICE void quantize_resident(const Params& p) {
    extern __shared__ uint4 ring[];
    const u32 grid_threads = gridDim.x * THREADS;
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    const int rounds = int((p.packs + grid_threads - 1) / grid_threads) - HELD_ROUNDS;
    const auto pack_of = [&](int round) { return thread + (HELD_ROUNDS + round) * grid_threads; };
    const auto place_of = [&](u32 round) { return ring + round % STAGES * THREADS + threadIdx.x; };
    const auto fetch = [&](int round, u64 policy) {
        const u32 pack = pack_of(round);
        copy_async(shared_address(place_of(round)), p.x + min(pack, p.packs - 1), pack < p.packs,
                   policy);
    };
    // L2 is for what will be read again.
    const u64 read_once = evict_first();
    const u64 read_again = evict_normal();

    // The first pass finds the largest magnitude.
    uint4 held[HELD_ROUNDS];
#pragma unroll
    for (int i = 0; i < HELD_ROUNDS; ++i) {
        const u32 pack = pack_of(i - HELD_ROUNDS);
        held[i] = pack < p.packs ? load_global(p.x + pack, read_once) : uint4{};
    }
    u32 amax_pair = 0;
    const auto measure = [&](uint4 v) {
        keep_larger(T{}, v.x, v.y);
        keep_larger(T{}, v.z, v.w);
        keep_larger(T{}, amax_pair, v.x);
        keep_larger(T{}, amax_pair, v.z);
    };
#pragma unroll 1
    for (int round = -STAGES; round < rounds; ++round) {
        wait_for_copies<STAGES - 1>();
        if (round >= 0) measure(*place_of(round));
        if (const int ahead = round + STAGES; ahead < rounds) {
            const bool leaves_ring = round + 2 * STAGES < rounds;
            fetch(ahead, leaves_ring ? read_again : read_once);
        }
        commit_copies();
    }
#pragma unroll
    for (const uint4& v : held) measure(v);

    const float amax = fmaxf(fabsf(T::widen(amax_pair)), fabsf(T::widen(amax_pair >> 16)));
    const float scale = scale_for(grid_max(amax, p));
    const float factor = __frcp_rn(scale);
    if (thread == 0) *p.scale = scale;

    // The second pass divides by the scale.
    const auto store = [&](int round, uint4 v) {
        const u32 pack = pack_of(round);
        if (pack < p.packs)
            p.out[pack] = quantize_pack(Pack<T, PACK_WIDTH>{v.x, v.y, v.z, v.w}, factor);
    };
#pragma unroll 1
    for (int round = rounds - 1; round >= 0; --round) {
        wait_for_copies<STAGES - 1>();
        store(round, *place_of(round));
        if (round >= STAGES) fetch(round - STAGES, read_once);
        commit_copies();
    }
#pragma unroll
    for (int i = 0; i < HELD_ROUNDS; ++i) store(i - HELD_ROUNDS, held[i]);
}

#define KERNEL(name, T)                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) \
        quantize_resident_##name(const Params p) {           \
        quantize_resident<T>(p);                             \
    }

KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
