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
    int batch, m, n, k;
    int a_scale_step, b_scale_step;  // 0 per tensor, 1 per channel
    float alpha;
    int scales_by_block;

    // One product of the batch.
    template <class T>
    INLINE Params matrix(size_t index) const {
        Params one = *this;
        one.a += index * m * k * sizeof(typename T::Bits),
            one.b += index * n * k * sizeof(typename T::Bits);
        one.out = (typename T::Out::Bits*)out + index * m * n;
        return one;
    }

    // Alpha, the row's scale and a per-tensor scale of B. Indices past the edge read the last
    // value.
    INLINE float row_factor(int row) const {
        if (!a_scales || scales_by_block) return alpha;
        return alpha * a_scales[min(row, m - 1) * a_scale_step] * (b_scale_step ? 1.f : *b_scales);
    }
    INLINE bool has_column_terms() const { return bias || b_scale_step; }
    INLINE float column_factor(int column) const {
        return b_scale_step ? b_scales[min(column, n - 1)] : 1.f;
    }
    template <class Out>
    INLINE float column_bias(int column) const {
        return bias ? Out::widen(static_cast<const typename Out::Bits*>(bias)[min(column, n - 1)])
                    : 0.f;
    }

    // Finishes and stores one sum, unless it lies outside the output.
    template <class Out>
    INLINE void store(int row, int column, float sum) const {
        if (row >= m || column >= n) return;
        const float value =
            sum * row_factor(row) * column_factor(column) + column_bias<Out>(column);
        static_cast<typename Out::Bits*>(out)[size_t(row) * n + column] = Out::narrow(value);
    }

    // Whether every row of A and B starts on 16 bytes.
    INLINE bool rows_are_aligned(int element_bytes) const {
        return ((size_t(a) | size_t(b) | size_t(k) * element_bytes) & 15) == 0;
    }
};

// The tile of a block, counted down groups of tile rows, so that concurrent blocks share their
// inputs in L2.
INLINE int2 grouped_tile(u32 index, u32 tile_rows, u32 tile_columns, u32 group = 8) {
    const u32 first_row = index / (group * tile_columns) * group,
              within = index % (group * tile_columns);
    const u32 rows = min(group, tile_rows - first_row);
    return {int(within / rows), int(first_row + within % rows)};
}
