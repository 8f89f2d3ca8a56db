// The prepared weights, and how a thread turns them into the fragments of an MMA.
//
// They are tiles of 64 rows by 128 of K, and those of the same rows follow each other. 128 threads
// read a tile, and each warp has a slab: 16 of its rows. A slab's upper 8 rows are from the first
// half of N and its lower 8 from the second, so one thread has a gate of SwiGLU and its up.
//
// A tile holds, in this order:
//   - for each half of its K, a vector for each thread. Each of its four words is one fragment,
//     whose register i has the nibbles i and i + 4;
//   - for each group, a word for each quad of threads, with the scales of the quad's two rows;
//   - if there are zero points, the same again with the offsets that `Int4` adds.
#pragma once

#include <tokenspeed/mma.cuh>

#include "../../../pairs.cuh"

using namespace tokenspeed;

constexpr int TILE_ROWS = 64;
constexpr int TILE_K = 128;
constexpr int TILE_THREADS = 128;
constexpr int SLABS_PER_TILE = TILE_ROWS / MMA_M;
// What they have of each half of N.
constexpr int TILE_COLUMNS = TILE_ROWS / 2;
constexpr int SLAB_COLUMNS = MMA_M / 2;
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

// The scales and offsets of a quad's two rows, with the upper row's in the low half.
struct Group {
    u32 scales;
    u32 offsets;
};

// A thread's view of a tile in shared memory, or with THREADS of one warp, of a slab.
// IS_PLAIN promises `weights.is_plain()`, which saves a fifth of the instructions.
template <int THREADS, bool IS_PLAIN = false>
struct StagedTile {
    static constexpr int SHARE = TILE_THREADS / THREADS;

    const Weights& weights;
    u32 address;
    // Counted within THREADS.
    u32 thread;

    template <class Levels>
    TS_DEVICE Group group_at(int k) const {
        const u32 index = k / MIN_GROUP_SIZE >> weights.group_shift;
        const u32 at = address + NIBBLES_BYTES / SHARE + index * (GROUP_BYTES / SHARE) +
                       thread / QUAD * sizeof(u32);
        Group group = {Levels::scales(*shared_pointer<const u32>(at)), Levels::DEFAULT_OFFSETS};
        if (Levels::HAS_OFFSETS && !IS_PLAIN && weights.offsets_start) {
            group.offsets = *shared_pointer<const u32>(at + weights.offsets_start / SHARE);
        }
        return group;
    }

    // The levels of one half of K, whose weights all have these offsets.
    template <class Levels>
    TS_DEVICE void unpack_half(uint4 (&fragments)[FRAGMENTS_PER_HALF], int half,
                               u32 offsets) const {
        const uint4 vector = nibbles(half);
        const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_HALF; ++i) {
            fragments[i] = unpack<Levels>(words[i], offsets);
        }
    }

    // The weights of one half of K.
    template <class Levels>
    TS_DEVICE void dequantize_half(uint4 (&fragments)[FRAGMENTS_PER_HALF], int half) const {
        const uint4 vector = nibbles(half);
        const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_HALF; ++i) {
            const Group group = group_at<Levels>(half * HALF_K + (IS_PLAIN ? 0 : i * MMA_K));
            const uint4 levels = unpack<Levels>(words[i], group.offsets);
            const auto scaled = [&](u32 pair, int index) {
                const u32 scales = for_register(group.scales, index);
                return Format<typename Levels::T>::fma_pair(pair, scales, NEGATIVE_ZEROS);
            };
            fragments[i] = {scaled(levels.x, 0), scaled(levels.y, 1), scaled(levels.z, 2),
                            scaled(levels.w, 3)};
        }
    }

    TS_DEVICE uint4 nibbles(int half) const {
        return *shared_pointer<const uint4>(address + (half * THREADS + thread) * VECTOR_BYTES);
    }

    template <class Levels>
    static TS_DEVICE uint4 unpack(u32 word, u32 offsets) {
        const auto pair = [&](int index) {
            return Levels::levels(word >> (4 * index), for_register(offsets, index));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    // The value of the register's row, twice. A fragment's even registers are of the upper row.
    static TS_DEVICE u32 for_register(u32 of_both_rows, int index) {
        constexpr u32 LOW_TWICE = 0x1010;
        constexpr u32 HIGH_TWICE = 0x3232;
        return __byte_perm(of_both_rows, 0, index % 2 == 0 ? LOW_TWICE : HIGH_TWICE);
    }
};
