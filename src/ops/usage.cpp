#include "ops/usage.hpp"

#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/workbench.hpp"

namespace tilehound {

Usage usage_of(const Problem& problem, const jit::Cubin& kernel, Workbench& workbench) {
  constexpr double kBytesInMib = 1 << 20;
  size_t scratch = 0;
  if (const gemm::Shape* shape = gemm::shape_of(problem)) {
    scratch = workbench.loaded<gemm::Kernel>(kernel).scratch_bytes(gemm::dense_call(*shape));
  } else if (const attention::Shape* heads = attention::shape_of(problem)) {
    scratch = workbench.loaded<attention::Kernel>(kernel).scratch_bytes(attention::dense_call(*heads));
  }
  // What goes through scratch is added up by a second kernel.
  return {.workspace_mib = static_cast<double>(scratch) / kBytesInMib, .kernels = scratch > 0 ? 2.0 : 1.0};
}

}  // namespace tilehound
