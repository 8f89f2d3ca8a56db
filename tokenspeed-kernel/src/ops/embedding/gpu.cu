// embedding.rope. A thread takes two packs of one head of q, k or v, which hold each other's
// partners.
// module: rope sm_80 sm_90

#include <tokenspeed/math.cuh>
#include <tokenspeed/rows.cuh>

using namespace tokenspeed;

constexpr u32 NO_SLOT = ~0u;

// `Params` of gpu.rs.
struct Params {
    u16* q;
    u16* k;
    const int* positions;
    const float* cos_sin;
    const u16* v;  // null if nothing is stored
    const int* slots;
    u16* k_cache;
    u16* v_cache;
    u32 q_heads;
    u32 kv_heads;
    u32 head_size;
    u32 rotary_dim;
    u32 table_rows;
    u32 capacity;  // of the caches, in slots
    u32 is_interleaved;
    u32 blocks_per_token;
};

// Rotates the WIDTH pairs in `a` and `b`, from the head's pair `first_pair` on. Interleaved
// partners are neighbours, and others are a[i] and b[i]. A position outside the table gives NaN.
template <class T, int WIDTH>
TS_DEVICE void rotate(Pack<T, WIDTH>& a, Pack<T, WIDTH>& b, const Params& p, u32 position,
                      u32 first_pair) {
    struct alignas(WIDTH == 1 ? sizeof(float) : VECTOR_BYTES) Factors {
        float of[WIDTH];
    };
    const float* table =
        p.cos_sin + size_t(min(position, p.table_rows - 1)) * p.rotary_dim + first_pair;
    const Factors cosines = *reinterpret_cast<const Factors*>(table);
    const Factors sines = *reinterpret_cast<const Factors*>(table + p.rotary_dim / 2);

    // `input` and `output` count through `a` and then `b`.
    const auto input = [&](int i) { return i < WIDTH ? a[i % WIDTH] : b[i % WIDTH]; };
    float rotated[2][WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
        const float x = p.is_interleaved ? input(2 * i) : a[i];
        const float y = p.is_interleaved ? input(2 * i + 1) : b[i];
        const float cosine = position < p.table_rows ? cosines.of[i] : quiet_nan();
        rotated[0][i] = x * cosine - y * sines.of[i];
        rotated[1][i] = y * cosine + x * sines.of[i];
    }
    const auto output = [&](int i) {
        return p.is_interleaved ? rotated[i % 2][i / 2] : rotated[i / WIDTH][i % WIDTH];
    };
    a = Pack<T, WIDTH>::of(output);
    b = Pack<T, WIDTH>::of([&](int i) { return output(WIDTH + i); });
}

template <class T, int WIDTH>
TS_DEVICE void rope(const Params& p) {
    using Values = Pack<T, WIDTH>;
    const size_t token = blockIdx.x / p.blocks_per_token;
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

    const u32 kv_head = head - p.q_heads - (is_v ? p.kv_heads : 0);
    // v is never rotated, and so never written.
    u16* own =
        is_q ? p.q + (token * p.q_heads + head) * p.head_size
             : (is_v ? const_cast<u16*>(p.v) : p.k) + (token * p.kv_heads + kv_head) * p.head_size;
    const bool is_in_halves = rotates && !p.is_interleaved;
    const u32 a_column = is_in_halves ? first_pair : 2 * first_pair;
    const u32 b_column = a_column + (is_in_halves ? rotary_pairs : WIDTH);
    const u32 position = p.positions[token];
    const u32 slot = p.v && !is_q ? p.slots[token] : NO_SLOT;
    Values a = Values::load(own + a_column);
    Values b = Values::load(own + b_column);

    if (rotates) {
        rotate(a, b, p, position, first_pair);
        a.store(own + a_column);
        b.store(own + b_column);
    }
    if (slot < p.capacity) {
        u16* cached =
            (is_v ? p.v_cache : p.k_cache) + (size_t(slot) * p.kv_heads + kv_head) * p.head_size;
        a.store(cached + a_column);
        b.store(cached + b_column);
    }
}

TS_ROW_KERNELS(rope, Params)
