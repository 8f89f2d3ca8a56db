// How tasks pass activations on: as fp32 words whose last bit is the step's tag.
//
// The tag changes from step to step, and every step writes every word. So a word says by itself
// that it has arrived, and a task waits for exactly the words that it reads, with no counter or
// fence.
#pragma once

#include <tokenspeed/common.cuh>

using namespace tokenspeed;

constexpr int VECTOR_WORDS = VECTOR_BYTES / sizeof(u32);

// These load past L1, and may be repeated until the words have arrived.
TS_DEVICE u32 peek(const u32* from) {
    u32 word;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}
TS_DEVICE uint4 peek_vector(const u32* from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

// The tag is dropped, so that no result depends on it.
TS_DEVICE float value_in(u32 word) { return __uint_as_float(word & ~1u); }
TS_DEVICE float4 values_in(uint4 v) {
    return {value_in(v.x), value_in(v.y), value_in(v.z), value_in(v.w)};
}

struct Exchange {
    u32 tag;

    TS_DEVICE u32 word_of(float value) const { return (__float_as_uint(value) & ~1u) | tag; }

    TS_DEVICE void publish(u32* to, float value) const {
        asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word_of(value)));
    }
    TS_DEVICE void publish(u32* to, float4 v) const {
        asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};"
                     :
                     : "l"(to), "r"(word_of(v.x)), "r"(word_of(v.y)), "r"(word_of(v.z)),
                       "r"(word_of(v.w)));
    }

    TS_DEVICE bool has_arrived(u32 word) const { return word % 2 == tag; }
    TS_DEVICE bool has_arrived(uint4 v) const {
        return ((v.x ^ tag) | (v.y ^ tag) | (v.z ^ tag) | (v.w ^ tag)) % 2 == 0;
    }

    // `word` is what an earlier look found there.
    TS_DEVICE float wait_for(const u32* from, u32 word) const {
        while (!has_arrived(word)) word = peek(from);
        return value_in(word);
    }

    // Waits for the words or vectors `i` at `address_of(i)`, all at once. Null stands for none.
    template <class Words, int COUNT, class AddressOf>
    TS_DEVICE void wait_for_all(Words (&words)[COUNT], AddressOf address_of) const {
        const auto look = [&](int i) {
            if constexpr (sizeof(Words) == VECTOR_BYTES) {
                words[i] = peek_vector(address_of(i));
            } else {
                words[i] = peek(address_of(i));
            }
        };
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            words[i] = {};
            if (address_of(i)) look(i);
        }
        for (bool is_complete = false; !is_complete;) {
            is_complete = true;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (!address_of(i) || has_arrived(words[i])) continue;
                look(i);
                is_complete = false;
            }
        }
    }
};
