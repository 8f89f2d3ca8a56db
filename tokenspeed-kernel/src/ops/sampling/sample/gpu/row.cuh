// A row of logits, as the aligned vectors that cover it. Eight vectors are a chunk.
#pragma once

#include <tokenspeed/elements.cuh>
#include <tokenspeed/math.cuh>
#include <tokenspeed/tensors.cuh>

#include "../../../ranks.cuh"
#include "../../../scan.cuh"

constexpr int CHUNK_VECTORS = 8;
// The words that a thread loads before it looks at the first.
constexpr int AT_ONCE = 8;

// `Logits` of mod.rs.
struct Logits {
    Matrix<const void> matrix;
    u32* maxima;  // [rows, chunks]: the ordered bits of each chunk's largest logit
    u32 n;
    u32 chunks;  // enough for a row that starts anywhere
};

// The ordered bits of a logit, or 0 if its token cannot be drawn.
TS_DEVICE u32 bits_of(float logit) { return logit > minus_infinity() ? ordered_bits(logit) : 0; }

template <class T>
struct Row {
    using Bits = typename T::Bits;
    static constexpr int WIDTH = VECTOR_BYTES / sizeof(Bits);

    union Vector {
        uint4 whole;
        Bits elements[WIDTH];

        TS_DEVICE float operator[](int i) const { return T::widen(elements[i]); }
    };

    const Bits* logits;
    u32 n;
    u32 lead;  // the elements of the first vector that come before the row

    TS_DEVICE Row(const Logits& all, u32 index)
        : logits(static_cast<const Bits*>(all.matrix.data) + index * all.matrix.pitch),
          n(all.n),
          lead(size_t(logits) % VECTOR_BYTES / sizeof(Bits)) {}

    TS_DEVICE u32 vectors() const { return (lead + n + WIDTH - 1) / WIDTH; }
    // It wraps around before the row.
    TS_DEVICE u32 id(u32 vector, int element) const { return vector * WIDTH + element - lead; }

    // What lies outside the row reads as NaN.
    TS_DEVICE Vector load(u32 vector) const {
        if (id(vector, 0) < n && id(vector, WIDTH - 1) < n) {
            return {*reinterpret_cast<const uint4*>(logits + id(vector, 0))};
        }
        Vector loaded = {{~0u, ~0u, ~0u, ~0u}};
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            if (id(vector, i) < n) loaded.elements[i] = logits[id(vector, i)];
        }
        return loaded;
    }

    // Calls `visit` with the key of each token that can be drawn.
    template <class Visit>
    TS_DEVICE void for_each_in(const Vector& loaded, u32 vector, Visit visit) const {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            if (const u32 bits = bits_of(loaded[i])) visit(key_of_bits(bits, id(vector, i)));
        }
    }

    // The same for the ids `first`, `first + step` and so on.
    template <class Visit>
    TS_DEVICE void for_each_from(u32 first, u32 step, Visit visit) const {
#pragma unroll 1
        for (; first < n; first += AT_ONCE * step) {
            Bits loaded[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) loaded[i] = logits[min(first + i * step, n - 1)];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const u32 id = first + i * step;
                const u32 bits = bits_of(T::widen(loaded[i]));
                if (bits && id < n) visit(key_of_bits(bits, id));
            }
        }
    }
};

// A row as a set. Which tokens a thread gets does not depend on where the row starts.
template <class T>
struct WholeRow {
    Team team;
    const Row<T>& row;

    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
        row.for_each_from(threadIdx.x, team.threads, visit);
    }
};

// The tokens that it gives to one thread, as a set.
template <class T>
struct ThreadShare {
    Team team;
    const Row<T>& row;
    u32 thread;

    template <class Visit>
    TS_DEVICE void for_each(Visit visit) const {
        row.for_each_from(thread + threadIdx.x * team.threads, team.threads * team.threads, visit);
    }
};
