#include "ops/gemm/shape.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "ops/fields.hpp"
#include "ops/gemm/packing.hpp"

namespace tilehound::gemm {
namespace {

std::string unsupported_types(const GemmKind& kind) {
  if (is_fp8(kind.out) || kind.out == Dtype::kTf32)
    return formatted("{} output is not supported; use f16, bf16 or f32", to_string(kind.out));
  if (is_fp8(kind.in)) return "";
  if (kind.scaling != Scaling::kNone || kind.fast_sums || kind.mixed_fp8)
    return formatted("scales and fast accumulation are for FP8 inputs, not {}", to_string(kind.in));
  if (size_of(kind.in) == 4) {
    if (kind.out != Dtype::kF32)
      return formatted("{} inputs give f32 output, not {}", to_string(kind.in), to_string(kind.out));
    if (kind.grouped || kind.gated())
      return formatted("groups and gated pairs are not supported with {} inputs", to_string(kind.in));
  } else if (kind.out != kind.in && kind.out != Dtype::kF32) {
    return formatted("{0} inputs give {0} or f32 output, not {1}", to_string(kind.in), to_string(kind.out));
  }
  return "";
}

std::string unsupported_fp8(const GemmKind& kind) {
  if (!kind.a_k_major || !kind.b_k_major)
    return formatted("FP8 needs the tn layout, as the tensor cores do, not {}", layout_name(kind));
  if (kind.scaling == Scaling::kNone) return "FP8 inputs need tensor, row or block scales";
  if (kind.has_block_scales() && kind.fast_sums) return "block scales always accumulate accurately";
  if (kind.scaling == Scaling::kDynamic &&
      (kind.in != Dtype::kE4m3 || kind.mixed_fp8 || size_of(kind.out) != 2))
    return "dynamic scales need a B of e4m3, and an A and a D of one 16-bit type";
  return "";
}

}  // namespace

std::string_view layout_name(const GemmKind& kind) {
  if (kind.a_k_major) return kind.b_k_major ? "tn" : "nn";
  return kind.b_k_major ? "tt" : "nt";
}

void set_layout(GemmKind& kind, std::string_view name) {
  const std::string layout = lowercase(name);
  if (!is_one_of(layout, {"tn", "nn", "nt", "tt"})) {
    fail(Cause::kBadInput, "the layout is \"{}\"; expected tn, nn, nt or tt", name);
  }
  kind.b_k_major = layout[0] == 't';
  kind.a_k_major = layout[1] == 'n';
}

std::string_view to_string(Scaling scaling) {
  constexpr std::array kNames = {"none", "tensor", "row", "block", "dynamic"};
  return kNames.at(static_cast<size_t>(scaling));
}

Scaling parse_scaling(std::string_view text) {
  for (const Scaling scaling :
       {Scaling::kNone, Scaling::kTensor, Scaling::kRow, Scaling::kBlock, Scaling::kDynamic}) {
    if (lowercase(text) == to_string(scaling)) return scaling;
  }
  fail(Cause::kBadInput, "the scales are \"{}\"; expected tensor, row, block or dynamic", text);
}

bool parse_fast_sums(std::string_view accumulate) {
  const std::string name = lowercase(accumulate);
  if (!is_one_of(name, {"accurate", "fast"}))
    fail(Cause::kBadInput, "the accumulation is \"{}\"; expected accurate or fast", accumulate);
  return name == "fast";
}

void set_b_type(GemmKind& kind, Dtype type) {
  if (type != kind.in && !(is_fp8(type) && is_fp8(kind.in))) {
    fail(Cause::kBadInput, "A is {} and B is {}; only FP8 types may differ", to_string(kind.in),
         to_string(type));
  }
  kind.mixed_fp8 = type != kind.in;
}

Dtype default_output(Dtype in) { return is_fp8(in) ? Dtype::kBf16 : in == Dtype::kTf32 ? Dtype::kF32 : in; }

std::string unsupported(const GemmKind& kind) {
  if (std::string reason = unsupported_types(kind); !reason.empty()) return reason;
  if (std::string reason = is_fp8(kind.in) ? unsupported_fp8(kind) : ""; !reason.empty()) return reason;
  if (std::string reason = unsupported_packing(kind); !reason.empty()) return reason;
  if (kind.grouped && !kind.a_k_major)
    return formatted("groups need the tn or nn layout, not {}", layout_name(kind));
  return "";
}

std::string unsupported(const Shape& shape) {
  const GemmKind& kind = shape.kind;
  if (kind.grouped && shape.batch > kMaxGroups)
    return formatted("there are {} groups; the limit is {}", shape.batch, kMaxGroups);
  if (kind.scaling == Scaling::kDynamic && shape.k % kScaleBlock != 0)
    return formatted("K is {}; dynamic scales need a multiple of {}", shape.k, kScaleBlock);
  if (is_fp8(kind.in) && (shape.k % 16 != 0 || shape.k == 0))
    return formatted("K is {}; FP8 needs a positive multiple of 16", shape.k);
  if (std::string reason = unsupported_packing(shape); !reason.empty()) return reason;
  // Each half must be whole groups of 8 columns, or whole blocks of scales.
  const int multiple = !is_fp8(kind.in) ? 2 : kind.has_block_scales() ? 2 * kScaleBlock : 16;
  if (kind.gated() && shape.n % multiple != 0)
    return formatted("N is {}; this gated pair needs a multiple of {}", shape.n, multiple);
  return unsupported(kind);
}

uint64_t hash_of_kind(const GemmKind& kind) {
  return hash_of(formula_number(kind.formula), kind.in, kind.out, kind.scaling, kind.format,
                 kind.fast_sums | kind.mixed_fp8 << 1 | kind.grouped << 2 | kind.a_k_major << 3 |
                     kind.b_k_major << 4 | kind.bias << 5 | kind.reads_c << 6);
}

}  // namespace tilehound::gemm
