// Programmatic dependent launch: a kernel starts while the previous one on its stream ends.
//
// Before sm_90 these functions do nothing, and `Function::launch` never lets such code overlap.
#pragma once

#include <tokenspeed/common.cuh>

namespace tokenspeed {

// A kernel that may overlap calls this before it touches global memory. It may not use __ldg, which
// the compiler can move across the wait.
TS_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
TS_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Both, which is how most kernels begin.
TS_DEVICE void follow_previous_kernel() {
    let_next_kernel_start();
    wait_for_previous_kernel();
}

}  // namespace tokenspeed
