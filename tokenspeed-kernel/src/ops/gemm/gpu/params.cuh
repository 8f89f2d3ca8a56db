// The arguments that every GEMM kernel takes: out = alpha · scales · A · Bᵀ + bias, which
// SwiGLU and a residual may follow.
#pragma once

#include <tokenspeed/elements.cuh>
#include <tokenspeed/math.cuh>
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

// Only a module that is built with -DFUSED has the code for SwiGLU and a residual.
#ifdef FUSED
constexpr bool IS_FUSED = true;
#else
constexpr bool IS_FUSED = false;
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
    Operand residual;  // null if absent
    int has_swiglu;
    int out_n;  // half of n with SwiGLU

    TS_DEVICE bool is_gated() const { return IS_FUSED && has_swiglu; }
    TS_DEVICE bool has_residual() const { return IS_FUSED && residual.data; }
    TS_DEVICE int out_columns() const { return IS_FUSED ? out_n : n; }

    // The row of B that is a tile's column `in_tile`; n or more if there is none. With SwiGLU, the
    // tile's first half has gates, and its second half the ups of the same outputs.
    template <int WIDTH>
    TS_DEVICE int b_row(int first_column, int in_tile) const {
        if (!is_gated()) return first_column + in_tile;
        const int output = first_column / 2 + in_tile % (WIDTH / 2);
        if (output >= out_n) return n;
        return in_tile < WIDTH / 2 ? output : out_n + output;
    }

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

    // Zero if there is none, and outside the output.
    template <class Out>
    TS_DEVICE float residual_at(int row, int column) const {
        if (!has_residual() || row >= m || column >= out_n) return 0.f;
        return Out::widen(reinterpret_cast<const typename Out::Bits*>(residual.row(row))[column]);
    }

    // Adds the residual to an output and stores it, unless it lies outside.
    template <class Out>
    TS_DEVICE void store(int row, int column, float value) const {
        if (row >= m || column >= out_columns()) return;
        if (has_residual()) value += residual_at<Out>(row, column);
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
