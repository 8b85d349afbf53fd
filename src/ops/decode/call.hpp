// tilehound_decode_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/decode/problem.hpp"

namespace tilehound::decode {

class DecodeCall final : public Call {
 public:
  DecodeCall(const tilehound_decode_args* given, Purpose purpose);

  const DecodeProblem& problem() const override { return problem_; }
  bool empty() const override { return params_.tokens == 0; }
  Pointers pointers() const override;
  ProblemPtr rounded() const override { return problem_.with_tokens(params_.tokens); }
  uint64_t route_key() const override;

  // The weights stay where the call had them.
  DecodeParams params_at(const Pointers& at, void* scratch_memory) const;

 private:
  void read_weights(const tilehound_decode_args& args, Purpose purpose);
  void read_cache(const tilehound_decode_args& args, Purpose purpose);
  void read_pages(const tilehound_decode_args& args, Purpose purpose);

  DecodeParams params_;
  DecodeProblem problem_;
};

}  // namespace tilehound::decode
