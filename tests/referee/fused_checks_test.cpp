// The checks of the newer types and epilogues, tested against cuBLASLt: doing the problem, and doing a near
// miss.
#include <gtest/gtest.h>

#include "base/format.hpp"
#include "ops/gemm/trial_checks.hpp"
#include "ops/gemm/vendor_call.hpp"
#include "support/gpu.hpp"

namespace tilehound::gemm {
namespace {

class GpuFusedChecks : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (workbench_.emplace(0).lt() == nullptr) GTEST_SKIP() << "cuBLAS is not installed";
    if (workbench_->device().compute != 90) GTEST_SKIP() << "cuBLASLt has all these kinds only on sm_90";
  }

  // What the checks of `shape` say of cuBLASLt's work on `done`.
  std::string faults(const Shape& shape, const GemmKind& done) {
    const vendor::LtMatmul prepared(*workbench_->lt(), vendor_matmul(done, dense_call(shape)));
    const std::vector<vendor::Algorithm> algorithms =
        prepared.algorithms(kWorkspaceBytes, vendor::Reduction::kFp32);
    if (algorithms.empty()) return "cuBLASLt has no algorithm";
    const auto enqueue = [&](const GemmParams& call) {
      prepared.multiply(algorithms[0], vendor_operands(call), {call.scratch, kWorkspaceBytes},
                        workbench_->stream());
    };
    Checker checker(shape, *workbench_);
    std::string all;
    for (const Check check : {Check::kExact, Check::kRandom, Check::kCancellation, Check::kLateWriter}) {
      const std::string fault = checker.run(check, {enqueue, kWorkspaceBytes});
      if (!fault.empty()) all += formatted("check {}: {}\n", static_cast<int>(check), fault);
    }
    return all;
  }

  std::optional<Workbench> workbench_;
};

GemmKind kind_of(Dtype in, Scaling scaling = Scaling::kNone, std::string_view epilogue = "") {
  GemmKind kind{.in = in, .out = default_output(in), .scaling = scaling};
  set_epilogue(kind, epilogue);
  return kind;
}

GemmKind with_fast_sums(GemmKind kind) {
  kind.fast_sums = true;
  return kind;
}

TEST_F(GpuFusedChecks, CublasLtPassesThem) {
  GemmKind mixed = kind_of(Dtype::kE5m2, Scaling::kTensor);
  mixed.mixed_fp8 = true;
  mixed.out = Dtype::kF32;
  int index = 0;
  for (const GemmKind& kind :
       {kind_of(Dtype::kF32), kind_of(Dtype::kTf32), kind_of(Dtype::kBf16, {}, "bias+relu"),
        kind_of(Dtype::kF16, {}, "relu"), kind_of(Dtype::kE4m3, Scaling::kTensor),
        kind_of(Dtype::kE4m3, Scaling::kRow), kind_of(Dtype::kE4m3, Scaling::kBlock),
        with_fast_sums(kind_of(Dtype::kE4m3, Scaling::kTensor)), mixed}) {
    for (const int64_t k : {128, 1152, 28672})
      EXPECT_EQ(faults({200, 384, k, 1, kind}, kind), "") << "kind " << index << ", K " << k;
    ++index;
  }
}

TEST_F(GpuFusedChecks, NearMissesFailThem) {
  const GemmKind fp8 = kind_of(Dtype::kE4m3, Scaling::kTensor);
  const std::pair<GemmKind, GemmKind> asked_and_done[] = {
      {kind_of(Dtype::kF32), kind_of(Dtype::kTf32)},
      {fp8, with_fast_sums(fp8)},
      {kind_of(Dtype::kE4m3, Scaling::kRow), fp8},
      {kind_of(Dtype::kE4m3, Scaling::kBlock), fp8},
      {kind_of(Dtype::kBf16, {}, "silu"), kind_of(Dtype::kBf16, {}, "gelu_tanh")},
      {kind_of(Dtype::kBf16, {}, "gelu_tanh"), kind_of(Dtype::kBf16, {}, "relu")},
      // cuBLASLt's own gives 0 where the result is small.
      {kind_of(Dtype::kBf16, {}, "gelu_tanh"), kind_of(Dtype::kBf16, {}, "gelu_tanh")},
      {kind_of(Dtype::kF16, {}, "relu+bias"), kind_of(Dtype::kF16, {}, "bias+relu")}};
  int index = 0;
  for (const auto& [asked, done] : asked_and_done) {
    const std::string found = faults({2048, 2048, 4096, 1, asked}, done);
    EXPECT_NE(found.find("instead of"), std::string::npos) << "pair " << index << ": " << found;
    ++index;
  }
}

}  // namespace
}  // namespace tilehound::gemm
