#include <cuda_bf16.h>

// Each row of x is n gates and then n values. `len` is that of the whole output.
extern "C" __global__ void my_silu_and_mul(const __nv_bfloat16* x, __nv_bfloat16* out, size_t len,
                                           size_t n) {
    const size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at >= len) return;

    const __nv_bfloat16* row = x + at / n * 2 * n;
    const float gate = row[at % n];
    const float up = row[n + at % n];
    out[at] = gate / (1 + expf(-gate)) * up;
}
