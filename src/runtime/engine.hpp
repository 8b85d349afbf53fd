// What stands behind a tilehound_context: it makes a call's plan, runs it, and keeps count.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "gpu/handles.hpp"
#include "runtime/options.hpp"
#include "runtime/router.hpp"

namespace tilehound::runtime {

// A call that has been routed, with its kernel on the GPU.
struct Plan {
  Choice choice;  // With Source::kNone nothing is launched. If there is no miss either, the call is empty.
  const Launcher* launcher = nullptr;
  size_t scratch_bytes = 0;
  const Site* site = nullptr;
  Scope scope = Scope::kAnyKernel;
};

// Thread-safe.
class Engine {
 public:
  explicit Engine(const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // For the current context, and at most so much scratch memory. Under Scope::kAnyKernel, it throws a Refusal
  // if no kernel is at hand.
  Plan plan(const Call& call, size_t scratch_bytes, Scope scope = Scope::kAnyKernel);

  // The plan is the call's, and `scratch` has the bytes that it asks for. Returns what was launched.
  Choice run(const Plan& plan, const Call& call, const Pointers& at, Workspace scratch, CUstream stream);

  // Both at once, on the call's own pointers.
  Choice launch(const Call& call, CUstream stream, Scope scope = Scope::kAnyKernel);

  std::optional<policy::Estimate> estimate(const Plan& plan, const Call& call) const {
    return plan.site->primary ? router_->estimate(call, plan.choice) : std::nullopt;
  }

  std::optional<policy::Estimate> forecast(const Call& call) const { return router_->forecast(call); }

  // Compiles, loads and counts nothing.
  tilehound_winner winner(const Call& call) const;

  tilehound_stats stats() const;

 private:
  Engine(const Options& options, const std::optional<db::Database>& database);

  const Site& site_of(CUstream stream);
  // These act in the site's context, which is current. `at` is null to keep the vendor out.
  Plan plan_at(const Site& site, const Call& call, const Pointers* at, size_t scratch_bytes, Scope scope);
  Choice run_at(const Plan& plan, const Call& call, const Pointers& at, Workspace scratch, CUstream stream);
  void require_kernel(const Plan& plan, const Call& call) const;

  Warnings warnings_;
  gpu::Context context_;
  Site primary_;
  std::mutex sites_mutex_;
  std::map<unsigned long long, Site> other_sites_;  // By the context's id, which is never used again.

  // These hold something on the GPU, and so are made and destroyed inside its context.
  std::optional<Catalog> catalog_;
  std::optional<Builder> builder_;
  std::unique_ptr<Router> router_;

  static constexpr size_t kSources = static_cast<size_t>(Source::kCublasLt) + 1;
  static constexpr size_t kMisses = static_cast<size_t>(Miss::kSlower) + 1;
  // On cache lines of their own, so that counting does not slow the threads that read the members above.
  alignas(64) std::array<std::array<std::atomic<uint64_t>, kMisses>, kSources> calls_{};
};

}  // namespace tilehound::runtime
