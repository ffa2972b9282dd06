// Predicated stores to global memory, and loads. From plain C++ the compiler branches around each
// and its address, and cuts a wide one into four.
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

__device__ __forceinline__ void store_if(bool inside, void* to, uint2 value) {
  asm volatile(QGEMM_IF_FIRST_OPERAND("st.global.v2.b32 [%1], {%2, %3}")::"r"(int(inside)), "l"(to),
               "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ void store_if(bool inside, void* to, uint4 value) {
  asm volatile(QGEMM_IF_FIRST_OPERAND("st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(int(inside)),
               "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

#undef QGEMM_IF_FIRST_OPERAND

// Both give zero unless `inside`.
__device__ __forceinline__ float load_if(bool inside, const float* from) {
  float value = 0;
  asm volatile("{\n .reg .pred p;\n setp.ne.b32 p, %1, 0;\n @p ld.global.f32 %0, [%2];\n}"
               : "+f"(value)
               : "r"(int(inside)), "l"(from));
  return value;
}

__device__ __forceinline__ uint4 load_unit_if(bool inside, const void* from) {
  uint4 unit{};
  asm volatile(
      "{\n .reg .pred p;\n setp.ne.b32 p, %4, 0;\n"
      "@p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%5];\n}"
      : "+r"(unit.x), "+r"(unit.y), "+r"(unit.z), "+r"(unit.w)
      : "r"(int(inside)), "l"(from));
  return unit;
}

}  // namespace qgemm
