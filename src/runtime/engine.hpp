// What stands behind a tilehound_context: it takes a call to a kernel, launches it, and keeps count.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "gpu/handles.hpp"
#include "runtime/kernels.hpp"
#include "runtime/vendor_plans.hpp"

namespace tilehound::runtime {

// Thread-safe.
class Engine {
 public:
  explicit Engine(const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // These throw a Refusal if no kernel is at hand.
  Choice<Gemm> gemm(const Call& call, CUstream stream);
  tilehound_choice choice(const Call& call);
  void attend(const AttentionCall& call, CUstream stream);
  tilehound_choice choice(const AttentionCall& call);

  // For a caller that has a GEMM of its own to fall back on: it launches only what tuning found fastest, and
  // compiles and counts nothing. The call is not empty. With Source::kNone nothing was launched; if there is
  // no miss either, a baseline won the problem and cannot be run from here.
  using AlgorithmFilter = bool (*)(const vendor::Algorithm& algorithm);
  Choice<Gemm> gemm_if_tuned(const Call& call, CUstream stream, AlgorithmFilter allowed);

  tilehound_winner winner(const Call& call) const { return loaded_->gemm.router().winner(call); }
  tilehound_stats stats() const;

 private:
  // All that holds something on the GPU, and so is made and destroyed inside its context.
  struct Loaded {
    Kernels<Gemm> gemm;
    Kernels<Attention> attention;
    VendorPlans vendor;
  };

  Engine(const Options& options, const std::optional<db::Database>& database);

  const Constraints& constraints() const { return loaded_->gemm.catalog().constraints(); }
  const VendorPlan* vendor_plan(const Call& call, std::span<const Tuned<Gemm>> covering) const;
  Prepared<Attention> prepare(const AttentionCall& call);
  [[noreturn]] void refuse(const AttentionCall& call, const Choice<Attention>& choice) const;
  template <class Op>
  Choice<Op> counted(const Choice<Op>& choice);

  Warnings warnings_;
  gpu::Context context_;
  gpu::Device device_;
  std::unique_ptr<Loaded> loaded_;

  static constexpr size_t kSources = static_cast<size_t>(Source::kCublasLt) + 1;
  static constexpr size_t kMisses = static_cast<size_t>(Miss::kScratch) + 1;
  // On cache lines of their own, so that counting does not slow the threads that read the members above.
  alignas(64) std::array<std::array<std::atomic<uint64_t>, kMisses>, kSources> calls_{};
};

}  // namespace tilehound::runtime
