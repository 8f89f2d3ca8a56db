// attention.mla_decode_with_kvcache on Hopper, for rows of 512 + 64 elements.
//
// A block has 64 query rows and one share of the batch's keys (shares.cuh). The sums of those rows
// take two warpgroups' registers.
// module: mla_decode sm_90a

#include <tokenspeed/dependent_launch.cuh>

#include "consumer.cuh"
#include "producer.cuh"

constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;

template <class T>
TS_DEVICE void mla_decode(const Params& p, const TensorMap& cache) {
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared[];
    const Memory memory = {shared_address(shared)};
    const int warp = uniform_warp_index();
    // These latencies overlap, and none of this depends on the previous kernel.
    p.batch.prefetch_lengths();
    if (threadIdx.x == 0) {
        prefetch_tensor_map(cache);
        memory.init_barriers();
    }
    __syncthreads();
    follow_previous_kernel();

    if (warp < WARPGROUP_WARPS) {
        release_registers<PRODUCER_REGISTERS>();
        const int loader = warp % LOADERS_PER_PART;
        if (warp < LOADERS_PER_PART) {
            Producer<Front, Fronts, 0>{p, cache, memory, loader}.run(memory.fronts());
        } else {
            Producer<Back, Backs, Front::COUNT>{p, cache, memory, loader}.run(memory.backs());
        }
    } else {
        claim_registers<CONSUMER_REGISTERS>();
        Consumer<T>{p, memory, u32(warp / WARPGROUP_WARPS - 1)}.run();
    }
}

#define KERNEL(name, T)                                                              \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) mla_decode_##name(      \
        const __grid_constant__ Params p, const __grid_constant__ TensorMap cache) { \
        mla_decode<T>(p, cache);                                                     \
    }

KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
