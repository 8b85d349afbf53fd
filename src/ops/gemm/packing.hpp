// The names of packed weights' formats, and the products that each can be in.
#pragma once

#include <string>
#include <string_view>

#include "ops/gemm/shape.hpp"

namespace tilehound::gemm {

// "dense", "int4", "int4_g32_zeros", "2:4" and so on.
std::string_view to_string(packed::Format format);

// For activations of this type. Throws Cause::kBadInput.
packed::Format parse_format(std::string_view text, Dtype in);
// From a TILEHOUND_PACKED_ constant.
packed::Format read_format(int32_t value, const char* field);

// Why there are no kernels for such a packed product; empty if there are.
std::string unsupported_packing(const GemmKind& kind);
std::string unsupported_packing(const Shape& shape);

}  // namespace tilehound::gemm
