// The tasks that multiply by weights. A tile is one slab, whose K the consumer warps share.
//
// A slab of SwiGLU is 8 gates and their ups. The experts' activations are stored side by side and
// already weighted, so their second product and their sum are one product with a longer K.
#pragma once

#include <tokenspeed/cache.cuh>
#include <tokenspeed/swizzle.cuh>

#include "../../pairs.cuh"
#include "routing.cuh"

constexpr bool HAS_RANGE_OF_FP32 = Format<T>::EXPONENT_BIAS == Format<Bf16>::EXPONENT_BIAS;
constexpr int HALF_ROWS = MMA_M / 2;
// Each half of a stage is a panel for each warp: 128 bytes of each of its rows.
constexpr u32 PANEL_K = SWIZZLE_BYTES / sizeof(u16);
constexpr u32 PANEL_BYTES = HALF_ROWS * SWIZZLE_BYTES;
static_assert(CONSUMER_WARPS * PANEL_K == MAX_STAGE_K && HALF_ROWS == SWIZZLE_ROWS);
// After each sequence's input in shared memory, against bank conflicts.
constexpr int ROW_PADDING = VECTOR_BYTES;
// In floats, between two sequences' sums. The padding avoids bank conflicts.
constexpr int SUMS_PITCH = MMA_M + 4;

TS_DEVICE bool is_gated(const Product& task) {
    return task.header.kind == Kind::SWIGLU || task.header.kind == Kind::EXPERTS_UP;
}

// The matrices whose products a tile adds up.
TS_DEVICE u32 matrices_of(const Product& task) {
    return task.header.kind == Kind::EXPERTS_DOWN ? task.top_k : 1;
}

struct Slab {
    u32 first_column;
    // With experts, a tile serves one sequence, from this route on.
    u32 route;

    TS_DEVICE Slab(const Product& task, u32 tile)
        : first_column(tile % task.slabs * (is_gated(task) ? HALF_ROWS : MMA_M)),
          route(tile / task.slabs * matrices_of(task)) {}

    // Of one of its 16 rows.
    TS_DEVICE u32 column(const Product& task, u32 row) const {
        return first_column + (is_gated(task) ? row % HALF_ROWS : row);
    }
};

TS_DEVICE void load_weights(Producer& self, const Product& shared_task, u32 task_index) {
    const Product task = shared_task;
    const TensorMap& weights = self.p.weights(task_index);
    if (needs_routing(self.p, task, task_index)) sync_with_producer();
    const u64 policy = evict_first();
    const u32 matrix_rows = is_gated(task) ? 2 * task.columns : task.columns;
    const int half_step = is_gated(task) ? task.columns : HALF_ROWS;
#pragma unroll 1
    for (u32 tile = task.header.first_tile(); tile < task.header.tiles; tile += gridDim.x) {
        const Slab slab(task, tile);
#pragma unroll 1
        for (u32 matrix = 0; matrix < matrices_of(task); ++matrix) {
            const u32 expert = task.experts ? routes.experts[slab.route + matrix] : 0;
            const int row = expert * matrix_rows + slab.first_column;
#pragma unroll 1
            for (u32 k = 0; k < task.k; k += task.stage_k) {
                const u32 stage = self.acquire();
                if (elect_one()) {
                    const int panel = k / PANEL_K;
                    self.full().arrive_and_expect(MMA_M * task.stage_k * sizeof(u16));
                    tma_load(stage, weights, {0, row, panel}, self.full(), policy);
                    tma_load(stage + STAGE_BYTES / 2, weights, {0, row + half_step, panel},
                             self.full(), policy);
                    // For the other lanes, which have nothing to copy.
                    self.full().arrive(WARP_SIZE - 1);
                }
                self.advance();
            }
        }
    }
}

// Each warp's sums of a tile. There are two, so that the others go on while the first finish one.
static __shared__ float warp_sums[2][CONSUMER_WARPS][MAX_SEQUENCES][SUMS_PITCH];
// Of each warp's part of a sequence's input.
static __shared__ float warp_squares[CONSUMER_WARPS];

struct Multiplier {
    Consumer& self;
    const Product task;
    const u32 input_width = task.k * matrices_of(task);
    const u32 input_pitch = input_width * sizeof(u16) + ROW_PADDING;
    // The warps that read one sequence's input.
    const u32 team_warps = CONSUMER_WARPS >> (32 - __clz(self.p.sequences - 1));

    // Into the scratch, times `factor` and the norm's weights. It also sums the squares.
    TS_DEVICE void read_input(float factor) const {
        constexpr int AT_ONCE = 8;
        const u32 sequence = warp_index() / team_warps;
        const u32 team_threads = team_warps * WARP_SIZE;
        const u32 stride = team_threads * VECTOR_WORDS;
        const u32* from = task.input + sequence * input_width;
        u16* to = shared_pointer<u16>(self.scratch() + sequence * input_pitch);
        const u32 end = sequence < self.p.sequences ? input_width : 0;
        float squares = 0;
#pragma unroll 1
        for (u32 first = (threadIdx.x & (team_threads - 1)) * VECTOR_WORDS; first < end;
             first += AT_ONCE * stride) {
            uint2 factors[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const u32 column = first + i * stride;
                factors[i] = {T::narrow_pair(1, 1), T::narrow_pair(1, 1)};
                if (task.norm_weights && column < end) {
                    factors[i] = __ldg(reinterpret_cast<const uint2*>(task.norm_weights + column));
                }
            }
            uint4 words[AT_ONCE];
            self.exchange.wait_for_all(words, [&](int i) {
                return first + i * stride < end ? from + first + i * stride : nullptr;
            });
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                if (first + i * stride >= end) break;
                const float4 x = values_in(words[i]);
                squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
                reinterpret_cast<uint2&>(to[first + i * stride]) = {
                    scaled_pair(x.x * factor, x.y * factor, factors[i].x),
                    scaled_pair(x.z * factor, x.w * factor, factors[i].y)};
            }
        }
        squares = warp_reduce(squares, Sum{});
        if (lane_index() == 0) warp_squares[warp_index()] = squares;
        sync_consumers();
    }

    static TS_DEVICE u32 scaled_pair(float low, float high, u32 factors) {
        return T::narrow_pair(low * T::widen(factors), high * T::widen(factors >> 16));
    }

    TS_DEVICE float norm_factor(u32 sequence) const {
        if (!task.norm_weights) return 1;
        float squares = 0;
        for (u32 i = 0; i < team_warps; ++i) squares += warp_squares[sequence * team_warps + i];
        return rsqrtf(squares / input_width + task.eps);
    }

    // Returns what this thread's sums still lack. In bf16, dividing by the root mean square can
    // wait until after the product. fp16 lacks the range for that, so it reads the input again.
    TS_DEVICE float prepare_input() const {
        const u32 last_sequence = self.p.sequences - 1;
        read_input(1);
        if (HAS_RANGE_OF_FP32 || !task.norm_weights)
            return norm_factor(min(threadIdx.x / MMA_M, last_sequence));
        const float factor = norm_factor(min(warp_index() / team_warps, last_sequence));
        sync_consumers();
        read_input(factor);
        return 1;
    }

    // Rows that the slab lacks hold anything, and sequences that do not exist repeat the last.
    TS_DEVICE void multiply(float (&sums)[MAX_SEQUENCES][SUMS_PITCH]) const {
        const u32 lane = lane_index();
        const u32 warp = uniform_warp_index();
        const u32 own_half = lane / HALF_ROWS % 2 * (STAGE_BYTES / 2);
        const u32 own_weights =
            own_half + warp * PANEL_BYTES + swizzled<SWIZZLE_BYTES>(lane % HALF_ROWS, lane / MMA_M);
        u32 inputs = self.scratch() + min(lane % MMA_N, self.p.sequences - 1) * input_pitch +
                     lane / MMA_N * VECTOR_BYTES + warp * SWIZZLE_BYTES;
        // Several, so that neighbouring MMAs are independent.
        constexpr int MMAS = SWIZZLE_BYTES / MMA_K_BYTES;
        float acc[MMAS][4] = {};
#pragma unroll 1
        for (u32 matrix = 0; matrix < matrices_of(task); ++matrix) {
#pragma unroll 1
            for (u32 first_k = 0; first_k < task.k; first_k += task.stage_k) {
                const u32 len = min(task.stage_k, task.k - first_k);
                const u32 weights = self.wait_for_stage() + own_weights;
                if (warp * PANEL_K < len) {
#pragma unroll
                    for (int i = 0; i < MMAS; i += 2) {
                        const uint4 x = load_matrices(inputs + i * MMA_K_BYTES);
                        mma(T{}, acc[i], load_matrices(weights ^ i * MMA_K_BYTES), x.x, x.y);
                        mma(T{}, acc[i + 1], load_matrices(weights ^ (i + 1) * MMA_K_BYTES), x.z,
                            x.w);
                    }
                }
                self.release_stage();
                inputs += len * sizeof(u16);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * HALF_ROWS] =
                (acc[0][i] + acc[1][i]) + (acc[2][i] + acc[3][i]);
        }
    }

    // A thread finishes one row of the slab, for one sequence.
    TS_DEVICE void run_tile(Slab slab, u32 turn, float factor) const {
        const u32 sequence = threadIdx.x / MMA_M;
        const u32 row = threadIdx.x % MMA_M;
        const u32 column = slab.column(task, row);
        const bool is_served =
            task.experts ? sequence == slab.route / task.top_k : sequence < self.p.sequences;
        const bool has_output =
            is_served && column < task.columns && (!is_gated(task) || row < HALF_ROWS);
        const bool is_by_route = task.header.kind == Kind::EXPERTS_UP;
        const u32 at = (is_by_route ? slab.route : sequence) * pitch_of(task.columns) + column;
        // The product hides this load's latency.
        const u32 residual = has_output && task.residual ? peek(task.residual + at) : 0;

        multiply(warp_sums[turn][warp_index()]);
        sync_consumers();
        if (warp_index() * (WARP_SIZE / MMA_M) >= self.p.sequences) return;
        float value = 0;
#pragma unroll
        for (int warp = 0; warp < CONSUMER_WARPS; ++warp)
            value += warp_sums[turn][warp][sequence][row];
        value *= factor;
        const float up = __shfl_down_sync(ALL_LANES, value, HALF_ROWS);
        if (!has_output) return;
        if (is_gated(task)) value = silu(value) * up;
        if (is_by_route) value *= routes.weights[slab.route];
        if (task.residual) value += self.exchange.wait_for(task.residual + at, residual);
        self.exchange.publish(task.output + at, value);
    }

    TS_DEVICE void run() const {
        const Header& header = task.header;
        const bool has_tiles = header.first_tile() < header.tiles;
        float factor;
        if (has_tiles) {
            self.trace_wait(header.kind, header);
            factor = prepare_input();
        }
        if (needs_routing(self.p, task, self.task_index)) route(self, task);
        if (!has_tiles) return;

        self.trace_work(header.kind, header);
        u32 turn = 0;
#pragma unroll 1
        for (u32 tile = header.first_tile(); tile < header.tiles; tile += gridDim.x, turn ^= 1) {
            run_tile(Slab(task, tile), turn, factor);
            __syncwarp();
        }
    }
};
