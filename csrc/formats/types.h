// The number formats of a GEMM.
#pragma once

namespace qgemm {

// The formats of `a` and of `b`, in that order where they differ. Only a sparse GEMM has
// 16-bit ones. A mixed-input GEMM names its tokens' alone.
enum class Operands { kE4M3, kInt8, kE4M3xE5M2, kE5M2xE4M3, kE5M2, kFP16, kBF16 };

enum class Float { kBF16, kFP16, kFP32 };

constexpr int bytes_of(Operands codes) { return codes >= Operands::kFP16 ? 2 : 1; }
constexpr bool is_fp8(Operands codes) { return bytes_of(codes) == 1 && codes != Operands::kInt8; }
constexpr int bytes_of(Float type) { return type == Float::kFP32 ? 4 : 2; }

}  // namespace qgemm
