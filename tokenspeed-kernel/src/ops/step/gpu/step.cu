// A decode step, or some of its tasks. Each multiprocessor has one worker, which goes through the
// list in order and runs its own tiles of each task.
//
// A tile waits only for tiles of earlier tasks. So the earliest unfinished task can always go on,
// provided that all workers are resident, which a cooperative launch ensures.
// clang-format off
// module: step_fp16_64 sm_90 -DELEMENT=Fp16 -DHEAD_DIM=64
// module: step_fp16_128 sm_90 -DELEMENT=Fp16 -DHEAD_DIM=128
// module: step_bf16_64 sm_90 -DELEMENT=Bf16 -DHEAD_DIM=64
// module: step_bf16_128 sm_90 -DELEMENT=Bf16 -DHEAD_DIM=128
// clang-format on

#include <tokenspeed/dependent_launch.cuh>

#include "merge.cuh"
#include "products.cuh"
#include "transfers.cuh"

TS_DEVICE bool is_product(Kind kind) { return kind >= Kind::LINEAR && kind <= Kind::EXPERTS_DOWN; }

template <bool ATTENDS>
TS_DEVICE void produce(Producer self) {
    // So many tasks ahead, a task is fetched for both sides.
    constexpr u32 LOOKAHEAD = 3;
#pragma unroll 1
    for (u32 index = self.p.first_task; index < self.p.end_task; ++index) {
        const u8* ahead =
            reinterpret_cast<const u8*>(&self.p.task(min(index + LOOKAHEAD, self.p.end_task - 1)));
        asm volatile("prefetch.global.L1 [%0];" ::"l"(ahead + lane_index() * sizeof(u32)));
        const Header& header = self.p.task(index);
        const bool is_before_product =
            index + 1 < self.p.end_task && is_product(self.p.task(index + 1).kind);
        if (is_before_product && elect_one()) prefetch_tensor_map(self.p.weights(index + 1));
        if (is_product(header.kind)) {
            load_weights(self, header.as<Product>(), index);
        } else if (ATTENDS && header.kind == Kind::ATTENTION) {
            const Attention& task = header.as<Attention>();
#pragma unroll 1
            for (u32 tile = header.first_tile(); tile < header.tiles; tile += gridDim.x) {
                load_keys(self, task, Split(task, tile));
            }
        }
    }
    // A thread must outlive its copies.
    commit_copies();
    wait_for_copies<0>();
}

template <bool ATTENDS>
TS_DEVICE void run_tile(Consumer& self, const Header& header, u32 tile) {
    if (ATTENDS && header.kind == Kind::ATTENTION) {
        const Attention& task = header.as<Attention>();
        SplitAttention{self, task, Split(task, tile)}.run();
    } else if (header.kind == Kind::MERGE) {
        merge(self, header.as<Merge>(), tile);
    } else if (header.kind == Kind::EMBED) {
        embed(self, header.as<Transfer>(), {header.as<Transfer>(), tile});
    } else {
        store(self, header.as<Transfer>(), {header.as<Transfer>(), tile});
    }
}

template <bool ATTENDS>
TS_DEVICE void consume(const Params& p, Ring ring, u32 steps) {
    Tracer tracer(p.trace, blockIdx.x, threadIdx.x == 0);
    Consumer self = {p, ring, {(steps + 1) % 2}, tracer, p.first_task};
#pragma unroll 1
    for (; self.task_index < p.end_task; ++self.task_index) {
        const Header& header = p.task(self.task_index);
        if (is_product(header.kind)) {
            Multiplier{self, header.as<Product>()}.run();
        } else {
#pragma unroll 1
            for (u32 tile = header.first_tile(); tile < header.tiles; tile += gridDim.x)
                run_tile<ATTENDS>(self, header, tile);
        }
        tracer.end();
        // The next task has the scratch.
        sync_consumers();
    }
    if (p.end_task == p.all_tasks && threadIdx.x == 0) p.steps[blockIdx.x] = steps + 1;
}

// A step's first launch waits before it lets the next start. So later ones may load weights and
// cached keys before their own wait.
template <bool ATTENDS>
TS_DEVICE void run(const Params& p) {
    static_assert(2 * MAX_STAGES == WARP_SIZE, "a lane for each barrier");
    extern __shared__ u8 shared[];
    __shared__ u64 barriers[2 * MAX_STAGES];
    const Ring ring = {shared_address(barriers), align_for_swizzle(shared), p.stages};
    if (threadIdx.x < 2 * MAX_STAGES) {
        // Each lane of the producer arrives at a full barrier, and each consumer warp at an empty
        // one.
        ring.full(threadIdx.x).init(threadIdx.x < MAX_STAGES ? WARP_SIZE : CONSUMER_WARPS);
        fence_barrier_init();
    }
    // A tensor map in global memory needs this before its first use.
    for (u32 index = p.first_task + threadIdx.x; index < p.end_task; index += THREADS) {
        asm volatile(
            "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&p.weights(index))
            : "memory");
    }
    if (p.first_task == 0) wait_for_previous_kernel();
    __syncthreads();
    let_next_kernel_start();

    if (uniform_warp_index() == CONSUMER_WARPS) return produce<ATTENDS>({p, ring});
    wait_for_previous_kernel();
    consume<ATTENDS>(p, ring, peek(p.steps + blockIdx.x));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    decode_step(const __grid_constant__ Params p) {
    run<true>(p);
}

// For one task other than attention. It leaves half of the registers to the launch before or after.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    step_task(const __grid_constant__ Params p) {
    run<false>(p);
}
