// New tensors, for the ops that start in C++. Each gives nothing if memory has run out or a tensor
// is past the limit, so that Python meets that itself and has the message.
#pragma once

#include <functional>
#include <numeric>

#include "torch/abi/view.h"

namespace qgemm::ops {

inline MaybeTensor allocate(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides,
                            int32_t dtype, int device) {
  const double count = std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<>());
  if (count > kMostElements) return {};
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                               aoti_torch_device_type_cuda(), device, &handle))
    return {};
  return Tensor(handle);
}

inline MaybeTensor allocate_bytes(int64_t count, int device) {
  return allocate({count}, {1}, aoti_torch_dtype_uint8(), device);
}

// A row of `columns` for each of those of `x`, with the same leading axes.
inline MaybeTensor allocate_rows(const View& x, int64_t columns, int32_t dtype,
                                 bool column_major = false) {
  if (x.count > kMostElements) return {};
  std::vector<int64_t> sizes = x.sizes(), strides(sizes.size(), 1);
  sizes.back() = columns;
  int64_t stride = column_major ? 1 : columns;
  for (int axis = x.rank - 2; axis >= 0; stride *= sizes[axis--]) strides[axis] = stride;
  if (column_major) strides.back() = stride;
  return allocate(sizes, strides, dtype, x.device);
}

}  // namespace qgemm::ops
