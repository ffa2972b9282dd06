// The two ends of the ring of stages, whatever those hold.
#pragma once

#include "gemm/cta.cuh"

namespace qgemm {

// The operands' warp acquires a stage, starts its loads, and advances.
template <class C>
class StageProducer {
 public:
  __device__ explicit StageProducer(const Cta<C>& cta) : cta_(cta) {}

  // Returns the next stage once it is free, and global memory may be read.
  __device__ __forceinline__ int acquire() {
    // Anywhere before the loop, ptxas would put these waits ahead of the first tile's arithmetic.
    if (started_) {
      wait_until_empty();
    } else {
      cta_.wait_for_barriers();
      wait_for_predecessor();
      started_ = true;
    }
    return next_.stage;
  }

  __device__ __forceinline__ void advance() { next_.advance(cta_.params.stages); }

  // After the last load.
  __device__ __forceinline__ void close() {
    if constexpr (C::kPromoted) {  // its consumers wait for each stage a step early
      wait_until_empty();
      if (cute::elect_one_sync()) cta_.header().full[next_.stage].arrive();
    }
    // The CTA must outlive its partners' last arrivals on its barriers.
    if (cta_.partners() == 1) return;
#pragma unroll 1
    for (int i = 0; i < cta_.params.stages; ++i, advance()) wait_until_empty();
  }

 private:
  __device__ __forceinline__ void wait_until_empty() const {
    cta_.header().empty[next_.stage].wait(next_.parity);
  }

  const Cta<C>& cta_;
  Cursor next_{0, 1};
  bool started_ = !C::Scheduler::kStatic;
};

// A consumer warp waits for a stage, takes it, and releases it to every CTA that fills it.
template <class C>
class StageConsumer {
 public:
  __device__ explicit StageConsumer(const Cta<C>& cta) : cta_(cta) {
    // Lanes below cluster.x tell the CTAs that share this one's weights, and the next few those
    // that share its tokens.
    const dim3 place = cta.place;
    const int other = cta.lane - cta.cluster.x;
    const int partner = other < 0 ? cta.rank(cta.lane, place.y, place.z)
                                  : cta.rank(place.x, other + (other >= place.y), place.z);
    const bool signals = cta.lane < cta.partners();
    partner_empty_ = warp_uniform(signals ? in_cta(partner, cta.header().empty) : 0, cta.lane);
  }

  __device__ __forceinline__ void wait_for_next() const {
    cta_.header().full[next_.stage].wait(next_.parity);
  }

  __device__ __forceinline__ int next() const { return next_.stage; }

  __device__ __forceinline__ int take_next() {
    const int stage = next_.stage;
    next_.advance(cta_.params.stages);
    return stage;
  }

  __device__ __forceinline__ void skip(int steps) {
    const int turns = (next_.stage + steps) / cta_.params.stages;
    next_ = {next_.stage + steps - turns * cta_.params.stages, next_.parity ^ turns & 1};
  }

  __device__ __forceinline__ void release(int stage, bool taken = true) const {
    arrive_at(partner_empty_ + stage * sizeof(Barrier), taken && partner_empty_ != 0);
  }

 private:
  const Cta<C>& cta_;
  Cursor next_{0, 0};
  uint32_t partner_empty_;
};

}  // namespace qgemm
