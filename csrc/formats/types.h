// The number formats of a GEMM.
#pragma once

namespace qgemm {

// The formats of `a` and of `b`, in that order where they differ. Only a sparse GEMM has
// 16-bit ones. A mixed-input GEMM names its tokens' alone.
enum class Operands { kE4M3, kInt8, kE4M3xE5M2, kE5M2xE4M3, kE5M2, kFP16, kBF16 };

// The last three are only results, and only of an extended epilogue.
enum class Float { kBF16, kFP16, kFP32, kE4M3, kE5M2, kInt32 };

constexpr int bytes_of(Operands codes) { return codes >= Operands::kFP16 ? 2 : 1; }
constexpr bool is_fp8(Operands codes) { return bytes_of(codes) == 1 && codes != Operands::kInt8; }
constexpr bool is_fp8(Float type) { return type == Float::kE4M3 || type == Float::kE5M2; }
constexpr int bytes_of(Float type) { return type < Float::kFP32 ? 2 : is_fp8(type) ? 1 : 4; }

}  // namespace qgemm
