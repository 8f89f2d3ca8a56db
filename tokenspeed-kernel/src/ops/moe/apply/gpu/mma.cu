// The experts' products for narrow tiles, where the time is that of reading the weights once.
//
// Each warp streams its slabs through two stages of its own. An MMA may take K in any order, so a
// lane reads whole vectors of its two rows, and the inputs that go with them through L1. Blocks are
// small, so that the last ones end together.
// clang-format off
// module: moe_mma_fp16 sm_80 sm_90 -DWEIGHTS=Unquantized<Fp16>
// module: moe_mma_bf16 sm_80 sm_90 -DWEIGHTS=Unquantized<Bf16>
// module: moe_mma_fp8_fp16 sm_80 sm_90 -DWEIGHTS=BlockFp8<Fp16>
// module: moe_mma_fp8_bf16 sm_80 sm_90 -DWEIGHTS=BlockFp8<Bf16>
// module: moe_mma_fp4_fp16 sm_80 sm_90 -DWEIGHTS=Mxfp4<Fp16>
// module: moe_mma_fp4_bf16 sm_80 sm_90 -DWEIGHTS=Mxfp4<Bf16>
// clang-format on

#include <tokenspeed/dependent_launch.cuh>

#include "block_sort.cuh"
#include "stream.cuh"

constexpr int MAX_WARPS = 8;

// IS_ALIGNED promises that every row of the weights and of the inputs is whole, aligned vectors.
template <class Weights, int WIDTH, bool IS_ALIGNED>
struct Warp {
    using T = typename Weights::T;
    // `slabs_at_once` of mma.rs.
    static constexpr int SLABS = Weights::BITS == 4 && WIDTH == 16 ? 2 : 1;
    using Stream = WeightStream<Weights, SLABS, IS_ALIGNED>;

    static constexpr int FRAGMENTS = WIDTH / MMA_N;
    // One for each slab and fragment.
    static constexpr int ACCUMULATORS = SLABS * FRAGMENTS;
    static constexpr int VECTOR_RUNS = Stream::VECTOR_K / RUN;
    static constexpr int RUN_WORDS = RUN * Weights::BITS / WORD_BITS;
    static constexpr bool SCALES_SUMS = Weights::SCALE_K == Stream::STEP_K;

    const Product& p;
    const Sharing& sharing;
    const Task task;
    const u32 shared;
    const u32 warp = uniform_warp_index();
    // Of the lane's slot in each fragment. Slots that the tile lacks repeat its last.
    // Each starts at the lane's first vector.
    const u16* inputs[FRAGMENTS];
    float acc[ACCUMULATORS][4] = {};

    // A run of the lane's vector `i` of a step. IS_INSIDE promises that it lies in the row.
    template <bool IS_INSIDE>
    TS_DEVICE uint4 load_inputs(int fragment, u32 first_k, int i, int run) const {
        const u32 in_step = i * QUAD * Stream::VECTOR_K + run * RUN;
        const u16* from = inputs[fragment] + first_k + in_step;
        const u32 k = first_k + in_step + Stream::own_k();
        if (!IS_INSIDE && k >= p.k) return {};
        if constexpr (!IS_ALIGNED) {
            return load_bytes(reinterpret_cast<const u8*>(from), 0, (p.k - k) * sizeof(u16));
        }
        return *reinterpret_cast<const uint4*>(from);
    }

    static TS_DEVICE uint4 unpack(uint4 vector, int run, u32 scale) {
        const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
        if constexpr (SCALES_SUMS) {
            return Weights::unpack_unscaled(words + run * RUN_WORDS);
        } else {
            return Weights::unpack(words + run * RUN_WORDS, Weights::decode_scale(scale));
        }
    }

    template <bool IS_INSIDE>
    TS_DEVICE void multiply(float (&sums)[ACCUMULATORS][4],
                            const typename Stream::Step& step) const {
#pragma unroll
        for (int i = 0; i < STEP_VECTORS; ++i) {
            if (!IS_INSIDE && step.first_k + i * QUAD * Stream::VECTOR_K >= p.k) break;
            uint4 vectors[Stream::ALL_HALVES];
#pragma unroll
            for (int half = 0; half < Stream::ALL_HALVES; ++half) {
                vectors[half] = step.vector(i, half);
            }
#pragma unroll
            for (int run = 0; run < VECTOR_RUNS; ++run) {
                uint4 x[FRAGMENTS];
#pragma unroll
                for (int j = 0; j < FRAGMENTS; ++j) {
                    x[j] = load_inputs<IS_INSIDE>(j, step.first_k, i, run);
                }
#pragma unroll
                for (int slab = 0; slab < SLABS; ++slab) {
                    const int half = slab * HALVES;
                    const uint4 upper = unpack(vectors[half], run, step.scale(i, half));
                    const uint4 lower = unpack(vectors[half + 1], run, step.scale(i, half + 1));
#pragma unroll
                    for (int j = 0; j < FRAGMENTS; ++j) {
                        auto& own = sums[slab * FRAGMENTS + j];
                        mma(T{}, own, {upper.x, lower.x, upper.y, lower.y}, x[j].x, x[j].y);
                        mma(T{}, own, {upper.z, lower.z, upper.w, lower.w}, x[j].z, x[j].w);
                    }
                }
            }
        }
    }

    TS_DEVICE void add_step(const typename Stream::Step& step) {
        float unscaled[ACCUMULATORS][4] = {};
        auto& sums = SCALES_SUMS ? unscaled : acc;
        if (IS_ALIGNED && step.first_k + Stream::STEP_K <= p.k) {
            multiply<true>(sums, step);
        } else {
            multiply<false>(sums, step);
        }
        if constexpr (SCALES_SUMS) {
#pragma unroll
            for (int i = 0; i < ACCUMULATORS * 4; ++i) {
                const int half = i / 4 / FRAGMENTS * HALVES + i % 4 / 2;
                const float scale = Weights::decode_scale(step.scale(0, half));
                acc[i / 4][i % 4] += unscaled[i / 4][i % 4] * scale;
            }
        }
    }

    // The first warp of a split ends up with its sums.
    TS_DEVICE void add_splits() {
        float4* partials =
            shared_pointer<float4>(shared + blockDim.x / WARP_SIZE * Stream::RING_BYTES);
        const auto partial = [&](u32 later_warps, int accumulator) -> float4& {
            return partials[accumulator * blockDim.x + threadIdx.x + later_warps * WARP_SIZE];
        };
        __syncthreads();
#pragma unroll
        for (int j = 0; j < ACCUMULATORS; ++j) {
            partial(0, j) = {acc[j][0], acc[j][1], acc[j][2], acc[j][3]};
        }
        __syncthreads();
        if (split() > 0) return;
#pragma unroll 1
        for (u32 other = 1; other < sharing.splits; ++other) {
#pragma unroll
            for (int j = 0; j < ACCUMULATORS; ++j) {
                const float4 sums = partial(other, j);
                acc[j][0] += sums.x;
                acc[j][1] += sums.y;
                acc[j][2] += sums.z;
                acc[j][3] += sums.w;
            }
        }
    }

    // Columns between the last and the end of its vector get zeros, as the sum loads whole vectors.
    TS_DEVICE void store(u32 slot, u32 column, float value) const {
        if (slot >= task.slots || column >= p.outputs.pitch) return;
        p.outputs.row(task.first_slot + slot)[column] =
            column < p.output_columns() ? T::narrow(value) : 0;
    }

    TS_DEVICE void store_slab(u32 slab, const float (*sums)[4]) const {
        const float upper_bias = p.bias<T>(task.expert, slab, 0);
        const float lower_bias = p.bias<T>(task.expert, slab, 1);
        const u32 in_half = lane_index() / QUAD;
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const u32 slot = j * MMA_N + lane_index() % QUAD * 2 + i;
                const float upper = sums[j][i] * Weights::SUM_FACTOR + upper_bias;
                const float lower = sums[j][2 + i] * Weights::SUM_FACTOR + lower_bias;
                if (p.is_gated) {
                    store(slot, slab * HALF_ROWS + in_half, p.swiglu.of(upper, lower));
                } else {
                    store(slot, slab * MMA_M + in_half, upper);
                    store(slot, slab * MMA_M + HALF_ROWS + in_half, lower);
                }
            }
        }
    }

    TS_DEVICE void finish_slabs(u32 slab) {
        if (sharing.splits > 1) add_splits();
#pragma unroll
        for (int i = 0; i < SLABS; ++i) {
            if (split() == 0) store_slab(slab + i, acc + i * FRAGMENTS);
        }
#pragma unroll
        for (int i = 0; i < ACCUMULATORS * 4; ++i) acc[i / 4][i % 4] = 0;
    }

    // `splits` is a power of two.
    TS_DEVICE u32 split() const { return warp & (sharing.splits - 1); }

    TS_DEVICE void run() {
        const u32 split_bits = __ffs(sharing.splits) - 1;
        const u32 team = (task.row_block * (blockDim.x / WARP_SIZE) + warp) >> split_bits;
        u32 slab = team * sharing.slabs_per_warp;
        const u32 end_slab = slab + sharing.slabs_per_warp;
        const u32 first_k = split() * Stream::STEP_K;
        Stream stream(p, task, shared + warp * Stream::RING_BYTES, slab);
        auto next = stream.request(first_k);
        const u32* tokens = sorted_tokens(p);
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            const u32 slot = min(j * MMA_N + lane_index() / QUAD, task.slots - 1);
            const u32 row = p.input_row(tokens, task.first_slot + slot);
            inputs[j] = computed_once(p.inputs.row(row) + Stream::own_k());
        }
        wait_for_previous_kernel();

#pragma unroll 1
        while (slab < end_slab) {
            const auto current = next;
            const u32 next_k = current.first_k + sharing.splits * Stream::STEP_K;
            const bool ends_slab = next_k >= p.k;
            if (ends_slab && slab + SLABS == end_slab) {
                stream.request_nothing();
            } else {
                if (ends_slab) stream.move_to(slab + SLABS);
                next = stream.request(ends_slab ? first_k : next_k);
            }
            stream.wait_for_older_request();
            add_step(current);
            if (!ends_slab) continue;
            finish_slabs(slab);
            slab += SLABS;
        }
    }
};

// The second product starts only after the first has waited for the routes. So it may look up its
// task and load weights before its own wait.
template <int WIDTH, bool IS_ALIGNED>
TS_DEVICE void run_tasks(const Product& p, const Sharing& sharing) {
    extern __shared__ __align__(STEP_BYTES) u8 shared[];
    if (p.is_gated) wait_for_previous_kernel();
    let_next_kernel_start();
    if (p.sorts_itself) {
        if (uniform_warp_index() == 0) sort_in_block(p, WIDTH);
        __syncthreads();
    }
    const TileList tiles = sorted_tiles(p, WIDTH);
    for (Tasks tasks(tiles, sharing.row_blocks); __all_sync(ALL_LANES, tasks.has_next());) {
        const Task task = tasks.next().uniform();
        Warp<WEIGHTS, WIDTH, IS_ALIGNED>{p, sharing, task, shared_address(shared)}.run();
    }
    // Even with no task, this kernel must not end before the previous one.
    wait_for_previous_kernel();
}

#define KERNEL(name, WIDTH, IS_ALIGNED, MIN_BLOCKS)                                        \
    extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP_SIZE, MIN_BLOCKS)         \
        name(const __grid_constant__ Product p, const __grid_constant__ Sharing sharing) { \
        run_tasks<WIDTH, IS_ALIGNED>(p, sharing);                                          \
    }

KERNEL(moe_mma_8, 8, true, 3)
KERNEL(moe_mma_16, 16, true, 2)
KERNEL(moe_mma_32, 32, true, 2)
KERNEL(moe_mma_unaligned, 8, false, 2)
