// embedding.rope. A thread takes two packs of one head of q, k or v, which hold each other's
// partners.
// module: rope sm_80 sm_90

#include "../../cuda/include/rows.cuh"

// `Params` of gpu.rs.
struct Params : NoPrefetch {
    u16 *q, *k;
    const int* positions;
    const float* cos_sin;
    const u16* v;  // null if nothing is stored
    const int* slots;
    u16 *k_cache, *v_cache;
    u32 q_heads, kv_heads, head_size, rotary_dim;
    u32 table_rows, capacity, interleaved, blocks_per_token;
};

template <class T, int WIDTH>
INLINE void rope(const Params& p) {
    using Values = Pack<T, WIDTH>;
    struct alignas(WIDTH == 1 ? 4 : 16) Angles {
        float of[WIDTH];
    };
    const size_t token = blockIdx.x / p.blocks_per_token;
    const u32 item = blockIdx.x % p.blocks_per_token * blockDim.x + threadIdx.x,
              per_head = p.head_size / (2 * WIDTH);
    const u32 head = item / per_head, pair = item % per_head * WIDTH, half = p.rotary_dim / 2;
    const bool is_q = head < p.q_heads, is_v = head >= p.q_heads + p.kv_heads,
               turns = !is_v && pair < half;
    if (head >= p.q_heads + (p.v ? 2 : 1) * p.kv_heads) return;

    const u32 kv_head = head - p.q_heads - (is_v ? p.kv_heads : 0);
    u16* own = is_q ? p.q + (token * p.q_heads + head) * p.head_size
                    : (is_v ? (u16*)p.v : p.k) + (token * p.kv_heads + kv_head) * p.head_size;
    const bool in_halves = turns && !p.interleaved;
    const u32 first = in_halves ? pair : 2 * pair, second = first + (in_halves ? half : WIDTH);
    const u32 position = p.positions[token], slot = p.v && !is_q ? p.slots[token] : ~0u;
    Values a = Values::load(own + first), b = Values::load(own + second);

    if (turns) {
        const float* angles =
            p.cos_sin + size_t(min(position, p.table_rows - 1)) * p.rotary_dim + pair;
        const Angles cos = *(const Angles*)angles, sin = *(const Angles*)(angles + half);
        const auto both = [&](int i) { return i < WIDTH ? a[i % WIDTH] : b[i % WIDTH]; };
        float turned[2][WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) {
            const float x = p.interleaved ? both(2 * i) : a[i],
                        y = p.interleaved ? both(2 * i + 1) : b[i];
            const float own_cos = position < p.table_rows ? cos.of[i] : NOT_A_NUMBER;
            turned[0][i] = x * own_cos - y * sin.of[i];
            turned[1][i] = y * own_cos + x * sin.of[i];
        }
        const auto result = [&](int i) {
            return p.interleaved ? turned[i % 2][i / 2] : turned[i / WIDTH][i % WIDTH];
        };
        a = Values::of(result), b = Values::of([&](int i) { return result(WIDTH + i); });
        a.store(own + first), b.store(own + second);
    }
    if (slot < p.capacity) {
        u16* cached =
            (is_v ? p.v_cache : p.k_cache) + (size_t(slot) * p.kv_heads + kv_head) * p.head_size;
        a.store(cached + first), b.store(cached + second);
    }
}

ROW_KERNELS(rope, Params)
