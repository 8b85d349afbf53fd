// All of a context's kernels for one operation. It is made and destroyed inside the GPU's context.
#pragma once

#include <optional>

#include "runtime/router.hpp"

namespace tilehound::runtime {

// A choice whose kernel is on the GPU, and fits the call's scratch memory.
template <class Op>
struct Prepared {
  Choice<Op> choice;
  const typename Op::Kernel* kernel = nullptr;  // Null if none is at hand.
  size_t scratch_bytes = 0;
};

// Thread-safe.
template <class Op>
class Kernels {
 public:
  using Call = typename Op::Call;

  // `device` and `warnings` must outlive it.
  Kernels(const db::Snapshot& snapshot, const gpu::Device& device, const Options& options,
          CompilePolicy policy, Warnings& warnings);

  const Catalog<Op>& catalog() const { return catalog_; }
  const Router<Op>& router() const { return *router_; }
  uint64_t compiled() const { return builder_ ? builder_->compiled() : 0; }

  // `covering` is the catalog's for this call.
  Prepared<Op> prepare(const Call& call, std::span<const Tuned<Op>> covering);

  // For a choice without a kernel: throws a Refusal that says why, and what to do.
  [[noreturn]] void refuse(const Call& call, const Choice<Op>& choice) const;

 private:
  const gpu::Device& device_;
  Catalog<Op> catalog_;
  std::optional<Builder<Op>> builder_;
  std::optional<Router<Op>> router_;
};

}  // namespace tilehound::runtime
