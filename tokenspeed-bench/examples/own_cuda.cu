#include <cuda_bf16.h>

extern "C" __global__ void my_silu_and_mul(const __nv_bfloat16* x, __nv_bfloat16* out, size_t len,
                                           size_t n) {
    const size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at >= len) return;
    const float gate = x[at + at / n * n], up = x[at + at / n * n + n];
    out[at] = gate / (1 + expf(-gate)) * up;
}
