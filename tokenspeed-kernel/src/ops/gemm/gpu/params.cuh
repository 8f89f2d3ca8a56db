// The arguments that every GEMM kernel takes: out = alpha · scales · A · Bᵀ + bias.
#pragma once

#include <tokenspeed/elements.cuh>

using namespace tokenspeed;

// A block scale covers this many elements of K, and for B as many rows.
constexpr int SCALE_BLOCK = 128;

// `Params` of params.rs.
struct Params {
    const u8* a;
    const u8* b;
    void* out;
    const void* bias;       // null if absent
    const float* a_scales;  // null unless fp8
    const float* b_scales;
    int batch;
    int m;
    int n;
    int k;
    int a_scale_step;  // 0 per tensor, 1 per channel
    int b_scale_step;
    float alpha;
    int has_block_scales;

    // The arguments of one product of the batch.
    template <class T>
    TS_DEVICE Params select_batch(size_t index) const {
        Params one = *this;
        one.a += index * m * k * sizeof(typename T::Bits);
        one.b += index * n * k * sizeof(typename T::Bits);
        one.out = static_cast<typename T::Out::Bits*>(out) + index * m * n;
        return one;
    }

    // Alpha, the row's scale and a per-tensor scale of B. In these three, an index past the edge
    // reads the last value.
    TS_DEVICE float row_factor(int row) const {
        if (!a_scales || has_block_scales) return alpha;
        return alpha * a_scales[min(row, m - 1) * a_scale_step] * (b_scale_step ? 1.f : *b_scales);
    }
    TS_DEVICE float column_factor(int column) const {
        return b_scale_step ? b_scales[min(column, n - 1)] : 1.f;
    }
    template <class Out>
    TS_DEVICE float column_bias(int column) const {
        const auto* biases = static_cast<const typename Out::Bits*>(bias);
        return biases ? Out::widen(biases[min(column, n - 1)]) : 0.f;
    }

    TS_DEVICE bool has_column_terms() const { return bias || b_scale_step; }

    // The first element of a row of the output.
    template <class Out>
    TS_DEVICE typename Out::Bits* out_row(int row) const {
        return static_cast<typename Out::Bits*>(out) + size_t(row) * n;
    }

    // Applies the epilogue to one accumulator and stores it, unless it lies outside the output.
    template <class Out>
    TS_DEVICE void store(int row, int column, float acc) const {
        if (row >= m || column >= n) return;
        const float value =
            acc * row_factor(row) * column_factor(column) + column_bias<Out>(column);
        out_row<Out>(row)[column] = Out::narrow(value);
    }

    // Whether every row of A and B starts on 16 bytes.
    TS_DEVICE bool rows_are_aligned(int element_bytes) const {
        return (size_t(a) | size_t(b) | size_t(k) * element_bytes) % VECTOR_BYTES == 0;
    }
};

// A tile of the output, counted in tiles.
struct TileIndex {
    int column;
    int row;
};

// Tiles are counted down groups of `group_rows` tile rows, so that concurrent blocks share their
// inputs in L2.
TS_DEVICE TileIndex grouped_tile(u32 index, u32 tile_rows, u32 tile_columns, u32 group_rows = 8) {
    const u32 group_tiles = group_rows * tile_columns;
    const u32 first_row = index / group_tiles * group_rows;
    const u32 within_group = index % group_tiles;
    const u32 rows = min(group_rows, tile_rows - first_row);
    return {int(within_group / rows), int(first_row + within_group % rows)};
}
