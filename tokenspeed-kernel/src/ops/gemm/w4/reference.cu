// The sums behind the reference of gemm.mm_w4. It shares no code with the kernels that it judges.
// module: w4_reference sm_80

#include "../../mxfp4_reference.cuh"
#include "../reference.cuh"

// `Problem` of reference.rs.
struct Problem {
    const u16* a;
    const u8* b;
    const void* scales;
    const signed char* zero_points;  // may be null
    double* products;
    float* norms;  // the roots of the sums of the terms' squares
    int m;
    int n;
    int k;
    int group_size;
    int is_mxfp4;
};

template <class T>
struct Terms {
    Problem p;

    TS_DEVICE double a(size_t row, int column) const { return T::widen(p.a[row * p.k + column]); }

    TS_DEVICE double b(size_t row, int column) const {
        const int bits = (p.b[(row * p.k + column) / 2] >> (column % 2 * 4)) % 16;
        const size_t group = row * ceil_div(p.k, p.group_size) + column / p.group_size;
        if (p.is_mxfp4)
            return fp4_value(bits) * e8m0_value(static_cast<const u8*>(p.scales)[group]);

        const int level = bits < 8 ? bits : bits - 16;
        const int zero_point = p.zero_points ? p.zero_points[group] : 0;
        return double(level - zero_point) * T::widen(static_cast<const u16*>(p.scales)[group]);
    }

    static TS_DEVICE double magnitude(double product) { return product * product; }

    TS_DEVICE void store(size_t row, int column, double sum, double squares) const {
        p.products[row * p.n + column] = sum;
        p.norms[row * p.n + column] = sqrt(squares);
    }
};

#define KERNEL(name, T)                                            \
    extern "C" __global__ void reference_mm_w4_##name(Problem p) { \
        multiply_tile(Terms<T>{p}, blockIdx.x, p.m, p.n, p.k);     \
    }

KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
