// The arguments that every GEMM kernel takes. params.rs fills them.
#pragma once

#include "../../../cuda/include/elements.cuh"

struct Params {
    const u8* a;
    const u8* b;
    void* out;
    const void* bias;       // null if absent
    const float* a_scales;  // null unless fp8
    const float* b_scales;
    int m, n, k;
    int a_scale_step, b_scale_step;  // 0 per tensor, 1 per channel
    float alpha;

    // Alpha, the row's scale and a per-tensor scale of B. Indices past the edge read the last value.
    INLINE float row_factor(int row) const {
        if (!a_scales) return alpha;
        return alpha * __ldg(a_scales + min(row, m - 1) * a_scale_step) * (b_scale_step ? 1.f : __ldg(b_scales));
    }
    INLINE bool has_column_terms() const { return bias || b_scale_step; }
    INLINE float column_factor(int column) const { return b_scale_step ? __ldg(b_scales + min(column, n - 1)) : 1.f; }
    template <class Out>
    INLINE float column_bias(int column) const {
        return bias ? Out::widen(__ldg(static_cast<const typename Out::Bits*>(bias) + min(column, n - 1))) : 0.f;
    }

    // Finishes and stores one sum, unless it lies outside the output.
    template <class Out>
    INLINE void store(int row, int column, float sum) const {
        if (row >= m || column >= n) return;
        const float value = sum * row_factor(row) * column_factor(column) + column_bias<Out>(column);
        static_cast<typename Out::Bits*>(out)[size_t(row) * n + column] = Out::narrow(value);
    }

    // Whether every row of A and B starts on 16 bytes.
    INLINE bool rows_are_aligned(int element_bytes) const {
        return ((size_t(a) | size_t(b) | size_t(k) * element_bytes) & 15) == 0;
    }
};

// The tile of a block, counted down groups of 8 tile rows, so that concurrent blocks share their inputs in L2.
INLINE int2 grouped_tile(int index, int tile_rows, int tile_columns) {
    const int first_row = index / (8 * tile_columns) * 8, within = index % (8 * tile_columns);
    const int rows = min(8, tile_rows - first_row);
    return {within / rows, first_row + within % rows};
}
