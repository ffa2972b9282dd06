// The mainloop for a scale on each row of both operands, at each step.
//
// An accumulator takes two instructions a step, where weights in square blocks take one. A
// warpgroup starts its next wgmma as soon as it has added the last, even across tiles, so that it
// fetches scales and writes results while the tensor cores work for it. A group of a few hundred
// tokens is only a few steps long.
#pragma once

#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"

namespace qgemm {

struct WgradLoads {
  struct Maps {
    CUtensorMap a, b, a_scales, b_scales;
  };
};

template <class C>
class WgradConsumer {
  static_assert(C::kMmaTiles == 1);
  // A thread's columns come in pairs. Registers hold the scales of only a few beside its sums.
  static constexpr int kPairs = C::kWidth / 8, kEarlyPairs = 2;

 public:
  __device__ explicit WgradConsumer(const Cta<C>& cta) : cta_(cta), stages_(cta), tiles_(cta) {
    const Position first = cta.first_accumulator();
    const auto& scales = cta.header().mainloop.scales[0];
    first_row_ = warp_uniform(shared_address(scales.a + first.token), cta.lane);
    first_column_ = warp_uniform(shared_address(scales.b + first.channel), cta.lane);
    stages_.wait_for_next();
    start_next();
  }

  // The last wgmma is of a stage that the producer signals but does not fill.
  __device__ ~WgradConsumer() {
    cute::warpgroup_wait<0>();
    pin_registers(partial_);
  }

  template <class Unused>
  __device__ __forceinline__ void run(float (&acc)[C::kAccumulators], int cluster_tile, Unused) {
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
#pragma unroll 1
    for (int left = cta_.scheduler.origin_of(cta_, cluster_tile).steps; left > 0; --left) step(acc);
  }

 private:
  __device__ __forceinline__ void start_next() {
    pin_registers(partial_);
    cute::warpgroup_arrive();
    tiles_.multiply(partial_, stages_.next(), 0, false);
    cute::warpgroup_commit_batch();
  }

  static __device__ __forceinline__ float2 load_pair(uint32_t address) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
    return pair;
  }

  // Its wgmma is running on entry, and the next step's on return.
  __device__ __forceinline__ void step(float (&acc)[C::kAccumulators]) {
    const int stage = stages_.take_next();
    const uint32_t offset = stage * sizeof(typename C::Mainloop::Scales);
    float rows[2];
    float2 columns[kPairs];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = __uint_as_float(load_shared<float>(first_row_ + offset + 32 * half));
    }
    const auto fetch = [&](int pair) {
      if (pair < kPairs) columns[pair] = load_pair(first_column_ + offset + 32 * pair);
    };
#pragma unroll
    for (int pair = 0; pair < kEarlyPairs; ++pair) fetch(pair);
    stages_.wait_for_next();

    cute::warpgroup_wait<0>();
    pin_registers(partial_);
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) {
      if (i % 4 == 0) fetch(i / 4 + kEarlyPairs);
      const float column = i % 2 ? columns[i / 4].y : columns[i / 4].x;
      acc[i] = fmaf(partial_[i] * column, rows[i / 2 % 2], acc[i]);
    }
    pin_registers(acc);
    start_next();
    stages_.release(stage);
  }

  const Cta<C>& cta_;
  StageConsumer<C> stages_;
  TileHandles<C> tiles_;
  uint32_t first_row_, first_column_;  // the addresses of the thread's first scales, in stage 0
  float partial_[C::kAccumulators];
};

template <class TileShape>
struct WgradMainloop {
  using Shape = TileShape;
  using Loads = WgradLoads;
  template <class C>
  using Consumer = WgradConsumer<C>;

  // A stage's barriers guard its scales too.
  struct Scales {
    alignas(128) float a[Shape::kTokens];
    alignas(128) float b[Shape::kChannels];
  };
  struct Storage {
    Scales scales[Shape::kTile.most_stages()];

    __device__ void init() {}
  };

  template <class C>
  static __device__ __forceinline__ void prefetch(const typename C::Params& params) {
    const Loads::Maps& maps = params.maps;
    cute::prefetch_tma_descriptor(&maps.a);
    cute::prefetch_tma_descriptor(&maps.b);
    cute::prefetch_tma_descriptor(&maps.a_scales);
    cute::prefetch_tma_descriptor(&maps.b_scales);
  }

  template <class C>
  static __device__ int stage_arrivals(const Cta<C>&) {
    return 1;
  }

  template <class C>
  static __device__ void assist(const Cta<C>&) {}

  template <class C>
  static __device__ __forceinline__ void load(const Cta<C>& cta) {
    const Loads::Maps& maps = cta.params.maps;
    StageProducer<C> stages(cta);
    cta.for_each_tile([&](typename C::Origin origin) {
#pragma unroll 1
      for (int done = 0; done < origin.steps; ++done, stages.advance()) {
        const int stage = stages.acquire(), step = origin.first_step + done;
        if (!cute::elect_one_sync()) continue;
        Barrier& full = cta.header().full[stage];
        const auto copy = [&](const CUtensorMap& map, void* to, int column, int row) {
          constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
          cute::SM90_TMA_LOAD_2D::copy(&map, &full.state, kHint, to, column, row);
        };
        Scales& scales = cta.header().mainloop.scales[stage];
        full.arrive_and_expect((C::kTokens + C::kChannels) * (kStep + sizeof(float)));
        copy(maps.a, token_tile(cta, stage), step * kStep, origin.token);
        copy(maps.b, weight_tile(cta, stage), step * kStep, origin.channel);
        copy(maps.a_scales, scales.a, origin.token, step);
        copy(maps.b_scales, scales.b, origin.channel, step);
      }
    });
    stages.close();
  }
};

}  // namespace qgemm
