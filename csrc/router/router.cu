// A cluster of eight CTAs routes eight tokens. CTA c multiplies an eighth of H for them all, and
// chooses for token c. Sums have one order, so a token's bits are the same in any batch.
//
//   role         warps            waits for  signals  does
//   multipliers  up to 8                     full     mma, and sends each token its sums
//   chooser      the last         full                adds the eight sums, and chooses
#include <cuda_bf16.h>

#include "router/choose.cuh"
#include "sm90/cluster.cuh"
#include "sm90/dependent.cuh"
#include "sm90/launch.h"

namespace qgemm {
namespace {

using router::Chooser;

constexpr int kCluster = 8, kTileExperts = 16, kMostMultipliers = 8;
constexpr int kBatch = 8;     // steps whose loads are in flight together
constexpr int kStepK = 32;    // four lanes each load eight values
constexpr int kChoosers = 4;  // in a CTA that is given the logits

// A lane's eight neighbouring values stand for whichever places of K the instruction gives it,
// since it gives the same ones in both operands.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], uint2 upper, uint2 lower, uint2 token) {
#define QGEMM_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(token.x), "r"(token.y))
  if constexpr (std::is_same_v<T, __half>) {
    QGEMM_MMA("f16");
  } else {
    QGEMM_MMA("bf16");
  }
#undef QGEMM_MMA
}

// Past the last row, that one repeats.
__device__ __forceinline__ const uint16_t* row_of(Rows<const void> rows, int row, int count) {
  return static_cast<const uint16_t*>(rows.data) + min(row, count - 1) * rows.pitch;
}

// Lane l gets experts l / 4 and l / 4 + 8 of the tile, for tokens 2 (l % 4) and the next.
template <class T>
__device__ __forceinline__ void multiply(const Router& router, int first_token, int first_expert,
                                         int begin, int end, float (&sums)[4]) {
  const int lane = threadIdx.x % 32;
  const uint16_t* upper = row_of(router.weight, first_expert + lane / 4, router.experts);
  const uint16_t* lower = row_of(router.weight, first_expert + lane / 4 + 8, router.experts);
  const uint16_t* token = row_of(router.x, first_token + lane / 4, router.tokens);
  float odd[4] = {};
#pragma unroll 1
  for (int k = begin; k < end; k += kBatch * kStepK) {
    uint4 uppers[kBatch] = {}, lowers[kBatch] = {}, tokens[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = k + i * kStepK + lane % 4 * 8;
      if (column >= end) continue;
      uppers[i] = __ldcg(reinterpret_cast<const uint4*>(upper + column));
      lowers[i] = __ldcg(reinterpret_cast<const uint4*>(lower + column));
      tokens[i] = __ldca(reinterpret_cast<const uint4*>(token + column));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint4 a = uppers[i], b = lowers[i], c = tokens[i];
      mma<T>(sums, {a.x, a.y}, {b.x, b.y}, {c.x, c.y});
      mma<T>(odd, {a.z, a.w}, {b.z, b.w}, {c.z, c.w});
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += odd[i];
}

template <class T, int kEach>
__global__ void __launch_bounds__(32 * (kMostMultipliers + 1), 1)
    route_tokens(const __grid_constant__ Router router) {
  __shared__ Barrier full;
  __shared__ float inbox[kCluster][32 * kEach];
  __shared__ typename Chooser<kEach>::Scratch scratch;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, multipliers = blockDim.x / 32 - 1;
  const int rank = blockIdx.x % kCluster, first_token = blockIdx.x - rank;
  const int span = round_up(divide_up(router.hidden, kCluster), kStepK);
  const int begin = min(rank * span, router.hidden), end = min(begin + span, router.hidden);
  if (threadIdx.x == 0) {
    full.init(1);
    full.arrive_and_expect(sizeof(float) * kCluster * router.experts);
  }
  arrive_in_cluster();
  // A layer's weights have left L2 since its last token. Fetching them reads no value.
  if (first_token == 0 && begin < end) {
    for (int expert = threadIdx.x; expert < router.experts; expert += blockDim.x) {
      prefetch_to_l2(row_of(router.weight, expert, router.experts) + begin, 2 * (end - begin));
    }
  }
  __syncwarp();
  wait_in_cluster();

  wait_for_predecessor();
  if (warp == multipliers) {
    if (blockIdx.x >= router.tokens) return;
    const Chooser<kEach> chooser(router);
    full.wait(0);
    return chooser.run(blockIdx.x, scratch, [&](int expert) {
      float sum = inbox[0][expert];
#pragma unroll
      for (int from = 1; from < kCluster; ++from) sum += inbox[from][expert];
      return sum;
    });
  }
#pragma unroll 1
  for (int first = warp * kTileExperts; first < router.experts;
       first += multipliers * kTileExperts) {
    float sums[4] = {};
    multiply<T>(router, first_token, first, begin, end, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int expert = first + lane / 4 + i / 2 * 8, to = lane % 4 * 2 + i % 2;
      if (expert < router.experts && first_token + to < router.tokens) {
        send(to, &inbox[rank][expert], sums[i], full);
      }
    }
  }
}

template <int kEach>
__global__ void __launch_bounds__(32 * kChoosers)
    choose_experts(const __grid_constant__ Router router) {
  __shared__ typename Chooser<kEach>::Scratch scratch[kChoosers];
  const int warp = threadIdx.x / 32, token = blockIdx.x * kChoosers + warp;
  wait_for_predecessor();
  if (token >= router.tokens) return;
  Chooser<kEach>(router).run(token, scratch[warp], [&](int expert) {
    return read_float(router.x.data, token * router.x.pitch + expert, router.x_type);
  });
}

template <int kEach>
auto kernel_of(const Router& router) {
  return !router.weight.data             ? choose_experts<kEach>
         : router.x_type == Float::kBF16 ? route_tokens<__nv_bfloat16, kEach>
                                         : route_tokens<__half, kEach>;
}

}  // namespace

void launch_router(const Router& router, cudaStream_t stream) {
  trace([&] { return router.weight.data ? "router: logits and choices" : "router: choices"; });
  const auto kernel = router.experts <= 128   ? kernel_of<4>(router)
                      : router.experts <= 256 ? kernel_of<8>(router)
                                              : kernel_of<kMostRouterExperts / 32>(router);
  const int tiles = divide_up(router.experts, kTileExperts);
  const int multipliers = divide_up(tiles, divide_up(tiles, kMostMultipliers));
  launch_dependent(reinterpret_cast<const void*>(kernel),
                   router.weight.data ? Launch{dim3(round_up(router.tokens, kCluster)),
                                               dim3(32 * (multipliers + 1)), stream, dim3(kCluster)}
                                      : Launch{dim3(divide_up(router.tokens, kChoosers)),
                                               dim3(32 * kChoosers), stream},
                   &router);
}

}  // namespace qgemm
