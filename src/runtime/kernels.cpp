#include "runtime/kernels.hpp"

#include "jit/compiler.hpp"

namespace tilehound::runtime {
namespace {

std::string explain(Miss miss, std::string_view tokens) {
  switch (miss) {
    case Miss::kOutOfRange:
      return formatted("no winner covers this {}", tokens);
    case Miss::kOperands:
      return "the winner cannot take these pointers or strides";
    case Miss::kScratch:
      return "the winner needs more scratch memory";
    default:
      return "it has no winner on this GPU";
  }
}

}  // namespace

template <class Op>
Kernels<Op>::Kernels(const db::Snapshot& snapshot, const gpu::Device& device, const Options& options,
                     CompilePolicy policy, Warnings& warnings)
    : device_(device),
      catalog_(snapshot, device, options.mode, gpu::driver_version(), warnings, options.constraints) {
  if (policy != CompilePolicy::kOff) {
    builder_.emplace(device, policy == CompilePolicy::kBackground, jit::compile, warnings);
  }
  router_.emplace(catalog_, builder_ ? &*builder_ : nullptr, device, options.mode);
}

template <class Op>
Prepared<Op> Kernels<Op>::prepare(const Call& call, std::span<const Tuned<Op>> covering) {
  const auto load = [&](Scratch scratch) -> Prepared<Op> {
    const Choice<Op> choice = router_->choose(call, covering, scratch);
    if (choice.binary == nullptr) return {choice};
    const typename Op::Kernel& kernel = choice.binary->kernel(device_);
    return {choice, &kernel, kernel.scratch_bytes(call.params)};
  };
  // A kernel that can use scratch memory often needs none at this size, so it is asked even if there is none.
  const Prepared<Op> best = load(Scratch::kAllowed);
  return best.scratch_bytes <= call.scratch_bytes ? best : load(Scratch::kNone);
}

template <class Op>
void Kernels<Op>::refuse(const Call& call, const Choice<Op>& choice) const {
  std::string way_out =
      "compiling is off; tune it and export again, or set compile to TILEHOUND_COMPILE_SYNC";
  if (choice.build != nullptr) {
    const bool failed = choice.build->finished() && choice.build->binary() == nullptr;
    way_out = failed                      ? "none could be compiled: " + choice.build->failure()
              : builder_->in_background() ? "one is being compiled; call again later"
                                          : "neither does any that can be compiled; split the call";
  }
  if (const Constraints& constraints = catalog_.constraints(); constraints.any()) {
    way_out +=
        formatted(" (constraints: {}; these may need A and B aligned to 16 bytes)", describe(constraints));
  }
  throw Refusal(TILEHOUND_NO_KERNEL,
                formatted("no kernel for {} on {}: {}, no stored kernel takes the call, and {}",
                          Op::describe(call), device_.name, explain(choice.miss, Op::kTokens), way_out));
}

template class Kernels<Gemm>;
template class Kernels<Attention>;

}  // namespace tilehound::runtime
