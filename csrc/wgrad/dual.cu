// A CTA takes squares of 128 tokens by 128 values, and each thread keeps 8 x 8 of those in its
// registers. Only the largest magnitudes, the scales and the columns' codes pass through shared
// memory.
#include "formats/floats.cuh"
#include "quantize/scale.cuh"
#include "sm90/dependent.cuh"
#include "sm90/device.h"
#include "sm90/launch.h"
#include "sm90/store.cuh"
#include "wgrad/dual.h"
#include "wgrad/token_groups.cuh"

namespace qgemm {
namespace {

constexpr int kSide = kStep, kPackets = kSide / kPacket, kThreads = kPackets * kPackets;
constexpr int kCtasPerSm = 3, kWaves = 4;  // a CTA of fewer waves would leave a longer tail
enum Way { kRows, kColumns };

// A line's scale, for correctly rounded quotients. A power of two brings it and the values into the
// range where `tame_quotient` is exact.
struct alignas(16) LineScale {
  float lift, lifted, reciprocal;

  static __device__ __forceinline__ LineScale of(float scale) {
    if (isinf(scale)) return {1.0f, 1.0f, 0.0f};
    const float lift = scale < 0x1p-50f ? 0x1p80f : scale > 0x1p50f ? 0x1p-80f : 1.0f;
    return {lift, scale * lift, __frcp_rn(scale * lift)};
  }

  // The codes of `value(0)` to `value(7)`.
  template <class Value>
  __device__ __forceinline__ uint2 encode(Value value) const {
    float quotients[kPacket];
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      quotients[i] = quantize::tame_quotient(value(i) * lift, lifted, reciprocal);
    }
    return {quantize::encode_e4m3(quotients), quantize::encode_e4m3(quotients + 4)};
  }
};

// A line is a row or a column. The padding and the swizzle keep threads in different banks.
struct Storage {
  uint4 amax[2][kPackets][kPackets + 1];       // 16 bits of each line, from each thread along it
  LineScale scales[2][kPacket][kPackets + 1];  // by a line's place in its packet, and that packet
  uint2 codes[kSide][kPackets];                // of the columns
};

struct Square {
  int block, left;
  int top, end, stop;  // it reads the tokens before `end`, and writes those before `stop`
};

__device__ __forceinline__ void load_square(const DualQuantization& job, Square square,
                                            uint4 (&values)[kPacket], int down, int across) {
  const int top = square.top + down * kPacket, left = square.left + across * kPacket;
  const int count = left < job.rows.k ? square.end - top : 0;
  const uint16_t* const x = static_cast<const uint16_t*>(job.rows.x) + left;
  const int64_t pitch = job.rows.x_pitch;
  if (job.picks) {
    int64_t picks[kPacket];
#pragma unroll
    for (int row = 0; row < kPacket; ++row) picks[row] = row < count ? job.picks[top + row] : 0;
#pragma unroll
    for (int row = 0; row < kPacket; ++row)
      values[row] = load_unit_if(row < count, x + picks[row] * pitch);
  } else {
#pragma unroll
    for (int row = 0; row < kPacket; ++row)
      values[row] = load_unit_if(row < count, x + top * pitch + row * pitch);
  }
}

// Magnitudes sort as their bits do, with NaN last.
__device__ __forceinline__ void share_amax(const uint4 (&values)[kPacket], int down, int across,
                                           Storage& storage) {
  constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
  uint32_t of_columns[4] = {}, of_rows[kPacket] = {};
#pragma unroll
  for (int row = 0; row < kPacket; ++row) {
    const uint32_t pairs[] = {values[row].x, values[row].y, values[row].z, values[row].w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      of_columns[i] = __vmaxu2(of_columns[i], pairs[i] & kMagnitudes);
      of_rows[row] = __vmaxu2(of_rows[row], pairs[i] & kMagnitudes);
    }
  }
  const auto two_rows = [&](int row) {
    return __vmaxu2(__byte_perm(of_rows[row], of_rows[row + 1], 0x5410),
                    __byte_perm(of_rows[row], of_rows[row + 1], 0x7632));
  };
  storage.amax[kRows][across][down] = {two_rows(0), two_rows(2), two_rows(4), two_rows(6)};
  storage.amax[kColumns][down][across] = {of_columns[0], of_columns[1], of_columns[2],
                                          of_columns[3]};
}

// A thread for each line.
template <Float kType>
__device__ __forceinline__ void find_scale(const DualQuantization& job, Square square,
                                           Storage& storage) {
  const int way = threadIdx.x / kSide, line = threadIdx.x % kSide;
  unsigned bits = 0;
#pragma unroll
  for (const auto& part : storage.amax[way]) {
    bits = max(bits, unsigned(reinterpret_cast<const uint16_t*>(part)[line]));
  }
  const float scale = quantize::symmetric_scale(job.rows.rule, widen(bits, kType), INFINITY);
  storage.scales[way][line % kPacket][line / kPacket] = LineScale::of(scale);
  if (way == kRows && line < square.stop - square.top) {
    quantize::at_tile(job.rows.scales, square.top + line, square.left / kSide) = scale;
  } else if (way == kColumns && line < job.rows.k - square.left) {
    quantize::at_tile(job.column_scales, square.left + line, square.block) = scale;
  }
}

template <Float kType>
__device__ __forceinline__ float value_at(const uint4& packet, int i) {
  uint32_t pair = i < 2 ? packet.x : i < 4 ? packet.y : i < 6 ? packet.z : packet.w;
  if (kType == Float::kFP16) return widen(pair >> i % 2 * 16, kType);
  return __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
}

// Writes the rows' codes, and leaves the columns' in shared memory.
template <Float kType>
__device__ __forceinline__ void encode_square(const Quantization& rows, Square square,
                                              uint4 (&values)[kPacket], int down, int across,
                                              Storage& storage) {
  const int top = square.top + down * kPacket, left = square.left + across * kPacket;
  uint8_t* const codes = static_cast<uint8_t*>(rows.codes) + top * rows.codes_pitch + left;
#pragma unroll
  for (int row = 0; row < kPacket; ++row) {
    const LineScale scale = storage.scales[kRows][row][down];
    store_if(row < square.stop - top && left < rows.k, codes + row * rows.codes_pitch,
             scale.encode([&](int i) { return value_at<kType>(values[row], i); }));
  }
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    const LineScale scale = storage.scales[kColumns][i][across];
    storage.codes[across * kPacket + i][down ^ across] =
        scale.encode([&](int row) { return value_at<kType>(values[row], i); });
  }
}

template <Float kType>
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    dual_blocks(const __grid_constant__ DualQuantization job) {
  __shared__ Storage storage;
  extern __shared__ int table[];
  const Quantization& rows = job.rows;
  const int down = threadIdx.x / kPackets, across = threadIdx.x % kPackets;
  wait_for_predecessor();
  GroupStarts starts;
  starts.fill<kThreads>(job.groups, table);
  __syncthreads();

  const unsigned wide = divide_up(rows.k, kSide), squares = wide * job.groups.blocks();
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < squares; index += gridDim.x) {
    const int block = index / wide, group = starts.group_of(block, job.groups.count);
    const Square square{block, int(index % wide * kSide),
                        starts.start(group) + (block - starts.first_block(group)) * kSide,
                        starts.end(group),
                        group + 1 < job.groups.count ? starts.end(group) : rows.m};

    uint4 values[kPacket];
    load_square(job, square, values, down, across);
    share_amax(values, down, across, storage);
    __syncthreads();
    find_scale<kType>(job, square, storage);
    __syncthreads();
    encode_square<kType>(rows, square, values, down, across, storage);
    __syncthreads();

    const int first = square.left + down * kPacket, place = block * kSide + across * kPacket;
    uint8_t* const codes = job.columns.data + first * job.columns.pitch + place;
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      store_if(first < rows.k && place < job.length, codes + i * job.columns.pitch,
               storage.codes[down * kPacket + i][across ^ down]);
    }
  }
}

}  // namespace

void quantize_dual(const DualQuantization& job, cudaStream_t stream) {
  const auto* const kernel = reinterpret_cast<const void*>(
      job.rows.x_type == Float::kBF16 ? dual_blocks<Float::kBF16> : dual_blocks<Float::kFP16>);
  const int squares = divide_up(job.rows.k, kSide) * job.groups.blocks();
  const int ctas = std::min(squares, kWaves * kCtasPerSm * current_context().device.sms());
  trace([] { return "quantize: blocks of the rows and of the columns"; });
  launch_dependent(kernel,
                   {dim3(ctas), dim3(kThreads), stream, {1, 1, 1}, job.groups.table_bytes()}, &job);
}

}  // namespace qgemm
