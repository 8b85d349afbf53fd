// A GEMM problem as plain data, and the names of its types, layouts and epilogues.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "gemm/launch.h"

namespace tilehound::gemm {

// The largest M, N, K or batch. Kernels index tiles with ints, and a tile may hang over the edge.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (int64_t{1} << 16);

struct Shape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 1;
  GemmKind kind;

  bool operator==(const Shape&) const = default;
};

// The parsers ignore letter case and throw Cause::kBadInput with the choices.
std::string_view to_string(Dtype type);    // "f16", "bf16", "f32"
Dtype parse_dtype(std::string_view text);  // Also "half", "fp16", "torch.float16" and their like.

std::string_view layout_name(const GemmKind& kind);  // "tn", "nn", "nt", "tt"
void set_layout(GemmKind& kind, std::string_view name);

std::string_view epilogue_name(const GemmKind& kind);      // "", "bias", "beta", "beta+bias"
void set_epilogue(GemmKind& kind, std::string_view name);  // Also "none".

// Why tilehound has no kernels for these types; empty if it has.
std::string unsupported(const GemmKind& kind);

// In bytes, at most 16: what divides a matrix's pointer and both of its strides.
struct Alignment {
  int a = 16;
  int b = 16;
  int d = 16;

  bool operator==(const Alignment&) const = default;
};

// Strides that are never stepped over, such as that of a single row, do not count.
Alignment alignment_of(const GemmKind& kind, const GemmParams& call);

// The sizes and strides of a call on matrices without padding. Pointers are null; beta is 1 if C is read.
GemmParams dense_call(const Shape& shape);

}  // namespace tilehound::gemm
