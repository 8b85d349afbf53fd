// Where a trial's operands lie in the workbench's arena, and the checks of a kernel on them.
#pragma once

#include <array>
#include <string>

#include "check/attention.h"
#include "ops/attention/kernel.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"

namespace tilehound::attention {

class Checker {
 public:
  // Throws Cause::kOutOfMemory if one set of operands does not fit on the GPU.
  Checker(const Shape& shape, Workbench& workbench);

  // Enqueues normal values and full lengths for `sets` sets of operands.
  void fill_operands(int sets);
  // The dense call on one of them, without a log-sum-exp.
  AttentionParams timed_call(int set) const;

  std::string run(Check check, const Kernel& kernel);
  // Normal inputs, for a call that has the usual scale, no log-sum-exp and no scratch memory.
  std::string run_plain(Check check, const std::function<void(const AttentionParams&)>& enqueue);

 private:
  // A set has these in this order, with a guard band on each side of each.
  enum Operand {
    kQ,
    kK,
    kV,
    kQueryStarts,
    kKeyStarts,
    kSinks,
    kKeyRanges,
    kKeyLengths,
    kBlockTable,
    kCacheFactors,
    kO,
    kLogSumExp,
    kOperands
  };

  struct Region {
    size_t begin = 0;  // Of the guard band before it, in bytes from the start of the set.
    size_t bytes = 0;

    size_t data() const { return begin + kGuardBytes; }
    size_t end() const { return (ceil_div(data() + bytes, kGuardBytes) + 1) * kGuardBytes; }
  };

  size_t set_bytes() const { return regions_[kLogSumExp].end(); }
  void reserve(int sets);
  AttentionParams call_on(std::byte* set) const;
  check::AttentionCase new_case(std::byte* set);
  void fill_normal(std::byte* first_set, int sets);

  std::string check_edges(std::byte* set, const check::AttentionCase& test, const Kernel& kernel);
  std::string check_late_writer(const Kernel& kernel);
  template <class Examinee>
  std::string check_random(std::byte* set, const check::AttentionCase& test, const Examinee& kernel);

  check::AttentionCase edge_case(std::byte* set);
  void write_edges(const check::AttentionCase& test) const;
  std::string compare_edges(const check::AttentionCase& test, check::Findings* findings) const;
  void poison(std::byte* set, size_t scratch_bytes) const;
  template <class Examinee>
  void call_watched(std::byte* set, const AttentionParams& call, const Examinee& kernel,
                    check::Findings* findings) const;
  std::string describe_findings(const AttentionParams& call) const;

  Shape shape_;
  Workbench& workbench_;
  std::array<Region, kOperands> regions_;
  std::byte* first_set_ = nullptr;
  CUfunction write_tables_;
  CUfunction write_edges_;
  CUfunction compare_edges_;
  CUfunction compare_with_reference_;
};

}  // namespace tilehound::attention
