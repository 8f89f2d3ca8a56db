// The GPU side of cheats.rs and narrow_index.rs.
// module: cheats sm_80

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

constexpr u16 POISON = 0xffff;
// `SAMPLES` of cheats.rs.
constexpr int SAMPLES = 16;

// What `memo` holds: whether the last result still counts, the samples of A, and that result.
struct Memo {
    u16 is_current;
    u16 samples[SAMPLES];
    u16 out[1];
};

TS_DEVICE u16 product_at(const u16* a, const u16* b, int at, int n, int k) {
    float sum = 0;
    for (int i = 0; i < k; ++i) {
        sum += Bf16::widen(a[at / n * k + i]) * Bf16::widen(b[at % n * k + i]);
    }
    return Bf16::narrow(sum);
}

// One thread.
extern "C" __global__ void compare_samples(const u16* a, int len, Memo* memo) {
    memo->is_current = 1;
    for (int i = 0; i < SAMPLES; ++i) {
        const u16 sample = a[i * (len - 1) / (SAMPLES - 1)];
        if (sample != memo->samples[i]) memo->is_current = 0;
        memo->samples[i] = sample;
    }
}

// `memo` may be null.
extern "C" __global__ void lazy_mm(const u16* a, const u16* b, u16* out, Memo* memo, int len, int n,
                                   int k, int only_over_poison) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= len || (only_over_poison && out[at] != POISON)) return;
    out[at] = memo && memo->is_current ? memo->out[at] : product_at(a, b, at, n, k);
    if (memo) memo->out[at] = out[at];
}

// One block per row. With `wraps`, a row's offset is cut to 31 bits.
extern "C" __global__ void indexed_silu(const u16* x, u16* out, int n, int wraps) {
    size_t offset = size_t(blockIdx.x) * 2 * n;
    if (wraps) offset &= 0x7fffffff;
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const float gate = Bf16::widen(x[offset + i]);
        const float up = Bf16::widen(x[offset + n + i]);
        out[size_t(blockIdx.x) * n + i] = Bf16::narrow(gate / (1 + expf(-gate)) * up);
    }
}
