// A compiled candidate. Choosing one needs no GPU; it goes onto the GPU when a call first uses it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "ops/operation.hpp"

namespace tilehound::runtime {

// A CUDA context on an engine's GPU.
struct Site {
  CUcontext context = nullptr;
  bool primary = true;
  gpu::Device device;  // With the SMs and clusters that the context has.

  int largest_cluster() const {
    int size = gpu::kLargestCluster;
    while (!primary && size > 1 && device.clusters[size] == 0) --size;
    return size;
  }
};

// Thread-safe.
class Binary {
 public:
  Binary(const Operation& operation, std::string config, const jit::CubinPtr& cubin)
      : operation_(operation),
        config_(std::move(config)),
        solution_(operation.read_solution(cubin, config_)) {}

  ~Binary() {
    // Another context may be gone by now, and takes its modules with it.
    for (auto& [site, launcher] : loaded_) {
      if (launcher.get() != primary_) static_cast<void>(launcher.release());
    }
  }

  const std::string& config() const { return config_; }

  bool can_run(const Call& call, const Demands& demands, const gpu::Device& device) const {
    return &call.problem().operation() == &operation_ && solution_->can_run(call, demands, device);
  }

  // Loads it into the site's context, which is current, the first time. It then stays, because a graph may
  // have captured it.
  const Launcher& launcher(const Site& site) const {
    if (const Launcher* known = primary_.load(std::memory_order_acquire); known != nullptr && site.primary)
      return *known;
    const std::lock_guard lock(loading_);
    std::unique_ptr<Launcher>& launcher = loaded_[&site];
    if (!launcher) launcher = solution_->load(site.device);
    if (site.primary) primary_.store(launcher.get(), std::memory_order_release);
    return *launcher;
  }

 private:
  const Operation& operation_;
  std::string config_;
  std::unique_ptr<Solution> solution_;
  mutable std::atomic<const Launcher*> primary_ = nullptr;
  mutable std::mutex loading_;
  mutable std::map<const Site*, std::unique_ptr<Launcher>> loaded_;
};

}  // namespace tilehound::runtime
