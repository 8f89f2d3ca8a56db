// A warp of kernel.cu that multiplies one slab of each task, or its share of that slab's steps.
#pragma once

#include <tokenspeed/sync.cuh>

#include "steps.cuh"

// Transposes a matrix of 8×8 elements of 16 bits, of which each quad has a row.
TS_DEVICE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// ptxas would compute such a value again at every step to save its register, but it cannot repeat
// a shuffle.
TS_DEVICE u32 in_register(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

template <class Weights>
class Consumer {
  public:
    TS_DEVICE Consumer(const Product& p, const Schedule& schedule, Ring ring, u32 team, u32 index)
        : p(p), schedule(schedule), ring(ring), team(team), index(index) {
        const u32 split = index >> (__ffs(schedule.task_slabs) - 1);
        const u32 quad = lane_index() / QUAD;
        first_k = in_register(split * STEP_K<Weights>);
        weights_offset =
            in_register(Stage::weights_offset(index) +
                        swizzled<SWIZZLE_BYTES>(lane_index() % MMA_M, lane_index() / MMA_M));
        const u32 inputs_k = first_k + lane_index() % QUAD * LANE_K;
        const u32 slot = min(quad, p.tiles.width - 1);
        inputs_offset = in_register(Stage::inputs_offset(schedule, slot) + inputs_k * sizeof(u16));
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            const u32 in_scales = StagedScales<Weights>::own_offset(p, index, split, half);
            scales_offsets[half] = in_register(schedule.scales_offset + in_scales);
        }
        const u32 column = own_slab() * (p.is_gated ? HALF_ROWS : MMA_M) + lane_index() % QUAD * 2;
        outputs_offset = in_register(quad * u32(p.outputs.pitch) + column);
    }

    TS_DEVICE void run() {
        while (true) {
            ring.wait_until_full();
            TaskInfo task = ring.stage().task();
            // The shuffle tells ptxas that all lanes agree.
            task.slots = __shfl_sync(ALL_LANES, task.slots, 0);
            if (task.slots == 0) return;
            run_task<1, 2, 3, MAX_WIDTH / MMA_N>(task);
        }
    }

  private:
    using T = typename Weights::T;

    // What a lane has of a vector's weights, and so of its inputs.
    static constexpr int LANE_K = WORD_BITS / Weights::BITS;

    // These two count from the task's first.
    TS_DEVICE u32 own_slab() const { return index & (schedule.task_slabs - 1); }
    TS_DEVICE u32 own_row() const { return p.row(own_slab(), 0); }

    // With the first of these counts of fragments that holds the tile.
    template <int FRAGMENTS, int... MORE>
    TS_DEVICE void run_task(const TaskInfo& task) {
        if constexpr (sizeof...(MORE) > 0) {
            if (task.slots > FRAGMENTS * MMA_N) return run_task<MORE...>(task);
        }
        float acc[FRAGMENTS][4] = {};
        multiply(acc);
        if (schedule.splits > 1) add_splits(acc);
        release_stage();
        if (first_k == 0) store(acc, task);
    }

    // Each thread arrives for its own reads, as racecheck follows no other way.
    TS_DEVICE void release_stage() {
        ring.stage().empty().arrive();
        ring.advance();
    }

    // The task's first stage must be full, and its last is not released. The inputs of slots that
    // the tile lacks hold anything, and their outputs are not stored.
    template <int FRAGMENTS>
    TS_DEVICE void multiply(float (&acc)[FRAGMENTS][4]) {
        const u32 stage_k = schedule.splits * STEP_K<Weights>;
#pragma unroll 1
        for (u32 remaining_k = p.k;; remaining_k -= stage_k) {
            const u32 start = ring.stage().start;
            const StepOperands operands = {start + weights_offset,
                                           start + inputs_offset,
                                           MMA_N * schedule.slot_bytes,
                                           {start + scales_offsets[0], start + scales_offsets[1]}};
            if (first_k < remaining_k) Step<Weights>::add_to(acc, operands, remaining_k - first_k);

            if (remaining_k <= stage_k) return;
            release_stage();
            ring.wait_until_full();
        }
    }

    // The first split ends up with the sums. They pass through the place of each warp's last step.
    template <int FRAGMENTS>
    TS_DEVICE void add_splits(float (&acc)[FRAGMENTS][4]) const {
        static_assert(FRAGMENTS * WARP_SIZE * sizeof(float4) <= STEP_BYTES);
        const auto partials = [&](u32 consumer) {
            const u32 address = ring.stage().start + Stage::weights_offset(consumer);
            return shared_pointer<float4>(address) + lane_index();
        };
        __syncwarp();
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            partials(index)[j * WARP_SIZE] = {acc[j][0], acc[j][1], acc[j][2], acc[j][3]};
        }
        // TMA writes there next.
        fence_async_proxy();
        named_barrier_sync(1 + team, CONSUMERS * WARP_SIZE);
        if (first_k > 0) return;
#pragma unroll 1
        for (u32 other = 1; other < schedule.splits; ++other) {
#pragma unroll
            for (int j = 0; j < FRAGMENTS; ++j) {
                const float4 sums = partials(index + other * schedule.task_slabs)[j * WARP_SIZE];
                acc[j][0] += sums.x;
                acc[j][1] += sums.y;
                acc[j][2] += sums.z;
                acc[j][3] += sums.w;
            }
        }
    }

    template <int FRAGMENTS>
    TS_DEVICE void store(const float (&acc)[FRAGMENTS][4], const TaskInfo& task) const {
        float biases[HALVES] = {};
        if (p.biases) {
            const u16* own_biases = p.biases + task.first_bias + own_row();
            biases[0] = T::widen(own_biases[0]);
            biases[1] = T::widen(own_biases[p.half_step]);
        }
        const auto biased = [&](int j, int half, int i) {
            return acc[j][2 * half + i] * Weights::SUM_FACTOR + biases[half];
        };
        // A lane has two slots of one column, and stores two columns of one slot.
        const auto store_pair = [&](int j, u32 column, float first, float second) {
            const u32 pair = transposed(T::narrow_pair(first, second));
            u16* to = task.outputs + (outputs_offset + j * MMA_N * u32(p.outputs.pitch)) + column;
            __builtin_assume(__isGlobal(to));
            if (j * MMA_N + lane_index() / QUAD < task.slots) *reinterpret_cast<u32*>(to) = pair;
        };
        if (p.is_gated) {
#pragma unroll
            for (int j = 0; j < FRAGMENTS; ++j) {
                store_pair(j, 0, p.swiglu.of(biased(j, 0, 0), biased(j, 1, 0)),
                           p.swiglu.of(biased(j, 0, 1), biased(j, 1, 1)));
            }
            return;
        }
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            store_pair(j, 0, biased(j, 0, 0), biased(j, 0, 1));
            store_pair(j, HALF_ROWS, biased(j, 1, 0), biased(j, 1, 1));
        }
    }

    const Product& p;
    const Schedule& schedule;
    Ring ring;
    const u32 team;
    const u32 index;
    // The lane's places, which are the same in every stage and task.
    u32 first_k;
    u32 weights_offset;
    u32 inputs_offset;
    u32 scales_offsets[HALVES];
    u32 outputs_offset;
};
