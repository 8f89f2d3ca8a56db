// embedding.rope. A thread takes two packs of one head of q, k or v, which hold each other's
// partners.
// module: rope sm_80 sm_90
// module: rope_strided sm_80 sm_90 -DSTRIDED

#include <tokenspeed/math.cuh>
#include <tokenspeed/rows.cuh>
#include <tokenspeed/tensors.cuh>

using namespace tokenspeed;

constexpr Index NO_SLOT = {Indices::NONE, 0};

// `Tensors` of gpu.rs.
struct Tensors {
    HeadTensor<u16> q;
    HeadTensor<u16> k;
    HeadTensor<u16> v;
    PagedCache<u16> k_cache;
    PagedCache<u16> v_cache;
    Matrix<const float> cos_sin;
    u32 page_size;  // 0 if the slots of each cache are evenly spaced, as if in one page
};

// `Params` of gpu.rs.
struct Params {
    u16* q;
    u16* k;
    u16* v;  // only read; null if nothing is stored
    u16* k_cache;
    u16* v_cache;
    const float* cos_sin;
    Indices positions;
    Indices slots;
    u32 q_heads;
    u32 kv_heads;
    u32 head_size;
    u32 rotary_dim;
    u32 table_rows;
    u32 capacity;  // of the caches, in slots
    u32 is_interleaved;
    u32 blocks_per_token;
    // Only the module for strided tensors reads this. See FIRST_PARAM_LINE_BYTES.
    Tensors strided;

    TS_DEVICE Tensors tensors() const {
#ifdef STRIDED
        return strided;
#else
        const u32 q_row = q_heads * head_size;
        const u32 kv_row = kv_heads * head_size;
        return {{q, q_row, head_size},
                {k, kv_row, head_size},
                {v, kv_row, head_size},
                {k_cache, 0, kv_row, head_size},
                {v_cache, 0, kv_row, head_size},
                {cos_sin, rotary_dim},
                0};
#endif
    }
};

// Rotates the WIDTH pairs in `a` and `b`, from the head's pair `first_pair` on. Interleaved
// partners are neighbours, and others are a[i] and b[i]. A position outside the table gives NaN.
template <class T, int WIDTH>
TS_DEVICE void rotate(Pack<T, WIDTH>& a, Pack<T, WIDTH>& b, const Params& p, Index position,
                      u32 first_pair) {
    struct alignas(WIDTH == 1 ? sizeof(float) : VECTOR_BYTES) Factors {
        float of[WIDTH];
    };
    const float* table = p.tensors().cos_sin.row(min(position.low, p.table_rows - 1)) + first_pair;
    const Factors cosines = *reinterpret_cast<const Factors*>(table);
    const Factors sines = *reinterpret_cast<const Factors*>(table + p.rotary_dim / 2);

    // `input` and `output` count through `a` and then `b`.
    const auto input = [&](int i) { return i < WIDTH ? a[i % WIDTH] : b[i % WIDTH]; };
    float rotated[2][WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
        const float x = p.is_interleaved ? input(2 * i) : a[i];
        const float y = p.is_interleaved ? input(2 * i + 1) : b[i];
        const float cosine = position.is_below(p.table_rows) ? cosines.of[i] : quiet_nan();
        rotated[0][i] = x * cosine - y * sines.of[i];
        rotated[1][i] = y * cosine + x * sines.of[i];
    }
    const auto output = [&](int i) {
        return p.is_interleaved ? rotated[i % 2][i / 2] : rotated[i / WIDTH][i % WIDTH];
    };
    a = Pack<T, WIDTH>::of(output);
    b = Pack<T, WIDTH>::of([&](int i) { return output(WIDTH + i); });
}

TS_DEVICE u16* cached_head(const Tensors& tensors, bool is_v, u32 slot, u32 kv_head) {
    const PagedCache<u16> cache = is_v ? tensors.v_cache : tensors.k_cache;
    // The kernel's time is all latency, so the usual layout is spared the division.
    if (tensors.page_size == 0) return cache.head(0, slot, kv_head);
    return cache.head(slot / tensors.page_size, slot % tensors.page_size, kv_head);
}

template <class T, int WIDTH>
TS_DEVICE void rope(const Params& p) {
    using Values = Pack<T, WIDTH>;
    const u32 token = blockIdx.x / p.blocks_per_token;
    const u32 thread_in_token = blockIdx.x % p.blocks_per_token * blockDim.x + threadIdx.x;
    const u32 threads_per_head = p.head_size / (2 * WIDTH);
    // Heads count through q, k and v.
    const u32 head = thread_in_token / threads_per_head;
    const u32 first_pair = thread_in_token % threads_per_head * WIDTH;
    const u32 rotary_pairs = p.rotary_dim / 2;
    const bool is_q = head < p.q_heads;
    const bool is_v = head >= p.q_heads + p.kv_heads;
    const bool rotates = !is_v && first_pair < rotary_pairs;
    if (head >= p.q_heads + (p.v ? 2 : 1) * p.kv_heads) return;

    const Tensors tensors = p.tensors();
    const u32 kv_head = head - p.q_heads - (is_v ? p.kv_heads : 0);
    u16* own = is_q   ? tensors.q.head(token, head)
               : is_v ? tensors.v.head(token, kv_head)
                      : tensors.k.head(token, kv_head);
    const bool is_in_halves = rotates && !p.is_interleaved;
    const u32 a_column = is_in_halves ? first_pair : 2 * first_pair;
    const u32 b_column = a_column + (is_in_halves ? rotary_pairs : WIDTH);
    const Index position = p.positions.load(token);
    const Index slot = p.v && !is_q ? p.slots.load(token) : NO_SLOT;
    Values a = Values::load(own + a_column);
    Values b = Values::load(own + b_column);

    if (rotates) {
        rotate(a, b, p, position, first_pair);
        a.store(own + a_column);
        b.store(own + b_column);
    }
    if (slot.is_below(p.capacity)) {
        u16* cached = cached_head(tensors, is_v, slot.low, kv_head);
        a.store(cached + a_column);
        b.store(cached + b_column);
    }
}

TS_ROW_KERNELS(rope, Params)
