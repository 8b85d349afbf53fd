#include "ops/gemm/trial.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/gemm/constraints.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/trial_baselines.hpp"
#include "ops/gemm/trial_checks.hpp"
#include "ops/gemm/vendor_call.hpp"

namespace tilehound::gemm {
namespace {

static_assert(kMaxScratchBytes <= kWorkspaceBytes);

TensorViews tensors_of(const GemmKind& kind, const GemmParams& call) {
  const auto matrix = [&](const void* data, int rows, int columns, bool row_major, i64 leading, i64 stride) {
    const i64 down = row_major ? leading : 1;
    const i64 across = row_major ? 1 : leading;
    return call.batch == 1
               ? TensorView{gpu::address(data), {rows, columns}, {down, across}}
               : TensorView{gpu::address(data), {call.batch, rows, columns}, {stride, down, across}};
  };
  TensorViews tensors = {matrix(call.a, call.m, call.k, kind.a_k_major, call.lda, call.stride_a),
                         matrix(call.b, call.k, call.n, !kind.b_k_major, call.ldb, call.stride_b)};
  if (kind.bias) tensors.push_back({gpu::address(call.bias), {call.n}, {1}});
  tensors.push_back(matrix(call.d, call.m, call.n, true, call.ldd, call.stride_d));
  return tensors;
}

class GemmTrial final : public TensorTrial {
 public:
  GemmTrial(const Shape& shape, Workbench& workbench)
      : shape_(shape), workbench_(workbench), checker_(shape, workbench), first_set_(checker_.reserve(1)) {}

  void constrain(const Constraints& constraints) override {
    constraints_ = constraints;
    // cuBLAS takes no target beyond the GPU's SMs.
    constraints_.sms = std::min(constraints.sms, workbench_.device().sms);
  }

  std::string cannot_run(const jit::Cubin& cubin) override {
    try {
      const auto& kernel = workbench_.loaded<Kernel>(cubin);
      if (const char* reason = gemm::cannot_run(kernel.description(), shape_.kind, params(0))) return reason;
      if (const char* reason = violation(constraints_, kernel.description(), shape_)) return reason;
      const size_t scratch = kernel.scratch_bytes(params(0));
      if (scratch <= kMaxScratchBytes) return "";
      return formatted("it needs {} bytes of scratch memory; the limit is {}", scratch, kMaxScratchBytes);
    } catch (const Error& error) {
      if (error.cause() == Cause::kOutOfMemory) throw;
      return error.what();
    }
  }

  Usage usage(const jit::Cubin& cubin) override {
    const size_t scratch = workbench_.loaded<Kernel>(cubin).scratch_bytes(params(0));
    return Usage::of(scratch, scratch > 0 ? 2 : 1);  // A second kernel adds up what goes through scratch.
  }

  void fill_operands(int sets) override {
    first_set_ = checker_.reserve(sets);
    const OperandLayout& layout = checker_.layout();
    layout.fill_inputs(first_set_, sets);
    for (int set = 0; shape_.kind.grouped && set < sets; ++set)
      layout.copy_group_ends(typical_group_ends(shape_), params(set).group_ends);
    for (int set = 0; shape_.kind.is_packed() && set < sets; ++set)
      checker_.write_weights(layout.dense_gemm(first_set_ + set * layout.bytes(), 1, 1),
                             check::Weights::kRandom);
    // cublasGemmEx reads its C from D.
    if (shape_.kind.reads_c) layout.fill_normal(OperandLayout::kD, first_set_, sets);
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(params(set), workbench_.stream(), constraints_.sms);
    };
  }

  std::vector<check::Span> outputs(int set) const override {
    const OperandLayout::Region& d = checker_.layout()[OperandLayout::kD];
    return {{params(set).d, d.data_end() - d.data()}};
  }

  std::vector<BaselineChoices> baselines() override {
    if (shape_.kind.is_packed()) return {};
    vendor::Matmul matmul = vendor_matmul(shape_.kind, params(0));
    matmul.sm_target = constraints_.sms;
    if (const vendor::Blas* blas = workbench_.blas()) blas->set_sm_target(constraints_.sms);
    return find_baselines(
        shape_, matmul, [this](int set) { return params(set); }, workbench_);
  }

  std::string check(Check check, const jit::Cubin& cubin) override {
    const auto& kernel = workbench_.loaded<Kernel>(cubin);
    const auto enqueue = [&](const GemmParams& call) {
      kernel.launch(call, workbench_.stream(), constraints_.sms);
    };
    const GemmLaunch& launch = kernel.description();
    return checker_.run(check, {enqueue, kernel.scratch_bytes(params(0)), launch.separate_halves != 0,
                                launch.takes_siblings != 0 ? launch.tile_n : 0});
  }

  TensorViews tensors(int set) const override { return tensors_of(shape_.kind, params(set)); }

  std::string check(Check check, const TensorCall& call) override {
    const auto enqueue = [&](const GemmParams& gemm) { call(tensors_of(shape_.kind, gemm)); };
    return checker_.run(check, {.enqueue = enqueue, .takes_alpha = false});
  }

 private:
  GemmParams params(int set) const {
    return checker_.layout().call(first_set_ + set * checker_.layout().bytes());
  }

  Shape shape_;
  Constraints constraints_;
  Workbench& workbench_;
  Checker checker_;
  std::byte* first_set_;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<GemmTrial>(shape, workbench);
}

}  // namespace tilehound::gemm
