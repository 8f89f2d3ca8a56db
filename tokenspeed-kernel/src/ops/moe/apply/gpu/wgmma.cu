// The experts' products on Hopper, for wide tiles. Each multiprocessor has one block, which takes
// its tasks in turn: 128 rows of an expert by up to 256 slots.
// clang-format off
// module: moe_wgmma_fp16 sm_90a -DWEIGHTS=Unquantized<Fp16>
// module: moe_wgmma_bf16 sm_90a -DWEIGHTS=Unquantized<Bf16>
// module: moe_wgmma_fp8_fp16 sm_90a -DWEIGHTS=BlockFp8<Fp16>
// module: moe_wgmma_fp8_bf16 sm_90a -DWEIGHTS=BlockFp8<Bf16>
// module: moe_wgmma_fp4_fp16 sm_90a -DWEIGHTS=Mxfp4<Fp16>
// module: moe_wgmma_fp4_bf16 sm_90a -DWEIGHTS=Mxfp4<Bf16>
// clang-format on

#include <tokenspeed/dependent_launch.cuh>

#include "consumer.cuh"

constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
// What one thread of each warpgroup has together: each starts with 168 registers.
constexpr int REGISTER_BUDGET = (1 + CONSUMERS) * 168;
// Unpacking takes more of them.
constexpr int CONSUMER_REGISTERS = Consumer<WEIGHTS>::IS_QUANTIZED ? 224 : 208;
constexpr int PRODUCER_REGISTERS = REGISTER_BUDGET - CONSUMERS * CONSUMER_REGISTERS;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    moe_wgmma(const __grid_constant__ Product p, const __grid_constant__ Schedule schedule,
              const __grid_constant__ TensorMap weights) {
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared[];
    const Memory memory = {shared_address(shared), schedule.stages, p.tiles.width};
    const u32 warp = uniform_warp_index();
    if (threadIdx.x == 0) prefetch_tensor_map(weights);
    if (warp == 1) memory.init_barriers();
    __syncthreads();
    follow_previous_kernel();

    if (warp < WARPGROUP_WARPS) {
        release_registers<PRODUCER_REGISTERS>();
        Producer<WEIGHTS>{p, schedule, weights, memory}.run();
    } else {
        claim_registers<CONSUMER_REGISTERS>();
        Consumer<WEIGHTS>{p, schedule, memory, warp - WARPGROUP_WARPS}.run();
    }
}
