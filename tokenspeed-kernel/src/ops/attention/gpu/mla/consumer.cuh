// The two warpgroups that each sum half of every latent. The first also does the scores and the
// softmax. It passes the weights on in the stage's rotated part, which is no part of a value.
#pragma once

#include <tokenspeed/sync.cuh>

#include "../vectors.cuh"
#include "block.cuh"

// The named barrier of the warpgroup that scores.
constexpr int SCORER_BARRIER = 1;

// One of the block's rows. Those past the sequence's last repeat it.
struct UnitRow {
    QueryRow query;
    bool is_real;

    TS_DEVICE UnitRow(const Params& p, u32 sequence, u32 in_unit) {
        const u32 rows = p.partials.queries * p.partials.heads;
        const u32 row = blockIdx.x * UNIT_ROWS + in_unit;
        const u32 clamped = min(row, rows - 1);
        query = {sequence, clamped / p.partials.heads, clamped % p.partials.heads};
        is_real = row < rows;
    }
};

template <class T>
struct Consumer {
    static constexpr int OWN_ELEMENTS = LATENT / CONSUMERS;

    const Params& p;
    const Memory memory;
    const u32 warpgroup;              // from the first consumer
    Fronts fronts = memory.fronts();  // only the scorer reads them
    Backs backs = memory.backs();

    static TS_DEVICE u32 thread() { return threadIdx.x % WARPGROUP_SIZE; }
    static TS_DEVICE u32 own_row(int half) {
        return thread() / WARP_SIZE * MMA_M + own_query(half);
    }
    static TS_DEVICE bool leads_query() { return threadIdx.x % QUERY_LANES == 0; }

    TS_DEVICE bool is_scorer() const { return warpgroup == 0; }
    TS_DEVICE Notes& notes() const { return memory.notes(backs.next.stage); }
    TS_DEVICE u32 weights() const { return backs.slot() + HalfLatents::BYTES; }

    TS_DEVICE void load_queries(u32 sequence) const {
        constexpr int ROW_LANES = SWIZZLE_BYTES / VECTOR_BYTES;
        const int vector = thread() % ROW_LANES;
#pragma unroll 1
        for (int row = thread() / ROW_LANES; row < UNIT_ROWS; row += WARPGROUP_SIZE / ROW_LANES) {
            const UnitRow own(p, sequence, row);
            const uint4* from = reinterpret_cast<const uint4*>(p.q.at(own.query)) + vector;
            const u32 to = memory.queries() + swizzled<SWIZZLE_BYTES>(row, vector);
#pragma unroll
            for (int panel = 0; panel < Queries::COUNT; ++panel) {
                copy_async(to + panel * Queries::PANEL_BYTES, from + panel * ROW_LANES,
                           own.is_real);
            }
        }
        commit_copies();
        wait_for_copies<0>();
        fence_async_proxy();
        named_barrier_sync(SCORER_BARRIER, WARPGROUP_SIZE);
    }

    // Over one part of the keys, whose elements start at MMA number FIRST.
    template <class Part, int FIRST>
    TS_DEVICE void issue_scores(float (&scores)[STEP_KEYS / 2], u32 part) const {
        const u64 queries = k_major_descriptor(memory.queries());
        const u64 keys = k_major_descriptor(part);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < Part::COUNT * MMAS_PER_PANEL; ++i) {
            wgmma(T{}, scores, queries + Queries::k_major_offset(FIRST + i),
                  keys + Part::k_major_offset(i), FIRST + i > 0);
        }
        wgmma_commit();
    }

    TS_DEVICE void store_weights(const uint4 (&fragments)[STEP_KEYS / MMA_K]) const {
#pragma unroll
        for (int i = 0; i < STEP_KEYS / MMA_K; ++i) {
            const uint4 rounded = fragments[i];
            store_matrices(Panels<UNIT_ROWS, STEP_KEYS>::fragment_row(weights(), warp_index(), i),
                           {rounded.x, rounded.y, rounded.z, rounded.w});
        }
    }

    TS_DEVICE void write_notes(const Softmax& softmax, const float (&corrections)[2],
                               bool is_last_step) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (leads_query()) notes().corrections[own_row(half)] = corrections[half];
            if (!is_last_step) continue;
            const RowStats stats = softmax.stats(half);
            if (leads_query()) notes().stats[own_row(half)] = stats;
        }
    }

    TS_DEVICE void clear_unseen_values(KeyRange seen, int first_key) const {
        const KeyRange kept = {seen.from - first_key, seen.to - first_key};
        if (__builtin_expect(kept.from <= 0 && kept.to >= STEP_KEYS, 1)) return;
        named_barrier_sync(SCORER_BARRIER, WARPGROUP_SIZE);
        HalfLatents::fill_other_rows(fronts.slot(), kept, 0, thread(), WARPGROUP_SIZE);
        HalfLatents::fill_other_rows(backs.slot(), kept, 0, thread(), WARPGROUP_SIZE);
        fence_async_proxy();
        named_barrier_sync(SCORER_BARRIER, WARPGROUP_SIZE);
    }

    // The scorer's step. It passes the weights on while its own wgmmas run.
    TS_DEVICE void lead_step(Softmax& softmax, Sums<OWN_ELEMENTS>& sums, const Segment& segment,
                             const KeyRange (&visible)[2], int first_key, bool is_last) {
        float scores[STEP_KEYS / 2];
        issue_scores<Front, 0>(scores, fronts.wait_until_full());
        issue_scores<Back, Front::COUNT * MMAS_PER_PANEL>(scores, backs.wait_until_full());
        const bool is_out_of_range = segment.is_out_of_range | notes().has_wrong_page;
        const bool needs_adjusting =
            scores_need_adjusting(p.scoring, visible, first_key, STEP_KEYS);
        wgmma_wait<0>();
        fence_registers(scores);
        if (needs_adjusting) adjust_scores(scores, p.scoring, visible, first_key);
        uint4 fragments[STEP_KEYS / MMA_K];
        float corrections[] = {1, 1};
        softmax.weigh<T>(scores, p.scoring.scale_log2, fragments, [&](const float (&factors)[2]) {
            sums.correct(factors);
            corrections[0] = factors[0];
            corrections[1] = factors[1];
        });
        clear_unseen_values(segment.seen, first_key);

        const u64 values = mn_major_descriptor(fronts.slot(), HalfLatents::PANEL_BYTES);
        fence_registers(fragments);
        fence_registers(sums.acc);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEP_KEYS / MMA_K; ++i) {
            wgmma_mn_major_b(T{}, sums.acc, fragments[i], values + HalfLatents::mn_major_offset(i));
        }
        wgmma_commit();

        // After it, every warp's scores have read the stage's rotated part.
        named_barrier_sync(SCORER_BARRIER, WARPGROUP_SIZE);
        store_weights(fragments);
        if (is_out_of_range) softmax.poison();
        write_notes(softmax, corrections, is_last);
        // A row's other lanes read its stats too.
        __syncwarp();
        fence_async_proxy();
        notes().weighed_barrier().arrive();
        wgmma_wait<0>();
        fence_registers(sums.acc);
        fronts.release_by_thread();
    }

    TS_DEVICE void follow_step(Sums<OWN_ELEMENTS>& sums) const {
        backs.wait_until_full();
        const u64 of_weights = k_major_descriptor(weights());
        const u64 values = mn_major_descriptor(backs.slot(), HalfLatents::PANEL_BYTES);
        notes().weighed_barrier().wait(backs.next.parity);
        const float corrections[] = {notes().corrections[own_row(0)],
                                     notes().corrections[own_row(1)]};
        if (__any_sync(ALL_LANES, corrections[0] != 1 || corrections[1] != 1)) {
            sums.correct(corrections);
        }

        fence_registers(sums.acc);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEP_KEYS / MMA_K; ++i) {
            wgmma_mn_major_b(T{}, sums.acc, of_weights + descriptor_offset(i * MMA_K_BYTES),
                             values + HalfLatents::mn_major_offset(i), true);
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(sums.acc);
    }

    TS_DEVICE void store(const Sums<OWN_ELEMENTS>& sums, int half, RowStats stats,
                         const StepShare& share, const Segment& segment) const {
        const u32 first_element = warpgroup * OWN_ELEMENTS;
        const UnitRow own(p, segment.sequence, own_row(half));
        const bool stores_stats = own.is_real && is_scorer() && leads_query();
        if (share.has_all_of(segment)) {
            const Normalizer normalizer = p.outputs.normalizer(own.query.head, stats);
            store_by_vectors<T>(p.outputs.out.at(own.query) + first_element, own.is_real, sums,
                                half, normalizer);
            if (stores_stats) p.outputs.store_lse(own.query, normalizer.lse);
        } else if (own.is_real) {
            float* partial = p.partials.of(share.index, share.has_beginning_of(segment),
                                           own.query.token, own.query.head);
            sums.store_unrounded(half, partial + first_element);
            if (stores_stats) store_stats(partial + LATENT, stats);
        }
    }

    // These two leave the last step's back unreleased, for its notes.
    TS_DEVICE void lead(Sums<OWN_ELEMENTS>& sums, const Segment& segment, u32 steps) {
        load_queries(segment.sequence);
        KeyRange visible[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 query = UnitRow(p, segment.sequence, own_row(half)).query.token;
            visible[half] = p.mask.visible(segment.seen.to, p.partials.queries - 1 - query);
        }

        Softmax softmax;
#pragma unroll 1
        for (u32 step = 0;; ++step) {
            const bool is_last = step == steps - 1;
            lead_step(softmax, sums, segment, visible, segment.first_key + step * STEP_KEYS,
                      is_last);
            if (is_last) break;
            backs.release_by_thread();
        }
    }

    TS_DEVICE void follow(Sums<OWN_ELEMENTS>& sums, u32 steps) {
#pragma unroll 1
        for (u32 step = 0;; ++step) {
            follow_step(sums);
            if (step == steps - 1) break;
            backs.release_by_thread();
        }
    }

    TS_DEVICE void attend(const StepShare& share, const Segment& segment) {
        Sums<OWN_ELEMENTS> sums;
        // The shuffle tells ptxas that all lanes agree.
        const u32 steps = __shfl_sync(ALL_LANES, segment.steps, 0);
        if (is_scorer()) {
            lead(sums, segment, steps);
        } else {
            follow(sums, steps);
        }

        const RowStats stats[] = {notes().stats[own_row(0)], notes().stats[own_row(1)]};
        backs.release_by_thread();
#pragma unroll
        for (int half = 0; half < 2; ++half) store(sums, half, stats[half], share, segment);
    }

    TS_DEVICE void run() {
        StepShare share(p.batch, blockIdx.y);
#pragma unroll 1
        while (share.has_next()) {
            const Segment segment = share.next().with_a_step<STEP_KEYS>();
            attend(share, segment);
        }
    }
};
