#include "ops/gemm/vendor_solution.hpp"

#include "ops/gemm/vendor_call.hpp"

namespace tilehound::gemm {
namespace {

bool is_as_allocated(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 256 == 0; }

bool lie_alike(const Scales& given, const Scales& dense) {
  return given.line_stride == dense.line_stride && given.block_stride == dense.block_stride &&
         given.batch_stride == dense.batch_stride;
}

class LtSolution final : public VendorSolution {
 public:
  LtSolution(const Shape& shape, vendor::LtMatmul matmul, const vendor::Algorithm& algorithm,
             size_t scratch_bytes)
      : shape_(shape), matmul_(std::move(matmul)), algorithm_(algorithm), scratch_bytes_(scratch_bytes) {}

  std::optional<size_t> scratch_bytes(const Call& call, const Pointers& at) const override {
    return is_as_tuned(as_gemm(call), at, shape_) ? std::optional(scratch_bytes_) : std::nullopt;
  }

  bool launch(const Call& call, const Pointers& at, void* scratch, CUstream stream) const override {
    if (scratch_bytes_ == 0) scratch = nullptr;
    if (!is_as_allocated(scratch)) return false;
    try {
      matmul_.multiply(algorithm_, vendor_operands(as_gemm(call).params_at(at, nullptr)),
                       {scratch, scratch_bytes_}, stream);
      return true;
    } catch (const Error& error) {
      if (error.cause() != Cause::kUnavailable) throw;
      return false;
    }
  }

 private:
  Shape shape_;
  vendor::LtMatmul matmul_;
  vendor::Algorithm algorithm_;
  size_t scratch_bytes_;
};

}  // namespace

bool is_as_tuned(const GemmCall& call, const Pointers& at, const Shape& tuned) {
  const GemmParams& params = call.params;
  const GemmParams dense = dense_call(tuned);
  return call.shape() == tuned && params.lda == dense.lda && params.stride_a == dense.stride_a &&
         params.ldb == dense.ldb && params.stride_b == dense.stride_b && params.ldd == dense.ldd &&
         params.stride_d == dense.stride_d &&
         (!call.kind().reads_c || (params.ldc == dense.ldc && params.stride_c == dense.stride_c)) &&
         lie_alike(params.a_scales, dense.a_scales) && lie_alike(params.b_scales, dense.b_scales) &&
         std::ranges::all_of(at, is_as_allocated);
}

VendorFactory open_cublaslt() {
  return [lt = std::optional<vendor::Lt>()](
             const Problem& problem, std::string_view recipe,
             std::string_view version) mutable -> std::unique_ptr<VendorSolution> {
    const std::optional<vendor::Algorithm> algorithm = vendor::parse_recipe(recipe);
    if (!algorithm) return nullptr;
    if (const std::string present = vendor::cublas_version(); version != present)
      fail(Cause::kUnavailable, "this is {}, so tune again", present);
    const Shape& shape = *shape_of(problem);
    // Its GELU cancels to 0 for negative arguments, and so would not pass the referee.
    if (!vendor::sums_in_fp32(*algorithm) || shape.kind.formula.uses(Op::kGeluTanh)) return nullptr;
    if (!lt) lt.emplace();
    const vendor::LtMatmul matmul(*lt, vendor_matmul(shape.kind, dense_call(shape)));
    const std::optional<size_t> bytes = matmul.workspace_needed(*algorithm);
    return bytes ? std::make_unique<LtSolution>(shape, matmul, *algorithm, *bytes) : nullptr;
  };
}

}  // namespace tilehound::gemm
