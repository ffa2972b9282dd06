#include <algorithm>

#include "quantize/kernels.cuh"
#include "quantize/quantize.h"
#include "quantize/threads.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

using namespace quantize;

template <class T, bool kAligned>
struct Variant {
  using Value = T;
  static constexpr bool aligned = kAligned;
};

bool is_aligned(const Quantization& job) {
  return (reinterpret_cast<uintptr_t>(job.x) | job.x_pitch * bytes_of(job.x_type)) % 16 == 0 &&
         (reinterpret_cast<uintptr_t>(job.codes) | job.codes_pitch | job.k | job.tile_columns) %
                 kPacket ==
             0;
}

// `pick(variant)` gives the kernel for the job's input type and alignment.
template <class Pick>
void run(const Quantization& job, int64_t ctas, int threads, cudaStream_t stream, Pick pick) {
  const auto of_type = [&](auto value) {
    return is_aligned(job) ? pick(Variant<decltype(value), true>{})
                           : pick(Variant<decltype(value), false>{});
  };
  const auto kernel = job.x_type == Float::kBF16   ? of_type(__nv_bfloat16{})
                      : job.x_type == Float::kFP16 ? of_type(__half{})
                                                   : of_type(float{});
  launch_dependent(reinterpret_cast<const void*>(kernel), {dim3(ctas), dim3(threads), stream},
                   &job);
}

#define QGEMM_VARIANTS_OF(kernel)                                                  \
  [](auto variant) {                                                               \
    return &kernel<typename decltype(variant)::Value, decltype(variant)::aligned>; \
  }

int64_t stream_ctas(int64_t packets) {
  const int64_t ctas = divide_up<int64_t>(packets, kStreamThreads);
  return std::max(std::min(ctas, kFillingCtas), divide_up<int64_t>(ctas, kHeld));
}

int64_t packets_of(const Quantization& job) { return int64_t(job.m) * divide_up(job.k, kPacket); }

template <class T, int kPackets>
auto token_kernel(const Quantization& job) {
  return job.code == Code::kE4M3 ? quantize_tokens<T, Code::kE4M3, false, kPackets>
         : job.zero_points.data  ? quantize_tokens<T, Code::kInt8, true, kPackets>
                                 : quantize_tokens<T, Code::kInt8, false, kPackets>;
}

// Returns whether the job is one that `quantize_tokens` takes.
bool try_tokens(const Quantization& job, cudaStream_t stream) {
  constexpr int kFew = 2, kHeldBytes = 128;
  const int packets = job.k / kPacket, most = kHeldBytes / (kPacket * bytes_of(job.x_type));
  const bool whole_range =
      (job.code == Code::kInt8 && !job.rule.truncates) ||
      (job.code == Code::kE4M3 && job.rule.lowest == -448 && job.rule.highest == 448);
  if (job.tile_rows != 1 || job.tile_columns != job.k || !is_aligned(job) || !whole_range ||
      packets > most * kMostThreads)
    return false;
  const int threads = cta_threads(job.m, packets, most);
  run(job, job.m, threads, stream, [&](auto variant) {
    using T = typename decltype(variant)::Value;
    return packets <= kFew * threads ? token_kernel<T, kFew>(job)
                                     : token_kernel<T, kHeldBytes / sizeof(Packet<T>)>(job);
  });
  return true;
}

}  // namespace

void quantize_static(const Quantization& job, cudaStream_t stream) {
  trace([] { return "quantize: by the given scales"; });
  run(job, stream_ctas(packets_of(job)), kStreamThreads, stream,
      QGEMM_VARIANTS_OF(quantize_by_scales));
}

void quantize_tensor(const Quantization& job, cudaStream_t stream) {
  trace([] { return "quantize: find the tensor's scale"; });
  check(cudaMemsetAsync(job.scales.data, 0, sizeof(float), stream), "clear the scale");
  const int64_t ctas = std::min(stream_ctas(packets_of(job)), kFillingCtas);
  run(job, ctas, kStreamThreads, stream, QGEMM_VARIANTS_OF(find_tensor_scale));
  quantize_static(job, stream);
}

void quantize_tiles(const Quantization& job, cudaStream_t stream) {
  trace([&] {
    return "quantize: a scale for each " + std::to_string(job.tile_rows) + " x " +
           std::to_string(job.tile_columns);
  });
  if (try_tokens(job, stream)) return;
  const int64_t tiles =
      int64_t(divide_up(job.m, job.tile_rows)) * divide_up(job.k, job.tile_columns);
  const int columns = job.tile_columns;
  if (job.tile_rows == 1 && !job.zero_points.data && columns >= kPacket &&
      columns <= 32 * kPacket && !(columns & columns - 1)) {
    return run(job, stream_ctas(tiles * (columns / kPacket)), kStreamThreads, stream,
               QGEMM_VARIANTS_OF(quantize_by_lanes));
  }
  const int64_t packets = int64_t(job.tile_rows) * divide_up(columns, kPacket);
  run(job, tiles, cta_threads(tiles, packets, kHeld), stream, QGEMM_VARIANTS_OF(quantize_by_block));
}

}  // namespace qgemm
