// Attention of many queries on Hopper: persistent blocks, in which three warps load by TMA and up
// to three warpgroups attend.
//
// wgmma.rs lists the same builds.
// clang-format off
// module: tiles_wgmma_fp16_64 sm_90a -DTYPE=Fp16 -DQK_DIM=64 -DV_DIM=64
// module: tiles_wgmma_fp16_128 sm_90a -DTYPE=Fp16 -DQK_DIM=128 -DV_DIM=128
// module: tiles_wgmma_fp16_192 sm_90a -DTYPE=Fp16 -DQK_DIM=192 -DV_DIM=128
// module: tiles_wgmma_fp16_256 sm_90a -DTYPE=Fp16 -DQK_DIM=256 -DV_DIM=256
// module: tiles_wgmma_bf16_64 sm_90a -DTYPE=Bf16 -DQK_DIM=64 -DV_DIM=64
// module: tiles_wgmma_bf16_128 sm_90a -DTYPE=Bf16 -DQK_DIM=128 -DV_DIM=128
// module: tiles_wgmma_bf16_192 sm_90a -DTYPE=Bf16 -DQK_DIM=192 -DV_DIM=128
// module: tiles_wgmma_bf16_256 sm_90a -DTYPE=Bf16 -DQK_DIM=256 -DV_DIM=256
// clang-format on

#include <tokenspeed/dependent_launch.cuh>

#include "consumer.cuh"
#include "producers.cuh"

template <class Shared>
TS_DEVICE void attend(const Params& p, const Schedule& schedule, const Maps& maps) {
    constexpr int SLABS = Shared::SLABS;
    constexpr int PRODUCER_REGISTERS = SLABS == 3 ? 32 : 40;
    constexpr int CONSUMER_REGISTERS = SLABS == 3 ? 160 : 232;
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared[];
    const Shared memory = {shared_address(shared)};
    const int warp = uniform_warp_index();

    // These latencies overlap, and none of this depends on the previous kernel.
    if (warp == KEYS_WARP) {
        prefetch_line_to_l2(p.sequences.keys.words);
        if (p.sequences.query_offsets.words) prefetch_line_to_l2(p.sequences.query_offsets.words);
    }
    if (elect_one()) {
        if (warp == KEYS_WARP) prefetch_tensor_map(maps.k);
        if (warp == VALUES_WARP) prefetch_tensor_map(maps.v);
        if (warp == QUERIES_WARP) prefetch_tensor_map(maps.q);
        if (warp == BARRIERS_WARP) memory.init_barriers();
    }
    __syncthreads();
    follow_previous_kernel();

    if (warp < WARPGROUP_WARPS) {
        if constexpr (SLABS > 1) release_registers<PRODUCER_REGISTERS>();
        const Producers<Shared> producers = {p, schedule, maps, memory};
        if (warp == KEYS_WARP) producers.load_keys();
        if (warp == VALUES_WARP) producers.load_values();
        if (warp == QUERIES_WARP) producers.load_queries();
        if (warp == BARRIERS_WARP && elect_one()) prefetch_tensor_map(maps.out);
    } else {
        if constexpr (SLABS > 1) claim_registers<CONSUMER_REGISTERS>();
        Consumer<TYPE, Shared>(p, schedule.partials, maps.out, memory, warp - WARPGROUP_WARPS)
            .run();
    }
}

#define KERNEL(ROWS, KEYS, KEY_STAGES, VALUE_STAGES)                                         \
    extern "C" __global__ void __launch_bounds__((1 + ROWS / SLAB_ROWS) * WARPGROUP_SIZE, 1) \
        wgmma_tiles_##ROWS##x##KEYS(const __grid_constant__ Params p,                        \
                                    const __grid_constant__ Schedule schedule,               \
                                    const __grid_constant__ Maps maps) {                     \
        attend<Memory<ROWS / SLAB_ROWS, KEYS, KEY_STAGES, VALUE_STAGES>>(p, schedule, maps); \
    }

#if QK_DIM == 64
KERNEL(64, 128, 4, 4)
KERNEL(128, 128, 4, 4)
KERNEL(192, 128, 4, 4)
#elif QK_DIM == 128
KERNEL(64, 128, 3, 3)
KERNEL(128, 128, 2, 3)
#elif QK_DIM == 192
KERNEL(128, 128, 2, 2)
#else
KERNEL(64, 80, 2, 2)
KERNEL(128, 80, 2, 2)
#endif
