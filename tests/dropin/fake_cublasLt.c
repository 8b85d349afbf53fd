/* A cuBLASLt that needs no GPU: descriptors and algorithms keep their attributes, and a matmul prints its
 * arguments. */
#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kAttributes = 64 };

static cublasStatus_t copy(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  static int64_t the_handle;
  *handle = (cublasLtHandle_t)&the_handle;
  return CUBLAS_STATUS_SUCCESS;
}

size_t cublasLtGetVersion(void) { return 130000; }

/* The runtime wants these to be there, and its tests have no use for what they would do. */
#define SUCCEEDS(name)                             \
  cublasStatus_t fake_##name(void) __asm__(#name); \
  cublasStatus_t fake_##name(void) { return CUBLAS_STATUS_SUCCESS; }

SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtGetStatusString)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulAlgoCheck)

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t bytes,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
  memset(operation, 0, bytes);
  int64_t* values = (int64_t*)operation;
  values[CUBLASLT_MATMUL_DESC_COMPUTE_TYPE] = compute;
  values[CUBLASLT_MATMUL_DESC_SCALE_TYPE] = scale;
  values[CUBLASLT_MATMUL_DESC_FILL_MODE] = CUBLAS_FILL_MODE_FULL;
  values[CUBLASLT_MATMUL_DESC_EPILOGUE] = CUBLASLT_EPILOGUE_DEFAULT;
  values[CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE] = -1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  *made = calloc(kAttributes, sizeof(int64_t));
  return cublasLtMatmulDescInit_internal(*made, sizeof **made, compute, scale);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
  int64_t* values = calloc(kAttributes, sizeof *values);
  values[CUBLASLT_MATRIX_LAYOUT_TYPE] = type;
  values[CUBLASLT_MATRIX_LAYOUT_ROWS] = (int64_t)rows;
  values[CUBLASLT_MATRIX_LAYOUT_COLS] = (int64_t)columns;
  values[CUBLASLT_MATRIX_LAYOUT_LD] = ld;
  values[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = 1;
  *made = (cublasLtMatrixLayout_t)values;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  free(operation);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  free(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  return copy((int64_t*)operation + attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, void* value,
                                              size_t bytes, size_t* written) {
  *written = bytes;
  return copy(value, (int64_t*)operation + attribute, bytes);
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, void* value,
                                                size_t bytes, size_t* written) {
  *written = bytes;
  return copy(value, (int64_t*)layout + attribute, bytes);
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void* value, size_t bytes, size_t* written) {
  *written = bytes;
  return copy(value, &algorithm->data[attribute], bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
  int64_t* values = calloc(kAttributes, sizeof *values);
  values[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] = CUBLASLT_REDUCTION_SCHEME_MASK;
  *made = (cublasLtMatmulPreference_t)values;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  free(preference);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return copy((int64_t*)preference + attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceGetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    void* value, size_t bytes, size_t* written) {
  *written = bytes;
  return copy(value, (int64_t*)preference + attribute, bytes);
}

/* It has one algorithm, which has no reduction. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  if (!handle || !operation || !a || !b || !c || !d || !preference || wanted < 1)
    return CUBLAS_STATUS_INVALID_VALUE;
  results[0] = (cublasLtMatmulHeuristicResult_t){.algo.data[CUBLASLT_ALGO_CONFIG_ID] = 66};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

static long ld_of(cublasLtMatrixLayout_t layout) { return ((int64_t*)layout)[CUBLASLT_MATRIX_LAYOUT_LD]; }

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  if (handle == NULL) return CUBLAS_STATUS_NOT_INITIALIZED;
  printf("Lt %ld %g %p %ld %p %ld %g %p %ld %p %ld %p %p %zu %p\n",
         ((int64_t*)operation)[CUBLASLT_MATMUL_DESC_EPILOGUE], *(const float*)alpha, a, ld_of(a_layout), b,
         ld_of(b_layout), *(const float*)beta, c, ld_of(c_layout), d, ld_of(d_layout), (const void*)algorithm,
         workspace, workspace_bytes, (void*)stream);
  return CUBLAS_STATUS_SUCCESS;
}
