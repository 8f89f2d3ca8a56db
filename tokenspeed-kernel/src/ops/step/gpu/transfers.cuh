// The tasks at a step's two ends. A tile is a run of one row.
#pragma once

#include <tokenspeed/math.cuh>

#include "worker.cuh"

constexpr int COPIES_PER_THREAD = 4;
constexpr int COPY_TILE = COPIES_PER_THREAD * CONSUMER_THREADS;

struct TransferTile {
    u32 sequence;
    u32 first_column;

    TS_DEVICE TransferTile(const Transfer& task, u32 tile)
        : sequence(tile / task.tiles_per_row),
          first_column(tile % task.tiles_per_row * COPY_TILE) {}

    TS_DEVICE u32 column(int i) const { return first_column + i * CONSUMER_THREADS + threadIdx.x; }

    // Null past the row's end.
    TS_DEVICE u32* word(const Transfer& task, int i) const {
        return column(i) < task.width
                   ? task.activation + sequence * pitch_of(task.width) + column(i)
                   : nullptr;
    }
};

TS_DEVICE void embed(const Consumer& self, const Transfer& task, TransferTile tile) {
    self.trace_work(Kind::EMBED, task.header);
    const Index token = Indices{task.tokens, task.tokens_are_wide}.load(tile.sequence);
    const u16* row = task.tensor + size_t(token.low) * task.width;
    float values[COPIES_PER_THREAD];
#pragma unroll
    for (int i = 0; i < COPIES_PER_THREAD; ++i) {
        const bool exists = token.is_below(task.rows) && tile.word(task, i);
        values[i] = exists ? T::widen(row[tile.column(i)]) : quiet_nan();
    }
#pragma unroll
    for (int i = 0; i < COPIES_PER_THREAD; ++i) {
        if (u32* word = tile.word(task, i)) self.exchange.publish(word, values[i]);
    }
}

TS_DEVICE void store(const Consumer& self, const Transfer& task, TransferTile tile) {
    self.trace_wait(Kind::STORE, task.header);
    u32 words[COPIES_PER_THREAD];
    self.exchange.wait_for_all(words, [&](int i) { return tile.word(task, i); });
    self.trace_work(Kind::STORE, task.header);
    u16* row = task.tensor + size_t(tile.sequence) * task.width;
#pragma unroll
    for (int i = 0; i < COPIES_PER_THREAD; ++i) {
        if (tile.word(task, i)) row[tile.column(i)] = T::narrow(value_in(words[i]));
    }
}
