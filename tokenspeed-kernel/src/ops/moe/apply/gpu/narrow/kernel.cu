// The experts' products on Hopper, for quantized weights and tiles of up to 32 slots.
//
// Unpacking such weights takes longer than reading them. So two warps of a team do all the copying
// and its addressing, and eight only unpack and multiply. A team takes its tasks in turn. Each
// multiprocessor has one block of up to two teams, so that all get about as many tasks.
// clang-format off
// module: moe_narrow_fp8_fp16 sm_90 -DWEIGHTS=BlockFp8<Fp16>
// module: moe_narrow_fp8_bf16 sm_90 -DWEIGHTS=BlockFp8<Bf16>
// module: moe_narrow_fp4_fp16 sm_90 -DWEIGHTS=Mxfp4<Fp16>
// module: moe_narrow_fp4_bf16 sm_90 -DWEIGHTS=Mxfp4<Bf16>
// clang-format on

#include "consumer.cuh"
#include "producers.cuh"

constexpr int PRODUCERS = 2;
constexpr int TEAM_WARPS = PRODUCERS + CONSUMERS;
constexpr int TEAM_THREADS = TEAM_WARPS * WARP_SIZE;

extern "C" __global__ void __launch_bounds__(MAX_TEAMS* TEAM_THREADS, 1)
    moe_narrow(const __grid_constant__ Product p, const __grid_constant__ Schedule schedule,
               const __grid_constant__ TensorMap weights) {
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) u8 shared[];
    const u32 team = uniform_warp_index() / TEAM_WARPS;
    const u32 warp = uniform_warp_index() % TEAM_WARPS;
    const Ring ring(schedule, shared, team);
    if (warp == 1) ring.init_barriers();
    if (threadIdx.x == 0) prefetch_tensor_map(weights);
    // The second product starts only after the first has waited for the routes.
    if (p.is_gated) wait_for_previous_kernel();
    let_next_kernel_start();
    if (p.sorts_itself && team == 0 && warp == 0) sort_in_block(p, p.tiles.width);
    __syncthreads();

    if (warp >= PRODUCERS) {
        Consumer<WEIGHTS>(p, schedule, ring, team, warp - PRODUCERS).run();
        return;
    }
    const u32 teams = blockDim.x / TEAM_THREADS;
    const TileList tiles = sorted_tiles(p, p.tiles.width);
    const Tasks tasks(tiles, schedule.row_blocks, blockIdx.x + team * gridDim.x, teams * gridDim.x);
    if (warp == 0) {
        WeightsProducer<WEIGHTS>{p, schedule, weights, ring}.run(tasks);
    } else {
        InputsProducer<WEIGHTS>{p, schedule, ring}.run(tasks);
    }
}
