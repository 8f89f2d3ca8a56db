// activation.silu_and_mul: a pack per thread.
// module: silu_and_mul sm_80 sm_90

#include "../../cuda/include/rows.cuh"

// `Params` of gpu.rs.
struct Params : NoPrefetch {
    const u16* x;
    u16* out;
    u32 n, blocks_per_row;
};

template <class T, int WIDTH>
INLINE void silu_and_mul(const Params& p) {
    using Values = Pack<T, WIDTH>;
    const u32 column = (blockIdx.x % p.blocks_per_row * blockDim.x + threadIdx.x) * WIDTH;
    const size_t row = size_t(blockIdx.x / p.blocks_per_row) * p.n;
    if (column >= p.n) return;
    const Values gate = Values::load(p.x + 2 * row + column),
                 up = Values::load(p.x + 2 * row + p.n + column);
    Values::of([&](int i) { return silu(gate[i]) * up[i]; }).store(p.out + row + column);
}

ROW_KERNELS(silu_and_mul, Params)
