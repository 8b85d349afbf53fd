#include "runtime/vendor_plans.hpp"

#include <algorithm>

#include "ops/gemm/vendor_call.hpp"

namespace tilehound::runtime {
namespace {

bool is_as_allocated(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 256 == 0; }

bool lie_alike(const Scales& given, const Scales& dense) {
  return is_as_allocated(given.data) && given.line_stride == dense.line_stride &&
         given.block_stride == dense.block_stride && given.batch_stride == dense.batch_stride;
}

}  // namespace

bool VendorPlan::launch(const Call& call, CUstream stream) const {
  const GemmParams& params = call.params;
  const vendor::Workspace workspace{scratch_bytes > 0 ? params.scratch : nullptr, scratch_bytes};
  try {
    matmul.multiply(algorithm, gemm::vendor_operands(params), workspace, stream);
    return true;
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
    return false;
  }
}

bool is_as_tuned(const Call& call, const gemm::Shape& tuned) {
  const GemmParams& params = call.params;
  const GemmParams dense = gemm::dense_call(tuned);
  return call.shape() == tuned && params.lda == dense.lda && params.stride_a == dense.stride_a &&
         params.ldb == dense.ldb && params.stride_b == dense.stride_b && params.ldd == dense.ldd &&
         params.stride_d == dense.stride_d &&
         (!call.kind.reads_c || (params.ldc == dense.ldc && params.stride_c == dense.stride_c)) &&
         lie_alike(params.a_scales, dense.a_scales) && lie_alike(params.b_scales, dense.b_scales) &&
         std::ranges::all_of(std::array<const void*, 5>{params.a, params.b, params.c, params.bias, params.d},
                             is_as_allocated);
}

VendorPlans::VendorPlans(const Catalog<Gemm>& catalog, Warnings& warnings) {
  std::optional<vendor::Lt> lt;
  try {
    for (const Tuned<Gemm>& winner : catalog.winners()) {
      const std::optional<vendor::Algorithm> algorithm = vendor::parse_recipe(winner.vendor_recipe);
      if (!algorithm) continue;
      if (const std::string version = vendor::cublas_version(); winner.vendor_version != version) {
        warnings.once(
            formatted("{} won some problems, but this is {}; tilehound's own kernels run them until you "
                      "tune again",
                      winner.vendor_version, version));
        continue;
      }
      if (!lt) lt.emplace();
      const vendor::LtMatmul matmul(*lt,
                                    gemm::vendor_matmul(winner.shape.kind, gemm::dense_call(winner.shape)));
      if (const std::optional<size_t> bytes = matmul.workspace_needed(*algorithm)) {
        plans_.emplace(&winner, VendorPlan{matmul, *algorithm, *bytes});
      }
    }
  } catch (const Error& error) {
    warnings.once(
        formatted("cuBLASLt won some problems, but tilehound's own kernels run them: {}", error.what()));
  }
}

const VendorPlan* VendorPlans::find(const Call& call, const Tuned<Gemm>& winner) const {
  const auto place = plans_.find(&winner);
  if (place == plans_.end() || !is_as_tuned(call, winner.shape)) return nullptr;
  const size_t needed = place->second.scratch_bytes;
  const bool has_room = needed == 0 || (needed <= call.scratch_bytes && is_as_allocated(call.params.scratch));
  return has_room ? &place->second : nullptr;
}

}  // namespace tilehound::runtime
