// As gemv.h, for prepacked weights and 16-bit tokens.
#pragma once

#include "moe/layer.h"

namespace qgemm::moe {

bool suits_mixed_gemv(const Layer& layer);

void run_mixed_gemv(const Layer& layer, void* hidden, cudaStream_t stream);

}  // namespace qgemm::moe
