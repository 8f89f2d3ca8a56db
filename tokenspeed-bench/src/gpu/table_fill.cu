// Fills a tensor with random entries of a table.
// module: table_fill sm_80

#include <tokenspeed/common.cuh>

using namespace tokenspeed;

// `TABLE_FILL_RANK` and `TABLE_ENTRIES` of table_fill.rs.
constexpr int RANK = 4;
constexpr int ENTRIES = 1 << 16;

// In elements, with the innermost dimension last.
struct Layout {
    u64 dims[RANK];
    u64 strides[RANK];
};

// The output of SplitMix64 at this place in its stream.
TS_DEVICE u64 random_bits(u64 seed, u64 index) {
    u64 x = seed + index * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

TS_DEVICE u64 offset_of(u64 index, const Layout& layout) {
    u64 offset = 0;
#pragma unroll
    for (int dim = RANK - 1; dim >= 0; --dim) {
        // This spares a contiguous tensor every division.
        if (index < layout.dims[dim]) return offset + index * layout.strides[dim];
        offset += index % layout.dims[dim] * layout.strides[dim];
        index /= layout.dims[dim];
    }
    return offset;
}

template <typename T>
TS_DEVICE T pick(const T* table, u64 bits) {
    return table[bits % ENTRIES];
}

// A value between two neighbours of the sorted table.
TS_DEVICE float pick(const float* table, u64 bits) {
    const float low = table[bits % ENTRIES];
    const float high = table[bits % ENTRIES + 1];
    const float share = float(bits / ENTRIES % ENTRIES) / ENTRIES;
    return low + (high - low) * share;
}

template <typename T>
TS_DEVICE void fill(T* tensor, const T* table, u64 len, u64 seed, const Layout& layout) {
    const u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < len; at += threads) {
        tensor[offset_of(at, layout)] = pick(table, random_bits(seed, at));
    }
}

// The number in each name is the size of an element.
#define TABLE_FILL(SIZE, T)                                                                     \
    extern "C" __global__ void tokenspeed_bench_fill_##SIZE(T* tensor, const T* table, u64 len, \
                                                            u64 seed, Layout layout) {          \
        fill(tensor, table, len, seed, layout);                                                 \
    }

TABLE_FILL(1, u8)
TABLE_FILL(2, u16)
TABLE_FILL(4, float)
