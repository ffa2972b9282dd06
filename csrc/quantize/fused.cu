#include "quantize/fused.h"
#include "quantize/fused_kernel.cuh"
#include "sm90/launch.h"

namespace qgemm {
namespace {

using namespace quantize;

constexpr int kUnaskedSmem = 44 * 1024;  // of the 48 KiB that a kernel has without asking

// How a row is divided.
struct Split {
  int packets;  // a thread
  int parts;    // CTAs
};

// Few tokens are spread over many threads and SMs, for latency. Many keep more loads in flight.
// The thresholds are from a sweep of whole MLPs, of 1 to 8192 tokens, on an H200.
Split split_of(const FusedQuantization& fused) {
  constexpr int kResidentThreads = 128 * 1024, kLeastPart = 128, kUsualThreads = 512;
  static_assert(kLongestNorm == 2 * kPacket * kMostThreads);
  static_assert(kLongestGate == 4 * kPacket * kMostThreads * kMostParts);
  const int64_t m = fused.job.m;
  const int row_packets = fused.job.k / kPacket;
  const int64_t load = m * row_packets / kResidentThreads;
  if (fused.norm.weight) return {load < 1 && row_packets <= kMostThreads ? 1 : 2, 1};
  const bool clustered = fused.scaling == Scaling::kRow;
  Split split{load < 1 ? 1 : load < 4 || !clustered ? 2 : 4, 1};
  if (!clustered) return {split.packets, divide_up(row_packets, split.packets * kStreamThreads)};
  while (row_packets > split.packets * kMostParts * kMostThreads) split.packets *= 2;
  while (split.parts < kMostParts &&
         (row_packets > split.parts * split.packets * kUsualThreads ||
          (m * split.parts < 128 && row_packets >= 2 * split.parts * kLeastPart))) {
    split.parts *= 2;
  }
  return split;
}

template <class Prologue, int kPackets>
auto kernel_of(Scaling scaling) {
  return scaling == Scaling::kRow     ? quantize_fused<Prologue, Scaling::kRow, kPackets>
         : scaling == Scaling::kBlock ? quantize_fused<Prologue, Scaling::kBlock, kPackets>
                                      : quantize_fused<Prologue, Scaling::kNone, kPackets>;
}

template <class T, bool kUsual>
auto kernel_of(const FusedQuantization& fused, int packets) {
  using Norm = NormPrologue<T, kUsual>;
  using Gate = GatePrologue<T, kUsual>;
  if (fused.norm.addend) {
    using Sum = NormPrologue<T, true, true>;
    return packets == 1 ? kernel_of<Sum, 1>(fused.scaling) : kernel_of<Sum, 2>(fused.scaling);
  }
  if (fused.norm.weight) {
    return packets == 1 ? kernel_of<Norm, 1>(fused.scaling) : kernel_of<Norm, 2>(fused.scaling);
  }
  return packets == 1   ? kernel_of<Gate, 1>(fused.scaling)
         : packets == 2 ? kernel_of<Gate, 2>(fused.scaling)
                        : quantize_fused<Gate, Scaling::kRow, 4>;
}

template <class T>
auto kernel_of(const FusedQuantization& fused, int packets) {
  static const Activation silu = *activation_named(Silu::kName, /*gated=*/true);
  const bool usual = fused.norm.weight ? !fused.norm.order.threads
                                       : fused.gate.activation == silu && !fused.gate.rounds;
  return usual ? kernel_of<T, true>(fused, packets) : kernel_of<T, false>(fused, packets);
}

}  // namespace

bool can_launch(const FusedQuantization& fused) {
  const auto& [job, scaling, norm, gate] = fused;
  return job.x_type != Float::kFP32 && job.code != Code::kE5M2 && job.k % kPacket == 0 &&
         job.k <= (norm.weight ? kLongestNorm : kLongestGate) &&
         (scaling != Scaling::kBlock || job.tile_columns == 64 || job.tile_columns == 128) &&
         has_packets(job.x, job.x_pitch, 2) && has_packets(norm.weight, 0, 2) &&
         has_packets(norm.residual, norm.residual_pitch, 2) && has_packets(norm.addend, 0, 2) &&
         has_packets(job.codes, job.codes_pitch, scaling == Scaling::kNone ? 2 : 1);
}

void launch_fused(const FusedQuantization& fused, cudaStream_t stream) {
  const Quantization& job = fused.job;
  const Split split = split_of(fused);
  const int threads = round_up(divide_up(job.k / kPacket, split.packets * split.parts), 32);
  trace([&] {
    return "quantize after " + (fused.norm.weight ? "a norm" : name_of(fused.gate.activation)) +
           ": " + std::to_string(split.parts) + " x " + std::to_string(threads) + " threads a row";
  });
  const auto kernel = job.x_type == Float::kBF16 ? kernel_of<__nv_bfloat16>(fused, split.packets)
                                                 : kernel_of<__half>(fused, split.packets);
  const FusedParams params{fused, split.parts};
  const int row_bytes = fused.norm.order.threads ? job.k * sizeof(float) : 0;
  if (row_bytes > kUnaskedSmem) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kLongestNorm * sizeof(float)),
          "reserve shared memory");
  }
  launch_dependent(reinterpret_cast<const void*>(kernel),
                   {dim3(unsigned(job.m) * split.parts), dim3(threads), stream,
                    dim3(fused.scaling == Scaling::kRow ? split.parts : 1), row_bytes},
                   &params);
}

}  // namespace qgemm
