#include "ops/gemm/call.hpp"

#include "base/hash.hpp"

namespace tilehound::gemm {
namespace {

// 8, 16, 24, 32, 48, 64, 96, 128 and so on.
int bucket_of_m(int64_t m) { return bucket_of(m, 8, kMaxExtent); }

i64 elements_between(const void* first, const void* second, int bytes) {
  return (reinterpret_cast<intptr_t>(second) - reinterpret_cast<intptr_t>(first)) / bytes;
}

}  // namespace

Pointers GemmCall::pointers() const {
  return {params.a,
          params.b,
          params.c,
          params.bias,
          params.d,
          params.row_scale,
          params.column_scale,
          params.a_scales.data,
          params.b_scales.data,
          params.group_ends,
          b_up_,
          bias_up_,
          siblings_[0],
          params.siblings[0].bias,
          siblings_[1],
          params.siblings[1].bias};
}

GemmParams GemmCall::params_at(const Pointers& at, void* scratch_memory) const {
  GemmParams placed = params;
  const void* b_up = b_up_;
  const void* bias_up = bias_up_;
  auto [second, third] = siblings_;
  place(at, placed.a, placed.b, placed.c, placed.bias, placed.d, placed.row_scale, placed.column_scale,
        placed.a_scales.data, placed.b_scales.data, placed.group_ends, b_up, bias_up, second,
        placed.siblings[0].bias, third, placed.siblings[1].bias);
  placed.scratch = static_cast<float*>(scratch_memory);
  if (second != nullptr && !place_siblings(placed, {placed.b, second, third != nullptr ? third : second}))
    throw Refusal(TILEHOUND_UNSUPPORTED, "the siblings' weights lie too far apart; multiply them one by one");
  const i64 half = placed.n / 2;
  if (bias_up != nullptr)
    placed.up_bias_shift = elements_between(placed.bias, bias_up, size_of(kind().out)) - half;
  if (b_up != nullptr) {
    const i64 distance = elements_between(placed.b, b_up, b_unit(kind()));
    if (std::abs(distance) * b_unit(kind()) >= kMaxSpanBytes)
      throw Refusal(TILEHOUND_UNSUPPORTED, "b and b_up lie 1 TiB or more apart; multiply them one by one");
    placed.up_shift = distance - half_of_b(kind(), placed);
  }
  return placed;
}

ProblemPtr GemmCall::rounded() const {
  Shape larger = shape();
  larger.m = bucket_of_m(larger.m);
  return std::make_shared<GemmProblem>(larger, problem_.alignment());
}

uint64_t GemmCall::route_key() const {
  const auto [a, b, d, c, siblings] = problem_.alignment();
  return hash_of(problem_.signature().series, bucket_of_m(params.m), c << 24 | a << 16 | b << 8 | d,
                 has_separate_halves(), siblings);
}

}  // namespace tilehound::gemm
