#include "sm90/tensor_map.h"

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "plan/tile.h"
#include "sm90/launch.h"

namespace qgemm {

namespace {

// The first axis is contiguous.
struct Axis {
  int size, box;
  int64_t stride = 1;
};

CUtensorMapDataType type_of(int bytes) {
  return bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
         : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
         : bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                      : CU_TENSOR_MAP_DATA_TYPE_UINT64;
}

CUtensorMapSwizzle swizzle_over(int bytes) {
  return bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
         : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : CU_TENSOR_MAP_SWIZZLE_128B;
}

CUtensorMap describe(const void* data, int element_bytes, std::initializer_list<Axis> axes,
                     bool swizzled = true) {
  static const auto encode = QGEMM_DRIVER_FUNCTION(cuTensorMapEncodeTiled, 12000);

  CUtensorMap map;
  constexpr int kMostAxes = 5;
  cuuint64_t sizes[kMostAxes], strides[kMostAxes];
  cuuint32_t box_sizes[kMostAxes], every[kMostAxes], rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.stride * element_bytes;
    box_sizes[rank] = axis.box, every[rank++] = 1;
  }
  const CUresult status =
      encode(&map, type_of(element_bytes), rank, const_cast<void*>(data), sizes, strides + 1,
             box_sizes, every, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzled ? swizzle_over(box_sizes[0] * element_bytes) : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("qgemm could not describe a matrix for TMA: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap describe_positions(const void* data, int strips, int spans, Box box) {
  return describe(data, 1,
                  {{kStripSpanBytes, kStripSpanBytes},
                   {spans, box.columns, int64_t(strips) * kStripSpanBytes},
                   {strips, box.rows, kStripSpanBytes}},
                  /*swizzled=*/false);
}

CUtensorMap describe_matrix(const void* data, int element_bytes, Box shape, int64_t pitch,
                            Box box) {
  return describe(data, element_bytes,
                  {{shape.columns, box.columns}, {shape.rows, box.rows, pitch}});
}

CUtensorMap describe_floats(const float* data, Box shape, int64_t pitch, Box box) {
  return describe(data, sizeof(float),
                  {{shape.columns, box.columns}, {shape.rows, box.rows, pitch}},
                  /*swizzled=*/false);
}

CUtensorMap describe_records(const void* data, int record_bytes, int count, Box shape, int pitch,
                             Box box) {
  return describe(data, record_bytes,
                  {{shape.columns, box.columns},
                   {shape.rows, box.rows, pitch},
                   {count, 1, int64_t(shape.rows) * pitch}},
                  /*swizzled=*/false);
}

CUtensorMap describe_stack(const void* data, int count, int64_t stride, Box shape, int64_t pitch,
                           Box box) {
  return describe(
      data, 1, {{shape.columns, box.columns}, {shape.rows, box.rows, pitch}, {count, 1, stride}});
}

CUtensorMap describe_zipped_stack(const void* data, int count, int64_t stride, Box shape,
                                  int64_t pitch, Box box, int zipped) {
  const int half = shape.rows / 2;
  return describe(data, 1,
                  {{shape.columns, box.columns},
                   {zipped, zipped, pitch},
                   {2, 2, half * pitch},
                   {half / zipped, box.rows / (2 * zipped), zipped * pitch},
                   {count, 1, stride}});
}

}  // namespace qgemm
