// mlp.decode in one launch. tasks.rs describes the queue.
//
// Weights depend on nothing, so one thread per block claims tasks and streams their weights into a
// ring without ever waiting for a phase. While the other warps wait for one, memory stays busy
// filling the ring.
// module: mega_mlp sm_90

#include <tokenspeed/cycle_trace.cuh>

#include "../../cuda/include/rows.cuh"
#include "../../cuda/include/sm90.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, MAX_STAGES = 16;
// A stage holds a segment of each of a task's rows. Each row has 16 more bytes, against bank
// conflicts.
constexpr u32 ROWS = 8, SEGMENT = 1024, PITCH = 2 * SEGMENT + 16, STAGE_BYTES = ROWS * PITCH;
// Each counter has its own cache line.
constexpr int CLAIMED = 0, FINISHED = 32, EXITED = 64;

enum TaskType { RMSNORM, GATE_UP, GATHER, DOWN };

// `Params` of gpu.rs.
struct Params {
    const u16 *x, *norm_weights, *gate_up, *down;
    u16 *out, *activated;
    u32* counters;
    tokenspeed::TraceBuffer trace;
    u32 tokens, hidden, inner, tasks;
    u32 stages;
    float eps;
};

// ROWS rows of gate and the same of up, or ROWS rows of down.
struct Task {
    u32 block, index, phase_start, columns;
    bool is_down;

    INLINE Task(const Params& p, u32 id) {
        const u32 first_down = p.inner / ROWS, per_block = first_down + p.hidden / ROWS,
                  within = id % per_block;
        block = id / per_block, is_down = within >= first_down;
        index = is_down ? within - first_down : within, phase_start = id - index;
        columns = is_down ? p.inner : p.hidden;
    }
    INLINE int matrices() const { return is_down ? 1 : 2; }
    INLINE const u16* weights(const Params& p, int matrix) const {
        const size_t earlier = size_t(block * matrices() + matrix) * p.hidden * p.inner;
        return (is_down ? p.down : p.gate_up) + earlier + size_t(index * ROWS) * columns;
    }
};

struct Shared {
    u64 barriers[MAX_STAGES][2];
    u32 next_tasks[MAX_STAGES];  // the task after the one that a stage ends
    u32 first_task;
    float squares[WARPS][8];
    float2 partials[2][2][WARPS][32];
};

struct Worker {
    const Params& p;
    Shared& shared;
    u32 ring;
    u8* input;  // the phase's input: a row per token
    u32 stage = 0, parity = 0;

    INLINE Barrier filled(u32 stage) const { return {shared_address(shared.barriers[stage])}; }
    INLINE Barrier drained(u32 stage) const { return {filled(stage).address + 8}; }
    INLINE void advance() {
        if (++stage == p.stages) stage = 0, parity ^= 1;
    }

    INLINE void produce() {
        const u64 policy = evict_first();
#pragma unroll 1
        for (u32 id = shared.first_task, next; id < p.tasks; id = next) {
            const Task task(p, id);
            next = atomicAdd(p.counters + CLAIMED, 1);
#pragma unroll 1
            for (int matrix = 0; matrix < task.matrices(); ++matrix) {
#pragma unroll 1
                for (u32 first = 0; first < task.columns; first += SEGMENT, advance()) {
                    const u32 bytes = 2 * min(SEGMENT, task.columns - first);
                    drained(stage).wait(parity ^ 1);
                    if (matrix + 1 == task.matrices() && first + SEGMENT >= task.columns)
                        shared.next_tasks[stage] = next;
                    filled(stage).arrive_expecting(ROWS * bytes);
#pragma unroll 1
                    for (u32 row = 0; row < ROWS; ++row) {
                        const u16* from =
                            task.weights(p, matrix) + size_t(row) * task.columns + first;
                        load_bytes(ring + stage * STAGE_BYTES + row * PITCH, from, bytes,
                                   filled(stage), policy);
                    }
                }
            }
        }
    }

    INLINE const u16* residual(const Task& task) const { return task.block ? p.out : p.x; }

    // For gate and up, x times the norm's weights. Dividing by the root can wait until after the
    // product.
    INLINE void read_input(const Task& task) const {
        using Values = Pack<Bf16, 8>;
        const u16 *source = task.is_down ? p.activated : residual(task),
                  *weights = p.norm_weights + size_t(task.block) * p.hidden;
#pragma unroll 1
        for (u32 token = 0; token < p.tokens; ++token) {
#pragma unroll 1
            for (u32 at = 8 * threadIdx.x; at < task.columns; at += 8 * THREADS)
                copy_async(shared_address(input + token * (2 * task.columns + 16) + 2 * at),
                           source + size_t(token) * task.columns + at, true);
        }
        commit_copies();
        Values weight = Values::load(weights + min(8 * threadIdx.x, p.hidden - 8));
        wait_for_copies<0>();
#pragma unroll 1
        for (u32 token = 0; token < p.tokens && !task.is_down; ++token) {
            float squares = 0;
#pragma unroll 1
            for (u32 at = 8 * threadIdx.x; at < p.hidden; at += 8 * THREADS) {
                u16* own = (u16*)(input + token * (2 * p.hidden + 16)) + at;
                const Values x = Values::load(own),
                             factors = at < 8 * THREADS ? weight : Values::load(weights + at);
                UNROLL for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
                Values::of([&](int i) { return x[i] * factors[i]; }).store(own);
            }
            shared.squares[threadIdx.x / 32][token] = across_lanes<32>(squares, Sum{});
        }
        sync_named(1, THREADS);
    }

    // Leaves each warp's sums of token lane / 4 and two rows in `partials`. Returns the next task.
    INLINE u32 multiply(const Task& task, float2 (&partials)[2][WARPS][32]) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, piece = lane / 8 * 16;
        const u32 x_lane =
            shared_address(input) + min(lane % 8, p.tokens - 1) * (2 * task.columns + 16) + piece;
        const u32 weight_lane = ring + lane % 8 * PITCH + piece;
        u32 next;
#pragma unroll 1
        for (int matrix = 0; matrix < task.matrices(); ++matrix) {
            float sums[2][4] = {};
#pragma unroll 1
            for (u32 first = 0; first < task.columns; first += SEGMENT, advance()) {
                filled(stage).wait(parity);
#pragma unroll 4
                for (u32 at = 32 * warp; at < min(SEGMENT, task.columns - first);
                     at += 32 * WARPS) {
                    const uint4 x = load_matrices(x_lane + 2 * (first + at)),
                                w = load_matrices(weight_lane + stage * STAGE_BYTES + 2 * at);
                    mma(Bf16{}, sums[0], {x.x, 0, x.y, 0}, w.x, w.y);
                    mma(Bf16{}, sums[1], {x.z, 0, x.w, 0}, w.z, w.w);
                }
                next = shared.next_tasks[stage];
                // Each thread arrives for its own reads: racecheck does not follow them through one
                // lane.
                drained(stage).arrive();
            }
            partials[matrix][warp][lane] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
        }
        sync_named(1, THREADS);
        return next;
    }

    INLINE void consume() {
        tokenspeed::Tracer tracer(p.trace, blockIdx.x, threadIdx.x == 0);
        const u32 token = threadIdx.x / 4, row = threadIdx.x % 4 * 2;
        const auto record_wait_for = [&](const Task& task) {
            tracer.begin_wait(task.is_down ? DOWN : GATE_UP, task.block, task.index);
        };
        u32 phase_start = ~0u, unreported = 0, side = 0;
        if (shared.first_task < p.tasks) record_wait_for(Task(p, shared.first_task));
#pragma unroll 1
        for (u32 id = shared.first_task; id < p.tasks; side ^= 1) {
            const Task task(p, id);
            if (task.phase_start != phase_start) {
                phase_start = task.phase_start;
                if (threadIdx.x == 0) {
                    prefetch_to_l2(p.norm_weights + size_t(task.block) * p.hidden, 2 * p.hidden);
                    while (load_acquire(p.counters + FINISHED) < phase_start) {
                    }
                }
                sync_named(1, THREADS);
                tracer.begin(task.is_down ? GATHER : RMSNORM, task.block, task.index);
                read_input(task);
            }

            tracer.begin(task.is_down ? DOWN : GATE_UP, task.block, task.index);
            const bool has_output = token < p.tokens;
            const size_t at =
                size_t(token) * (task.is_down ? p.hidden : p.inner) + task.index * ROWS + row;
            const u32 before =
                has_output && task.is_down ? __ldcg((const u32*)(residual(task) + at)) : 0;
            id = multiply(task, shared.partials[side]);
            if (threadIdx.x >= 32) continue;
            if (has_output) {
                float2 sum = {}, up = {};
                float squares = 0;
                UNROLL for (int w = 0; w < WARPS; ++w) {
                    const float2 first = shared.partials[side][0][w][threadIdx.x],
                                 second = shared.partials[side][1][w][threadIdx.x];
                    sum.x += first.x, sum.y += first.y, up.x += second.x, up.y += second.y,
                        squares += shared.squares[w][token];
                }
                const float factor = rsqrtf(squares / p.hidden + p.eps);
                if (task.is_down)
                    *(u32*)(p.out + at) = Bf16::narrow_pair(Bf16::widen(before) + sum.x,
                                                            Bf16::widen(before >> 16) + sum.y);
                else
                    *(u32*)(p.activated + at) = Bf16::narrow_pair(
                        silu(sum.x * factor) * up.x * factor, silu(sum.y * factor) * up.y * factor);
            }
            // Publishing takes a fence, so a worker does it once per phase. That counts as waiting
            // for the next.
            ++unreported;
            const Task next(p, id);
            if (next.phase_start == phase_start) continue;
            if (id < p.tasks)
                record_wait_for(next);
            else
                tracer.end();
            __syncwarp();
            if (threadIdx.x == 0) add_release(p.counters + FINISHED, unreported);
            unreported = 0;
        }
        if (threadIdx.x == 0 && arrives_last(p.counters + EXITED, gridDim.x))
            p.counters[CLAIMED] = p.counters[FINISHED] = 0;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS + 32, 1)
    mega_mlp(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 ring[];
    __shared__ Shared shared;
    Worker worker{p, shared, shared_address(ring), ring + p.stages * STAGE_BYTES};
    if (threadIdx.x < p.stages)
        worker.filled(threadIdx.x).init(1), worker.drained(threadIdx.x).init(THREADS);
    fence_barrier_init();
    follow_previous_kernel();
    if (threadIdx.x == 0) shared.first_task = atomicAdd(p.counters + CLAIMED, 1);
    __syncthreads();
    if (threadIdx.x < THREADS)
        worker.consume();
    else if (elect_one())
        worker.produce();
}
