// The prepared weights, and how a thread turns them into the fragments of an MMA.
//
// They are tiles of 64 rows by 128 of K, and those of the same rows follow each other. 128 threads
// read a tile, and each warp has 16 of its rows. A tile holds, in this order:
//   - for each half of its K, a vector for each thread. Each of its four words is one fragment,
//     whose register i has the nibbles i and i + 4;
//   - for each group, a word for each quad of threads, with the scales of the quad's two rows;
//   - if there are zero points, the same again with the offsets that `Int4` adds.
#pragma once

#include <tokenspeed/mma.cuh>

using namespace tokenspeed;

constexpr int TILE_ROWS = 64;
constexpr int TILE_K = 128;
constexpr int TILE_THREADS = 128;
constexpr int HALVES = 2;
constexpr int HALF_K = TILE_K / HALVES;
constexpr int MMA_K = MMA_K_BYTES / sizeof(u16);
constexpr int FRAGMENTS_PER_HALF = HALF_K / MMA_K;
constexpr int QUAD = 4;
constexpr int MIN_GROUP_SIZE = 32;
constexpr int NIBBLES_BYTES = TILE_ROWS * TILE_K / 2;
constexpr int GROUP_BYTES = TILE_ROWS * sizeof(u16);

static_assert(HALVES * TILE_THREADS * VECTOR_BYTES == NIBBLES_BYTES, "a vector for each thread");
static_assert(TILE_THREADS / QUAD * sizeof(u32) == GROUP_BYTES, "a word for each quad");

// `Weights` of weights.rs.
struct Weights {
    u8* tiles;
    u32 tile_bytes;
    u32 k_tiles;
    u32 group_shift;    // a group has MIN_GROUP_SIZE << group_shift weights
    u32 offsets_start;  // counted from the scales; 0 if there are no zero points

    // Whether each half of a tile has one scale for a row, and no offset.
    TS_DEVICE bool is_plain() const { return group_shift > 0 && offsets_start == 0; }

    TS_DEVICE u8* tile(u32 row_tile, u32 k_tile) const {
        return tiles + (size_t(row_tile) * k_tiles + k_tile) * tile_bytes;
    }
};

// What the kernels need to know of a 16-bit type's bits.
template <class T>
struct Format;

template <>
struct Format<Fp16> {
    static constexpr u32 MANTISSA_BITS = 10;
    static constexpr u32 EXPONENT_BIAS = 15;

    static TS_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static TS_DEVICE u32 from_bf16_pair(u32 pair) {
        return Fp16::narrow_pair(Bf16::widen(pair), Bf16::widen(pair >> 16));
    }
};

template <>
struct Format<Bf16> {
    static constexpr u32 MANTISSA_BITS = 7;
    static constexpr u32 EXPONENT_BIAS = 127;

    static TS_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static TS_DEVICE u32 from_bf16_pair(u32 pair) { return pair; }
};

constexpr u32 BOTH_HALVES = 0x00010001;
constexpr u32 NEGATIVE_ZEROS = 0x8000 * BOTH_HALVES;

template <class T>
TS_DEVICE constexpr u32 power_of_two_pair(u32 exponent) {
    return ((Format<T>::EXPONENT_BIAS + exponent) << Format<T>::MANTISSA_BITS) * BOTH_HALVES;
}

// A nibble is its level + 8. As the last bits of BASE it reads as BASE + 8 + level, and adding the
// offset leaves the level less the zero point, exactly.
template <class Activation>
struct Int4 {
    using T = Activation;

    static constexpr bool HAS_OFFSETS = true;
    static constexpr int BASE = 1 << Format<T>::MANTISSA_BITS;
    static constexpr u32 BASES = power_of_two_pair<T>(Format<T>::MANTISSA_BITS);
    // Those of a zero point of 0.
    static constexpr u32 DEFAULT_OFFSETS = NEGATIVE_ZEROS | (BASES + 8 * BOTH_HALVES);

    static TS_DEVICE u32 scales(u32 stored) { return stored; }

    // Of the nibbles at bits 0 and 16.
    static TS_DEVICE u32 levels(u32 nibbles, u32 offsets) {
        // (nibbles & mask) | bases, which the compiler would make two instructions.
        u32 biased;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"
            : "=r"(biased)
            : "r"(nibbles), "n"(0xf * BOTH_HALVES), "r"(BASES));
        return Format<T>::fma_pair(biased, power_of_two_pair<T>(0), offsets);
    }
};

// A nibble is a sign, two bits of exponent and one of mantissa. In the same fields of T, it lacks
// only the difference between the exponents' biases. Scales are stored as bf16, whatever T is.
template <class Activation>
struct Fp4 {
    using T = Activation;

    static constexpr bool HAS_OFFSETS = false;
    static constexpr u32 DEFAULT_OFFSETS = NEGATIVE_ZEROS;

    static TS_DEVICE u32 scales(u32 stored) { return Format<T>::from_bf16_pair(stored); }

    static TS_DEVICE u32 levels(u32 nibbles, u32) {
        constexpr u32 SHIFT = Format<T>::MANTISSA_BITS - 1;
        const u32 magnitudes = (nibbles << SHIFT) & ((0x7 * BOTH_HALVES) << SHIFT);
        const u32 signs = (nibbles << 12) & NEGATIVE_ZEROS;
        const u32 factors = power_of_two_pair<T>(Format<T>::EXPONENT_BIAS - 1);
        return Format<T>::fma_pair(signs | magnitudes, factors, NEGATIVE_ZEROS);
    }
};

// Reads a thread's share of one half of a tile in shared memory. `thread` counts within the 128.
// IS_PLAIN promises `weights.is_plain()`, which saves a fifth of the instructions.
template <class Levels, bool IS_PLAIN = false>
TS_DEVICE void dequantize_half(uint4 (&fragments)[FRAGMENTS_PER_HALF], const Weights& weights,
                               u32 tile, u32 thread, int half) {
    using T = typename Levels::T;
    constexpr u32 LOW_TWICE = 0x1010;
    constexpr u32 HIGH_TWICE = 0x3232;

    const u32 vector_at = tile + (half * TILE_THREADS + thread) * VECTOR_BYTES;
    const uint4 vector = *shared_pointer<const uint4>(vector_at);
    const u32 words[FRAGMENTS_PER_HALF] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < FRAGMENTS_PER_HALF; ++i) {
        const int k = half * HALF_K + (IS_PLAIN ? 0 : i * MMA_K);
        const u32 group = k / MIN_GROUP_SIZE >> weights.group_shift;
        const u32 scales_at =
            tile + NIBBLES_BYTES + group * GROUP_BYTES + thread / QUAD * sizeof(u32);
        const u32 scales = Levels::scales(*shared_pointer<const u32>(scales_at));
        u32 offsets = Levels::DEFAULT_OFFSETS;
        if (Levels::HAS_OFFSETS && !IS_PLAIN && weights.offsets_start) {
            offsets = *shared_pointer<const u32>(scales_at + weights.offsets_start);
        }

        // The even registers are of the quad's upper row.
        const auto pair = [&](int index) {
            const u32 of_row = index % 2 == 0 ? LOW_TWICE : HIGH_TWICE;
            const u32 levels =
                Levels::levels(words[i] >> (4 * index), __byte_perm(offsets, 0, of_row));
            return Format<T>::fma_pair(levels, __byte_perm(scales, 0, of_row), NEGATIVE_ZEROS);
        };
        fragments[i] = {pair(0), pair(1), pair(2), pair(3)};
    }
}
