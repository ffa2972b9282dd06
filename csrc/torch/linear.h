// What the ops that multiply by a bare FP8 or INT8 weight share.
#pragma once

#include <cfloat>

#include "torch/abi/allocate.h"
#include "torch/gemm.h"

namespace qgemm::ops {

// The rules of Python's FP8 and INT8 formats.
constexpr ScaleRule kFp8Rule{-448, 448, 0, FLT_MIN, false, false};
constexpr ScaleRule kInt8Rule{-128, 127, 0, FLT_MIN, false, true};

// Bytes from torch's allocator, on the current device and stream. A tensor would take longer to
// make and to free.
class Workspace {
 public:
  explicit Workspace(int64_t bytes) {
    if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &data_)) data_ = nullptr;
  }
  ~Workspace() {
    if (data_) aoti_torch_cuda_caching_allocator_raw_delete(data_);
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  uint8_t* data() const { return static_cast<uint8_t*>(data_); }  // null if memory has run out

 private:
  void* data_ = nullptr;
};

// The GEMM of `m` tokens, in the codes that the weight would give them, but for their memory and
// that of the result.
std::optional<Gemm> accept_weight(int64_t m, const View& weight, const View& scales, Float output);

// The bytes that such tokens take, with their scales and any zero points.
int64_t token_bytes(const Gemm& gemm);

// Puts them at `memory`, which starts on 16 bytes. Returns the job that fills it from `x`.
Quantization place_tokens(Gemm& gemm, uint8_t* memory, Rows<const void> x, Float x_type,
                          bool zero_points = false);

}  // namespace qgemm::ops
