// The quantizers' kernels. Each reads its input once where a tile fits in registers.
#pragma once

#include "quantize/packet.cuh"
#include "quantize/scale.cuh"
#include "quantize/threads.h"
#include "sm90/dependent.cuh"

namespace qgemm::quantize {

__device__ __forceinline__ float amax_bound(const Quantization& job) {
  return job.amax_bound ? *job.amax_bound : INFINITY;
}

// A CTA for each token, which stays in registers: the quantizer before most GEMMs, so it takes
// only the usual cases. Rows are aligned, and codes are E4M3 or INT8, over their whole range.
template <class T, Code kCode, bool kZeroPoints, int kPackets>
__global__ void __launch_bounds__(kMostThreads)
    quantize_tokens(const __grid_constant__ Quantization job) {
  const int row = blockIdx.x, first = threadIdx.x * kPacket, stride = blockDim.x * kPacket;
  const auto for_each_packet = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (first + i * stride < job.k) visit(i, first + i * stride);
    }
  };

  wait_for_predecessor();
  Packet<T> held[kPackets] = {};  // left undefined, it spills under nvcc 12
  for_each_packet([&](int i, int column) { held[i] = load<T, true>(job, row, column, kPacket); });
  const float bound = amax_bound(job);
  Range<kZeroPoints> range;
  for_each_packet([&](int i, int) { range.include(held[i]); });
  range.join_cta();

  const Scale scale(job, range, bound);
  if (scale.tame) {
    for_each_packet([&](int i, int column) {
      float quotients[kPacket];
      scale.divide_tame(held[i], quotients);
      const auto encode = [&](const float* four) {
        return kCode == Code::kInt8 ? encode_tame_int8(four, scale.zero_point) : encode_e4m3(four);
      };
      store_codes<true>(job, row, column, kPacket, {encode(quotients), encode(quotients + 4)});
    });
  } else {
#pragma unroll 1
    for (int column = first; column < job.k; column += stride) {
      float quotients[kPacket];
      scale.divide(load<T, true>(job, row, column, kPacket), quotients);
      store<true>(job, row, column, kPacket, quotients, scale.zero_point);
    }
  }
  if (threadIdx.x == 0) scale.write(job, row, 0);
}

// A CTA for each tile, of any shape. A tile of more than kHeld packets a thread
// is read twice.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads)
    quantize_by_block(const __grid_constant__ Quantization job) {
  const int across = divide_up(job.k, job.tile_columns);
  const int tile_row = blockIdx.x / across, tile_column = blockIdx.x % across;
  const int top = tile_row * job.tile_rows, left = tile_column * job.tile_columns;
  const int columns = min(job.tile_columns, job.k - left),
            row_packets = divide_up(columns, kPacket);
  const int packets = min(job.tile_rows, job.m - top) * row_packets;
  struct Place {
    int row, column, count;
  };
  const auto place = [&](int packet) {
    const int down = job.tile_rows == 1 ? 0 : packet / row_packets;
    const int offset = (packet - down * row_packets) * kPacket;
    return Place{top + down, left + offset, columns - offset};
  };
  const auto read = [&](int packet) {
    const Place at = place(packet);
    return load<T, kAligned>(job, at.row, at.column, at.count);
  };

  wait_for_predecessor();
  const float bound = amax_bound(job);
  Packet<T> held[kHeld];
  Range<true> range;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const int packet = threadIdx.x + i * blockDim.x; packet < packets) held[i] = read(packet);
  }
#pragma unroll 1
  for (int packet = threadIdx.x + kHeld * blockDim.x; packet < packets; packet += blockDim.x) {
    range.include(read(packet));
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (threadIdx.x + i * blockDim.x < packets) range.include(held[i]);
  }
  range.join_cta();

  const Scale scale(job, range, bound);
  const auto write = [&](int packet, const Packet<T>& values) {
    const Place at = place(packet);
    float quotients[kPacket];
    scale.divide(values, quotients);
    store<kAligned>(job, at.row, at.column, at.count, quotients, scale.zero_point);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const int packet = threadIdx.x + i * blockDim.x; packet < packets) write(packet, held[i]);
  }
#pragma unroll 1
  for (int packet = threadIdx.x + kHeld * blockDim.x; packet < packets; packet += blockDim.x) {
    write(packet, read(packet));
  }
  if (threadIdx.x == 0) scale.write(job, tile_row, tile_column);
}

// The kernels below take packets in row-major order, `row_packets` to a row.
struct Walk {
  int row, column;

  __device__ __forceinline__ Walk(int64_t packet, int row_packets) {
    row = packet >> 32 ? packet / row_packets : uint32_t(packet) / row_packets;
    column = int(packet - int64_t(row) * row_packets) * kPacket;
  }
};

// A few lanes for each short run of a row: `tile_columns` is kPacket times a power of two up to 32,
// and there are no zero points. A thread takes kHeld packets, each from a different run.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kStreamThreads)
    quantize_by_lanes(const __grid_constant__ Quantization job) {
  const int lanes = job.tile_columns / kPacket;
  const int row_packets = divide_up(job.k, job.tile_columns) * lanes;
  const int64_t first = int64_t(blockIdx.x) * kStreamThreads + threadIdx.x;
  const int64_t stride = int64_t(gridDim.x) * kStreamThreads,
                packets = int64_t(job.m) * row_packets;

  wait_for_predecessor();
  const float bound = amax_bound(job);
  Packet<T> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * stride >= packets) break;
    const Walk at(first + i * stride, row_packets);
    if (at.column < job.k) held[i] = load<T, kAligned>(job, at.row, at.column, job.k - at.column);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first - threadIdx.x % 32 + i * stride >= packets) break;
    const Walk at(first + i * stride, row_packets);
    const bool inside = first + i * stride < packets && at.column < job.k;
    Range<false> range;
    if (inside) range.include(held[i]);
    range.join_lanes(lanes);
    if (!inside) continue;
    const Scale scale(job, range, bound);
    float quotients[kPacket];
    scale.divide(held[i], quotients);
    store<kAligned>(job, at.row, at.column, job.k - at.column, quotients, scale.zero_point);
    if ((threadIdx.x & lanes - 1) == 0)
      scale.write(job, at.row, at.column >> __ffs(job.tile_columns) - 1);
  }
}

// Calls `visit(at, values)` for each packet of a grid-stride walk, with kHeld loads in flight.
template <class T, bool kAligned, class Visit>
__device__ __forceinline__ void stream_packets(const Quantization& job, Visit visit) {
  const int row_packets = divide_up(job.k, kPacket);
  const int64_t stride = int64_t(gridDim.x) * kStreamThreads,
                packets = int64_t(job.m) * row_packets;
  wait_for_predecessor();
  for (int64_t first = int64_t(blockIdx.x) * kStreamThreads + threadIdx.x; first < packets;
       first += kHeld * stride) {
    Packet<T> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * stride >= packets) break;
      const Walk at(first + i * stride, row_packets);
      held[i] = load<T, kAligned>(job, at.row, at.column, job.k - at.column);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * stride >= packets) break;
      visit(Walk(first + i * stride, row_packets), held[i]);
    }
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kStreamThreads)
    quantize_by_scales(const __grid_constant__ Quantization job) {
  const bool packet_shares_a_scale = job.tile_columns % kPacket == 0 || job.tile_columns >= job.k;
  stream_packets<T, kAligned>(job, [&](Walk at, const Packet<T>& values) {
    const int tile_row = job.tile_rows >= job.m ? 0 : at.row / job.tile_rows;
    const auto reciprocal = [&](int column) {
      const int tile_column =
          job.tile_columns >= job.k ? 0 : min(column, job.k - 1) / job.tile_columns;
      return __frcp_rn(at_tile(job.scales, tile_row, tile_column));
    };
    float factor = reciprocal(at.column), quotients[kPacket];
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (i > 0 && !packet_shares_a_scale) factor = reciprocal(at.column + i);
      quotients[i] = values[i] * factor;
    }
    const int32_t zero_point = job.zero_points.data ? *job.zero_points.data : 0;
    store<kAligned>(job, at.row, at.column, job.k - at.column, quotients, zero_point);
  });
}

// Raises the one scale, which starts at zero. A scale grows with amax, and positive floats sort as
// their bits do, NaN last, so the order of the CTAs does not matter.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kStreamThreads)
    find_tensor_scale(const __grid_constant__ Quantization job) {
  Range<false> range;
  stream_packets<T, kAligned>(job, [&](Walk, const Packet<T>& values) { range.include(values); });
  range.join_cta();
  if (threadIdx.x > 0) return;
  const float scale = symmetric_scale(job.rule, range.amax(), INFINITY);
  atomicMax(reinterpret_cast<unsigned*>(job.scales.data), __float_as_uint(scale));
}

}  // namespace qgemm::quantize
