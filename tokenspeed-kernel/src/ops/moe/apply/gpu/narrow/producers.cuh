// The two warps that fill the stages of kernel.cu. In the second product only the inputs wait for
// the first, so the weights are under way by then.
#pragma once

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/dependent_launch.cuh>

#include "../../../../tma_4d.cuh"
#include "../block_sort.cuh"
#include "scales.cuh"

// `stage` is the one after the last task, which tells the consumers to end.
TS_DEVICE void leave(Stage stage) {
    stage.full().arrive();
    // A thread must outlive its copies.
    commit_copies();
    wait_for_copies<0>();
}

template <class Weights>
struct WeightsProducer {
    using Scales = ScaleRows<Weights>;

    const Product& p;
    const Schedule& schedule;
    const TensorMap& weights;  // [slabs, halves, rows of a half, bytes]
    Ring ring;

    TS_DEVICE TaskInfo info_of(const Task& task, u32 slab) const {
        const u32 column = slab * (p.is_gated ? HALF_ROWS : MMA_M);
        return {p.outputs.row(task.first_slot) + column, task.slots,
                task.expert * p.rows + slab * p.slab_step};
    }

    // A stage takes only a few bytes of each row, and memory is slow to give so few.
    TS_DEVICE void prefetch_scales(u32 expert, u32 slab) const {
        const u32 rows = ceil_div(schedule.task_slabs * p.slab_step, Weights::SCALE_ROWS);
        const u32 bytes = rows * (Scales::last_column(p) + 1) * sizeof(typename Weights::Scale);
        const bool has_ups_apart = p.slab_step == HALF_ROWS;
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            const size_t first = size_t(Scales::start(p, expert, p.row(slab, half, 0)));
            const u32 skipped = first % VECTOR_BYTES;
            prefetch_to_l2(reinterpret_cast<const void*>(first - skipped),
                           ceil_div(skipped + bytes, VECTOR_BYTES) * VECTOR_BYTES);
            if (!has_ups_apart) break;
        }
    }

    TS_DEVICE void load(const Task& task) {
        const u32 slab = task.row_block * schedule.task_slabs;
        if (elect_one()) prefetch_scales(task.expert, slab);

        const u64 policy = task.weights_policy();
        const int slab_in_map = task.expert * schedule.expert_slabs + slab;
        const u32 steps = ceil_div(p.k, STEP_K<Weights>);
        const typename StagedScales<Weights>::Copier scales(p, task.expert, slab);
#pragma unroll 1
        for (u32 first_step = 0; first_step < steps; first_step += schedule.splits) {
            const Stage stage = ring.stage();
            const u32 splits = min(schedule.splits, steps - first_step);
            ring.wait_until_empty();
            if (elect_one()) {
                if (first_step == 0) stage.task() = info_of(task, slab);
                stage.full().arrive_and_expect(splits * schedule.task_slabs * STEP_BYTES);
#pragma unroll 1
                for (u32 split = 0; split < splits; ++split) {
                    const u32 to = stage.start + Stage::weights_offset(split * schedule.task_slabs);
                    const int byte = (first_step + split) * SWIZZLE_BYTES;
                    tma_load(to, weights, int4{byte, 0, 0, slab_in_map}, stage.full(), policy);
                }
            }
            scales.copy(p, schedule, stage.start + schedule.scales_offset, first_step, splits);
            stage.full().arrive_after_copies();
            ring.advance();
        }
    }

    TS_DEVICE void run(Tasks tasks) {
        while (__all_sync(ALL_LANES, tasks.has_next())) load(tasks.next().uniform());

        ring.wait_until_empty();
        if (elect_one()) {
            ring.stage().task() = {};
            ring.stage().full().arrive();
        }
        leave(ring.stage());
    }
};

// TMA cannot gather rows, so the lanes copy the inputs. Eight of them copy a unit of one slot.
template <class Weights>
struct InputsProducer {
    static constexpr int SLOT_LANES = UNIT_K / RUN;
    static constexpr int SLOTS_AT_ONCE = WARP_SIZE / SLOT_LANES;
    static constexpr int MAX_COPIES = MAX_WIDTH / SLOTS_AT_ONCE;

    const Product& p;
    const Schedule& schedule;
    Ring ring;
    // The lane's first vector of each of its slots.
    const u16* rows[MAX_COPIES];

    static TS_DEVICE u32 own_slot(int copy) {
        return copy * SLOTS_AT_ONCE + lane_index() / SLOT_LANES;
    }
    static TS_DEVICE u32 own_k() { return lane_index() % SLOT_LANES * RUN; }

    TS_DEVICE void find_rows(const Task& task) {
        const u32 slot = task.first_slot + min(lane_index(), task.slots - 1);
        const u32 row = p.input_row(sorted_tokens(p), slot);
#pragma unroll
        for (int i = 0; i < MAX_COPIES; ++i) {
            if (i * SLOTS_AT_ONCE >= task.slots) break;
            rows[i] = p.inputs.row(__shfl_sync(ALL_LANES, row, own_slot(i))) + own_k();
        }
    }

    // `to` is the place of the lane's first vector of the step that starts at `k`.
    TS_DEVICE void load_step(u32 to, u32 slots, u32 k) const {
#pragma unroll
        for (int i = 0; i < MAX_COPIES; ++i) {
            if (i * SLOTS_AT_ONCE >= slots) break;
            const u32 slot_to = to + i * SLOTS_AT_ONCE * schedule.slot_bytes;
#pragma unroll
            for (int in_step = 0; in_step < STEP_K<Weights>; in_step += UNIT_K) {
                const bool is_wanted = (own_slot(i) < slots) & (k + in_step < p.k);
                copy_async_if<VECTOR_BYTES>(is_wanted, slot_to + in_step * sizeof(u16),
                                            rows[i] + k + in_step);
            }
        }
    }

    TS_DEVICE void load(const Task& task) {
        find_rows(task);
        const u32 own_offset = Stage::inputs_offset(schedule, own_slot(0)) + own_k() * sizeof(u16);
        const u32 stage_k = schedule.splits * STEP_K<Weights>;
#pragma unroll 1
        for (u32 first_k = 0; first_k < p.k; first_k += stage_k) {
            const u32 count = min(stage_k, p.k - first_k);
            ring.wait_until_empty();
#pragma unroll 1
            for (u32 k = 0; k < count; k += STEP_K<Weights>) {
                load_step(ring.stage().start + own_offset + k * sizeof(u16), task.slots,
                          first_k + k);
            }
            ring.stage().full().arrive_after_copies();
            ring.advance();
        }
    }

    TS_DEVICE void run(Tasks tasks) {
        wait_for_previous_kernel();
        while (__all_sync(ALL_LANES, tasks.has_next())) load(tasks.next().uniform());

        ring.wait_until_empty();
        leave(ring.stage());
    }
};
