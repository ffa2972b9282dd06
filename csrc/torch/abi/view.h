// A tensor's metadata, read once through torch's stable ABI, and the shapes that kernels take.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gemm/gemm.h"
#include "gemm/limits.h"
#include "quantize/quantize.h"

namespace qgemm::ops {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using MaybeString = std::optional<StringHandle>;

// Strides count elements. An axis of size 1 has stride 0.
struct Matrix {
  void* data;
  int64_t rows, columns, row_stride, column_stride;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  bool has_dense_rows() const { return columns == 1 || column_stride == 1; }
  bool has_distinct_elements() const;
};

std::optional<Float> float_type_of(int32_t dtype);

class View {
 public:
  View(const Tensor& tensor);
  View(const MaybeTensor& tensor);

  bool absent() const { return rank < 0; }
  bool has_shape(int64_t rows, int64_t columns) const {
    return rank == 2 && sizes_[0] == rows && sizes_[1] == columns;
  }
  bool has_shape(int64_t size) const { return rank == 1 && sizes_[0] == size; }
  bool overlaps(const View& other) const { return begin_ < other.end_ && other.begin_ < end_; }

  // With the leading axes flattened into rows; a vector is one column. Nothing if the tensor is
  // empty or too large, or if no single stride steps through those axes.
  std::optional<Matrix> matrix() const;

  std::vector<int64_t> sizes() const { return {sizes_, sizes_ + rank}; }
  int64_t size(int axis) const { return sizes_[axis]; }
  int64_t stride(int axis) const { return sizes_[axis] > 1 ? strides_[axis] : 0; }
  int32_t dtype() const { return dtype_; }
  bool is_float32() const { return float_type() == Float::kFP32; }
  bool is_int32() const { return dtype_ == aoti_torch_dtype_int32(); }
  std::optional<Float> float_type() const { return float_type_of(dtype_); }
  std::optional<Float> result_type() const;  // of an extended epilogue
  std::optional<Code> code() const;

  // Whether it needs a gradient, or carries a tangent.
  bool is_tracked() const;
  // Tells autograd, which may have saved the tensor, that a kernel has changed it.
  void mark_written() const;

  void* data = nullptr;
  int64_t rank = -1, count = 0;
  int device = -1;  // of a CUDA tensor

 private:
  void read(AtenTensorHandle handle);

  AtenTensorHandle handle_ = nullptr;
  int64_t *sizes_ = nullptr, *strides_ = nullptr;
  int32_t dtype_ = -1;
  uintptr_t begin_ = 0, end_ = 0;
};

// A string argument, whose handle the op owns. torch's own conversion to std::string leaks a copy.
std::string take_string(StringHandle handle);

}  // namespace qgemm::ops
