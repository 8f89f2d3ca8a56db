// Integer types and warp geometry. No tokenspeed header needs one of the toolkit's.
#pragma once

#define TS_DEVICE __device__ __forceinline__

namespace tokenspeed {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP_SIZE = 32;
// The mask of a warp-wide instruction.
constexpr u32 ALL_LANES = ~0u;
// The widest access of one thread, and the alignment that it needs.
constexpr int VECTOR_BYTES = 16;
// A kernel reads its parameters through the constant cache, whose lines have 64 bytes. On sm_90
// they start 16 bytes into one. Each further line is another miss, which shows in a kernel of a few
// microseconds, so such a kernel puts what it always reads first.
constexpr int FIRST_PARAM_LINE_BYTES = 48;

TS_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// These three assume a one-dimensional block.
TS_DEVICE u32 lane_index() { return threadIdx.x % WARP_SIZE; }
TS_DEVICE u32 warp_index() { return threadIdx.x / WARP_SIZE; }
// The shuffle tells ptxas that all lanes agree, so what follows can stay in uniform registers.
TS_DEVICE u32 uniform_warp_index() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// The 32-bit address that instructions on shared memory take, and back.
TS_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
template <class T>
TS_DEVICE T* shared_pointer(u32 address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace tokenspeed
