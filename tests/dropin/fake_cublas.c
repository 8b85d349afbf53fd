/* A cuBLAS that needs no GPU: it has one handle, and a GEMM prints its arguments. */
#include <cublasLt.h>
#include <stdio.h>

struct cublasContext {
  cudaStream_t stream;
  cublasPointerMode_t pointer_mode;
  cublasMath_t math;
  int sm_target;
};

#define ACCESSORS(setter, getter, Type, field)                \
  cublasStatus_t setter(cublasHandle_t handle, Type value) {  \
    handle->field = value;                                    \
    return CUBLAS_STATUS_SUCCESS;                             \
  }                                                           \
  cublasStatus_t getter(cublasHandle_t handle, Type* value) { \
    *value = handle->field;                                   \
    return CUBLAS_STATUS_SUCCESS;                             \
  }

ACCESSORS(cublasSetStream_v2, cublasGetStream_v2, cudaStream_t, stream)
ACCESSORS(cublasSetPointerMode_v2, cublasGetPointerMode_v2, cublasPointerMode_t, pointer_mode)
ACCESSORS(cublasSetMathMode, cublasGetMathMode, cublasMath_t, math)
ACCESSORS(cublasSetSmCountTarget, cublasGetSmCountTarget, int, sm_target)

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  static struct cublasContext the_handle;
  *handle = &the_handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  printf("Destroy %p\n", (void*)handle->stream);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  printf("SetWorkspace %p %p %zu\n", (void*)handle->stream, workspace, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

/* The real library too runs its GEMMs through cuBLASLt. */
static cublasStatus_t finish(int m, int ldc) {
  cublasLtMatmul(NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL);
  return ldc < m ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

static float scalar(cublasHandle_t handle, const void* pointer) {
  return handle->pointer_mode == CUBLAS_POINTER_MODE_HOST ? *(const float*)pointer : 0;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
  printf("GemmEx %d %d %d %d %d %g %p %d %d %p %d %d %g %p %d %d %d %d\n", transa, transb, m, n, k,
         scalar(handle, alpha), a, a_type, lda, b, b_type, ldb, scalar(handle, beta), c, c_type, ldc, compute,
         algorithm);
  return finish(m, ldc);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k, const void* alpha,
                                          const void* a, cudaDataType a_type, int lda, long long stride_a,
                                          const void* b, cudaDataType b_type, int ldb, long long stride_b,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batch, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algorithm) {
  printf("Batched %d %d %d %d %d %g %p %d %d %lld %p %d %d %lld %g %p %d %d %lld %d %d %d\n", transa, transb,
         m, n, k, scalar(handle, alpha), a, a_type, lda, stride_a, b, b_type, ldb, stride_b,
         scalar(handle, beta), c, c_type, ldc, stride_c, batch, compute, algorithm);
  return finish(m, ldc);
}

cublasStatus_t cublasHgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                           int n, int k, const void* alpha, const void* a, int lda, const void* b, int ldb,
                           const void* beta, void* c, int ldc) {
  printf("Hgemm %p %d %d %d %d %d %x %p %d %p %d %x %p %d\n", (void*)handle->stream, transa, transb, m, n, k,
         *(const uint16_t*)alpha, a, lda, b, ldb, *(const uint16_t*)beta, c, ldc);
  return finish(m, ldc);
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                              int m, int n, int k, const float* alpha, const float* a, int lda,
                              const float* b, int ldb, const float* beta, float* c, int ldc) {
  printf("Sgemm ");
  return cublasSgemmStridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc,
                                   0, 1);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k, const float* alpha,
                                         const float* a, int lda, long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int batch) {
  printf("Single ");
  return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, CUDA_R_32F, lda, stride_a, b,
                                    CUDA_R_32F, ldb, stride_b, beta, c, CUDA_R_32F, ldc, stride_c, batch,
                                    CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}
