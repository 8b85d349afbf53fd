// What computes a call: a compiled candidate, with any number of kernels and launches. All is thread-safe,
// and only load() allocates.
#pragma once

#include <cuda.h>

#include <optional>

#include "ops/call.hpp"

namespace tilehound {

// What a call is held to, besides its result.
struct Demands {
  Constraints constraints;
  bool scratch = true;  // Whether kernels that may need scratch memory are in the running.
  int largest_cluster = gpu::kLargestCluster;  // A green context may have room only for smaller ones.
};

// A solution in one context of the GPU. It takes only calls that its Solution can run.
class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual size_t scratch_bytes(const Call& call) const = 0;
  // `at` are aligned as well as the call's own pointers. An `sm_limit` of 0 is none.
  virtual void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
                      int sm_limit) const = 0;
};

// Needs no GPU until it is loaded.
class Solution {
 public:
  virtual ~Solution() = default;

  // For a call of its own operation.
  virtual bool can_run(const Call& call, const Demands& demands, const gpu::Device& device) const = 0;
  // Into the current context, whose SMs `device` counts.
  virtual std::unique_ptr<Launcher> load(const gpu::Device& device) const = 0;
};

// A baseline that beat the winner of one problem.
class VendorSolution {
 public:
  virtual ~VendorSolution() = default;

  // Nothing unless the call is the very one that was measured. Its speed is known for no other.
  virtual std::optional<size_t> scratch_bytes(const Call& call, const Pointers& at) const = 0;
  // False, with nothing launched, if the vendor refuses.
  virtual bool launch(const Call& call, const Pointers& at, void* scratch, CUstream stream) const = 0;
};

}  // namespace tilehound
