// The reference of moe.apply, one expert at a time. Each function is that of the same name in
// noise.rs, which gives its reasons. It shares no code with the kernels that it judges.
// module: moe_reference sm_80

#include "../../../gemm/reference.cuh"
#include "../../../mxfp4_reference.cuh"

constexpr double DEVIATIONS = 6;
constexpr double FP32_ROUNDING = 0x1p-24;
constexpr double UNDERFLOWING_GATE = -86.7;
constexpr double LOWEST_SILU_AT = -1.278464542761074;
constexpr double SATURATED_ARGUMENT = 104;
constexpr int FP8_BLOCK = 128;
constexpr int MXFP4_GROUP_SIZE = 32;

TS_DEVICE double square(double x) { return x * x; }
TS_DEVICE double variance_within(double bound) { return bound * bound / 3; }

// `Precision` of gpu.rs.
struct Precision {
    int mantissa_bits;
    int min_exponent;

    TS_DEVICE double rounding_error(double value) const {
        const int exponent = int(__double_as_longlong(fabs(value)) >> 52) - 1023;
        return ldexp(1.0, max(exponent, min_exponent) - mantissa_bits - 1);
    }
};

struct Noisy {
    double value;
    double strict;
    double common;

    TS_DEVICE Noisy with_more(double variance) const {
        return {value, strict + variance, common + variance};
    }
    TS_DEVICE Noisy rounded(Precision dtype) const {
        return with_more(variance_within(dtype.rounding_error(value)));
    }
    TS_DEVICE Noisy rounded_to_fp32() const { return rounded({23, -126}); }
    TS_DEVICE Noisy commonly_rounded(Precision dtype) const {
        return {value, strict, rounded(dtype).common};
    }
};

// `WeightFormat` of format.rs.
enum class WeightFormat : int { UNQUANTIZED, FP8, MXFP4 };

// `Share` of gpu.rs.
struct Share {
    double weight;
    double magnitude;
    u64 token;
};

// `Projection` of gpu.rs: one product of one expert.
struct Projection {
    const void* weights;
    const void* scales;
    const void* bias;  // may be null
    // With no `inputs`, they are the shares' rows of `x`.
    const Noisy* inputs;
    const void* x;
    const Share* shares;
    Noisy* outputs;
    int tokens;
    int rows;
    int columns;
    WeightFormat format;
    Precision dtype;
};

template <class T>
TS_DEVICE double element(const void* tensor, size_t at) {
    return T::widen(static_cast<const typename T::Bits*>(tensor)[at]);
}

template <class T>
struct Values {
    Projection p;

    TS_DEVICE Noisy input(size_t token, int column) const {
        if (p.inputs) return p.inputs[token * p.columns + column];
        return {element<T>(p.x, p.shares[token].token * p.columns + column)};
    }

    TS_DEVICE double a(int token, int column) const { return input(token, column).value; }

    // The host has a weight in fp32.
    TS_DEVICE double b(size_t row, int column) const {
        const size_t at = row * p.columns + column;
        if (p.format == WeightFormat::UNQUANTIZED) return element<T>(p.weights, at);
        if (p.format == WeightFormat::FP8) {
            const size_t block =
                row / FP8_BLOCK * ceil_div(p.columns, FP8_BLOCK) + column / FP8_BLOCK;
            return float(element<Fp8>(p.weights, at) * element<Fp32>(p.scales, block));
        }
        const int bits = (static_cast<const u8*>(p.weights)[at / 2] >> (column % 2 * 4)) % 16;
        const size_t group =
            row * ceil_div(p.columns, MXFP4_GROUP_SIZE) + column / MXFP4_GROUP_SIZE;
        return float(fp4_value(bits) * e8m0_value(static_cast<const u8*>(p.scales)[group]));
    }

    static TS_DEVICE double magnitude(double product) { return fabs(product); }

    TS_DEVICE void store(size_t token, int row, double sum, double magnitudes) const {
        const double of_additions = (sqrt(double(p.columns)) + 8) * FP32_ROUNDING * magnitudes;
        Noisy output = Noisy{sum}.with_more(square(of_additions / DEVIATIONS));
        if (p.bias) {
            output = output.commonly_rounded(p.dtype);
            output.value += element<T>(p.bias, row);
            output = output.rounded_to_fp32();
        }
        p.outputs[token * p.rows + row] = output;
    }
};

// What the inputs' errors and the weights' roundings add to one of the outputs' variances.
template <class T>
struct Variances {
    Values<T> values;
    double Noisy::* variance;

    TS_DEVICE double a(int token, int column) const {
        const Projection& p = values.p;
        const double rounding = p.format == WeightFormat::FP8 ? p.dtype.rounding_error(1) : 0;
        const Noisy input = values.input(token, column);
        return input.*variance + variance_within(rounding) * square(input.value);
    }
    TS_DEVICE double b(int row, int column) const { return square(values.b(row, column)); }

    static TS_DEVICE double magnitude(double) { return 0; }

    TS_DEVICE void store(size_t token, int row, double sum, double) const {
        values.p.outputs[token * values.p.rows + row].*variance += sum;
    }
};

template <class T>
TS_DEVICE void project(const Projection& p) {
    const Values<T> values = {p};
    multiply_tile(values, blockIdx.x, p.tokens, p.rows, p.columns);
    const bool has_exact_operands = !p.inputs && p.format != WeightFormat::FP8;
    if (has_exact_operands) return;
#pragma unroll 1
    for (int is_common = 0; is_common < 2; ++is_common) {
        const Variances<T> variances = {values, is_common ? &Noisy::common : &Noisy::strict};
        multiply_tile(variances, blockIdx.x, p.tokens, p.rows, p.columns);
    }
}

#define KERNEL(name, T) \
    extern "C" __global__ void project_##name(Projection p) { project<T>(p); }

KERNEL(fp32, Fp32)
KERNEL(fp16, Fp16)
KERNEL(bf16, Bf16)

static __device__ __noinline__ double silu(double gate) { return gate / (1 + exp(-gate)); }

TS_DEVICE double silu_change(double gate, double error) {
    const double low = gate - error;
    const double high = gate + error;
    const double at_gate = silu(gate);
    const auto change = [&](double moved) { return fabs(silu(moved) - at_gate); };
    const double lowest = fmin(fmax(LOWEST_SILU_AT, low), high);
    return fmax(fmax(fmax(0.0, change(low)), change(high)), change(lowest));
}

TS_DEVICE double silu_and_mul_error(double gate, double up) {
    const double magnitude = fabs(silu(gate) * up);
    const double error =
        magnitude * (2 * fmin(fabs(gate), SATURATED_ARGUMENT) + 16) * FP32_ROUNDING;
    return gate < UNDERFLOWING_GATE ? error + magnitude : error;
}

// `Activation` of gpu.rs.
struct Activation {
    const Noisy* gates_and_ups;
    Noisy* outputs;
    u64 count;
    int intermediate;
    int is_interleaved;
    float alpha;
    float beta;
    float limit;
    Precision dtype;
};

TS_DEVICE size_t thread_in_grid() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void activate(Activation p) {
    const size_t at = thread_in_grid();
    if (at >= p.count) return;
    const size_t gate_at = p.is_interleaved ? 2 * at : at + at / p.intermediate * p.intermediate;
    const size_t up_at = gate_at + (p.is_interleaved ? 1 : p.intermediate);
    const Noisy gate = p.gates_and_ups[gate_at].commonly_rounded(p.dtype);
    const Noisy up = p.gates_and_ups[up_at].commonly_rounded(p.dtype);
    // It keeps NaN.
    const auto at_most_limit = [&](double value) { return value > p.limit ? p.limit : value; };
    const double argument = p.alpha * at_most_limit(gate.value);
    const double gated = silu(argument) / p.alpha;
    const double factor = p.beta - at_most_limit(-at_most_limit(up.value));

    const auto variance = [&](double of_gate, double of_up) {
        const double gate_error = DEVIATIONS * sqrt(of_gate);
        const double change = silu_change(argument, p.alpha * gate_error);
        return square(change / p.alpha / DEVIATIONS) * (square(factor) + of_up) +
               square(gated) * of_up;
    };
    const double rounding = p.dtype.rounding_error(1);
    const double of_argument = variance_within(rounding * argument / p.alpha);
    const double of_steps = 3 * variance_within(rounding * gated * factor);
    const Noisy activated = {gated * factor, variance(gate.strict, up.strict),
                             variance(gate.common + of_argument, up.common) + of_steps};
    const double of_evaluation = silu_and_mul_error(argument, factor / p.alpha);
    p.outputs[at] = activated.with_more(variance_within(of_evaluation)).rounded(p.dtype);
}

// `Addition` of gpu.rs. An expert has one share of a token, so no two threads meet.
struct Addition {
    const Noisy* outputs;
    const Share* shares;
    Noisy* sums;
    u64 count;
    int hidden;
    Precision dtype;
};

extern "C" __global__ void add_share(Addition p) {
    const size_t at = thread_in_grid();
    if (at >= p.count) return;
    const Noisy output = p.outputs[at];
    const Share share = p.shares[at / p.hidden];
    Noisy& sum = p.sums[share.token * p.hidden + at % p.hidden];

    const double squared = square(share.magnitude);
    const double of_output = squared * variance_within(p.dtype.rounding_error(output.value));
    const double of_product =
        variance_within(p.dtype.rounding_error(share.magnitude * output.value));
    const double of_weight =
        variance_within(p.dtype.rounding_error(share.magnitude) * output.value);
    const Noisy total = {sum.value + share.weight * output.value,
                         sum.strict + squared * output.strict + fmax(of_output, of_product),
                         sum.common + squared * output.common + of_output + of_product + of_weight};
    sum = total.rounded_to_fp32();
}
