#include "quantize/fused.h"
#include "quantize/fused_kernel.cuh"
#include "sm90/launch.h"

namespace qgemm {
namespace {

using namespace quantize;

constexpr int kPrefetchingCtas = 64;

// How a row is divided.
struct Split {
  int packets;  // a thread
  int parts;    // CTAs
};

// K alone decides, so that a token's sum has the same order in any batch.
constexpr Split kNormSplit{2, 1};
static_assert(kLongestNorm == kNormSplit.packets * kPacket * kMostThreads);

// Few tokens are spread over many threads and SMs, for latency. Many keep more loads in flight.
Split gate_split(int64_t m, int row_packets, bool clustered) {
  constexpr int kResidentThreads = 128 * 1024, kLeastPart = 128, kUsualThreads = 512;
  const int64_t load = m * row_packets / kResidentThreads;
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
  if (fused.norm.weight) return kernel_of<Norm, kNormSplit.packets>(fused.scaling);
  return packets == 1   ? kernel_of<Gate, 1>(fused.scaling)
         : packets == 2 ? kernel_of<Gate, 2>(fused.scaling)
                        : quantize_fused<Gate, Scaling::kRow, 4>;
}

template <class T>
auto kernel_of(const FusedQuantization& fused, int packets) {
  static const Activation silu = *activation_named(Silu::kName, /*gated=*/true);
  const Norm& norm = fused.norm;
  const bool usual = norm.weight ? norm.rounds_sum && !norm.rounds_normal && !norm.rounds_result
                                 : fused.gate.activation == silu && !fused.gate.rounds;
  return usual ? kernel_of<T, true>(fused, packets) : kernel_of<T, false>(fused, packets);
}

bool has_packets(const void* data, int64_t pitch, int value_bytes) {
  return reinterpret_cast<uintptr_t>(data) % (kPacket * value_bytes) == 0 && pitch % kPacket == 0;
}

}  // namespace

bool can_launch(const FusedQuantization& fused) {
  const auto& [job, scaling, norm, gate, next] = fused;
  return job.x_type != Float::kFP32 && job.code != Code::kE5M2 && job.k % kPacket == 0 &&
         job.k <= (norm.weight ? kLongestNorm : kLongestGate) &&
         (scaling != Scaling::kBlock || job.tile_columns == 64 || job.tile_columns == 128) &&
         has_packets(job.x, job.x_pitch, 2) && has_packets(norm.weight, 0, 2) &&
         has_packets(norm.residual, norm.residual_pitch, 2) &&
         has_packets(job.codes, job.codes_pitch, scaling == Scaling::kNone ? 2 : 1);
}

void launch_fused(const FusedQuantization& fused, cudaStream_t stream) {
  const Quantization& job = fused.job;
  const int row_packets = job.k / kPacket;
  const bool by_row = fused.scaling == Scaling::kRow;
  const Split split = fused.norm.weight ? kNormSplit : gate_split(job.m, row_packets, by_row);
  const int threads = round_up(divide_up(row_packets, split.packets * split.parts), 32);
  trace([&] {
    return "quantize after " + (fused.norm.weight ? "a norm" : name_of(fused.gate.activation)) +
           ": " + std::to_string(split.parts) + " x " + std::to_string(threads) + " threads a row";
  });
  const int spare_rows = fused.next.bytes ? divide_up(kPrefetchingCtas, split.parts) : 0;
  const auto kernel = job.x_type == Float::kBF16 ? kernel_of<__nv_bfloat16>(fused, split.packets)
                                                 : kernel_of<__half>(fused, split.packets);
  const FusedParams params{fused, split.parts};
  launch_dependent(reinterpret_cast<const void*>(kernel),
                   {dim3(unsigned(job.m + spare_rows) * split.parts), dim3(threads), stream,
                    dim3(by_row ? split.parts : 1)},
                   &params);
}

}  // namespace qgemm
