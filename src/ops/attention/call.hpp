// tilehound_attention_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/attention/problem.hpp"

namespace tilehound::attention {

// One tensor as it lies in memory.
struct Heads {
  const char* name;
  const void* pointer;
  tilehound_strides strides;
  std::array<int64_t, 3> counts;  // Sequences, heads and tokens.
  int64_t length;                 // The contiguous elements of one head of one token.
  int element_bytes;
  int alignment;
};

// These return canonical strides.
HeadStrides checked_strides(const Heads& tensor, Purpose purpose);
HeadStrides checked_output_strides(const Heads& tensor, Purpose purpose);

// In canonical form: strides that are never stepped over are those of a dense tensor.
class AttentionCall final : public Call {
 public:
  // Allocates nothing unless it throws.
  AttentionCall(const tilehound_attention_args* given, Purpose purpose);

  const Problem& problem() const override { return problem_; }
  bool empty() const override { return params.queries == 0; }
  Pointers pointers() const override;
  ProblemPtr rounded() const override;
  uint64_t route_key() const override;

  const Shape& shape() const { return problem_.shape(); }
  AttentionParams params_at(const Pointers& at, void* scratch_memory) const;

  AttentionParams params;

 private:
  AttentionProblem problem_;
};

}  // namespace tilehound::attention
