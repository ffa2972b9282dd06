// Quantizes a matrix of tokens for both of its GEMMs, in one pass.
#pragma once

#include "quantize/quantize.h"
#include "wgrad/token_groups.h"

namespace qgemm {

// From 16-bit values to E4M3, with a scale for each 128 of a row and each 128 of a column. Every
// row of values or codes is whole packets. Tokens in no group are coded as zeros.
struct DualQuantization {
  Quantization rows;
  TokenGroups groups;
  const int64_t* picks;  // if given, token t is row `picks[t]` of x

  Rows<uint8_t> columns;  // [k, length]
  int length;             // of a column, with its groups' padding
  Grid<float> column_scales;
};

void quantize_dual(const DualQuantization& job, cudaStream_t stream);

}  // namespace qgemm
