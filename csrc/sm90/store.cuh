// Predicated stores to global memory. From plain C++ the compiler branches around each store and
// its address, and cuts the wide one into four.
#pragma once

#include <cstdint>

namespace qgemm {

#define QGEMM_IF_FIRST_OPERAND(instruction) \
  "{\n .reg .pred p;\n setp.ne.b32 p, %0, 0;\n @p " instruction ";\n}"

__device__ __forceinline__ void store_if(bool inside, uint16_t* to, uint16_t value) {
  asm volatile(QGEMM_IF_FIRST_OPERAND("st.global.b16 [%1], %2")::"r"(int(inside)), "l"(to),
               "h"(value));
}

__device__ __forceinline__ void store_if(bool inside, float* to, float value) {
  asm volatile(QGEMM_IF_FIRST_OPERAND("st.global.f32 [%1], %2")::"r"(int(inside)), "l"(to),
               "f"(value));
}

__device__ __forceinline__ void store_if(bool inside, void* to, uint4 value) {
  asm volatile(QGEMM_IF_FIRST_OPERAND("st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(int(inside)),
               "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

#undef QGEMM_IF_FIRST_OPERAND

}  // namespace qgemm
