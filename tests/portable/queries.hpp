// Queries for the tests of the portable family.
#pragma once

#include <string_view>

#include "ops/gemm/model.hpp"

namespace tilehound::gemm {

// A call on matrices without padding. The query refers to `device`.
inline Query dense_query(int64_t m, int64_t n, int64_t k, const gpu::Device& device,
                         std::string_view layout = "tn") {
  Shape shape{.m = m, .n = n, .k = k};
  set_layout(shape.kind, layout);
  return {.shape = shape, .alignment = alignment_of(shape.kind, dense_call(shape)), .device = device};
}

inline Candidate first_portable_choice(const Query& query) {
  return portable_model().propose(query, 1).at(0);
}

}  // namespace tilehound::gemm
