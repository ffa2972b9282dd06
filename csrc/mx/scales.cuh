// A consumer thread's scale bytes, which it copies for itself, a batch of steps ahead.
//
// A row's scales may start on any byte, which TMA cannot follow. So three threads of the row's quad
// copy the aligned chunks that hold a batch, with zeros for whatever lies past the row's end. A
// chunk at either end of the whole tensor may have to be read a byte at a time.
#pragma once

#include "mx/block.cuh"

namespace qgemm::mx {

template <class C>
class Scales {
 public:
  static constexpr int kOfStep = C::kValues / kBlock, kSteps = kBatchScales / kOfStep;

  __device__ __forceinline__ Scales(const Params& params, const Memory<C>& memory,
                                    const Work<C>& work, int2 rows)
      : tensor_(params.scales) {
    const Product& product = params.product;
    const int first = work.first_step * kOfStep, t = threadIdx.x % 4;
    const int count = min(divide_up(product.k, kBlock) - first, work.steps * kOfStep);
    slot_ = shared_address(memory.scales()) + threadIdx.x / 4 * kWindow;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* const start = work.scales_of(product, i ? rows.y : rows.x) + first;
      const int lead = reinterpret_cast<uintptr_t>(start) % kChunk;
      from_[i] = start - lead + kChunk * t;
      left_[i] = count + lead - kChunk * t;
      own_[i] = slot_ + i * kHalfBytes + lead + t * kOfStep / 8;
    }
    slot_ += kChunk * t;
    if (work.steps) fetch(0);
  }

  // Waits for `batch`, and starts on the next if there is `more`. Returns the bitwise or of some
  // bytes: between them, a warp's threads see all that it will use.
  __device__ __forceinline__ uint32_t open(int batch, bool more) {
    wait_for_copies();
    __syncwarp();
    if (more) fetch(batch + 1);
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (C::kElement != Element::kE2M1 || threadIdx.x % 4 == 3) break;
      uint4 words;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(slot_ + buffer(batch) + i * kHalfBytes));
      seen |= words.x | words.y | words.z | words.w;
    }
    return seen;
  }

  // For the thread's chunk of `row`, in one half of a step of the open batch.
  __device__ __forceinline__ uint32_t at(int step, int half, int row) const {
    const uint32_t offset = buffer(uint32_t(step) / kSteps) + uint32_t(step) % kSteps * kOfStep;
    uint32_t byte;
    asm volatile("ld.shared.u8 %0, [%1];"
                 : "=r"(byte)
                 : "r"(own_[row] + offset + half * kOfStep / 2));
    return byte;
  }

 private:
  // A buffer has the window of every quad's first row, and then of every second.
  static constexpr int kHalfBytes = C::kRows / 2 * kWindow;

  static __device__ __forceinline__ uint32_t buffer(uint32_t batch) {
    return batch % 2 * 2 * kHalfBytes;
  }

  __device__ __forceinline__ void fetch(int batch) {
    if (threadIdx.x % 4 == 3) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* const from = from_[i] + batch * kBatchScales;
      const uint32_t to = slot_ + buffer(batch) + i * kHalfBytes;
      const int bytes = min(max(left_[i] - batch * kBatchScales, 0), kChunk);
      if (tensor_.can_copy(from, bytes)) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
        continue;
      }
      uint32_t words[4];
      tensor_.read(from, bytes, words);
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }

  const ScaleBytes& tensor_;
  const uint8_t* from_[2];  // the thread's chunk of the first batch
  int left_[2];             // bytes from there to the last scale
  uint32_t slot_, own_[2];  // in shared memory: where that chunk goes, and its first scales
};

}  // namespace qgemm::mx
