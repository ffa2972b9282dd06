// qgemm's W8A8 kernels for Hopper, from C++17. docs/cpp.md is the manual.
//
// Each call enqueues its work on `stream`, on the current device, and can be captured in a CUDA
// graph. None allocates or waits. A wrong argument throws std::invalid_argument before any launch,
// and a missing card or a failed launch std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;  // cudaStream_t points to one

#pragma GCC visibility push(default)
namespace qgemm {

enum class Dtype { kE4M3, kE5M2, kInt8, kBF16, kFP16, kFP32, kInt32 };

// A row-major matrix on the device, or a vector. Null data is absent.
template <class Void>
struct Array {
  Void* data = nullptr;
  Dtype dtype = Dtype::kBF16;
  int64_t pitch = 0;  // elements from one row to the next; 0 is the length of a row
};

enum class Scaling {
  kTensor,  // one value
  kRow,     // one for each token of `a`, or each channel of `b`
  kBlock,   // FP8 only, and both operands: [m, k / 128] and [n / 128, k / 128], rounded up
};

struct Scales {
  const float* data = nullptr;  // null is 1
  Scaling scaling = Scaling::kRow;
};

// scaled = a_scales * b_scales * (a @ b.T - azp * azp_adj)
// out = (activation(scaled + bias + row_bias) + residual) / out_scale
struct ScaledMm {
  int m = 0, n = 0, k = 0;
  Array<const void> a, b;  // codes [m, k] and [n, k], whose rows start on 16 bytes
  Array<void> out;         // [m, n]
  Scales a_scales, b_scales;
  Array<const void> bias;  // [n]

  // Only `scaled_mm` takes the rest.
  Array<const void> row_bias, residual;  // [m], and [m, n], which may be `out`
  const int32_t* azp_adj = nullptr;      // INT8 only, [n]: the sums of the rows of `b`
  const int32_t* azp = nullptr;          // [m]; null is 1
  const char* activation = nullptr;      // such as "gelu"
  const float* out_scale = nullptr;      // one value, which an FP8 result needs and no other takes
};

void scaled_mm(const ScaledMm& mm, CUstream_st* stream);

// Group g is the tokens from `ends[g - 1]` up to `ends[g]`, which are on the device. `b`,
// `b_scales` and `bias` hold one group's after another. Rows past the last end become zero.
void grouped_mm(const ScaledMm& mm, int groups, const int32_t* ends, CUstream_st* stream);

// Problems of any sizes in one GEMM launch: all E4M3 or all INT8, and without block scales. `mms`
// is on the host, and `workspace` is that many bytes on the device.
size_t foreach_workspace_bytes(int count);
void foreach_scaled_mm(const ScaledMm* mms, int count, void* workspace, CUstream_st* stream);

}  // namespace qgemm
#pragma GCC visibility pop
