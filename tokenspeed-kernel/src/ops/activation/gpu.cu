// activation.silu_and_mul: a pack per thread.
// module: silu_and_mul sm_80 sm_90

#include <tokenspeed/math.cuh>
#include <tokenspeed/rows.cuh>
#include <tokenspeed/tensors.cuh>

using namespace tokenspeed;

// `Params` of gpu.rs.
struct Params {
    Matrix<const u16> x;  // each row is n gates and then n values
    Matrix<u16> out;
    u32 n;
    u32 blocks_per_row;
};

template <class T, int WIDTH>
TS_DEVICE void silu_and_mul(const Params& p) {
    using Values = Pack<T, WIDTH>;
    const u32 column = (blockIdx.x % p.blocks_per_row * blockDim.x + threadIdx.x) * WIDTH;
    const u32 row = blockIdx.x / p.blocks_per_row;
    if (column >= p.n) return;

    const Values gate = Values::load(p.x.row(row) + column);
    const Values up = Values::load(p.x.row(row) + p.n + column);
    const Values product = Values::of([&](int i) { return silu(gate[i]) * up[i]; });
    product.store(p.out.row(row) + column);
}

TS_ROW_KERNELS(silu_and_mul, Params)
