// Dependent launch, on the device's side.
#pragma once

namespace qgemm {

// Returns once the kernel before this one has finished and its writes can be seen. Any operand,
// weights too, may be that kernel's output. The next kernel may then start its own set-up.
__device__ __forceinline__ void wait_for_predecessor() {
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace qgemm
