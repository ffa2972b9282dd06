// The ptr-array kernel's epilogue visitor tree. Operands are swapped, so CUTLASS's rows are
// channels and its columns are tokens.
//
// CUTLASS's broadcasts take arrays of pointers, but one stride and one type for all groups. These
// nodes read all three from the group's own entry.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "cutlass/ptr_array/table.h"
#include "epilogue/arithmetic.h"
#include "sm90/store.cuh"

namespace qgemm::ptr_array {

namespace fusion = cutlass::epilogue::fusion;

constexpr int kChannelAxis = 0, kTokenAxis = 1;

// The inputs of the tree, by where a group keeps them.
struct TokenScale {
  static constexpr int kAxis = kTokenAxis;
  static constexpr float kAbsent = kNoScale;
  static __device__ Values of(const Group& group) { return group.token_scale; }
  static __device__ Float type(const Group&) { return Float::kFP32; }
};

struct ChannelScale {
  static constexpr int kAxis = kChannelAxis;
  static constexpr float kAbsent = kNoScale;
  static __device__ Values of(const Group& group) { return group.channel_scale; }
  static __device__ Float type(const Group&) { return Float::kFP32; }
};

struct Bias {
  static constexpr int kAxis = kChannelAxis;
  static constexpr float kAbsent = kNoBias;
  static __device__ Values of(const Group& group) { return group.bias; }
  static __device__ Float type(const Group& group) { return group.bias_type; }
};

// Null if the group has no such input, or it ends before `index`.
template <class Input>
__device__ __forceinline__ const void* address_of(const Group& group, int index) {
  const Values values = Input::of(group);
  if (!values.data || index >= (Input::kAxis == kTokenAxis ? group.m : group.n)) return nullptr;
  return static_cast<const char*>(values.data) +
         index * values.stride * bytes_of(Input::type(group));
}

// What CUTLASS asks of a node whose one argument is the array of groups.
struct GroupNode : fusion::Sm90VisitorImpl<> {
  struct Arguments {
    const Group* groups;
  };
  using Params = Arguments;

  template <class Shape>
  static constexpr Params to_underlying_arguments(const Shape&, const Arguments& given, void*) {
    return given;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }

  const Group* groups;
};

// Where in the tile a thread's values lie.
template <class Offsets>
struct Places {
  Offsets offsets;  // from its first value
  int first[2];

  template <int kAxis>
  __device__ __forceinline__ int along(int value, int epi_m, int epi_n) const {
    using cute::_;
    return first[kAxis] + cute::get<kAxis>(offsets(_, _, _, epi_m, epi_n)(value));
  }
};

template <class Args>
__device__ __forceinline__ auto places_of(const Args& args) {
  using cute::get;
  return Places<decltype(args.tCcD)>{args.tCcD,
                                     {get<0>(args.residue_cD) - get<0>(args.residue_tCcD),
                                      get<1>(args.residue_cD) - get<1>(args.residue_tCcD)}};
}

// Each thread brings one value of the tile's to shared memory.
template <class Input, class TileShape>
struct Broadcast : GroupNode {
  static constexpr int kLength = cute::size<Input::kAxis>(TileShape{});
  struct SharedStorage {
    alignas(16) float values[kLength];
  };

  CUTLASS_HOST_DEVICE Broadcast() {}
  CUTLASS_HOST_DEVICE Broadcast(const Params& params, const SharedStorage& storage)
      : values(const_cast<float*>(storage.values)) {
    groups = params.groups;
  }

  template <class ThreadPlaces>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    ThreadPlaces places;
    float* values;
    int thread;
    float own;

    __device__ void begin() {
      if (thread < kLength) values[thread] = own;
    }
    __device__ bool begin_sync_needed() const { return true; }

    template <class Accumulator, int kSize>
    __device__ __forceinline__ auto visit(const cutlass::Array<Accumulator, kSize>&, int epi_v,
                                          int epi_m, int epi_n) {
      cutlass::Array<float, kSize> result;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        result[i] = values[places.template along<Input::kAxis>(epi_v * kSize + i, epi_m, epi_n)];
      }
      return result;
    }
  };

  // The load is here and not in `begin`, so that those of all nodes are in flight together.
  template <bool, class Args>
  __device__ __forceinline__ auto get_consumer_store_callbacks(const Args& args) {
    const Group& group = groups[cute::get<3>(args.tile_coord_mnkl)];
    const int first = cute::get<Input::kAxis>(args.tile_coord_mnkl) * kLength;
    float own = Input::kAbsent;
    if (const void* at = address_of<Input>(group, first + min(args.thread_idx, kLength - 1))) {
      const Float type = Input::type(group);
      own = type == Float::kFP32   ? *static_cast<const float*>(at)
            : type == Float::kFP16 ? float(*static_cast<const __half*>(at))
                                   : float(*static_cast<const __nv_bfloat16*>(at));
    }
    const auto places = places_of(args);
    return Callbacks<decltype(places_of(args))>{{}, places, values, args.thread_idx, own};
  }

  float* values;
};

// Rounds to the group's type. The collective's TMA store gets the bits of a 16-bit result, and this
// node itself writes a result that TMA cannot. So one kernel serves every type and alignment.
struct Output : GroupNode {
  struct SharedStorage {};

  CUTLASS_HOST_DEVICE Output() {}
  CUTLASS_HOST_DEVICE Output(const Params& params, const SharedStorage&) { groups = params.groups; }

  template <class ThreadPlaces>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    ThreadPlaces places;
    Float type;
    bool by_tma;
    void* out;
    int64_t first, pitch;  // the tile's first element
    int channels, tokens;  // from there to the group's edges

    template <class Accumulator, int kSize>
    __device__ __forceinline__ auto visit(const cutlass::Array<Accumulator, kSize>&, int epi_v,
                                          int epi_m, int epi_n,
                                          const cutlass::Array<float, kSize>& values) {
      cutlass::Array<uint16_t, kSize> bits;
      const auto round_to = [&](auto element) {
        const auto rounded =
            cutlass::NumericArrayConverter<decltype(element), float, kSize>{}(values);
        memcpy(&bits, &rounded, sizeof(bits));
      };
      type == Float::kFP16 ? round_to(cutlass::half_t{}) : round_to(cutlass::bfloat16_t{});
      if (by_tma) return bits;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const int channel = places.template along<kChannelAxis>(epi_v * kSize + i, epi_m, epi_n);
        const int token = places.template along<kTokenAxis>(epi_v * kSize + i, epi_m, epi_n);
        const bool inside = channel < channels && token < tokens;
        const int64_t at = first + token * pitch + channel;
        store_if(inside && type == Float::kFP32, static_cast<float*>(out) + at, values[i]);
        store_if(inside && type != Float::kFP32, static_cast<uint16_t*>(out) + at, bits[i]);
      }
      return bits;
    }
  };

  template <bool, class Args>
  __device__ __forceinline__ auto get_consumer_store_callbacks(const Args& args) {
    const Group& group = groups[cute::get<3>(args.tile_coord_mnkl)];
    const int channels = cute::get<kChannelAxis>(args.residue_cD);
    const int tokens = cute::get<kTokenAxis>(args.residue_cD);
    const int64_t first = (group.m - tokens) * group.out_pitch + (group.n - channels);
    return Callbacks<decltype(places_of(args))>{
        {},        places_of(args), group.output,    group.stores_by_tma(),
        group.out, first,           group.out_pitch, channels,
        tokens};
  }
};

template <template <class> class Op, class... Inputs>
using InFloat = fusion::Sm90EVT<
    fusion::Sm90Compute<Op, float, float, cutlass::FloatRoundStyle::round_to_nearest>, Inputs...>;

template <class Tile>
using Scaled = InFloat<cutlass::multiplies, Broadcast<ChannelScale, Tile>, fusion::Sm90AccFetch>;
template <class Tile>
using Biased = InFloat<cutlass::homogeneous_multiply_add, Broadcast<TokenScale, Tile>, Scaled<Tile>,
                       Broadcast<Bias, Tile>>;
template <class Tile>
using Tree = fusion::Sm90EVT<Output, Biased<Tile>>;

// A node's arguments are its inputs' in order, and then its own.
template <class Tile>
typename Tree<Tile>::Arguments tree_arguments(const Group* groups) {
  return {{{groups}, {{groups}, {}, {}}, {groups}, {}}, {groups}};
}

}  // namespace qgemm::ptr_array
