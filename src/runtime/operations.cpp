#include "runtime/operations.hpp"

#include <algorithm>
#include <bit>

#include "ops/attention/problem.hpp"
#include "ops/gemm/constraints.hpp"
#include "ops/gemm/problem.hpp"
#include "policy/shipped.hpp"

namespace tilehound::runtime {
namespace {

// Rounds up to a power of two or one and a half times one, and to a multiple of `least_step`.
int bucket_of(int64_t size, unsigned least_step, int64_t most) {
  const int64_t step = std::max(least_step, std::bit_floor(static_cast<unsigned>(size)) / 2);
  return static_cast<int>(std::min(ceil_div(size, step) * step, most));
}

int bucket_of_m(int m) { return bucket_of(m, 8, gemm::kMaxExtent); }

attention::Shape bucket_of(attention::Shape shape) {
  constexpr unsigned kLeastKeys = 64;
  const bool square = shape.queries == shape.keys;
  shape.batch = bucket_of(shape.batch, 1, kMaxLength / shape.heads);
  shape.queries = bucket_of(shape.queries, 1, kMaxLength);
  shape.keys = square ? shape.queries : bucket_of(shape.keys, kLeastKeys, kMaxLength);
  for (int* reach : {&shape.mask.before, &shape.mask.after})
    *reach = bucket_of(*reach, kLeastKeys, kMaxLength);
  return shape;
}

}  // namespace

gemm::Query first_choice_query(const Call& call, const gpu::Device& device, Mode mode, Scratch scratch) {
  gemm::Shape shape = call.shape();
  shape.m = bucket_of_m(call.params.m);
  return {shape, gemm::alignment_of(call.kind, call.params), device, mode, scratch == Scratch::kAllowed};
}

const gemm::Shape* Gemm::shape_of(const Problem& problem) { return gemm::shape_of(problem); }

bool Gemm::keeps(const Constraints& constraints, const Launch& launch, std::string_view family,
                 const Shape& shape, const gpu::Device& device) {
  return gemm::breach(constraints, launch, shape) == nullptr &&
         gemm::breach(constraints, family, shape, device) == nullptr;
}

Gemm::RouteKey Gemm::route_key(const Call& call) {
  const GemmParams& params = call.params;
  const gemm::Alignment alignment = gemm::alignment_of(call.kind, params);
  return {bucket_of_m(params.m),
          params.n,
          params.k,
          params.batch,
          code_of(call.kind),
          alignment.c << 24 | alignment.a << 16 | alignment.b << 8 | alignment.d};
}

std::vector<Candidate> Gemm::rank(const Call& call, const Target& target, Scratch scratch, size_t count) {
  gemm::Query query = first_choice_query(call, target.device, target.objective.mode, scratch);
  query.constraints = target.objective.constraints;
  return policy::first_choices(policy::serving_policy().policy, query, count);
}

std::string Gemm::describe(const Call& call) {
  const std::string_view epilogue = gemm::epilogue_name(call.kind);
  std::string text = formatted("{}x{}x{} {} to {} {}{}{}", call.params.m, call.params.n, call.params.k,
                               gemm::to_string(call.kind.in), gemm::to_string(call.kind.out),
                               gemm::layout_name(call.kind), epilogue.empty() ? "" : " ", epilogue);
  if (is_fp8(call.kind.in)) text += formatted(" scales={}", gemm::to_string(call.kind.scaling));
  if (call.kind.grouped) text += formatted(" groups={}", call.params.batch);
  return text;
}

attention::Query first_choice_query(const AttentionCall& call, const gpu::Device& device, Mode mode,
                                    Scratch scratch) {
  return {bucket_of(call.shape()), device, mode, scratch == Scratch::kAllowed};
}

const attention::Shape* Attention::shape_of(const Problem& problem) { return attention::shape_of(problem); }

// As many queries as keys is one series, whatever their number.
std::array<int64_t, 9> Attention::series(const Shape& shape) {
  return {shape.batch,           shape.heads,
          shape.kv_heads,        shape.queries == shape.keys ? 0 : shape.queries,
          code_of(shape.kind),   shape.mask.before,
          shape.mask.after,      shape.mask.bottom_right,
          shape.variable_lengths};
}

Attention::RouteKey Attention::route_key(const Call& call) {
  const Shape shape = bucket_of(call.shape());
  return {static_cast<int>(shape.batch),
          call.params.heads,
          call.params.kv_heads,
          static_cast<int>(shape.queries),
          static_cast<int>(shape.keys),
          code_of(shape.kind),
          shape.mask.before,
          shape.mask.after,
          int{shape.mask.bottom_right} << 1 | int{shape.variable_lengths}};
}

std::vector<Candidate> Attention::rank(const Call& call, const Target& target, Scratch scratch,
                                       size_t count) {
  return attention::rank(first_choice_query(call, target.device, target.objective.mode, scratch), count);
}

std::string Attention::describe(const Call& call) { return attention::make_problem(call.shape())->text(); }

}  // namespace tilehound::runtime
