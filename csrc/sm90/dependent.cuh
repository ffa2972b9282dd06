// Dependent launch, on the device's side.
#pragma once

namespace qgemm {

// Returns once the kernel before this one has finished and its writes can be seen. Any operand,
// weights too, may be that kernel's output.
__device__ __forceinline__ void wait_and_hold_successor() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start its set-up once every CTA has called this, or ended.
__device__ __forceinline__ void release_successor() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ __forceinline__ void wait_for_predecessor() {
  wait_and_hold_successor();
  release_successor();
}

}  // namespace qgemm
