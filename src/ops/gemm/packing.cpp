#include "ops/gemm/packing.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "tilehound/tilehound.h"

namespace tilehound::gemm {
namespace {

using packed::Format;

constexpr std::array<std::string_view, packed::kFormats> kFormatNames = {
    "dense",      "int4_g32", "int4_g64", "int4",      "int4_g32_zeros", "int4_g64_zeros",
    "int4_zeros", "mxfp4",    "nvfp4",    "fp8",       "fp8_e5m2",       "fp8_block",
    "lossless",   "2:4",      "2:4",      "mxfp4_wide"};

static_assert(TILEHOUND_PACKED_MXFP4_WIDE == packed::kFormats - 1);

}  // namespace

std::string_view to_string(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

Format parse_format(std::string_view text, Dtype in) {
  const auto* const found = std::ranges::find(kFormatNames, lowercase(text));
  if (found == kFormatNames.end()) {
    std::vector<std::string> names(kFormatNames.begin(), kFormatNames.end());
    names.erase(names.begin() + static_cast<int>(Format::kSparseFp8));
    fail(Cause::kBadInput, "the weights are \"{}\"; expected one of {}", text, join(names, ", "));
  }
  const auto format = static_cast<Format>(found - kFormatNames.begin());
  return format == Format::kSparse && is_fp8(in) ? Format::kSparseFp8 : format;
}

Format read_format(int32_t value, const char* field) {
  if (value < 0 || value >= packed::kFormats)
    fail(Cause::kBadInput, "{} is {}; expected a TILEHOUND_PACKED_ constant", field, value);
  return static_cast<Format>(value);
}

std::string unsupported_packing(const GemmKind& kind) {
  if (!kind.is_packed()) return "";
  if (size_of(kind.in) != (kind.format == Format::kSparseFp8 ? 1 : 2)) {
    return formatted("these {} weights need {} inputs, not {}", to_string(kind.format),
                     kind.format == Format::kSparseFp8 ? "FP8" : "f16 or bf16", to_string(kind.in));
  }
  if (!kind.a_k_major || !kind.b_k_major)
    return formatted("packed weights need the tn layout, not {}", layout_name(kind));
  return kind.has_block_scales() ? "2:4 weights take tensor or row scales, not block scales" : "";
}

std::string unsupported_packing(const Shape& shape) {
  if (!shape.kind.is_packed()) return "";
  if (shape.matrices() > 1) return formatted("the batch is {}; packed weights take only groups", shape.batch);
  if (shape.k % 8 != 0 || shape.k == 0)
    return formatted("K is {}; packed weights need a positive multiple of 8", shape.k);
  if (shape.kind.gated() && shape.n % (int64_t{2} * packed::kStripRows) != 0)
    return formatted("N is {}; a packed gated pair needs a multiple of {}", shape.n, 2 * packed::kStripRows);
  return "";
}

}  // namespace tilehound::gemm
