// A packet of a layer's values, as it lies in memory.
#pragma once

#include "quantize/packet.cuh"

namespace qgemm::moe {

// As `intermediate_of`.
template <class T>
using Intermediate = std::conditional_t<std::is_same_v<T, __half>, float, T>;

// 16-bit values stay in four registers, where a Packet's would take eight.
template <class T>
struct Packed {
  uint4 words[sizeof(T) / 2];

  // It starts on 16 bytes.
  __device__ __forceinline__ void load(const void* matrix, int64_t offset) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const T*>(matrix) + offset);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 2; ++i) words[i] = __ldcg(from + i);
  }

  // For an Intermediate.
  __device__ __forceinline__ float operator[](int i) const {
    const int at = i * sizeof(T) / 4;
    const uint4& four = words[at / 4];
    const uint32_t word = at % 4 == 0   ? four.x
                          : at % 4 == 1 ? four.y
                          : at % 4 == 2 ? four.z
                                        : four.w;
    return __uint_as_float(sizeof(T) == 4 ? word : i % 2 ? word & 0xFFFF0000 : word << 16);
  }
};

}  // namespace qgemm::moe
