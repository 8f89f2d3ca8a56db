// `attend` of softmax.rs, for each head of each query: a warp each, in f64, one key at a time.
// module: attention_reference sm_80

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

constexpr int MAX_DIM = 256;
constexpr int PER_LANE = MAX_DIM / WARP_SIZE;
// The most that one fp32 operation errs, as a share of its result.
constexpr double FP32_ROUNDING = 0x1p-24;

// These three are what `expected` of gpu.rs passes.
struct Tensors {
    const void* q;
    const void* k;
    const void* v;
    const int* rows;    // of k and v, by key
    const int2* spans;  // each query's first key, and the one after its last
    double* values;
    float* errors;
};
struct Sizes {
    int q_heads;
    int kv_heads;
    int dim;
};
struct Factors {
    double scale;
    double weight_error;
};

// Of the terms weight · value of one output element.
struct TermSums {
    double plain;
    double absolute;
    double squared;
};

TS_DEVICE double warp_sum(double value) {
#pragma unroll 1
    for (int distance = WARP_SIZE / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <class T>
TS_DEVICE void reference_attention(Tensors t, Sizes sizes, Factors factors) {
    // A lane takes every 32nd element of a head.
    const auto element = [&](const void* tensor, size_t head, int i) -> double {
        return T::widen(static_cast<const typename T::Bits*>(
            tensor)[head * sizes.dim + WARP_SIZE * i + threadIdx.x]);
    };
    const int2 span = t.spans[blockIdx.x / sizes.q_heads];
    const int kv_head = blockIdx.x % sizes.q_heads / (sizes.q_heads / sizes.kv_heads);
    const int own_elements = (sizes.dim + (WARP_SIZE - 1) - threadIdx.x) / WARP_SIZE;

    TermSums sums[PER_LANE] = {};
    double max_score = -1e300;
    double weight_sum = 0;
    double squared_weight_sum = 0;
    double max_score_magnitude = 0;
#pragma unroll 1
    for (int key = span.x; key < span.y; ++key) {
        const size_t head = size_t(t.rows[key]) * sizes.kv_heads + kv_head;
        double score = 0;
        double magnitude = 0;
#pragma unroll 1
        for (int i = 0; i < own_elements; ++i) {
            const double product =
                factors.scale * element(t.q, blockIdx.x, i) * element(t.k, head, i);
            score += product;
            magnitude += fabs(product);
        }
        score = warp_sum(score);
        max_score_magnitude = fmax(max_score_magnitude, warp_sum(magnitude));

        // Weights are relative to the highest score so far.
        const double ratio = exp(-fabs(score - max_score));
        const double correction = score > max_score ? ratio : 1;
        const double weight = score > max_score ? 1 : ratio;
        max_score = fmax(max_score, score);
        weight_sum = weight_sum * correction + weight;
        squared_weight_sum = squared_weight_sum * correction * correction + weight * weight;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            if (i >= own_elements) break;
            const double term = weight * element(t.v, head, i);
            sums[i].plain = sums[i].plain * correction + term;
            sums[i].absolute = sums[i].absolute * correction + fabs(term);
            sums[i].squared = sums[i].squared * correction * correction + term * term;
        }
    }

    // The bound is that of `attend`.
    const double normalizer = weight_sum == 0 ? 0 : 1 / weight_sum;
    const double roundings =
        (sqrt(double(sizes.dim)) + 8) * max_score_magnitude + sqrt(double(span.y - span.x)) + 16;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        if (i >= own_elements) break;
        const size_t at = size_t(blockIdx.x) * sizes.dim + WARP_SIZE * i + threadIdx.x;
        const double value = sums[i].plain * normalizer;
        const double from_weights =
            factors.weight_error * normalizer *
            (sqrt(sums[i].squared) + sqrt(squared_weight_sum) * fabs(value));
        t.values[at] = value;
        t.errors[at] = from_weights +
                       roundings * FP32_ROUNDING * (sums[i].absolute * normalizer + fabs(value));
    }
}

#define KERNEL(name, T)                                                           \
    extern "C" __global__ void reference_attention_##name(Tensors t, Sizes sizes, \
                                                          Factors factors) {      \
        reference_attention<T>(t, sizes, factors);                                \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
