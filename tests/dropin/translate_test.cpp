// Translation of cuBLASLt's descriptors, as the real library keeps them. That needs no GPU.
#include "dropin/translate.hpp"

#include <gtest/gtest.h>

#include <random>

namespace tilehound::dropin {
namespace {

#define CALL_LT(name) reinterpret_cast<decltype(&name)>(library_->symbol(#name))

class LtTranslation : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      library_.emplace(std::vector<std::string>{"libcublasLt.so.13", "libcublasLt.so.12"}, "install cuBLAS");
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    describe(24, 8, 16, CUBLAS_OP_T, CUBLAS_OP_N);
  }

  // Each leading dimension has its own padding.
  void describe(int m, int n, int k, cublasOperation_t transa, cublasOperation_t transb) {
    CALL_LT(cublasLtMatmulDescInit_internal)(&operation_, sizeof operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, transa);
    set(CUBLASLT_MATMUL_DESC_TRANSB, transb);
    const auto shape = [&](size_t index, cublasOperation_t operation, int rows, int columns) {
      if (operation != CUBLAS_OP_N) std::swap(rows, columns);
      CALL_LT(cublasLtMatrixLayoutInit_internal)
      (&layouts_[index], sizeof layouts_[index], CUDA_R_16BF, rows, columns, rows + index);
    };
    shape(0, transa, m, k);
    shape(1, transb, k, n);
    shape(2, CUBLAS_OP_N, m, n);
    shape(3, CUBLAS_OP_N, m, n);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    ASSERT_EQ(CALL_LT(cublasLtMatmulDescSetAttribute)(&operation_, attribute, &value, sizeof value), 0);
  }

  template <class T>
  void set(size_t matrix, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    ASSERT_EQ(CALL_LT(cublasLtMatrixLayoutSetAttribute)(&layouts_[matrix], attribute, &value, sizeof value),
              0);
  }

  LtGemm call() {
    static const float kAlpha = 2;
    return {&operation_, &kAlpha,     &memory_[0],  &layouts_[0], &memory_[1], &layouts_[1],
            &beta_,      &memory_[2], &layouts_[2], &memory_[3],  &layouts_[3]};
  }

  Translation translation() { return translate(lt_of(nullptr), call()); }

  // What becomes of a plain call with this one change.
  template <class... Change>
  std::optional<Fate> fate_with(Change... change) {
    describe(24, 8, 16, CUBLAS_OP_T, CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &memory_[4]);
    set(change...);
    const Translation result = translation();
    return std::holds_alternative<Fate>(result) ? std::optional(std::get<Fate>(result)) : std::nullopt;
  }

  float beta_ = 3;
  std::optional<SharedLibrary> library_;
  cublasLtMatmulDescOpaque_t operation_{};
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
  std::array<int64_t, 5> memory_{};
};

TEST_F(LtTranslation, EveryElementKeepsItsAddress) {
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int trial = 0; trial < 200; ++trial) {
    const int m = 1 + below(5), n = 1 + below(5), k = 1 + below(5);
    const auto transa = static_cast<cublasOperation_t>(below(3)),
               transb = static_cast<cublasOperation_t>(below(3));
    describe(m, n, k, transa, transb);
    const gemm::GemmCall call = std::get<Request>(translation()).call;
    const GemmKind& kind = call.kind();
    const GemmParams& own = call.params;
    ASSERT_EQ(std::tie(own.m, own.n, own.k), std::tie(n, m, k));
    ASSERT_TRUE(own.b == &memory_[0] && own.a == &memory_[1] && own.c == &memory_[2] && own.d == &memory_[3]);
    ASSERT_TRUE(own.alpha == 2 && own.beta == 3 && kind.in == Dtype::kBf16 && kind.reads_c && !kind.bias);
    // cuBLAS's D(i, j) has the product op(A)(i, x) * op(B)(x, j).
    const int i = below(m), j = below(n), x = below(k);
    EXPECT_EQ(kind.b_k_major ? i * own.ldb + x : x * own.ldb + i,
              transa == CUBLAS_OP_N ? i + x * m : x + i * k);
    EXPECT_EQ(kind.a_k_major ? j * own.lda + x : x * own.lda + j,
              transb == CUBLAS_OP_N ? x + j * (k + 1) : j + x * (n + 1));
    EXPECT_EQ(j * own.ldc + i, i + j * (m + 2));
    EXPECT_EQ(j * own.ldd + i, i + j * (m + 3));
  }
}

TEST_F(LtTranslation, ABatchKeepsItsStridesAndSharesOneBias) {
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &memory_[4]);
  for (size_t matrix = 0; matrix < 4; ++matrix) {
    set(matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5);
    set(matrix, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 1000 * matrix);
  }
  const GemmParams own = std::get<Request>(translation()).call.params;
  EXPECT_EQ(std::tie(own.batch, own.stride_b, own.stride_a, own.stride_c, own.stride_d),
            std::tuple(5, 0, 1000, 2000, 3000));
  EXPECT_EQ(own.bias, &memory_[4]);
  set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, int64_t{24});
  EXPECT_EQ(std::get<Fate>(translation()), Fate::kFeature);
}

TEST_F(LtTranslation, AnSmCountTargetIsKept) {
  set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 64);
  EXPECT_EQ(std::get<Request>(translation()).sm_target, 64);
}

TEST_F(LtTranslation, EachProblemHasItsOwnKey) {
  std::vector<std::optional<CallKey>> seen;
  const auto expect_new = [&] {
    const std::optional<CallKey> key = key_of(lt_of(nullptr), nullptr, call());
    ASSERT_TRUE(key.has_value());
    EXPECT_EQ(std::ranges::count(seen, key), 0) << "after " << seen.size() << " others";
    seen.push_back(key);
  };
  for (int bits = 0; bits < 32; ++bits) {
    const auto operation = [&](int bit) { return (bits & bit) != 0 ? CUBLAS_OP_T : CUBLAS_OP_N; };
    describe(8 << (bits & 1), 8 << (bits >> 1 & 1), 8 << (bits >> 2 & 1), operation(8), operation(16));
    expect_new();
  }
  beta_ = 0;
  expect_new();
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  expect_new();
  set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 100);
  expect_new();
  set(0, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_16F);
  expect_new();
  set(3, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_32F);
  expect_new();
  set(3, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
  expect_new();
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_TF32);
  expect_new();
}

TEST_F(LtTranslation, TheComputeTypeSaysWhetherFloatsMayBeRounded) {
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_TF32);
  EXPECT_EQ(std::get<Fate>(translation()), Fate::kTypes);
  for (size_t matrix = 0; matrix < 4; ++matrix) set(matrix, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_32F);
  EXPECT_EQ(std::get<Request>(translation()).call.kind().in, Dtype::kTf32);
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F);
  EXPECT_EQ(std::get<Request>(translation()).call.kind().in, Dtype::kF32);
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_16F);
  EXPECT_EQ(std::get<Fate>(translation()), Fate::kTypes);
}

TEST_F(LtTranslation, WhatIsNotFullyUnderstoodIsLeftToCublas) {
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUDA_R_16BF), std::nullopt);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUDA_R_32F), Fate::kFeature);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_BIAS_POINTER, nullptr), Fate::kFeature);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_BIAS), Fate::kFeature);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_TRANSC, CUBLAS_OP_T), Fate::kFeature);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_FILL_MODE, CUBLAS_FILL_MODE_LOWER), Fate::kFeature);
  for (const auto pointer : {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                             CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
                             CUBLASLT_MATMUL_DESC_AMAX_D_POINTER}) {
    EXPECT_EQ(fate_with(pointer, memory_.data()), Fate::kFeature) << pointer;
  }
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE), Fate::kPointerMode);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, -1), Fate::kDegenerate);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_PEDANTIC), Fate::kPedantic);
  EXPECT_EQ(fate_with(CUBLASLT_MATMUL_DESC_SCALE_TYPE, CUDA_R_16F), Fate::kTypes);
  for (size_t matrix = 0; matrix < 4; ++matrix) {
    SCOPED_TRACE(matrix);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_8F_E4M3), Fate::kTypes);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW), Fate::kFeature);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, CUBLASLT_BATCH_MODE_POINTER_ARRAY),
              Fate::kFeature);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2), Fate::kFeature);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_COLS, uint64_t{7}), Fate::kDegenerate);
    EXPECT_EQ(fate_with(matrix, CUBLASLT_MATRIX_LAYOUT_LD, int64_t{7}), Fate::kDegenerate);
  }
}

}  // namespace
}  // namespace tilehound::dropin
