// A warpgroup of the Hopper kernel that multiplies four slabs by a tile.
//
// A wgmma may have any multiple of 8 as its width, so a tile pays for few slots that it lacks. The
// rows of those in shared memory hold anything, and their outputs are not stored.
#pragma once

#include <tokenspeed/sync.cuh>

#include "stages.cuh"

constexpr int MMA_K = MMA_K_BYTES / sizeof(u16);

// `store_matrices`, with each matrix transposed.
TS_DEVICE void store_matrices_transposed(u32 row_address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"(row_address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

template <class Weights>
struct Consumer {
    using T = typename Weights::T;

    static constexpr bool IS_QUANTIZED = Weights::BITS < 16;
    // Quantized weights are unpacked in parts of a stage, each while the one before is multiplied.
    static constexpr int PART_K = 2 * MMA_K;
    static constexpr int PARTS = STAGE_K / PART_K;
    static constexpr int PART_VECTORS = PART_K * Weights::BITS / 8 / VECTOR_BYTES;

    const Product& p;
    const Schedule& schedule;
    const Memory memory;
    const u32 warp;  // from the first consumer's first
    PipelineState next;
    PipelineState next_panel;
    u32 stored_chunks = 0;
    float acc[MAX_WIDTH / 2];

    TS_DEVICE u32 warpgroup() const { return warp / WARPGROUP_WARPS; }
    TS_DEVICE u32 slab_of(const Task& task) const { return task.row_block * BLOCK_SLABS + warp; }

    // The descriptor of the next stage's inputs.
    TS_DEVICE u64 wait_for_inputs() const {
        memory.full(next.stage).wait(next.parity);
        // The producer's copies are not those of TMA.
        fence_async_proxy();
        return k_major_descriptor(memory.inputs(next.stage));
    }

    TS_DEVICE void release(int stage) const {
        if (stage >= 0 && lane_index() == 0) memory.empty(stage).arrive();
    }

    template <int COUNT>
    TS_DEVICE void multiply_from_shared(float (&sums)[COUNT]) {
        int previous_stage = -1;
        u32 k = 0;
#pragma unroll 1
        do {
            const u32 own_rows = memory.panel(next.stage) + warpgroup() * WGMMA_M * SWIZZLE_BYTES;
            const u64 weights = k_major_descriptor(own_rows);
            const u64 inputs = wait_for_inputs();
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < STAGE_K / MMA_K; ++i) {
                const int offset = descriptor_offset(i * MMA_K_BYTES);
                wgmma(T{}, sums, weights + offset, inputs + offset, true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            release(previous_stage);
            previous_stage = next.stage;
            next.advance(memory.stages);
            k += STAGE_K;
        } while (k < p.k);
        wgmma_wait<0>();
        release(previous_stage);
    }

    // Of every 8 weights in a part of a row, a wgmma wants pair `lane % 4` from this lane.
    TS_DEVICE void load_own_run(u32 (&words)[PART_VECTORS], int half, u32 part_in_panel) const {
        const u32 row = warp * MMA_M + half * HALF_ROWS + lane_index() / QUAD;
        const u32 pair = lane_index() % QUAD;
#pragma unroll
        for (int i = 0; i < PART_VECTORS; ++i) {
            const u32 offset = swizzled<SWIZZLE_BYTES>(row, part_in_panel * PART_VECTORS + i);
            const uint4 v = *shared_pointer<const uint4>(memory.panel(next_panel.stage) + offset);
            // Each picks from 8 bytes, into its low half.
            const u32 selector = Weights::BITS == 8 ? 0x10 + 0x22 * pair : 0x40 + 0x11 * pair;
            constexpr u32 LOW_HALVES = 0x5410;
            words[i] = __byte_perm(__byte_perm(v.x, v.y, selector), __byte_perm(v.z, v.w, selector),
                                   LOW_HALVES);
        }
    }

    struct StageScales {
        u32 of[PARTS][HALVES];
    };

    TS_DEVICE StageScales load_scales(const ScaleRows<Weights>& rows, u32 k) const {
        StageScales scales;
#pragma unroll
        for (int i = 0; i < PARTS * HALVES; ++i) {
            const u32 part_k = Weights::SCALE_K < STAGE_K ? k + i / HALVES * PART_K : k;
            scales.of[i / HALVES][i % HALVES] = rows.load(p, i % HALVES, part_k);
        }
        return scales;
    }

    TS_DEVICE void unpack_part(uint4 (&fragments)[2], u32 part_in_panel,
                               const u32 (&scales)[HALVES]) const {
        uint4 runs[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            u32 words[PART_VECTORS];
            load_own_run(words, half, part_in_panel);
            runs[half] = Weights::unpack(words, Weights::decode_scale(scales[half]));
        }
        const auto& [upper, lower] = runs;
        fragments[0] = {upper.x, lower.x, upper.y, lower.y};
        fragments[1] = {upper.z, lower.z, upper.w, lower.w};
    }

    template <int COUNT>
    TS_DEVICE void multiply_from_registers(float (&sums)[COUNT], const Task& task) {
        uint4 fragments[PARTS][2];
        const ScaleRows<Weights> scale_rows(p, task.expert, slab_of(task));
        StageScales next_scales = load_scales(scale_rows, 0);
        int previous_stage = -1;
        u32 k = 0;
#pragma unroll 1
        do {
            const u32 in_panel = k / STAGE_K % STAGES_PER_PANEL<Weights>;
            const u64 inputs = wait_for_inputs();
            // After the fence, which would wait for these loads.
            const StageScales scales = next_scales;
            next_scales = load_scales(scale_rows, k + STAGE_K);
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                unpack_part(fragments[part], in_panel * PARTS + part, scales.of[part]);
                fence_registers(fragments[part]);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const int offset = descriptor_offset((2 * part + i) * MMA_K_BYTES);
                    wgmma(T{}, sums, fragments[part][i], inputs + offset);
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (part == 0) release(previous_stage);
            }
            previous_stage = next.stage;
            next.advance(memory.stages);
            k += STAGE_K;
            const bool has_left_panel = in_panel == STAGES_PER_PANEL<Weights> - 1 || k >= p.k;
            if (has_left_panel) next_panel.advance(memory.stages);
        } while (k < p.k);
        wgmma_wait<0>();
        release(previous_stage);
    }

    // By the first of these widths that holds the tile.
    template <int WIDTH, int... WIDER>
    TS_DEVICE void multiply(const Task& task) {
        if constexpr (sizeof...(WIDER) > 0) {
            if (task.slots > WIDTH) return multiply<WIDER...>(task);
        }
        float sums[WIDTH / 2] = {};
        fence_registers(sums);
        if constexpr (IS_QUANTIZED) {
            multiply_from_registers(sums, task);
        } else {
            multiply_from_shared(sums);
        }
        fence_registers(sums);
#pragma unroll
        for (int i = 0; i < MAX_WIDTH / 2; ++i) acc[i] = i < WIDTH / 2 ? sums[i] : 0;
    }

    // Writes the outputs of a chunk's slots as rows. A slab fills one vector of each if IS_GATED,
    // and else two.
    template <bool IS_GATED>
    TS_DEVICE void transpose_chunk(u32 buffer, const float* sums,
                                   const float (&biases)[HALVES]) const {
        constexpr int SLAB_VECTORS = IS_GATED ? 1 : HALVES;
#pragma unroll
        for (int vector = 0; vector < SLAB_VECTORS; ++vector) {
            u32 pairs[CHUNK_SLOTS / MMA_N];
#pragma unroll
            for (int j = 0; j < CHUNK_SLOTS / MMA_N; ++j) {
                const auto biased = [&](int half, int i) {
                    return sums[4 * j + 2 * half + i] * Weights::SUM_FACTOR + biases[half];
                };
                const auto output = [&](int i) {
                    return IS_GATED ? p.swiglu.of(biased(0, i), biased(1, i)) : biased(vector, i);
                };
                pairs[j] = T::narrow_pair(output(0), output(1));
            }
            const u32 in_row = warp % WARPGROUP_WARPS * SLAB_VECTORS + vector;
            store_matrices_transposed(buffer + swizzled<SWIZZLE_BYTES>(lane_index(), in_row),
                                      pairs);
        }
    }

    template <bool IS_GATED>
    TS_DEVICE void store(const Task& task, const float (&biases)[HALVES]) {
        constexpr int VECTORS = IS_GATED ? ROW_VECTORS / 2 : ROW_VECTORS;
        constexpr int SLOTS_AT_ONCE = WARPGROUP_SIZE / VECTORS;
        const u32 vector = threadIdx.x % VECTORS;
        const u32 first_slot = threadIdx.x % WARPGROUP_SIZE / VECTORS;
        const u32 column = ((task.row_block * CONSUMERS + warpgroup()) * VECTORS + vector) * RUN;
        const bool has_column = column < p.output_columns();
#pragma unroll
        for (int chunk = 0; chunk < MAX_WIDTH; chunk += CHUNK_SLOTS) {
            if (chunk >= task.slots) break;
            // The barrier of the chunk between two uses of a buffer keeps them apart.
            const u32 buffer = memory.chunk(warpgroup(), stored_chunks++);
            transpose_chunk<IS_GATED>(buffer, acc + chunk / 2, biases);
            named_barrier_sync(1 + warpgroup(), WARPGROUP_SIZE);
#pragma unroll
            for (int i = 0; i < CHUNK_SLOTS; i += SLOTS_AT_ONCE) {
                const u32 in_chunk = first_slot + i;
                if (!has_column || chunk + in_chunk >= task.slots) continue;
                u16* to = p.outputs.row(task.first_slot + chunk + in_chunk) + column;
                *reinterpret_cast<uint4*>(to) = *shared_pointer<const uint4>(
                    buffer + swizzled<SWIZZLE_BYTES>(in_chunk, vector));
            }
        }
    }

    TS_DEVICE void run() {
        for (Tasks tasks(p.tiles, schedule.row_blocks); __all_sync(ALL_LANES, tasks.has_next());) {
            Task task = tasks.next();
            // The shuffle tells ptxas that all lanes agree.
            task.slots = __shfl_sync(ALL_LANES, task.slots, 0);
            const float biases[] = {p.bias<T>(task.expert, slab_of(task), 0),
                                    p.bias<T>(task.expert, slab_of(task), 1)};
            if constexpr (IS_QUANTIZED) {
                multiply<16, 32, 64, 128, 192, 256>(task);
            } else {
                multiply<16, 32, 64, 96, 128, 144, 160, 176, 192, 208, 224, 240, 256>(task);
            }
            if (p.is_gated) {
                store<true>(task, biases);
            } else {
                store<false>(task, biases);
            }
        }
    }
};
