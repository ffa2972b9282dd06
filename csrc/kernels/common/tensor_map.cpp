#include "kernels/common/tensor_map.h"

#include <stdexcept>
#include <string>

#include "kernels/common/launch.h"

namespace qgemm {

namespace {

CUtensorMap describe(const void* data, int element_bytes, int rank, int count, int64_t stride,
                     Box shape, int64_t pitch, Box box) {
  // Found at run time, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                           cudaEnableDefault),
          "find the driver's TMA encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();

  CUtensorMap map;
  const cuuint64_t sizes[] = {cuuint64_t(shape.columns), cuuint64_t(shape.rows), cuuint64_t(count)};
  const cuuint64_t strides[] = {cuuint64_t(pitch * element_bytes),
                                cuuint64_t(stride * element_bytes)};
  const cuuint32_t box_sizes[] = {cuuint32_t(box.columns), cuuint32_t(box.rows), 1};
  const cuuint32_t every[] = {1, 1, 1};
  const CUresult status = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      rank, const_cast<void*>(data), sizes, strides, box_sizes, every,
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.columns * element_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("qgemm could not describe a matrix for TMA: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap describe_matrix(const void* data, int element_bytes, Box shape, int64_t pitch,
                            Box box) {
  return describe(data, element_bytes, 2, 1, 0, shape, pitch, box);
}

CUtensorMap describe_stack(const void* data, int count, int64_t stride, Box shape, int64_t pitch,
                           Box box) {
  return describe(data, 1, 3, count, stride, shape, pitch, box);
}

}  // namespace qgemm
