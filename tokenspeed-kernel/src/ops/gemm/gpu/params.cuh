// The arguments that every GEMM kernel takes: out = alpha · scales · A · Bᵀ + bias.
#pragma once

#include <tokenspeed/elements.cuh>
#include <tokenspeed/tensors.cuh>

using namespace tokenspeed;

// A block scale covers this many elements of K, and for B as many rows.
constexpr int SCALE_BLOCK = 128;

// A module that is built with -DB_TRANSPOSED takes B as it is stored in [K, N].
#ifdef B_TRANSPOSED
constexpr bool IS_B_TRANSPOSED = true;
#else
constexpr bool IS_B_TRANSPOSED = false;
#endif

// `Operand` of params.rs: a batch of matrices. The stride of a dimension of size 1 is 0.
struct Operand {
    u8* data;
    u64 pitch_bytes;
    u64 batch_bytes;

    TS_DEVICE u8* row(u32 index) const { return data + index * pitch_bytes; }
    TS_DEVICE bool is_aligned() const { return (size_t(data) | pitch_bytes) % VECTOR_BYTES == 0; }
};

// `Params` of params.rs.
struct Params {
    Operand a;
    Operand b;  // if transposed, its rows are those of [K, N]
    Operand out;
    const void* bias;              // null if absent
    Matrix<const float> a_scales;  // null unless fp8. Only block scales have a pitch.
    Matrix<const float> b_scales;
    int batch;
    int m;
    int n;
    int k;
    int a_scale_step;  // 0 per tensor, 1 per channel
    int b_scale_step;
    float alpha;
    int has_block_scales;

    // The arguments of one product of the batch.
    TS_DEVICE Params select_batch(u32 index) const {
        Params one = *this;
        one.a.data += index * a.batch_bytes;
        one.b.data += index * b.batch_bytes;
        one.out.data += index * out.batch_bytes;
        return one;
    }

    // Alpha, the row's scale and a per-tensor scale of B. In these three, an index past the edge
    // reads the last value.
    TS_DEVICE float row_factor(int row) const {
        if (!a_scales.data || has_block_scales) return alpha;
        return alpha * a_scales.data[min(row, m - 1) * a_scale_step] *
               (b_scale_step ? 1.f : *b_scales.data);
    }
    TS_DEVICE float column_factor(int column) const {
        return b_scale_step ? b_scales.data[min(column, n - 1)] : 1.f;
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
        return reinterpret_cast<typename Out::Bits*>(out.row(row));
    }

    // Applies the epilogue to one accumulator and stores it, unless it lies outside the output.
    template <class Out>
    TS_DEVICE void store(int row, int column, float acc) const {
        if (row >= m || column >= n) return;
        const float value =
            acc * row_factor(row) * column_factor(column) + column_bias<Out>(column);
        out_row<Out>(row)[column] = Out::narrow(value);
    }

    // Whether every row of A and B is whole, aligned vectors. For a transposed B, that is only
    // asked of A.
    TS_DEVICE bool rows_are_aligned(int element_bytes) const {
        const bool has_whole_vectors = u32(k) * element_bytes % VECTOR_BYTES == 0;
        return has_whole_vectors && a.is_aligned() && (IS_B_TRANSPOSED || b.is_aligned());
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
