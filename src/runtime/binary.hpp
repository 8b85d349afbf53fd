// A compiled kernel. Choosing one needs no GPU; it goes onto the GPU when a call first uses it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/operations.hpp"

namespace tilehound::runtime {

// Thread-safe.
template <class Op>
class Binary {
 public:
  Binary(std::string config, jit::CubinPtr cubin)
      : config_(std::move(config)), cubin_(std::move(cubin)), launch_(Op::read_launch(*cubin_)) {}

  const std::string& config() const { return config_; }
  std::string_view family() const { return std::string_view(config_).substr(0, config_.find(':')); }
  const typename Op::Launch& description() const { return launch_; }

  bool takes(const typename Op::Call& call, Scratch scratch) const {
    return (scratch == Scratch::kAllowed || launch_.max_parts <= 1) && Op::takes(launch_, call);
  }

  // Loads it into the current context the first time. It then stays, because a graph may have captured it.
  const typename Op::Kernel& kernel(const gpu::Device& device) const {
    if (!loaded_.load(std::memory_order_acquire)) {
      const std::lock_guard lock(loading_);
      if (!kernel_) kernel_.emplace(*cubin_, device);
      loaded_.store(true, std::memory_order_release);
    }
    return *kernel_;
  }

 private:
  std::string config_;
  jit::CubinPtr cubin_;
  typename Op::Launch launch_;
  mutable std::atomic<bool> loaded_ = false;
  mutable std::mutex loading_;
  mutable std::optional<typename Op::Kernel> kernel_;
};

}  // namespace tilehound::runtime
