// fp8 GEMM for at most 16 rows on Hopper. Unlike `mma`, a wgmma takes fp8 as it is. The operands
// swap places, so that rows of B fill its 64 rows and the rows of A are its 16 columns.
//
// A block owns up to 64 whole rows of B. Two threads feed the copy engine, and one warpgroup
// multiplies.
// module: swapped sm_90a

#include "../../../cuda/include/sm90.cuh"
#include "params.cuh"
#include "staging.cuh"

// A stage has SLICES slices, each ROW_BYTES of every row of B and then of A.
constexpr int ROW_BYTES = 128, SLICES = 4, MAX_STAGES = 6;
constexpr int MAX_M = 16, SUMS = MAX_M / 2;

extern "C" __global__ void __launch_bounds__(192)
    swapped_mm_fp8(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                   const __grid_constant__ Params p, const __grid_constant__ Staging staging) {
    extern __shared__ u8 shared[];
    __shared__ u64 barriers[MAX_STAGES][2];
    const auto filled = [](int stage) { return Barrier{shared_address(barriers[stage])}; };
    const auto drained = [](int stage) { return Barrier{shared_address(barriers[stage] + 1)}; };
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    // The last block moves back into the matrix. Both blocks that then cover an output store the
    // same value.
    const int column0 = min(int(blockIdx.x) * staging.rows, p.n - staging.rows);
    const u32 b_bytes = ceil_div(staging.rows, 8) * 8 * ROW_BYTES,
              slice_bytes = b_bytes + MAX_M * ROW_BYTES;
    const u32 ring = (shared_address(shared) + 1023) & ~1023u;
    const auto slice_of = [&](int stage, int slice) {
        return ring + (stage * SLICES + slice) * slice_bytes;
    };

    if (warp >= 4 && lane == 0) prefetch(warp == 4 ? b : a);
    if (threadIdx.x < staging.stages)
        filled(threadIdx.x).init(2), drained(threadIdx.x).init(4), fence_barrier_init();
    if (staging.prefetch_bytes && threadIdx.x < staging.rows)
        prefetch_to_l2(p.b + size_t(column0 + threadIdx.x) * p.k, min(p.k, staging.prefetch_bytes));
    __syncthreads();
    wait_for_previous_kernel();

    Cursor cursor;
    if (warp >= 4) {
        if (!elect_one()) return;
        // B passes through without pushing the small tensors of the kernels around this one out of
        // L2. Every block reads A, which any policy slows, even the normal one.
        const bool is_b = warp == 4;
        const u64 policy = evict_first();
#pragma unroll 1
        for (int k = 0; k < p.k; k += SLICES * ROW_BYTES, cursor.advance(staging.stages)) {
            drained(cursor.stage).wait(cursor.parity ^ 1);
            filled(cursor.stage).arrive_expecting(SLICES * ROW_BYTES * (is_b ? staging.rows : p.m));
            UNROLL for (int i = 0; i < SLICES; ++i) {
                const u32 slice = slice_of(cursor.stage, i);
                if (is_b)
                    load_box(slice, b, {k + i * ROW_BYTES, column0, 0}, filled(cursor.stage),
                             policy);
                else
                    load_box(slice + b_bytes, a, {k + i * ROW_BYTES, 0, 0}, filled(cursor.stage));
            }
        }
        return;
    }

    // A lane holds two columns of the output, eight apart, in two rows of every eight.
    const auto row_of = [&](int sum) { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; };
    const auto column_of = [&](int sum) { return 16 * warp + lane / 4 + sum / 2 % 2 * 8; };
    const float row_factor = p.row_factor(lane);
    float sum[SUMS] = {}, column_factors[2], biases[2];
    UNROLL for (int i = 0; i < 2; ++i) column_factors[i] =
        p.column_factor(column0 + column_of(2 * i)),
                                       biases[i] = p.column_bias<Bf16>(column0 + column_of(2 * i));

    // Rows past those that were loaded hold anything, and their sums are not stored. fp8 tensor
    // cores add with few bits, so each slice has sums of its own.
    int k = 0;
#pragma unroll 1
    do {
        // No earlier, or what the next kernel prefetches would leave L2 before it is used.
        if (p.k - k <= staging.stages * SLICES * ROW_BYTES) let_next_kernel_start();
        float parts[SLICES][SUMS];
        filled(cursor.stage).wait(cursor.parity);
        wgmma_begin();
        UNROLL for (int step = 0; step < ROW_BYTES / 32; ++step) {
            UNROLL for (int i = 0; i < SLICES; ++i) {
                const u32 slice = slice_of(cursor.stage, i);
                wgmma(Fp8{}, parts[i], describe_tile(slice) + 2 * step,
                      describe_tile(slice + b_bytes) + 2 * step, step > 0);
            }
        }
        wgmma_commit();
        wgmma_wait<0>();
        if (lane == 0) drained(cursor.stage).arrive();
        cursor.advance(staging.stages);
        UNROLL for (auto& part : parts) {
            pin(part);
            UNROLL for (int i = 0; i < SUMS; ++i) sum[i] += part[i];
        }
    } while ((k += SLICES * ROW_BYTES) < p.k);

    UNROLL for (int i = 0; i < SUMS; ++i) {
        const float value =
            sum[i] * __shfl_sync(~0u, row_factor, row_of(i)) * column_factors[i / 2 % 2] +
            biases[i / 2 % 2];
        if (row_of(i) < p.m && column_of(i) < staging.rows)
            ((u16*)p.out)[size_t(row_of(i)) * p.n + column0 + column_of(i)] = Bf16::narrow(value);
    }
}
