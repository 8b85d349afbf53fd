// cuBLASLt's algorithms for the problems on which tuning found them faster than tilehound's winner.
#pragma once

#include <unordered_map>

#include "runtime/catalog.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::runtime {

struct VendorPlan {
  vendor::LtMatmul matmul;
  vendor::Algorithm algorithm;
  size_t scratch_bytes = 0;

  // False, with nothing launched, if cuBLASLt refuses.
  bool launch(const Call& call, CUstream stream) const;
};

// Whether the call is the very one that was measured: the same M, no padding, and pointers as an allocator
// gives them. An algorithm's speed, and whether it runs at all, is known for no other.
bool is_as_tuned(const Call& call, const gemm::Shape& tuned);

// It never changes once it is made.
class VendorPlans {
 public:
  VendorPlans() = default;

  // Loads cuBLASLt only if a winner has a recipe. All is prepared here, because a call may be inside a
  // capture, where cuBLASLt cannot start up. What goes wrong is a warning.
  VendorPlans(const Catalog<Gemm>& catalog, Warnings& warnings);

  // Null if the winner's own kernel is to run.
  const VendorPlan* find(const Call& call, const Tuned<Gemm>& winner) const;

 private:
  std::unordered_map<const Tuned<Gemm>*, VendorPlan> plans_;
};

}  // namespace tilehound::runtime
