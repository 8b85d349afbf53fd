// cuBLAS's calls in tilehound's terms. It needs no GPU.
#pragma once

#include <array>
#include <optional>
#include <variant>

#include "dropin/originals.hpp"
#include "dropin/tally.hpp"
#include "ops/gemm/call.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::dropin {

// A batch of column-major matrices.
struct Matrix {
  const void* data = nullptr;
  cudaDataType type = CUDA_R_16F;
  int64_t ld = 0;
  int64_t stride = 0;
};

// D[m, n] = alpha * op(A)[m, k] @ op(B)[k, n] + beta * C + bias[m], under cuBLAS's names.
struct BlasGemm {
  cublasOperation_t transa = CUBLAS_OP_N;
  cublasOperation_t transb = CUBLAS_OP_N;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  const void* alpha = nullptr;
  const void* beta = nullptr;
  Matrix a, b, c, d;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  int64_t batch = 1;
  const void* bias = nullptr;
};

// The arguments of cublasLtMatmul that say what to compute, and where.
struct LtGemm {
  cublasLtMatmulDesc_t operation;
  const void* alpha;
  const void* a;
  cublasLtMatrixLayout_t a_layout;
  const void* b;
  cublasLtMatrixLayout_t b_layout;
  const void* beta;
  const void* c;
  cublasLtMatrixLayout_t c_layout;
  void* d;
  cublasLtMatrixLayout_t d_layout;
  const cublasLtMatmulAlgo_t* algorithm;
  vendor::Workspace workspace;
  CUstream stream;
  bool left_to_heuristic = false;  // The program had no say in the algorithm.
};

// A call that is fully understood, and has a product to compute.
struct Request {
  gemm::GemmCall call;
  CUstream stream = nullptr;
  int sm_target = 0;          // The program's own; 0 for none.
  bool may_allocate = false;  // The program leaves the workspace to the library.
};

// Or else why the call is cuBLAS's.
using Translation = std::variant<Request, Fate>;

// `workspace` is what cublasSetWorkspace gave the handle, if anything.
Translation translate(const Blas& blas, cublasHandle_t handle, BlasGemm gemm, cublasGemmAlgo_t algorithm,
                      const std::optional<vendor::Workspace>& workspace);
Translation translate(const Lt& lt, const LtGemm& gemm);

// An algorithm that cuBLASLt's heuristic chose freely, and the token count that it was asked about.
struct Proposal {
  std::array<uint64_t, 8> algorithm;
  int64_t tokens;

  bool operator==(const Proposal&) const = default;
};
Proposal proposal_of(const Lt& lt, const cublasLtMatmulAlgo_t& algorithm, cublasLtMatrixLayout_t d_layout);

// Whether the heuristic was free to split K, with sums in fp32 as tilehound's are.
bool allows_split_k(const Lt& lt, cublasLtMatmulPreference_t preference);

// What decides whether a call has been tuned, which is much quicker to read than the whole call. Calls with
// one key may differ in other ways, so it is only ever a reason to leave a call to cuBLAS.
struct CallKey {
  const void* handle = nullptr;  // It stands for its GPU.
  std::array<int32_t, 14> fields{};

  bool operator==(const CallKey&) const = default;
  size_t hash() const;
};

// Nothing if the call cannot be read.
std::optional<CallKey> key_of(const Blas& blas, cublasHandle_t handle, const BlasGemm& gemm,
                              cublasGemmAlgo_t algorithm);
std::optional<CallKey> key_of(const Lt& lt, cublasLtHandle_t handle, const LtGemm& gemm);

}  // namespace tilehound::dropin
