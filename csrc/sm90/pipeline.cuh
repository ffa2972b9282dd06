// Barriers in shared memory, the ring of stages that they guard, and the copies that fill it.
//
// Each asm statement here clobbers memory, which CUTLASS's own do not: plain loads and stores of
// shared memory are ordered by these barriers too.
#pragma once

#include <cstdint>
#include <type_traits>

namespace qgemm {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Lane `from`'s value. ptxas works a plain expression out again wherever it is used, in the
// mainloop too, but keeps a shuffle's result, and knows that one from lane 0 is uniform.
__device__ __forceinline__ int warp_uniform(int value, int from = 0) {
  return __shfl_sync(~0u, value, from);
}

// The same place in the shared memory of the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t in_cta(int rank, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

struct Barrier {
  uint64_t state;

  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Returns once the phase of this parity is over. A new barrier has just finished parity 1.
  __device__ __forceinline__ void wait(int parity) const {
    asm volatile(
        "{\n .reg .pred over;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra AGAIN;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // As if each lane of the warp arrived, but in one access of shared memory.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 32;" ::"r"(address()) : "memory");
    }
  }

  // Arrives, and holds the phase open until `bytes` more have landed.
  __device__ __forceinline__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The same, without arriving.
  __device__ __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives later, when this thread's `copy_word`s have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
};

template <int kCount>
__device__ __forceinline__ void init_each(Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) barrier.init(arrivals);
}

// Arrives on the barrier at `address`, which `in_cta` gave, if `needed`. A branch for that would
// make ptxas treat the mainloop as divergent, and keep its counters out of the uniform registers.
__device__ __forceinline__ void arrive_at(uint32_t address, bool needed) {
  asm volatile(
      "{\n .reg .pred p;\n setp.ne.b32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(address),
      "r"(int(needed))
      : "memory");
}

// One of the CTA's named barriers, for kThreads threads that each do one of these. Warps
// reach it at different addresses, which PTX allows only of the forms that are not `.aligned`.
template <int kThreads>
__device__ __forceinline__ void named_barrier_sync(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(int barrier) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// A place in a ring of stages. The parity flips each time round.
struct Cursor {
  int stage, parity;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Reads 1, 2 or 4 bytes at a shared address. Narrow ones are widened with zeros.
template <class T>
__device__ __forceinline__ uint32_t load_shared(uint32_t address) {
  uint32_t bits;
  if constexpr (sizeof(T) == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address));
  if constexpr (sizeof(T) == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
  if constexpr (sizeof(T) == 4) asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address));
  return bits;
}

// Starts a copy of four bytes from global to shared memory.
__device__ __forceinline__ void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// The same for four words that start on 16 bytes, past L1, if `needed`. `to` is a shared address.
__device__ __forceinline__ void stream_words(bool needed, uint32_t to, const void* from) {
  asm volatile(
      "{\n .reg .pred p;\n setp.ne.b32 p, %0, 0;\n"
      "@p cp.async.cg.shared.global.L2::256B [%1], [%2], 16;\n}" ::"r"(int(needed)),
      "r"(to), "l"(from)
      : "memory");
}

// Starts TMA's copy of bytes that start and end on 16, and counts them on `barrier`.
__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for bytes that start and end on 16.
__device__ __forceinline__ void prefetch_to_l2(const void* data, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Lets wgmma and TMA see what cp.async or plain stores have put in shared memory.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Writes four words into CTA `rank`, and counts their bytes on its copy of `barrier`.
__device__ __forceinline__ void send(int rank, void* to, uint4 words, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(in_cta(rank, to)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(in_cta(rank, &barrier))
      : "memory");
}

}  // namespace qgemm
