// `attend` of reference.rs, for each head of each query: a warp each, in f64, one key at a time.
// module: attention_reference sm_80

#include "../../cuda/include/elements.cuh"

constexpr int MAX_DIM = 256, PER_LANE = MAX_DIM / 32;

struct Tensors {
    const void *q, *k, *v;
    const int* rows;
    const int2* spans;
    double* values;
    float* errors;
};
struct Sizes {
    int q_heads, kv_heads, dim;
};
struct Factors {
    double scale, weight_error;
};

INLINE double warp_sum(double value) {
#pragma unroll 1
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

template <class T>
INLINE void reference_attention(Tensors t, Sizes s, Factors f) {
    const auto element = [&](const void* tensor, size_t head, int i) -> double {
        return T::widen(((const typename T::Bits*)tensor)[head * s.dim + 32 * i + threadIdx.x]);
    };
    const int2 span = t.spans[blockIdx.x / s.q_heads];
    const int kv_head = blockIdx.x % s.q_heads / (s.q_heads / s.kv_heads),
              own = (s.dim + 31 - threadIdx.x) / 32;
    double sums[PER_LANE][3] = {}, top = -1e300, total = 0, squared_weights = 0, widest_score = 0;
#pragma unroll 1
    for (int key = span.x; key < span.y; ++key) {
        const size_t head = size_t(t.rows[key]) * s.kv_heads + kv_head;
        double score = 0, magnitude = 0;
#pragma unroll 1
        for (int i = 0; i < own; ++i) {
            const double product = f.scale * element(t.q, blockIdx.x, i) * element(t.k, head, i);
            score += product, magnitude += fabs(product);
        }
        score = warp_sum(score), widest_score = fmax(widest_score, warp_sum(magnitude));
        // Weights are relative to the highest score so far.
        const double ratio = exp(-fabs(score - top)), shrink = score > top ? ratio : 1,
                     weight = score > top ? 1 : ratio;
        top = fmax(top, score), total = total * shrink + weight,
        squared_weights = squared_weights * shrink * shrink + weight * weight;
        UNROLL for (int i = 0; i < PER_LANE; ++i) {
            if (i >= own) break;
            const double term = weight * element(t.v, head, i);
            sums[i][0] = sums[i][0] * shrink + term, sums[i][1] = sums[i][1] * shrink + fabs(term);
            sums[i][2] = sums[i][2] * shrink * shrink + term * term;
        }
    }

    const double share = total == 0 ? 0 : 1 / total,
                 roundings =
                     (sqrt(double(s.dim)) + 8) * widest_score + sqrt(double(span.y - span.x)) + 16;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
        if (i >= own) break;
        const size_t at = size_t(blockIdx.x) * s.dim + 32 * i + threadIdx.x;
        const double sum = sums[i][0] * share,
                     from_weights = f.weight_error * share *
                                    (sqrt(sums[i][2]) + sqrt(squared_weights) * fabs(sum));
        t.values[at] = sum;
        t.errors[at] = from_weights + roundings * 0x1p-24 * (sums[i][1] * share + fabs(sum));
    }
}

#define KERNEL(name, T)                                                                    \
    extern "C" __global__ void reference_attention_##name(Tensors t, Sizes s, Factors f) { \
        reference_attention<T>(t, s, f);                                                   \
    }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)
