// What the passes around a layer's GEMMs keep in L2, and keep out of it.
#pragma once

#include "moe/choices.cuh"
#include "sm90/pipeline.cuh"

namespace qgemm::moe {

// A short pass, and the start of the GEMM after it, would leave DRAM idle. So each of the pass's
// first CTAs fetches a piece of that GEMM's weights.
class Lookahead {
 public:
  static constexpr int kCtas = 128;

  Lookahead() = default;
  Lookahead(const GroupedGemm& next, int megabytes, int mode)
      : weights_(static_cast<const char*>(next.gemm.b.data)),
        stride_(next.weights_stride),
        mode_(mode) {
    // A last row may be shorter than the pitch.
    const int64_t each = std::min<int64_t>((next.gemm.n - 1) * next.gemm.b.pitch, INT32_MAX);
    bytes_ = std::min<int64_t>((megabytes << 20) / kCtas, each) / 128 * 128;
    pieces_ = bytes_ ? each / bytes_ : 0;
  }

  int least_ctas() const { return bytes_ ? kCtas : 0; }
  __device__ bool is_blind() const { return mode_; }  // TRIAL

  // Of an expert that some token has chosen. It is null in all threads but one.
  __device__ __forceinline__ const char* find_piece(const Routing& routing) const {
    if (!bytes_ || blockIdx.x >= kCtas || threadIdx.x || threadIdx.y) return nullptr;
    int expert[1], piece = blockIdx.x % pieces_;
    if (mode_ == 0) find_experts(routing, blockIdx.x % (routing.tokens * routing.topk), 0, expert);
    if (mode_ == 1) {  // TRIAL
      expert[0] = blockIdx.x % routing.experts,
      piece = blockIdx.x / routing.experts % pieces_;  // TRIAL
    }  // TRIAL
    if (mode_ == 2) expert[0] = blockIdx.x / pieces_;  // TRIAL
    return expert[0] < routing.experts ? weights_ + expert[0] * stride_ + piece * bytes_ : nullptr;
  }

  __device__ __forceinline__ void fetch(const char* piece) const {
    if (piece) prefetch_to_l2(piece, bytes_);
  }

 private:
  const char* weights_ = nullptr;
  int64_t stride_ = 0;
  int bytes_ = 0, pieces_ = 0;  // of a piece, and of an expert
  int mode_ = 0;                // TRIAL
};

// Whether each `columns` of these rows are whole lines.
inline bool has_lines(Rows<const void> rows, int columns, Float type) {
  const int64_t lengths = (rows.pitch | columns) * bytes_of(type);
  return (reinterpret_cast<uintptr_t>(rows.data) | lengths) % kCacheLine == 0;
}

// What L2 holds of an intermediate is dirty, and once it is read need never reach DRAM. So when a
// warp has used its packets, the lane whose packet starts a line discards that.
template <class T>
__device__ __forceinline__ void discard(bool needed, const T* row, unsigned column) {
  discard_line(needed && column * sizeof(T) % kCacheLine == 0, row + column);
}

inline uint64_t read_policy(bool first) {  // TRIAL
  return first ? 0x12F0000000000000 : 0x1000000000000000;
}

}  // namespace qgemm::moe
