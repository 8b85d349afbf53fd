#include "ops/attention/call.hpp"

#include "base/hash.hpp"

namespace tilehound::attention {
namespace {

// With the batch, the lengths and the window rounded up.
AttentionProblem rounded_up(Shape shape) {
  constexpr unsigned kLeastKeys = 64;
  const bool square = shape.queries == shape.keys;
  shape.batch = bucket_of(shape.batch, 1, kMaxLength / shape.heads);
  shape.queries = bucket_of(shape.queries, 1, kMaxLength);
  shape.keys = square ? shape.queries : bucket_of(shape.keys, kLeastKeys, kMaxLength);
  for (int* reach : {&shape.mask.before, &shape.mask.after})
    *reach = bucket_of(*reach, kLeastKeys, kMaxLength);
  return AttentionProblem(shape);
}

}  // namespace

Pointers AttentionCall::pointers() const {
  return {params.q,
          params.k,
          params.v,
          params.o,
          params.query_starts,
          params.key_starts,
          params.lse,
          params.sinks,
          params.key_ranges,
          params.cache.table,
          params.cache.lengths,
          params.cache.key_factor,
          params.cache.value_factor};
}

AttentionParams AttentionCall::params_at(const Pointers& at, void* scratch_memory) const {
  AttentionParams placed = params;
  place(at, placed.q, placed.k, placed.v, placed.o, placed.query_starts, placed.key_starts, placed.lse,
        placed.sinks, placed.key_ranges, placed.cache.table, placed.cache.lengths, placed.cache.key_factor,
        placed.cache.value_factor);
  placed.scratch = static_cast<float*>(scratch_memory);
  return placed;
}

ProblemPtr AttentionCall::rounded() const { return std::make_shared<AttentionProblem>(rounded_up(shape())); }

uint64_t AttentionCall::route_key() const {
  const Signature signature = rounded_up(shape()).signature();
  return hash_of(signature.series, signature.tokens);
}

}  // namespace tilehound::attention
