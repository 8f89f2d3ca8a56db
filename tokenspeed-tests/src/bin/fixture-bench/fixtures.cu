// The GPU side of flawed.rs and known_time.rs.
// module: fixtures sm_80

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

// `Flaw` of flawed.rs.
enum Flaw {
    NONE,
    EDGE_UNWRITTEN,
    LAST_TILE_SKIPPED,
    PAST_THE_END,
    CHANGES_INPUT,
    SUMS_IN_16_BITS,
    ONE_NAN,
    ZEROS,
    FAULTS
};

constexpr int BLOCK_K = 32;
constexpr int BF16_NAN = 0x7fc0;
constexpr size_t UNMAPPED_ADDRESS = 16;

extern "C" __global__ void flawed_mm(u16* a, const u16* b, u16* out, int m, int n, int k,
                                     Flaw flaw) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    const int last = m * n - 1;
    if (at > last || (at == last && flaw == EDGE_UNWRITTEN)) return;

    const int summed_k = flaw == LAST_TILE_SKIPPED ? (k - 1) / BLOCK_K * BLOCK_K : k;
    float sum = 0;
    for (int i = 0; i < summed_k; ++i) {
        sum += Bf16::widen(a[at / n * k + i]) * Bf16::widen(b[at % n * k + i]);
        if (flaw == SUMS_IN_16_BITS) sum = Fp16::widen(Fp16::narrow(sum));
    }

    const bool is_nan = at == last / 2 && flaw == ONE_NAN;
    out[at] = flaw == ZEROS ? 0 : is_nan ? BF16_NAN : Bf16::narrow(sum);
    if (at == last && flaw == PAST_THE_END) out[last + 1] = 0;
    if (at == last && flaw == CHANGES_INPUT) a[m * k - 1] ^= 1;
    if (flaw == FAULTS) *reinterpret_cast<volatile int*>(UNMAPPED_ADDRESS) = 0;
}

extern "C" __global__ void spin(const float* x, float* out, long long cycles) {
    const long long start = clock64();
    *out = *x;
    while (clock64() - start < cycles) {
    }
}

// 16 bytes per thread. No input is NaN, so only the first thread writes.
extern "C" __global__ void read(const float4* x, float* out) {
    const size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    const float4 v = x[at];
    const float sum = v.x + v.y + v.z + v.w;
    if (at == 0 || sum != sum) *out = v.x;
}
