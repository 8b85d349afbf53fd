// An operation's read_call and read_solution, from the little in which operations differ.
#pragma once

#include "ops/arguments.hpp"
#include "ops/solution.hpp"

namespace tilehound {

template <class TypedCall, class Args>
std::unique_ptr<Call> read_call_as(const void* args) {
  return std::make_unique<TypedCall>(static_cast<const Args*>(args), Purpose::kLaunch);
}

// `Rules` holds what a cubin says of its launch. It has the functions of a Solution and a Launcher for a
// TypedCall: can_run(), and scratch_bytes() and launch(), which are static and take the Kernel first.
template <class TypedCall, class Kernel, class Rules>
class CubinSolution final : public Solution {
 public:
  CubinSolution(jit::CubinPtr cubin, Rules rules) : cubin_(std::move(cubin)), rules_(std::move(rules)) {}

  bool can_run(const Call& call, const Demands& demands, const gpu::Device& device) const override {
    return rules_.can_run(static_cast<const TypedCall&>(call), demands, device);
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<Loaded>(*cubin_, device);
  }

 private:
  class Loaded final : public Launcher {
   public:
    Loaded(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

    size_t scratch_bytes(const Call& call) const override {
      return Rules::scratch_bytes(kernel_, static_cast<const TypedCall&>(call));
    }

    void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
                int sm_limit) const override {
      Rules::launch(kernel_, static_cast<const TypedCall&>(call), at, scratch, stream, sm_limit);
    }

   private:
    Kernel kernel_;
  };

  jit::CubinPtr cubin_;
  Rules rules_;
};

// For Rules that are only a launch description.
template <class TypedCall, class Kernel, class Rules, auto kReadLaunch>
std::unique_ptr<Solution> read_solution_as(const jit::CubinPtr& cubin, std::string_view /*config*/) {
  return std::make_unique<CubinSolution<TypedCall, Kernel, Rules>>(cubin, Rules{kReadLaunch(*cubin)});
}

}  // namespace tilehound
