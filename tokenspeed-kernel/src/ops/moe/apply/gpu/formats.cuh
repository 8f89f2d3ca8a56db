// The formats of the weights, and how a lane turns them into the 16-bit operands of an MMA.
//
// Each has these:
//   - `BITS` of a weight;
//   - a `Scale` for each block of `SCALE_ROWS` by `SCALE_K` weights;
//   - `decode_scale`, which makes of its bits what `unpack` takes;
//   - `unpack`, from the words of a run of 8 weights to their four pairs;
//   - `SUM_FACTOR`, which the sums of those then lack.
#pragma once

#include "../../../pairs.cuh"
#include "product.cuh"

constexpr int RUN = 8;
constexpr int WORD_BITS = 32;

template <class Activation>
struct Unquantized {
    using T = Activation;
    using Scale = u32;

    static constexpr int BITS = 16;
    static constexpr int SCALE_ROWS = 1 << 30;
    static constexpr int SCALE_K = 1 << 30;
    static constexpr float SUM_FACTOR = 1;

    static TS_DEVICE u32 decode_scale(u32) { return 0; }
    static TS_DEVICE uint4 unpack(const u32* words, u32) {
        return {words[0], words[1], words[2], words[3]};
    }
};

template <class Activation>
struct BlockFp8 {
    using T = Activation;
    using Scale = u32;

    static constexpr int BITS = 8;
    static constexpr int SCALE_ROWS = 128;
    static constexpr int SCALE_K = 128;
    static constexpr float SUM_FACTOR = 1;

    static TS_DEVICE float decode_scale(u32 bits) { return __uint_as_float(bits); }

    // The scale is applied in fp32, so that a weight is rounded once.
    static TS_DEVICE uint4 unpack(const u32* words, float scale) {
        const auto scaled = [&](u32 pair) {
            return T::narrow_pair(Fp16::widen(pair) * scale, Fp16::widen(pair >> 16) * scale);
        };
        return {scaled(Fp8::to_fp16_pair<0>(words[0])), scaled(Fp8::to_fp16_pair<1>(words[0])),
                scaled(Fp8::to_fp16_pair<0>(words[1])), scaled(Fp8::to_fp16_pair<1>(words[1]))};
    }

    // For a kernel that scales its sums instead.
    static TS_DEVICE uint4 unpack_unscaled(const u32* words) {
        return {widen_fp8_pair<0>(T{}, words[0]), widen_fp8_pair<1>(T{}, words[0]),
                widen_fp8_pair<0>(T{}, words[1]), widen_fp8_pair<1>(T{}, words[1])};
    }
};

// A nibble is a sign, two bits of exponent and one of mantissa. In the same fields of T, it lacks
// only the difference between the exponents' biases.
template <class Activation>
struct Mxfp4 {
    using T = Activation;
    using Scale = u8;

    static constexpr int BITS = 4;
    static constexpr int SCALE_ROWS = 1;
    static constexpr int SCALE_K = 32;

    // In bf16 one product makes up that difference and applies the scale, but for 2³². So a scale
    // above 2³³ gives NaN. fp16 lacks the range for that.
    static constexpr bool HAS_ONE_FACTOR = Format<T>::EXPONENT_BIAS == Format<Bf16>::EXPONENT_BIAS;
    static constexpr u32 DEFERRED_EXPONENT = HAS_ONE_FACTOR ? 32 : 0;
    static constexpr float SUM_FACTOR = 1ull << DEFERRED_EXPONENT;
    static constexpr u32 BIAS_DIFFERENCE = Format<T>::EXPONENT_BIAS - 1;

    // A scale's byte is the exponent of a bf16, but 255 stands for NaN.
    static constexpr u32 ADDED_EXPONENT = HAS_ONE_FACTOR ? BIAS_DIFFERENCE - DEFERRED_EXPONENT : 0;
    static constexpr u32 LEAST_NAN_BYTE = 255 - ADDED_EXPONENT;

    // As a pair of T, with the scale in both halves.
    static TS_DEVICE u32 decode_scale(u32 byte) {
        return with_exponents((min(byte, LEAST_NAN_BYTE) + ADDED_EXPONENT) * BOTH_HALVES);
    }

    // As a pair of T, with one of the two bytes in each half.
    static TS_DEVICE u32 decode_two_scales(u32 bytes) {
        constexpr u32 BYTES_TO_HALVES = 0x4140;
        const u32 halves = __byte_perm(bytes, 0, BYTES_TO_HALVES);
        const u32 limited = __vminu2(halves, LEAST_NAN_BYTE * BOTH_HALVES);
        return with_exponents(limited + ADDED_EXPONENT * BOTH_HALVES);
    }

    static TS_DEVICE u32 with_exponents(u32 exponents) {
        const u32 pair = exponents << Format<Bf16>::MANTISSA_BITS;
        // Infinity times 0 makes the NaN.
        return Format<T>::from_bf16_pair(Format<Bf16>::fma_pair(pair, 0, pair));
    }

    static TS_DEVICE uint4 unpack(const u32* words, u32 scales) {
        const auto pair = [&](u32 byte) {
            u32 levels = fields_of(words[0], byte);
            if (!HAS_ONE_FACTOR) {
                const u32 factors = power_of_two_pair<T>(BIAS_DIFFERENCE);
                levels = Format<T>::fma_pair(levels, factors, NEGATIVE_ZEROS);
            }
            return Format<T>::fma_pair(levels, scales, NEGATIVE_ZEROS);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    // The two nibbles of one byte, in the fields of a pair of T.
    static TS_DEVICE u32 fields_of(u32 word, u32 byte) {
        constexpr u32 MAGNITUDE_SHIFT = Format<T>::MANTISSA_BITS - 1;
        constexpr u32 FIELDS = NEGATIVE_ZEROS | (0x7 * BOTH_HALVES) << MAGNITUDE_SHIFT;
        // Each half gets a byte with its nibble on top, and above that a byte of its sign.
        u32 extended;
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(extended)
            : "r"(word << BITS), "r"(word), "r"(0xc480 + byte * 0x1111));
        return (extended << (MAGNITUDE_SHIFT - BITS)) & FIELDS;
    }
};

// The scales of a lane's two rows of a slab.
template <class Weights>
struct ScaleRows {
    using Scale = typename Weights::Scale;

    const Scale* rows[HALVES];

    ScaleRows() = default;
    TS_DEVICE ScaleRows(const Product& p, size_t expert, u32 slab) {
#pragma unroll
        for (int half = 0; half < HALVES; ++half) rows[half] = start(p, expert, p.row(slab, half));
    }

    // The first scale of a row of the weights.
    static TS_DEVICE const Scale* start(const Product& p, size_t expert, u32 weights_row) {
        const size_t first_row = expert * ((p.rows - 1) / Weights::SCALE_ROWS + 1);
        const size_t row = first_row + weights_row / Weights::SCALE_ROWS;
        return static_cast<const Scale*>(p.scales) + row * (last_column(p) + 1);
    }

    static TS_DEVICE u32 last_column(const Product& p) { return (p.k - 1) / Weights::SCALE_K; }

    // It only loads, so that it can be called well ahead. Past the row's end, the last repeats.
    TS_DEVICE u32 load(const Product& p, int half, u32 k) const {
        if (Weights::BITS == 16) return 0;
        return rows[half][min(k / Weights::SCALE_K, last_column(p))];
    }
};
