#include "torch/abi/view.h"

#include <dlfcn.h>

namespace qgemm::ops {

bool Matrix::has_distinct_elements() const {
  if (rows == 1 || columns == 1) return rows == columns || row_stride + column_stride > 0;
  return (column_stride > 0 && row_stride >= columns * column_stride) ||
         (row_stride > 0 && column_stride >= rows * row_stride);
}

View::View(const Tensor& tensor) { read(tensor.get()); }

View::View(const MaybeTensor& tensor) {
  if (tensor) read(tensor->get());
}

void View::read(AtenTensorHandle handle) {
  bool defined;
  TORCH_ERROR_CODE_CHECK(aoti_torch_is_defined(handle, &defined));
  if (!defined) {  // None for a required tensor. It is on no device, so Python gets the call.
    rank = 0;
    return;
  }
  handle_ = handle;
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(handle, &rank));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle, &sizes_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &strides_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &dtype_));
  if (device_type != aoti_torch_device_type_cuda()) return;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &device));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &data));

  int64_t last = 0;
  count = 1;
  for (int axis = 0; axis < rank; ++axis) {
    count *= sizes_[axis];
    last += (sizes_[axis] - 1) * strides_[axis];
  }
  begin_ = reinterpret_cast<uintptr_t>(data);
  end_ = count ? begin_ + (last + 1) * aoti_torch_dtype_element_size(dtype_) : begin_;
}

std::optional<Matrix> View::matrix() const {
  if (count == 0) return {};
  Matrix matrix{data, 1, 1, 0, 0};
  int axis = rank - 1;
  if (rank >= 2) {
    matrix.columns = sizes_[axis];
    matrix.column_stride = matrix.columns > 1 ? strides_[axis] : 0;
    --axis;
  }
  for (; axis >= 0; --axis) {
    if (sizes_[axis] == 1) continue;
    if (matrix.rows == 1) matrix.row_stride = strides_[axis];
    if (strides_[axis] != matrix.rows * matrix.row_stride) return {};
    matrix.rows *= sizes_[axis];
  }
  if (matrix.rows > kLargestSize || matrix.columns > kLargestSize) return {};
  return matrix;
}

std::optional<Float> float_type_of(int32_t dtype) {
  if (dtype == aoti_torch_dtype_float32()) return Float::kFP32;
  if (dtype == aoti_torch_dtype_bfloat16()) return Float::kBF16;
  if (dtype == aoti_torch_dtype_float16()) return Float::kFP16;
  return {};
}

std::optional<Float> View::result_type() const {
  if (code() == Code::kE4M3) return Float::kE4M3;
  if (code() == Code::kE5M2) return Float::kE5M2;
  return is_int32() ? Float::kInt32 : float_type();
}

std::optional<Code> View::code() const {
  if (dtype_ == aoti_torch_dtype_float8_e4m3fn()) return Code::kE4M3;
  if (dtype_ == aoti_torch_dtype_int8()) return Code::kInt8;
  if (dtype_ == aoti_torch_dtype_float8_e5m2()) return Code::kE5M2;
  return {};
}

// The stable ABI has no getter for either. A torch without these two leaves it to Python to look.
bool View::is_tracked() const {
  static void* const c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto requires_grad =
      reinterpret_cast<bool (*)(const void*)>(dlsym(c10, "_ZNK3c1010TensorImpl13requires_gradEv"));
  static const auto tangent_of =
      reinterpret_cast<AtenTensorHandle (*)(const void*, uint64_t, AtenTensorHandle)>(
          dlsym(c10, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE"));
  if (!requires_grad || !tangent_of) return true;
  const void* const impl = *reinterpret_cast<const void* const*>(handle_);
  bool has_tangent;
  TORCH_ERROR_CODE_CHECK(aoti_torch_is_defined(tangent_of(impl, 0, handle_), &has_tangent));
  return has_tangent || (requires_grad(impl) && aoti_torch_grad_mode_is_enabled());
}

// A copy onto itself moves no data, and raises the version. It fails only for an inference tensor
// outside inference mode, which has no version and which autograd cannot have saved.
void View::mark_written() const {
  if (handle_) aoti_torch_copy_(handle_, handle_, /*non_blocking=*/0);
}

std::string take_string(StringHandle handle) {
  const char* characters;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  std::string text(characters);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

}  // namespace qgemm::ops
