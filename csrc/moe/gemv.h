// The MoE layer for one token, or a few: two kernels, with no sorting and no tiles.
#pragma once

#include "moe/layer.h"

namespace qgemm::moe {

// How many choices, on average, name an expert that another has named. A GEMV reads it again.
double repeated_choices(const Routing& routing);

// Whether `run_gemv` can compute `layer`, and is the faster way.
bool suits_gemv(const Layer& layer);

// `hidden` has room for every choice's hidden units, as intermediates, and starts on 16 bytes.
void run_gemv(const Layer& layer, void* hidden, cudaStream_t stream);

}  // namespace qgemm::moe
