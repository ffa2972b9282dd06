// A consumer warp's walk along K for one tile.
#pragma once

#include "kernels/dense/block.cuh"

namespace qgemm::dense {

template <class C>
class Mainloop {
  using Sum = typename C::Sum;
  static constexpr int kSlabSums = C::kWidth / 2, kFactors = C::kTile.factors();

 public:
  __device__ explicit Mainloop(const Block<C>& block) : block_(block) {
    // Lanes below cluster.x tell the blocks that share this one's weights, and the next few those
    // that share its tokens.
    const dim3 place = block.place;
    const int other = block.lane - block.cluster.x;
    const int partner = other < 0 ? block.rank(block.lane, place.y, place.z)
                         : block.rank(place.x, other + (other >= place.y), place.z);
    const uint8_t *tokens = block.token_tile(0), *weights = block.weight_tile(0);
    const uint8_t* rows = (C::kSwapped ? weights : tokens) + block.warp / 4 * C::kSlabs * kSlabRows * kStep;

    partner_ = settle(block.lane < block.partners() ? partner : -1, block.lane);
    rows_ = settle(tile_handle(rows));
    columns_ = settle(tile_handle(C::kSwapped ? tokens : weights));
  }

  // `meanwhile(step)` runs while the tensor cores are busy.
  template <class Meanwhile>
  __device__ __forceinline__ void run(Sum (&sums)[C::kSums], Meanwhile meanwhile) {
    if constexpr (C::kPromoted) {
      run_promoted(sums, meanwhile);
    } else {
      run_fast(sums, meanwhile);
    }
  }

 private:
  // The sums stay in the tensor cores' accumulators, and a step starts before the last has ended.
  template <class Meanwhile>
  __device__ __forceinline__ void run_fast(Sum (&sums)[C::kSums], Meanwhile meanwhile) {
    const auto start_step = [&](bool add) {
      const int stage = acquire();
      cute::warpgroup_arrive();
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) start(sums + slab * kSlabSums, stage, slab, add);
      cute::warpgroup_commit_batch();
      return stage;
    };

    int running = start_step(false);
#pragma unroll 1
    for (int step = 0;; ++step) {
      meanwhile(step);
      if (step + 1 == block_.steps) break;
      const int next = start_step(true);
      cute::warpgroup_wait<1>();
      release(running);
      running = next;
    }
    cute::warpgroup_wait<0>();
    release(running);
    pin_registers(sums);
  }

  // Each step's product is scaled into float32 sums. Warpgroups fall out of phase by themselves, so
  // that one multiplies while another adds.
  template <class Meanwhile>
  __device__ __forceinline__ void run_promoted(float (&sums)[C::kSums], Meanwhile meanwhile) {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int step = 0; step < block_.steps; ++step) {
      const int stage = acquire();
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        float product[kSlabSums], factors[kFactors];
        cute::warpgroup_arrive();
        start(product, stage, slab, false);
        cute::warpgroup_commit_batch();
        if (slab == 0) meanwhile(step);
        load_factors(factors, stage, slab);
        cute::warpgroup_wait<0>();
        pin_registers(product);
        if (slab == C::kSlabs - 1) __syncwarp(), release(stage);
#pragma unroll
        for (int i = 0; i < kSlabSums; ++i) {
          const int factor = C::kSwapped ? i / 4 * 2 + i % 2 : i / (C::kRunLength / 2) * 2 + i / 2 % 2;
          sums[slab * kSlabSums + i] = fmaf(product[i], factors[factor], sums[slab * kSlabSums + i]);
        }
      }
    }
  }

  // Token scale times weight scale: for each of the thread's columns if swapped, and else for each
  // run of channels and each of its two rows.
  __device__ __forceinline__ void load_factors(float (&factors)[kFactors], int stage, int slab) {
    const float *tokens = block_.step_scales(stage), *runs = tokens + C::kTokens;
    const int row = block_.strip_row(slab), lane = block_.lane;
#pragma unroll
    for (int i = 0; i < kFactors; i += 2) {
      const float2 pair =
          C::kSwapped ? reinterpret_cast<const float2*>(tokens)[2 * i + lane % 4]
                      : float2{tokens[row + lane / 4], tokens[row + lane / 4 + 8]};
      const float run = runs[C::kSwapped ? row / C::kRunLength : i / 2];
      factors[i] = pair.x * run, factors[i + 1] = pair.y * run;
    }
    pin_registers(factors);
  }

  __device__ __forceinline__ void start(Sum* sums, int stage, int slab, bool add) const {
    const uint32_t offset = stage * (C::kStageBytes / 16);
    C::Mma::start(sums, rows_ + (offset + slab * kSlabRows * kStep / 16), columns_ + offset, add);
  }

  __device__ __forceinline__ int acquire() {
    const int stage = cursor_.stage;
    block_.header().full[stage].wait(cursor_.parity);
    cursor_.advance(block_.params.stages);
    return stage;
  }

  __device__ __forceinline__ void release(int stage) const {
    block_.header().empty[stage].arrive_in_block(partner_);
  }

  const Block<C>& block_;
  Cursor cursor_{0, 0};
  int partner_;
  uint32_t rows_, columns_;
};

}  // namespace qgemm::dense
