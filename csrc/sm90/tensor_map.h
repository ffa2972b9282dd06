#pragma once

#include <cuda.h>

#include <cstdint>

namespace qgemm {

struct Box {
  int rows, columns;
};

// The positions of 2:4 weights, with an axis for a strip's bytes of one span, one for the spans and
// one for the strips. A box holds `box.columns` spans of each of `box.rows` strips, unswizzled.
CUtensorMap describe_positions(const void* data, int strips, int spans, Box box);

// Describes a row-major matrix of 1- or 2-byte elements for TMA, which moves a `box` at a time. A
// box's rows are 32, 64 or 128 bytes, and are swizzled over that width in shared memory. What lies
// outside the matrix loads as zero, and is not stored.
CUtensorMap describe_matrix(const void* data, int element_bytes, Box shape, int64_t pitch, Box box);

// The same for floats, unswizzled.
CUtensorMap describe_floats(const float* data, Box shape, int64_t pitch, Box box);

// The same for `count` matrices in a row, whose elements are records of 1 to 8 bytes.
CUtensorMap describe_records(const void* data, int record_bytes, int count, Box shape, int pitch,
                             Box box);

// The same for a stack of `count` matrices of bytes, `stride` apart. A box lies in one of them.
CUtensorMap describe_stack(const void* data, int count, int64_t stride, Box shape, int64_t pitch,
                           Box box);

// The same, but a box takes `zipped` rows from each half of a matrix in turn. Its coordinates are
// (column, 0, 0, turn, matrix).
CUtensorMap describe_zipped_stack(const void* data, int count, int64_t stride, Box shape,
                                  int64_t pitch, Box box, int zipped);

}  // namespace qgemm
