// cuBLAS and the checks, each tested against the other.
#include <gtest/gtest.h>

#include "ops/gemm/trial_checks.hpp"
#include "ops/gemm/vendor_call.hpp"
#include "support/gpu.hpp"

namespace tilehound::gemm {
namespace {

TEST(Recipe, IsTheAlgorithmsBytesInHex) {
  const vendor::Algorithm algorithm = {0x0a42, 0, 0, 0, 0, 0, 0, 0xff00000000000000};
  const std::string recipe = "420a" + std::string(122, '0') + "ff";
  EXPECT_EQ(vendor::to_recipe(algorithm), recipe);
  EXPECT_EQ(vendor::parse_recipe(recipe), algorithm);
  for (const std::string& bad :
       {std::string(), recipe + "00", "4g" + recipe.substr(2), "-1" + recipe.substr(2)}) {
    EXPECT_FALSE(vendor::parse_recipe(bad)) << bad;
  }
}

Shape shape_with(Shape shape, std::string_view layout, Dtype in, Dtype out, std::string_view epilogue = "") {
  shape.kind = {.in = in, .out = out};
  set_layout(shape.kind, layout);
  set_epilogue(shape.kind, epilogue);
  return shape;
}

class GpuBaselines : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (workbench_.emplace(0).lt() == nullptr) GTEST_SKIP() << "cuBLAS is not installed";
  }

  // cuBLASLt's first choice among the algorithms that add the parts of a split K in fp32.
  Examinee lt_examinee(const Shape& shape, int dropped_k = 0) {
    vendor::Matmul matmul = vendor_matmul(shape.kind, dense_call(shape));
    matmul.k -= dropped_k;
    const vendor::LtMatmul prepared(*workbench_->lt(), matmul);
    const vendor::Algorithm algorithm = prepared.algorithms(kWorkspaceBytes, vendor::Reduction::kFp32).at(0);
    EXPECT_LE(prepared.workspace_needed(algorithm).value_or(SIZE_MAX), kWorkspaceBytes);
    const auto enqueue = [this, prepared, algorithm](const GemmParams& call) {
      prepared.multiply(algorithm, vendor_operands(call), {call.scratch, kWorkspaceBytes},
                        workbench_->stream());
    };
    return {enqueue, kWorkspaceBytes};
  }

  std::optional<Workbench> workbench_;
};

TEST_F(GpuBaselines, CublasLtWithFp32ReductionPassesTheChecks) {
  constexpr Dtype kF16 = Dtype::kF16;
  constexpr Dtype kBf16 = Dtype::kBf16;
  constexpr Dtype kF32 = Dtype::kF32;
  for (const Shape& shape :
       {shape_with({64, 64, 64}, "tn", kF16, kF16), shape_with({200, 136, 1000, 3}, "nn", kBf16, kBf16),
        shape_with({256, 128, 512}, "nt", kF16, kF16, "beta"),
        shape_with({128, 256, 512}, "tn", kF16, kF16, "bias"),
        shape_with({1024, 1024, 16384}, "tt", kBf16, kF32), shape_with({512, 8, 500'000}, "tn", kF16, kF32),
        shape_with({2048, 2048, 500'000}, "tn", kF16, kF32),
        shape_with({8192, 4096, 4096}, "nt", kF16, kF16)}) {
    Checker checker(shape, *workbench_);
    const Examinee examinee = lt_examinee(shape);
    for (const Check check : {Check::kExact, Check::kRandom, Check::kCancellation, Check::kLateWriter}) {
      EXPECT_EQ(checker.run(check, examinee), "")
          << shape.m << "x" << shape.n << "x" << shape.k << ", check " << static_cast<int>(check);
    }
  }
}

TEST_F(GpuBaselines, OneDroppedStepOfALongKFailsBothChecks) {
  const Shape shape = shape_with({2048, 2048, 16384}, "tn", Dtype::kBf16, Dtype::kBf16);
  Checker checker(shape, *workbench_);
  const Examinee examinee = lt_examinee(shape, /*dropped_k=*/16);
  EXPECT_NE(checker.run(Check::kExact, examinee).find("instead of"), std::string::npos);
  EXPECT_NE(checker.run(Check::kRandom, examinee).find("instead of"), std::string::npos);
}

TEST_F(GpuBaselines, CublasGemmExComputesTheSameProblemInEveryLayout) {
  const auto enqueue = [&](const GemmKind& kind, const GemmParams& call) {
    workbench_->blas()->multiply(vendor_matmul(kind, call), vendor_operands(call));
  };
  for (const char* layout : {"tn", "nn", "nt", "tt"}) {
    for (const int batch : {1, 3}) {
      const Shape shape = shape_with({72, 136, 64, batch}, layout, Dtype::kF16, Dtype::kF32);
      const Examinee examinee{[&](const GemmParams& call) { enqueue(shape.kind, call); }, kWorkspaceBytes};
      EXPECT_EQ(Checker(shape, *workbench_).run(Check::kExact, examinee), "")
          << layout << ", batch " << batch;
    }
  }
}

}  // namespace
}  // namespace tilehound::gemm
