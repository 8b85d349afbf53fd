// cuBLASLt's algorithms for the problems on which tuning found them faster than tilehound's winner.
#pragma once

#include "ops/gemm/call.hpp"
#include "ops/operation.hpp"

namespace tilehound::gemm {

// It loads cuBLASLt only when it is given a recipe.
VendorFactory open_cublaslt();

// Whether the call is the very one that was measured: the same M, no padding, and pointers as an allocator
// gives them. An algorithm's speed, and whether it runs at all, is known for no other.
bool is_as_tuned(const GemmCall& call, const Pointers& at, const Shape& tuned);

}  // namespace tilehound::gemm
