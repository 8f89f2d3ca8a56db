// Records what each worker of a persistent kernel does, for tokenspeed's cycle profiler.
//
//     __global__ void my_kernel(tokenspeed::TraceBuffer buffer) {
//         tokenspeed::Tracer tracer(buffer, blockIdx.x, threadIdx.x == 0);
//         tracer.begin_wait(MY_TYPE, layer, task);  …  tracer.end();
//         tracer.begin(MY_TYPE, layer, task);       …  tracer.end();
//     }
//
// It needs no other header, and compiles with NVRTC and nvcc.
#pragma once

namespace tokenspeed {

// `Call::buffer` gives it. While nothing is traced, it has no workers.
struct TraceBuffer {
    ulonglong2* lanes;
    unsigned workers;
    unsigned capacity;
};

// One worker's recorder. Its records count once it is destroyed.
//
// A lane is a header and `capacity` records, each a slot of three 16-byte words: a stamp at the
// start, a stamp at the end, and details. The header's details are {records begun, the timer's
// step}, and a record's are {type, 1 for a wait, owner, task}. A stamp is {clock64, %globaltimer}:
// the first is fine but each multiprocessor's own, the second coarse but common.
class Tracer {
  public:
    // Of the threads that pass the same `worker`, exactly one may be the leader. For the others,
    // and for a worker that the buffer has no lane for, every call does nothing.
    __device__ __forceinline__ Tracer(TraceBuffer buffer, unsigned worker, bool is_leader)
        : capacity_(buffer.capacity) {
        if (!is_leader || worker >= buffer.workers) return;
        lane_ = buffer.lanes + SLOT_WORDS * (1ull + capacity_) * worker;
        calibrate(lane_[START_WORD]);
    }
    __device__ __forceinline__ ~Tracer() {
        if (!lane_) return;
        end();
        lane_[DETAILS_WORD] = {count_, calibrate(lane_[END_WORD])};
    }
    Tracer(const Tracer&) = delete;
    Tracer& operator=(const Tracer&) = delete;

    // Starts a task, which ends any that is open. `type` indexes the host's names. `owner` is what
    // the task belongs to, such as a layer, and `task` its number there.
    __device__ __forceinline__ void begin(unsigned type, unsigned owner, unsigned task) {
        open({type, 0, owner, task});
    }
    // The same for the time spent waiting before that task can start.
    __device__ __forceinline__ void begin_wait(unsigned type, unsigned owner, unsigned task) {
        open({type, 1, owner, task});
    }

    // Call it before signalling the tasks that depend on this one.
    __device__ __forceinline__ void end() {
        if (!is_open_) return;
        lane_[SLOT_WORDS * count_ + END_WORD] = stamp();
        is_open_ = false;
    }

  private:
    enum { START_WORD, END_WORD, DETAILS_WORD, SLOT_WORDS };

    ulonglong2* lane_ = nullptr;
    unsigned long long count_ = 0;
    unsigned capacity_;
    bool is_open_ = false;

    __device__ __forceinline__ void open(uint4 details) {
        if (!lane_) return;
        end();
        if (++count_ > capacity_) return;
        reinterpret_cast<uint4&>(lane_[SLOT_WORDS * count_ + DETAILS_WORD]) = details;
        lane_[SLOT_WORDS * count_ + START_WORD] = stamp();
        is_open_ = true;
    }

    static __device__ __forceinline__ ulonglong2 stamp() {
        ulonglong2 now;
        asm volatile("mov.u64 %0, %%clock64; mov.u64 %1, %%globaltimer;"
                     : "=l"(now.x), "=l"(now.y)::"memory");
        return now;
    }

    // Stamps the moment at which the timer steps, and returns the size of the step.
    static __device__ __forceinline__ unsigned long long calibrate(ulonglong2& edge) {
        const unsigned long long before = stamp().y;
        ulonglong2 now;
        do {
            now = stamp();
        } while (now.y == before);
        edge = now;
        return now.y - before;
    }
};

}  // namespace tokenspeed
