// The list of tasks. tasks.rs of this folder writes it, with the same structs.
#pragma once

#include <tokenspeed/cycle_trace.cuh>
#include <tokenspeed/tensors.cuh>
#include <tokenspeed/tma.cuh>

#include "exchange.cuh"

// A task takes the first half, and the tensor map of a product the second.
constexpr int TASK_BYTES = 2 * sizeof(TensorMap);

// Also the types of the cycle trace, of which the last is no task's.
enum class Kind : u32 {
    EMBED,
    LINEAR,
    SWIGLU,
    EXPERTS_UP,
    EXPERTS_DOWN,
    ATTENTION,
    MERGE,
    STORE,
    ROUTE
};

// A task's tiles go to the workers in turn, from `first_worker` on.
struct Header {
    Kind kind;
    u32 tiles;
    u32 first_worker;
    u32 owner;  // in the cycle trace

    TS_DEVICE u32 first_tile() const {
        return blockIdx.x - first_worker + (blockIdx.x < first_worker ? gridDim.x : 0);
    }

    template <class Task>
    TS_DEVICE const Task& as() const {
        return reinterpret_cast<const Task&>(*this);
    }
};

// An activation is [sequences, width], with each row padded to whole vectors.
TS_DEVICE u32 pitch_of(u32 width) {
    return (width + VECTOR_WORDS - 1) / VECTOR_WORDS * VECTOR_WORDS;
}

// EMBED and STORE.
struct Transfer {
    Header header;
    u32* activation;
    u16* tensor;  // the embeddings, or the output
    u32* tokens;
    u32 tokens_are_wide;
    u32 rows;  // of the tensor
    u32 width;
    u32 tiles_per_row;
};

// LINEAR, SWIGLU and the two of the experts.
struct Product {
    Header header;
    const u16* norm_weights;  // may be null
    const u32* input;
    const u32* residual;  // may be null
    const u32* router_logits;
    u32* output;
    u32 columns;  // that one matrix gives
    u32 k;
    u32 stage_k;
    u32 slabs;  // of one matrix
    u32 experts;
    u32 top_k;  // 1 without experts
    u32 renormalizes;
    float eps;
};

struct Attention {
    Header header;
    const u32* qkv;
    u32* partials;
    u16* k_cache;
    u16* v_cache;
    u32* page_table;
    u32* seq_lens;
    const float* cos_sin;
    const u16* q_weight;  // null without the norm
    const u16* k_weight;
    u32 group;  // the query heads of a kv head
    u32 kv_heads;
    u32 splits;
    u32 pages;
    u32 page_size;
    u32 table_width;
    u32 max_len;
    u32 table_is_wide;
    u32 lens_are_wide;
    float eps;
};

struct Merge {
    Header header;
    const u32* partials;
    u32* output;
    u32 vectors;  // of the output
    u32 splits;
};

struct Params {
    const u8* tasks;
    u32* steps;  // by worker: how many it has finished
    TraceBuffer trace;
    // This launch runs the tasks from `first_task` up to `end_task`.
    u32 first_task;
    u32 end_task;
    u32 all_tasks;
    u32 sequences;
    u32 stages;
    u32 stages_in_flight;

    TS_DEVICE const Header& task(u32 index) const {
        return *reinterpret_cast<const Header*>(tasks + size_t(index) * TASK_BYTES);
    }

    // [panels of K, rows of all experts, columns of a panel]. A box is half a stage.
    TS_DEVICE const TensorMap& weights(u32 index) const {
        return reinterpret_cast<const TensorMap*>(&task(index))[1];
    }
};
