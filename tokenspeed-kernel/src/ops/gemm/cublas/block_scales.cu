// Copies block scales into the layouts that cuBLASLt reads: those of A with M innermost, and those
// of B with their rows padded.
// module: cublas_block_scales sm_90

#include <tokenspeed/dependent_launch.cuh>

#include "../gpu/params.cuh"

extern "C" __global__ void lay_out_block_scales(Params p, Matrix<float> a_by_k_block,
                                                Matrix<float> b_padded) {
    follow_previous_kernel();
    const size_t k_blocks = ceil_div(p.k, SCALE_BLOCK);
    const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;

    if (index < k_blocks * a_by_k_block.pitch) {
        const size_t row = index % a_by_k_block.pitch;
        const size_t k_block = index / a_by_k_block.pitch;
        a_by_k_block.data[index] = p.a_scales.row(row)[k_block];
    }
    if (index < ceil_div(p.n, SCALE_BLOCK) * b_padded.pitch) {
        const size_t row = index / b_padded.pitch;
        const size_t k_block = index % b_padded.pitch;
        b_padded.data[index] = k_block < k_blocks ? p.b_scales.row(row)[k_block] : 0.f;
    }
}
