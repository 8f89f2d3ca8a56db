// mlp.decode in one launch. tasks.rs describes the queue.
//
// Weights depend on nothing, so one producer thread per block claims tasks and streams their
// weights into a ring without ever waiting for a phase. While the consumers wait for one, memory
// stays busy filling the ring.
// module: mega_mlp sm_90

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/cycle_trace.cuh>
#include <tokenspeed/math.cuh>
#include <tokenspeed/mma.cuh>
#include <tokenspeed/reduce.cuh>
#include <tokenspeed/rows.cuh>
#include <tokenspeed/sync.cuh>
#include <tokenspeed/tma.cuh>

using namespace tokenspeed;

// The producer's warp comes after the consumers.
constexpr int CONSUMER_WARPS = 8;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_SIZE;
constexpr int THREADS = CONSUMER_THREADS + WARP_SIZE;
// The id of the consumers' named barrier.
constexpr int CONSUMER_BARRIER = 1;

constexpr int MAX_TOKENS = 8;
constexpr int MAX_STAGES = 16;
constexpr u32 ELEMENT_BYTES = sizeof(u16);
// A stage holds one K block of each of a task's rows.
constexpr u32 TASK_ROWS = MMA_N;
constexpr u32 BLOCK_K = 1024;
// Every row in shared memory has this many more bytes, against bank conflicts.
constexpr u32 ROW_PADDING = VECTOR_BYTES;
constexpr u32 STAGE_PITCH = ELEMENT_BYTES * BLOCK_K + ROW_PADDING;
constexpr u32 STAGE_BYTES = TASK_ROWS * STAGE_PITCH;
// The elements of K that a warp multiplies at once, in two MMAs.
constexpr u32 WARP_K = 2 * MMA_K_BYTES / ELEMENT_BYTES;

// Indices into the counters, each on a cache line of its own: tasks claimed, tasks finished, blocks
// that have exited.
constexpr int CLAIMED = 0;
constexpr int FINISHED = 32;
constexpr int EXITED = 64;

// `TASK_TYPES` of tasks.rs.
enum TaskType { RMSNORM, GATE_UP, GATHER, DOWN };

// `Params` of gpu.rs.
struct Params {
    const u16* x;
    const u16* norm_weights;
    const u16* gate_up;
    const u16* down;
    u16* out;
    u16* activated;  // silu(gate) · up, between the two phases of a layer
    u32* counters;
    TraceBuffer trace;
    u32 tokens;
    u32 hidden;
    u32 intermediate;
    u32 tasks;
    u32 stages;
    float eps;
};

// TASK_ROWS rows of gate and the same of up, or TASK_ROWS rows of down.
struct Task {
    u32 layer;
    u32 index;        // within its phase
    u32 phase_start;  // the id of its phase's first task
    u32 k;
    bool is_down;

    TS_DEVICE Task(const Params& p, u32 id) {
        const u32 gate_up_tasks = p.intermediate / TASK_ROWS;
        const u32 layer_tasks = gate_up_tasks + p.hidden / TASK_ROWS;
        const u32 in_layer = id % layer_tasks;
        layer = id / layer_tasks;
        is_down = in_layer >= gate_up_tasks;
        index = is_down ? in_layer - gate_up_tasks : in_layer;
        phase_start = id - index;
        k = is_down ? p.intermediate : p.hidden;
    }

    TS_DEVICE int matrices() const { return is_down ? 1 : 2; }

    TS_DEVICE const u16* weights(const Params& p, int matrix) const {
        const size_t matrix_start = size_t(layer * matrices() + matrix) * p.hidden * p.intermediate;
        return (is_down ? p.down : p.gate_up) + matrix_start + size_t(index * TASK_ROWS) * k;
    }
};

// Each consumer lane's sums of token lane / 4 and two rows: for gate and up, or for down alone.
using Partials = float2[2][CONSUMER_WARPS][WARP_SIZE];

struct SharedState {
    u64 barriers[MAX_STAGES][2];
    u32 next_tasks[MAX_STAGES];  // the task after the one that a stage ends
    u32 first_task;
    float squares[CONSUMER_WARPS][MAX_TOKENS];
    // Two, so that the other warps can go on while the first finishes a task.
    Partials partials[2];
};
static_assert(sizeof(SharedState) <= 9 * 1024, "STATIC_BYTES of gpu.rs");

struct Worker {
    const Params& p;
    SharedState& shared;
    u32 ring;
    u8* input;  // the phase's input: a row per token
    u32 stage = 0;
    u32 parity = 0;

    TS_DEVICE Barrier full_barrier(u32 stage) const {
        return {shared_address(shared.barriers[stage])};
    }
    TS_DEVICE Barrier empty_barrier(u32 stage) const {
        return {full_barrier(stage).address + Barrier::BYTES};
    }

    TS_DEVICE void advance() {
        if (++stage == p.stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    static TS_DEVICE void sync_consumers() {
        named_barrier_sync(CONSUMER_BARRIER, CONSUMER_THREADS);
    }
    static TS_DEVICE u32 input_pitch(u32 k) { return ELEMENT_BYTES * k + ROW_PADDING; }

    TS_DEVICE void produce() {
        const u64 policy = evict_first();
        u32 id = shared.first_task;
#pragma unroll 1
        while (id < p.tasks) {
            const Task task(p, id);
            const u32 next_id = atomicAdd(p.counters + CLAIMED, 1);
#pragma unroll 1
            for (int matrix = 0; matrix < task.matrices(); ++matrix) {
#pragma unroll 1
                for (u32 first_k = 0; first_k < task.k; first_k += BLOCK_K) {
                    const u32 row_bytes = ELEMENT_BYTES * min(BLOCK_K, task.k - first_k);
                    empty_barrier(stage).wait(parity ^ 1);
                    const bool ends_task =
                        matrix + 1 == task.matrices() && first_k + BLOCK_K >= task.k;
                    if (ends_task) shared.next_tasks[stage] = next_id;
                    full_barrier(stage).arrive_and_expect(TASK_ROWS * row_bytes);
#pragma unroll 1
                    for (u32 row = 0; row < TASK_ROWS; ++row) {
                        const u16* from = task.weights(p, matrix) + size_t(row) * task.k + first_k;
                        const u32 to = ring + stage * STAGE_BYTES + row * STAGE_PITCH;
                        tma_load_bytes(to, from, row_bytes, full_barrier(stage), policy);
                    }
                    advance();
                }
            }
            id = next_id;
        }
    }

    // What enters the task's layer.
    TS_DEVICE const u16* residual(const Task& task) const { return task.layer ? p.out : p.x; }

    // Brings the phase's input into shared memory. For gate and up that is x times the norm's
    // weights: dividing by the root mean square can wait until after the product.
    TS_DEVICE void read_input(const Task& task) const {
        using Values = Pack<Bf16, PACK_WIDTH>;
        constexpr u32 PASS_COLUMNS = PACK_WIDTH * CONSUMER_THREADS;
        const u32 first_column = PACK_WIDTH * threadIdx.x;
        const u16* source = task.is_down ? p.activated : residual(task);
        const u16* weights = p.norm_weights + size_t(task.layer) * p.hidden;
#pragma unroll 1
        for (u32 token = 0; token < p.tokens; ++token) {
#pragma unroll 1
            for (u32 column = first_column; column < task.k; column += PASS_COLUMNS) {
                const u8* to = input + token * input_pitch(task.k) + ELEMENT_BYTES * column;
                copy_async(shared_address(to), source + size_t(token) * task.k + column, true);
            }
        }
        commit_copies();
        const Values first_weights =
            Values::load(weights + min(first_column, p.hidden - PACK_WIDTH));
        wait_for_copies<0>();

#pragma unroll 1
        for (u32 token = 0; token < p.tokens && !task.is_down; ++token) {
            float squares = 0;
#pragma unroll 1
            for (u32 column = first_column; column < p.hidden; column += PASS_COLUMNS) {
                u16* own = reinterpret_cast<u16*>(input + token * input_pitch(p.hidden)) + column;
                const Values x = Values::load(own);
                const Values factors =
                    column < PASS_COLUMNS ? first_weights : Values::load(weights + column);
#pragma unroll
                for (int i = 0; i < PACK_WIDTH; ++i) squares += x[i] * x[i];
                Values::of([&](int i) { return x[i] * factors[i]; }).store(own);
            }
            shared.squares[warp_index()][token] = warp_reduce(squares, Sum{});
        }
        sync_consumers();
    }

    // The warps split K, and leave their sums in `partials`. Returns the id of the next task.
    TS_DEVICE u32 multiply(const Task& task, Partials& partials) {
        const u32 lane = lane_index();
        const u32 warp = warp_index();
        // The rows that this lane gives to ldmatrix. Tokens that do not exist repeat the last one.
        const u32 lane_offset = lane / 8 * VECTOR_BYTES;
        const u32 x_row =
            shared_address(input) + min(lane % 8, p.tokens - 1) * input_pitch(task.k) + lane_offset;
        const u32 weight_row = ring + lane % 8 * STAGE_PITCH + lane_offset;
        u32 next_id;
#pragma unroll 1
        for (int matrix = 0; matrix < task.matrices(); ++matrix) {
            // Two, so that neighbouring MMAs are independent. The lower eight rows of each are
            // unused.
            float acc[2][4] = {};
#pragma unroll 1
            for (u32 first_k = 0; first_k < task.k; first_k += BLOCK_K) {
                full_barrier(stage).wait(parity);
#pragma unroll 4
                for (u32 k = WARP_K * warp; k < min(BLOCK_K, task.k - first_k);
                     k += WARP_K * CONSUMER_WARPS) {
                    const uint4 x = load_matrices(x_row + ELEMENT_BYTES * (first_k + k));
                    const uint4 w =
                        load_matrices(weight_row + stage * STAGE_BYTES + ELEMENT_BYTES * k);
                    mma(Bf16{}, acc[0], {x.x, 0, x.y, 0}, w.x, w.y);
                    mma(Bf16{}, acc[1], {x.z, 0, x.w, 0}, w.z, w.w);
                }
                next_id = shared.next_tasks[stage];
                // Each thread arrives for its own reads: racecheck does not follow them through one
                // lane.
                empty_barrier(stage).arrive();
                advance();
            }
            partials[matrix][warp][lane] = {acc[0][0] + acc[1][0], acc[0][1] + acc[1][1]};
        }
        sync_consumers();
        return next_id;
    }

    // A lane of the first warp adds the partials of its two outputs, and stores them at index `at`.
    TS_DEVICE void finish(const Task& task, const Partials& partials, u32 token, size_t at,
                          u32 residual_pair) const {
        float2 sum = {};  // of gate, or of down
        float2 up = {};
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < CONSUMER_WARPS; ++warp) {
            const float2 first = partials[0][warp][threadIdx.x];
            const float2 second = partials[1][warp][threadIdx.x];
            sum.x += first.x;
            sum.y += first.y;
            up.x += second.x;
            up.y += second.y;
            squares += shared.squares[warp][token];
        }
        const float norm = rsqrtf(squares / p.hidden + p.eps);
        if (task.is_down) {
            const float low = Bf16::widen(residual_pair) + sum.x;
            const float high = Bf16::widen(residual_pair >> 16) + sum.y;
            *reinterpret_cast<u32*>(p.out + at) = Bf16::narrow_pair(low, high);
        } else {
            const float low = silu(sum.x * norm) * up.x * norm;
            const float high = silu(sum.y * norm) * up.y * norm;
            *reinterpret_cast<u32*>(p.activated + at) = Bf16::narrow_pair(low, high);
        }
    }

    // Waits until every task of the earlier phases has finished.
    TS_DEVICE void wait_for_phase(const Task& task) const {
        if (threadIdx.x == 0) {
            prefetch_to_l2(p.norm_weights + size_t(task.layer) * p.hidden,
                           ELEMENT_BYTES * p.hidden);
            while (load_acquire(p.counters + FINISHED) < task.phase_start) {
            }
        }
        sync_consumers();
    }

    TS_DEVICE void consume() {
        Tracer tracer(p.trace, blockIdx.x, threadIdx.x == 0);
        const auto trace_wait_for = [&](const Task& task) {
            tracer.begin_wait(task.is_down ? DOWN : GATE_UP, task.layer, task.index);
        };
        // The two outputs of a task that this thread finishes, if it is in the first warp.
        const u32 token = threadIdx.x / 4;
        const u32 row = threadIdx.x % 4 * 2;
        u32 phase_start = ~0u;
        u32 unpublished_tasks = 0;

        if (shared.first_task < p.tasks) trace_wait_for(Task(p, shared.first_task));
        u32 id = shared.first_task;
#pragma unroll 1
        for (u32 buffer = 0; id < p.tasks; buffer ^= 1) {
            const Task task(p, id);
            if (task.phase_start != phase_start) {
                phase_start = task.phase_start;
                wait_for_phase(task);
                tracer.begin(task.is_down ? GATHER : RMSNORM, task.layer, task.index);
                read_input(task);
            }

            tracer.begin(task.is_down ? DOWN : GATE_UP, task.layer, task.index);
            const bool has_output = token < p.tokens;
            const size_t at = size_t(token) * (task.is_down ? p.hidden : p.intermediate) +
                              task.index * TASK_ROWS + row;
            // Loaded before the product, which hides its latency.
            const u32 residual_pair =
                has_output && task.is_down
                    ? __ldcg(reinterpret_cast<const u32*>(residual(task) + at))
                    : 0;
            id = multiply(task, shared.partials[buffer]);
            const bool is_first_warp = threadIdx.x < WARP_SIZE;
            if (!is_first_warp) continue;
            if (has_output) finish(task, shared.partials[buffer], token, at, residual_pair);

            // Publishing takes a fence, so a worker does it once per phase. That counts as waiting
            // for the next.
            ++unpublished_tasks;
            const Task next(p, id);
            if (next.phase_start == phase_start) continue;
            if (id < p.tasks) {
                trace_wait_for(next);
            } else {
                tracer.end();
            }
            __syncwarp();
            if (threadIdx.x == 0) add_release(p.counters + FINISHED, unpublished_tasks);
            unpublished_tasks = 0;
        }

        // The last block leaves the counters at zero for the next launch.
        if (threadIdx.x == 0 && arrives_last(p.counters + EXITED, gridDim.x)) {
            p.counters[FINISHED] = 0;
            p.counters[CLAIMED] = 0;
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mega_mlp(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) u8 ring[];
    __shared__ SharedState shared;
    Worker worker{p, shared, shared_address(ring), ring + p.stages * STAGE_BYTES};
    if (threadIdx.x < p.stages) {
        worker.full_barrier(threadIdx.x).init(1);
        worker.empty_barrier(threadIdx.x).init(CONSUMER_THREADS);
    }
    fence_barrier_init();
    follow_previous_kernel();

    if (threadIdx.x == 0) shared.first_task = atomicAdd(p.counters + CLAIMED, 1);
    __syncthreads();
    const bool is_consumer = threadIdx.x < CONSUMER_THREADS;
    if (is_consumer) {
        worker.consume();
    } else if (elect_one()) {
        worker.produce();
    }
}
