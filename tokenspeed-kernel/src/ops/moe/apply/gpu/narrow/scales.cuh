// How the scales of each format pass through a stage: a producer's lane copies them, and a
// consumer's lane reads those of its two rows.
#pragma once

#include "stages.cuh"

constexpr int WORD_BYTES = sizeof(u32);

template <class Weights>
struct StagedScales;

// A task's rows of one half lie in one block, so a stage has two scales for each split.
template <class T>
struct StagedScales<BlockFp8<T>> {
    using Weights = BlockFp8<T>;

    static_assert(STEP_K<Weights> == Weights::SCALE_K);

    struct Copier {
        const u32* row;

        TS_DEVICE Copier(const Product& p, u32 expert, u32 slab)
            : row(ScaleRows<Weights>::start(p, expert, p.row(slab, lane_index() % HALVES, 0))) {}

        TS_DEVICE void copy(const Product&, const Schedule&, u32 to, u32 first_step,
                            u32 steps) const {
            const u32 split = lane_index() / HALVES;
            copy_async_if<WORD_BYTES>(split < steps, to + lane_index() * sizeof(float),
                                      row + first_step + split);
        }
    };

    static TS_DEVICE u32 own_offset(const Product&, u32, u32 split, int half) {
        return (split * HALVES + half) * sizeof(float);
    }

    static TS_DEVICE float load(u32 address) { return *shared_pointer<const float>(address); }
};

// A step has 8 bytes for each row. They may start in the middle of a word, so three words are
// copied. A consumer's lane reads the two scales of one unit, and its quad shares them.
template <class T>
struct StagedScales<Mxfp4<T>> {
    using Weights = Mxfp4<T>;

    static constexpr int STEP_SCALES = STEP_K<Weights> / Weights::SCALE_K;
    static constexpr int HALF_BYTES = HALF_ROWS * QUAD * WORD_BYTES;
    static_assert(STEP_K<Weights> == QUAD * UNIT_K && UNIT_K == 2 * Weights::SCALE_K);
    static_assert(HALVES * HALF_BYTES == 256, "`MXFP4_SCALE_BYTES` of plan.rs");

    static TS_DEVICE u32 pitch(const Product& p) { return p.k / Weights::SCALE_K; }

    // Where a row starts in its word. That is the same in every slab.
    static TS_DEVICE u32 skew(const Product& p, int half) {
        return p.row(0, half) * pitch(p) % WORD_BYTES;
    }

    // A quad has a row, and each of its lanes a word.
    struct Copier {
        const u8* first_words[HALVES];

        TS_DEVICE Copier(const Product& p, u32 expert, u32 slab) {
#pragma unroll
            for (int half = 0; half < HALVES; ++half) {
                const u8* row = ScaleRows<Weights>::start(p, expert, p.row(slab, half));
                first_words[half] = row - skew(p, half);
            }
        }

        TS_DEVICE void copy(const Product& p, const Schedule& schedule, u32 to, u32 first_step,
                            u32 steps) const {
            const u32 in_step = lane_index() % QUAD * WORD_BYTES;
            const u32 slab_bytes = p.slab_step * pitch(p);
            to += lane_index() * WORD_BYTES;
#pragma unroll 1
            for (u32 step = first_step; step < first_step + steps; ++step) {
                const u32 count = min(STEP_SCALES, pitch(p) - step * STEP_SCALES);
                const bool has_upper = in_step < skew(p, 0) + count;
                const bool has_lower = in_step < skew(p, 1) + count;
                const u8* upper = first_words[0] + (step * STEP_SCALES + in_step);
                const u8* lower = first_words[1] + (step * STEP_SCALES + in_step);
#pragma unroll
                for (int slab = 0; slab < CONSUMERS; ++slab) {
                    const bool has_slab = slab < schedule.task_slabs;
                    const size_t skipped = size_t(slab_bytes) * slab;
                    const u32 upper_to = to + slab * HALVES * HALF_BYTES;
                    copy_async_if<WORD_BYTES>(has_slab & has_upper, upper_to, upper + skipped);
                    copy_async_if<WORD_BYTES>(has_slab & has_lower, upper_to + HALF_BYTES,
                                              lower + skipped);
                }
                to += schedule.task_slabs * HALVES * HALF_BYTES;
            }
        }
    };

    static TS_DEVICE u32 own_offset(const Product& p, u32 consumer, u32, int half) {
        const u32 row =
            (consumer * HALVES + half) * HALF_BYTES + lane_index() / QUAD * VECTOR_BYTES;
        return row + skew(p, half) + lane_index() % QUAD * sizeof(u16);
    }

    static TS_DEVICE u32 load(u32 address) {
        return Weights::decode_two_scales(*shared_pointer<const u16>(address));
    }
};
