// The struct of each row of kDecoders. It has, for a thread's two rows of weights:
//
//   take(scales, record)           gets ready for the codes under one record
//   decode(word, row, place, i)    register i of the word at `place` among those codes
//   kRegisters, kExponent          how many a word gives, and the power of two that they are off by
//
// `scales` gives a record's `pair` of scales and of `zero_points`, or for NVFP4 each row's `word`
// and the pair of `factors` that those have yet to be multiplied by.
#pragma once

#include "formats/e2m1.cuh"
#include "formats/fp8.cuh"
#include "formats/integers.cuh"
#include "formats/lookup.cuh"

namespace qgemm {

template <int kIndex, class T>
auto decoder_at() {
  constexpr DecoderSpec kSpec = kDecoders[kIndex];
  if constexpr (kSpec.fp8_tokens) {
    return std::common_type<LookupDecoder<kSpec.element>>{};
  } else if constexpr (kSpec.element == Element::kInt4) {
    return std::common_type<Int4Decoder<T>>{};
  } else if constexpr (kSpec.element == Element::kUint4) {
    return std::common_type<Uint4Decoder<T>>{};
  } else if constexpr (kSpec.element == Element::kE2M1) {
    return std::conditional<kSpec.span == 64, Nvfp4Decoder<T>, Mxfp4Decoder<T>>{};
  } else if constexpr (kSpec.element == Element::kInt8) {
    return std::common_type<Int8Decoder<T>>{};
  } else {
    return std::common_type<Fp8Decoder<T, kSpec.element>>{};
  }
}

template <int kIndex, class T>
using DecoderAt = typename decltype(decoder_at<kIndex, T>())::type;

}  // namespace qgemm
