// The sums behind the references of gemm.mm and gemm.bmm.
// module: gemm_reference sm_80

#include "reference.cuh"

// A block scale covers this many elements of K, and for B as many rows.
constexpr int SCALE_BLOCK = 128;

// What `sums_on_gpu` of reference.rs passes.
struct Tensors {
    const void* a;
    const void* b;
    const float* a_scales;  // null unless by block
    const float* b_scales;
    double* products;
    float* magnitudes;  // the sums of the terms' absolute values
};

// Those of one matrix of the batch.
template <class T>
struct Terms {
    Tensors t;
    size_t batch;
    int m;
    int n;
    int k;

    TS_DEVICE double element(const void* tensor, size_t row, int column, const float* scales,
                             size_t scale_row) const {
        const double scale =
            scales ? scales[scale_row * ceil_div(k, SCALE_BLOCK) + column / SCALE_BLOCK] : 1.f;
        return scale * T::widen(static_cast<const typename T::Bits*>(tensor)[row * k + column]);
    }
    TS_DEVICE double a(int row, int column) const {
        return element(t.a, batch * m + row, column, t.a_scales, row);
    }
    TS_DEVICE double b(int row, int column) const {
        return element(t.b, batch * n + row, column, t.b_scales, row / SCALE_BLOCK);
    }

    static TS_DEVICE double magnitude(double product) { return fabs(product); }

    TS_DEVICE void store(int row, int column, double sum, double magnitudes) const {
        const size_t at = (batch * m + row) * n + column;
        t.products[at] = sum;
        t.magnitudes[at] = magnitudes;
    }
};

#define KERNEL(name, T)                                                                       \
    extern "C" __global__ void reference_mm_##name(Tensors t, int m, int n, int k) {          \
        const int tiles = ceil_div(m, TILE) * ceil_div(n, TILE);                              \
        multiply_tile(Terms<T>{t, blockIdx.x / tiles, m, n, k}, blockIdx.x % tiles, m, n, k); \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
KERNEL(fp8, Fp8)
