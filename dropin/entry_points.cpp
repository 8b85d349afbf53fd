// The functions that take the place of cuBLAS's. Each serves its call, or hands it on with the same
// arguments.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "dropin/server.hpp"

#define TILEHOUND_REPLACEMENT extern "C" __attribute__((visibility("default"))) cublasStatus_t
#define TILEHOUND_CALLER __builtin_return_address(0)

namespace tilehound::dropin {
namespace {

// Made at the first call, since most processes that inherit the library never make one. Never destroyed,
// since calls may come while the process exits.
std::atomic<Server*> process_server = nullptr;

Server& server() {
  Server* existing = process_server.load();
  if (existing != nullptr) return *existing;
  auto made = std::make_unique<Server>();
  return process_server.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

pid_t forked_as = 0;  // A child of vfork shares its parent's memory, but not this id.

// A forked child starts afresh: the counts, rows, kernels and perhaps held locks are its parent's.
__attribute__((constructor)) void on_load() {
  pthread_atfork(nullptr, nullptr, [] {
    process_server = nullptr;
    forked_as = getpid();
  });
}

__attribute__((destructor)) void on_unload() {
  if (const Server* existing = process_server.load()) existing->print_summary();
}

// cuBLAS runs a GEMM through cublasLtMatmul, which must not count as another call.
thread_local bool inside_gemm = false;

// Only for the thread's next cublasLtMatmul: a program that keeps an algorithm may rely on its order of sums.
thread_local std::optional<Proposal> latest_proposal;

struct BlasCall {
  const Blas& blas;
  cublasHandle_t handle;
  const BlasGemm& gemm;
  cublasGemmAlgo_t algorithm;

  std::optional<CallKey> key() const { return key_of(blas, handle, gemm, algorithm); }
  Translation translation() const {
    return translate(blas, handle, gemm, algorithm, server().workspace(handle));
  }
};

struct LtCall {
  const Lt& lt;
  cublasLtHandle_t handle;
  const LtGemm& gemm;

  std::optional<CallKey> key() const { return key_of(lt, handle, gemm); }
  Translation translation() const { return handle != nullptr ? translate(lt, gemm) : Fate::kDegenerate; }
};

template <class Call, class Function, class... Arguments>
cublasStatus_t serve_or_pass_on(const Call& call, Function original, Arguments... arguments) {
  if (original == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (inside_gemm) return original(arguments...);
  inside_gemm = true;
  const std::optional<CallKey> key = call.key();
  const bool served = !server().declines(key) && server().serve(call.translation(), key);
  const cublasStatus_t status = served ? CUBLAS_STATUS_SUCCESS : original(arguments...);
  inside_gemm = false;
  return status;
}

template <class Function, class... Arguments>
cublasStatus_t change_workspace(const std::optional<vendor::Workspace>& workspace, Function original,
                                cublasHandle_t handle, Arguments... arguments) {
  if (original == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  // Noted first: once a handle is destroyed, another thread may get its address.
  server().set_workspace(handle, workspace);
  const cublasStatus_t status = original(handle, arguments...);
  if (workspace && status != CUBLAS_STATUS_SUCCESS) server().set_workspace(handle, std::nullopt);
  return status;
}

}  // namespace
}  // namespace tilehound::dropin

using namespace tilehound::dropin;

// Python's forked workers, such as vLLM's engine, end here and run no destructor. A signal's handler, which
// has that signal blocked, must not allocate.
extern "C" __attribute__((visibility("default"))) void _exit(
    int status) {  // NOLINT(bugprone-reserved-identifier)
  sigset_t blocked{};
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  if (getpid() == forked_as && sigisemptyset(&blocked) != 0) on_unload();
  while (true) syscall(SYS_exit_group, status);
}

// For a program that wants the counts before it exits: its calls so far on tilehound's own kernels, and in
// all.
extern "C" __attribute__((visibility("default"))) void tilehound_dropin_counts(uint64_t* own, uint64_t* all) {
  *own = server().tally().calls_through(Fate::kConstrained);
  *all = server().tally().calls_through(Fate::kDegenerate);
}

TILEHOUND_REPLACEMENT cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                   int m, int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                                   int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                                   void* c, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                                   cublasGemmAlgo_t algorithm) {
  const Blas blas = blas_of(TILEHOUND_CALLER);
  const Matrix out{c, c_type, ldc};
  const BlasGemm gemm{transa,           transb,           m,   n,   k,      alpha, beta,
                      {a, a_type, lda}, {b, b_type, ldb}, out, out, compute};
  return serve_or_pass_on(BlasCall{blas, handle, gemm, algorithm}, blas.cublasGemmEx, handle, transa, transb,
                          m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute,
                          algorithm);
}

TILEHOUND_REPLACEMENT cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long stride_a, const void* b,
    cudaDataType b_type, int ldb, long long stride_b, const void* beta, void* c, cudaDataType c_type, int ldc,
    long long stride_c, int batch, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  const Blas blas = blas_of(TILEHOUND_CALLER);
  const Matrix first{a, a_type, lda, stride_a};
  const Matrix second{b, b_type, ldb, stride_b};
  const Matrix out{c, c_type, ldc, stride_c};
  const BlasGemm gemm{transa, transb, m, n, k, alpha, beta, first, second, out, out, compute, batch};
  return serve_or_pass_on(BlasCall{blas, handle, gemm, algorithm}, blas.cublasGemmStridedBatchedEx, handle,
                          transa, transb, m, n, k, alpha, a, a_type, lda, stride_a, b, b_type, ldb, stride_b,
                          beta, c, c_type, ldc, stride_c, batch, compute, algorithm);
}

TILEHOUND_REPLACEMENT cublasHgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                  int m, int n, int k, const __half* alpha, const __half* a, int lda,
                                  const __half* b, int ldb, const __half* beta, __half* c, int ldc) {
  const Blas blas = blas_of(TILEHOUND_CALLER);
  const Matrix first{a, CUDA_R_16F, lda};
  const Matrix second{b, CUDA_R_16F, ldb};
  const Matrix out{c, CUDA_R_16F, ldc};
  const BlasGemm gemm{transa, transb, m, n, k, alpha, beta, first, second, out, out, CUBLAS_COMPUTE_16F};
  return serve_or_pass_on(BlasCall{blas, handle, gemm, CUBLAS_GEMM_DEFAULT}, blas.cublasHgemm, handle, transa,
                          transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

TILEHOUND_REPLACEMENT cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa,
                                     cublasOperation_t transb, int m, int n, int k, const float* alpha,
                                     const float* a, int lda, const float* b, int ldb, const float* beta,
                                     float* c, int ldc) {
  const Blas blas = blas_of(TILEHOUND_CALLER);
  const Matrix first{a, CUDA_R_32F, lda};
  const Matrix second{b, CUDA_R_32F, ldb};
  const Matrix out{c, CUDA_R_32F, ldc};
  const BlasGemm gemm{transa, transb, m, n, k, alpha, beta, first, second, out, out, CUBLAS_COMPUTE_32F};
  return serve_or_pass_on(BlasCall{blas, handle, gemm, CUBLAS_GEMM_DEFAULT}, blas.cublasSgemm_v2, handle,
                          transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

TILEHOUND_REPLACEMENT cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                                cublasOperation_t transb, int m, int n, int k,
                                                const float* alpha, const float* a, int lda,
                                                long long stride_a, const float* b, int ldb,
                                                long long stride_b, const float* beta, float* c, int ldc,
                                                long long stride_c, int batch) {
  const Blas blas = blas_of(TILEHOUND_CALLER);
  const Matrix first{a, CUDA_R_32F, lda, stride_a};
  const Matrix second{b, CUDA_R_32F, ldb, stride_b};
  const Matrix out{c, CUDA_R_32F, ldc, stride_c};
  const BlasGemm gemm{transa, transb, m, n, k, alpha, beta, first, second, out, out, CUBLAS_COMPUTE_32F,
                      batch};
  return serve_or_pass_on(BlasCall{blas, handle, gemm, CUBLAS_GEMM_DEFAULT}, blas.cublasSgemmStridedBatched,
                          handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c,
                          ldc, stride_c, batch);
}

TILEHOUND_REPLACEMENT cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                     const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                                     const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                                     const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                                     cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                                     void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Lt lt = lt_of(TILEHOUND_CALLER);
  const std::optional<Proposal> proposed = std::exchange(latest_proposal, std::nullopt);
  const bool left_to_heuristic =
      proposed && algorithm != nullptr && proposed == proposal_of(lt, *algorithm, d_layout);
  const tilehound::vendor::Workspace scratch{workspace, workspace_bytes};
  const LtGemm gemm{operation, alpha,    a,         a_layout, b,      b_layout,         beta, c, c_layout,
                    d,         d_layout, algorithm, scratch,  stream, left_to_heuristic};
  return serve_or_pass_on(LtCall{lt, handle, gemm}, lt.cublasLtMatmul, handle, operation, alpha, a, a_layout,
                          b, b_layout, beta, c, c_layout, d, d_layout, algorithm, workspace, workspace_bytes,
                          stream);
}

TILEHOUND_REPLACEMENT cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                                     cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                                     cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                                     cublasLtMatmulPreference_t preference, int wanted,
                                                     cublasLtMatmulHeuristicResult_t results[], int* count) {
  const Lt lt = lt_of(TILEHOUND_CALLER);
  if (lt.cublasLtMatmulAlgoGetHeuristic == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  const cublasStatus_t status =
      lt.cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, c, d, preference, wanted, results, count);
  latest_proposal.reset();
  // A program that wants several may be looking for one without a reduction.
  if (status == CUBLAS_STATUS_SUCCESS && wanted == 1 && *count == 1 && allows_split_k(lt, preference))
    latest_proposal = proposal_of(lt, results[0].algo, d);
  return status;
}

TILEHOUND_REPLACEMENT cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  return change_workspace({{workspace, bytes}}, blas_of(TILEHOUND_CALLER).cublasSetWorkspace_v2, handle,
                          workspace, bytes);
}

// Setting the stream, even to the same one, returns a handle to cuBLAS's own workspace.
TILEHOUND_REPLACEMENT cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return change_workspace(std::nullopt, blas_of(TILEHOUND_CALLER).cublasSetStream_v2, handle, stream);
}

TILEHOUND_REPLACEMENT cublasDestroy_v2(cublasHandle_t handle) {
  return change_workspace(std::nullopt, blas_of(TILEHOUND_CALLER).cublasDestroy_v2, handle);
}
