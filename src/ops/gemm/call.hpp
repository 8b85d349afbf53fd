// tilehound_gemm_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/gemm/problem.hpp"

namespace tilehound::gemm {

// In canonical form: K is 0 if alpha is, operands that are not read are null, and strides that are never
// stepped over are those of a dense matrix.
class GemmCall final : public Call {
 public:
  GemmCall() = default;
  // Allocates nothing unless it throws, or meets an epilogue's text for the first time.
  GemmCall(const tilehound_gemm_args* given, Purpose purpose);

  const Problem& problem() const override { return problem_; }
  bool empty() const override { return params.m == 0 || params.n == 0 || params.batch == 0; }
  Pointers pointers() const override;
  ProblemPtr rounded() const override;
  uint64_t route_key() const override;

  const Shape& shape() const { return problem_.shape(); }
  const GemmKind& kind() const { return shape().kind; }
  bool has_separate_halves() const { return b_up_ != nullptr || bias_up_ != nullptr; }

  // Throws a Refusal if a gated pair's halves, or siblings, are too far apart.
  GemmParams params_at(const Pointers& at, void* scratch_memory) const;

  GemmParams params;

 private:
  void read_siblings(const tilehound_gemm_args& args);

  GemmProblem problem_;
  const void* b_up_ = nullptr;
  const void* bias_up_ = nullptr;
  std::array<const void*, kLaterSiblings> siblings_{};  // The later ones' weights.
};

inline const GemmCall& as_gemm(const Call& call) { return static_cast<const GemmCall&>(call); }

}  // namespace tilehound::gemm
