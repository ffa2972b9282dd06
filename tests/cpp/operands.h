// Inputs whose GEMMs are exact. Each buffer is its own allocation of the exact size, so
// compute-sanitizer sees any access outside one.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "formats/types.h"
#include "sm90/launch.h"

namespace testing {

using namespace qgemm;

constexpr int kSkipped = 77;
inline std::mt19937 random_bits(3);

template <class T>
class Buffer {
 public:
  explicit Buffer(const std::vector<T>& values) : count_(values.size()) {
    check(cudaMalloc(reinterpret_cast<void**>(&data), bytes()), "allocate");
    check(cudaMemcpy(data, values.data(), bytes(), cudaMemcpyHostToDevice), "upload");
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data); }

  size_t bytes() const { return count_ * sizeof(T); }
  std::vector<T> download() const {
    std::vector<T> values(count_);
    check(cudaMemcpy(values.data(), data, bytes(), cudaMemcpyDeviceToHost), "download");
    return values;
  }

  T* data;

 private:
  size_t count_;
};

// Each is -1, 0 or 1.
inline std::vector<int> signs(size_t count) {
  std::vector<int> values(count);
  for (int& value : values) value = int(random_bits() % 3) - 1;
  return values;
}

// Each is `one`'s negative, zero or `one`.
inline std::vector<uint8_t> encode(const std::vector<int>& values, uint8_t one) {
  std::vector<uint8_t> codes;
  for (int value : values) codes.push_back(one == 1 ? value : (value ? one : 0) | (value < 0) << 7);
  return codes;
}

inline std::vector<float> ones_and_minus_ones(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = random_bits() % 2 ? 1 : -1;
  return values;
}

// For integers of at most 8 bits, which every output type holds.
inline float decode(const uint8_t* at, Float type) {
  uint32_t bits = 0;
  std::memcpy(&bits, at, bytes_of(type));
  if (type == Float::kFP16) {
    const float size =
        bits & 0x7FFF ? std::ldexp(1024 + (bits & 1023), int(bits >> 10 & 31) - 25) : 0;
    return bits >> 15 ? -size : size;
  }
  bits <<= type == Float::kBF16 ? 16 : 0;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

}  // namespace testing
