// Puts the weights into the layout of layout.cuh. A block writes one tile.
// module: w4_prepare sm_80

#include "layout.cuh"

// `Source` of weights.rs: the op's operands.
struct Source {
    const u8* b;
    const void* scales;
    const signed char* zero_points;  // may be null
    int n;
    int k;
};

// One group of one row, as it is stored. Outside the matrix, its scale is 0.
struct StoredGroup {
    u16 scale;
    u16 offset;
    // The bits to flip in each of its nibbles.
    u32 flips;
};

struct Fp4Groups {
    static TS_DEVICE StoredGroup at(const Source& source, size_t index) {
        constexpr u16 SMALLEST_SCALE = 0x0040;
        constexpr u16 NAN_BITS = 0x7fc0;
        const u32 exponent = static_cast<const u8*>(source.scales)[index];
        if (exponent == 0) return {SMALLEST_SCALE};
        if (exponent == 255) return {NAN_BITS};
        return {u16(exponent << Format<Bf16>::MANTISSA_BITS)};
    }
};

template <class T>
struct Int4Groups {
    static TS_DEVICE StoredGroup at(const Source& source, size_t index) {
        constexpr u16 SIGN = 0x8000;
        // Flipping the top bit adds 8 to a level.
        StoredGroup group = {static_cast<const u16*>(source.scales)[index], 0, 0b1000};
        int zero_point = source.zero_points ? source.zero_points[index] : 0;
        // bf16 cannot hold the offsets of the highest zero points. Their complements negate a
        // weight.
        if (zero_point > 0) {
            zero_point = ~zero_point;
            group.flips ^= 0b1111;
            group.scale ^= SIGN;
        }
        group.offset = T::narrow(-(Int4<T>::BASE + 8 + zero_point));
        return group;
    }
};

template <class Groups>
TS_DEVICE void prepare(const Source& source, const Weights& weights) {
    const u32 row_tile = blockIdx.x / weights.k_tiles;
    const u32 k_tile = blockIdx.x % weights.k_tiles;
    const int half_n = ceil_div(source.n, 2);
    const int upper_row =
        row_tile * TILE_COLUMNS + warp_index() * SLAB_COLUMNS + lane_index() / QUAD;
    const int group_size = MIN_GROUP_SIZE << weights.group_shift;
    const int groups_per_row = ceil_div(source.k, group_size);
    u8* tile = weights.tile(row_tile, k_tile);

    for (int fragment = 0; fragment < HALVES * FRAGMENTS_PER_HALF; ++fragment) {
        const int first_k = k_tile * TILE_K + fragment * MMA_K;
        const int group_index = first_k / group_size;
        u32 word = 0;
        u32 scales = 0;
        u32 offsets = 0;
        for (int lower = 0; lower < 2; ++lower) {
            const size_t row = size_t(upper_row) + lower * half_n;
            if (upper_row >= half_n || row >= source.n || group_index >= groups_per_row) continue;
            const StoredGroup group = Groups::at(source, row * groups_per_row + group_index);
            scales |= u32(group.scale) << (16 * lower);
            offsets |= u32(group.offset) << (16 * lower);

            // Past K, a nibble is that of the row's last byte. It meets zeros, so it must be
            // finite.
            for (int later = 0; later < 2; ++later) {
                const int k = min(first_k + 8 * later + int(lane_index() % QUAD) * 2, source.k - 2);
                const u32 byte = source.b[(row * source.k + k) / 2];
                const u32 nibbles = (byte % 16 | byte / 16 << 16) ^ group.flips * BOTH_HALVES;
                word |= nibbles << (4 * (2 * later + lower));
            }
        }

        const int half = fragment / FRAGMENTS_PER_HALF;
        u8* vector = tile + (half * TILE_THREADS + threadIdx.x) * VECTOR_BYTES;
        reinterpret_cast<u32*>(vector)[fragment % FRAGMENTS_PER_HALF] = word;
        if (first_k % group_size != 0 || lane_index() % QUAD != 0) continue;
        u8* of_group = tile + NIBBLES_BYTES + fragment * MMA_K / group_size * GROUP_BYTES;
        reinterpret_cast<u32*>(of_group)[threadIdx.x / QUAD] = scales;
        if (weights.offsets_start) {
            reinterpret_cast<u32*>(of_group + weights.offsets_start)[threadIdx.x / QUAD] = offsets;
        }
    }
}

// Each is named after the dtype of the scales.
#define KERNEL(name, Groups)                                                       \
    extern "C" __global__ void prepare_w4_##name(Source source, Weights weights) { \
        prepare<Groups>(source, weights);                                          \
    }

KERNEL(fp16, Int4Groups<Fp16>)
KERNEL(bf16, Int4Groups<Bf16>)
KERNEL(e8m0, Fp4Groups)
