// The correctness checks of a GEMM, for anything that can make the call.
#pragma once

#include <functional>
#include <string>

#include "ops/gemm/trial_operands.hpp"
#include "ops/trial.hpp"

namespace tilehound::gemm {

// How far a sum of `k` products of standard normal values may be off, if it was accumulated in fp32.
double accumulation_bound(int64_t k);
// The same for what the kind promises: more for f32, and less for TF32 and FP8.
double accumulation_bound(const GemmKind& kind, int64_t k);

// All of D, unless that would take the reference more than 2^34 products.
check::Sample reference_sample(const Shape& shape);

// An alpha of two bits that keeps the exact checks' sums below `limit`, by default within fp16's range.
float exact_alpha(int64_t k, double limit = 60'000);

struct Examinee {
  std::function<void(const GemmParams&)> enqueue;  // On the workbench's stream.
  size_t scratch_bytes = 0;
  bool separate_halves = false;  // As in GemmLaunch.
  int sibling_width = 0;         // What each must be a multiple of. 0 if it takes none.
  bool takes_alpha = true;       // Otherwise alpha is 1.
};

class Checker {
 public:
  // Throws Cause::kOutOfMemory if the operands do not fit on the GPU.
  Checker(const Shape& shape, Workbench& workbench);

  const OperandLayout& layout() const { return layout_; }
  // The first of `sets` sets of operands in the arena.
  std::byte* reserve(int sets);

  // Enqueues new values for a packed B, and returns the call that knows them.
  check::DenseGemm write_weights(check::DenseGemm gemm, check::Weights weights);

  // What the examinee got wrong; empty if nothing.
  std::string run(Check check, const Examinee& examinee);

 private:
  std::string check_integers(bool spikes, std::byte* set, const check::DenseGemm& gemm,
                             const Examinee& examinee);
  std::string check_siblings(std::byte* set, const Examinee& examinee);
  std::string check_extremes(std::byte* set, const Examinee& examinee);
  std::string check_random(std::byte* set, const Examinee& examinee);
  std::string check_new_values(std::byte* set, const Examinee& examinee);
  std::string check_late_writer(std::byte* set, const Examinee& examinee);

  check::DenseGemm new_gemm(std::byte* set, float alpha, float beta);
  check::DenseGemm exact_gemm(std::byte* set, const Examinee& examinee);
  check::IntegerInputs new_integers(bool spikes);
  void write_integers(check::DenseGemm gemm, const check::IntegerInputs& inputs);
  void compare_exactly(const check::DenseGemm& gemm, const check::IntegerInputs& inputs,
                       check::Findings* findings);

  void poison(std::byte* set, const Examinee& examinee) const;
  void call_watched(std::byte* set, const check::DenseGemm& gemm, const Examinee& examinee,
                    check::Findings* findings) const;
  std::string describe_findings() const;

  Shape shape_;
  Workbench& workbench_;
  OperandLayout layout_;
  CUfunction write_;
  CUfunction write_late_;
  CUfunction tabulate_;
  CUfunction compare_exactly_;
  CUfunction compare_closely_;
  CUfunction compare_with_reference_;
  CUfunction require_finite_;
};

}  // namespace tilehound::gemm
