/* A plain program that uses cuBLAS and knows nothing of tilehound. Each argument is a step to take. After the
 * step "gpu", each GEMM prints a checksum of all of D; without it, the pointers lead nowhere. */
#include <cublasLt.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

/* The header declares it for C++ only. */
cublasStatus_t cublasHgemm(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                           const void*, int, const void*, int, const void*, void*, int);

enum { kN = 192, kK = 2048, kBatch = 3, kElements = kBatch * kN * kK, kWorkspaceBytes = 32 << 20 };
enum { kHalfOne = 0x3C00, kHalfMinusOne = 0xBC00, kHalfTwo = 0x4000 };

static Driver driver;
static cublasHandle_t blas;
static int m = 64;
/* What cublasLtMatmul is given: nothing, an algorithm that was built by hand, or the heuristic's. */
static const cublasLtMatmulAlgo_t* algorithm;
static cublasLtMatmulHeuristicResult_t results[2];
/* How the next call asks the heuristic first; not at all for 0 results. */
static int wanted_results, reduction_mask, workspace_kib;
static void *x = (void*)0x1000000, *w = (void*)0x2000000, *d = (void*)0x3000000, *bias = (void*)0x4000000,
            *workspace = (void*)0x5000000;
static uint16_t host[kElements];
static const float kTwo = 2, kZero = 0, kMinusOne = -1;

static void require(int status, const char* doing) {
  if (status == 0) return;
  fprintf(stderr, "%s failed with %d\n", doing, status);
  exit(3);
}

/* Halves of -1, 0 and 1. Their sums are small whole numbers, so every right GEMM gives the same bits. */
static void fill(void* matrix, unsigned seed) {
  static const uint16_t values[] = {0, kHalfOne, kHalfMinusOne};
  for (int i = 0; i < kElements; ++i) host[i] = values[((seed = seed * 1664525U + 1013904223U) >> 16) % 3];
  require(driver.upload(matrix, host, sizeof host), "uploading");
}

/* Floats of -1, 0 and 1, times `scale`. */
static void fill_floats(void* matrix, unsigned seed, float scale) {
  static float floats[kElements / 2];
  for (int i = 0; i < kElements / 2; ++i)
    floats[i] = scale * (float)((int)(((seed = seed * 1664525U + 1013904223U) >> 16) % 3) - 1);
  require(driver.upload(matrix, floats, sizeof floats), "uploading");
}

/* Only exact products keep the last bit of X, which is 2^-13. Sums stay below 2^10, and so lose nothing. */
static void use_floats(void) {
  if (driver.upload == NULL) return;
  fill_floats(x, 0, 1 + 0x1p-13F);
  fill_floats(w, 1, 1);
}

static void use_gpu(void) {
  require(!open_driver(&driver), "opening the driver");
  void** matrices[] = {&x, &w, &d, &bias};
  for (unsigned i = 0; i < 4; ++i) {
    require(driver.allocate(matrices[i], sizeof host), "allocating");
    fill(*matrices[i], i);
  }
  require(driver.allocate(&workspace, kWorkspaceBytes), "allocating");
}

static void report(const char* step, cublasStatus_t status) {
  unsigned long long sum = 0;
  if (driver.download != NULL) {
    require(driver.download(host, d, sizeof host), "downloading");
    for (int i = 0; i < kElements; ++i)
      sum = sum * 1099511628211U + (host[i] == 0x8000 ? 0 : host[i]); /* -0 is 0. */
    fill(d, 2);
  }
  printf("%s: status %d, checksum %llx\n", step, status, sum);
  fflush(stdout);
}

static cublasStatus_t linear(const float* alpha, const float* beta, int ldd) {
  return cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, kN, m, kK, alpha, w, CUDA_R_16F, kK, x, CUDA_R_16F, kK,
                      beta, d, CUDA_R_16F, ldd, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
}

static cublasStatus_t batched(void) {
  return cublasGemmStridedBatchedEx(blas, CUBLAS_OP_N, CUBLAS_OP_T, kN, m, kK, &kTwo, w, CUDA_R_16F, kN,
                                    (long long)kN * kK, x, CUDA_R_16F, m, (long long)m * kK, &kZero, d,
                                    CUDA_R_16F, kN, (long long)m * kN, kBatch, CUBLAS_COMPUTE_32F,
                                    CUBLAS_GEMM_DEFAULT);
}

static cublasStatus_t half(void) {
  const uint16_t alpha = kHalfTwo, beta = kHalfMinusOne;
  return cublasHgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, kN, m, kK, &alpha, w, kN, x, kK, &beta, d, kN);
}

static cublasStatus_t single(void) {
  return cublasSgemm_v2(blas, CUBLAS_OP_T, CUBLAS_OP_N, kN, m, kK, &kTwo, w, kK, x, kK, &kZero, d, kN);
}

/* All its matrices have the same weights. */
static cublasStatus_t single_batched(void) {
  return cublasSgemmStridedBatched(blas, CUBLAS_OP_N, CUBLAS_OP_N, kN, m, kK, &kTwo, w, kN, 0, x, kK,
                                   (long long)m * kK, &kZero, d, kN, (long long)m * kN, kBatch);
}

static cublasStatus_t single_with(const char* step) {
  int compute = 0, chosen = 0;
  require(sscanf(step, "compute=%d,algorithm=%d", &compute, &chosen) != 2, step);
  return cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, kN, m, kK, &kTwo, w, CUDA_R_32F, kK, x, CUDA_R_32F, kK,
                      &kZero, d, CUDA_R_32F, kN, (cublasComputeType_t)compute, (cublasGemmAlgo_t)chosen);
}

/* As the stand-in for cuBLASLt reads one. */
static void build_algorithm(int reduction) {
  static cublasLtMatmulAlgo_t built;
  built.data[CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME] = (uint64_t)reduction;
  algorithm = &built;
}

static void ask_heuristic(cublasLtHandle_t lt, cublasLtMatmulDesc_t operation,
                          cublasLtMatrixLayout_t* layouts) {
  const uint64_t bytes = (uint64_t)workspace_kib << 10;
  cublasLtMatmulPreference_t preference;
  int count = 0;
  cublasLtMatmulPreferenceCreate(&preference);
  cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes,
                                       sizeof bytes);
  cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                       &reduction_mask, sizeof reduction_mask);
  require(cublasLtMatmulAlgoGetHeuristic(lt, operation, layouts[0], layouts[1], layouts[2], layouts[2],
                                         preference, wanted_results, results, &count),
          "asking the heuristic");
  require(count == 0, "finding an algorithm");
  cublasLtMatmulPreferenceDestroy(preference);
  algorithm = &results[0].algo;
  wanted_results = 0;
}

static cublasStatus_t fused(cublasLtEpilogue_t epilogue) {
  static cublasLtHandle_t lt;
  if (lt == NULL) require(cublasLtCreate(&lt), "starting cuBLASLt");
  const cublasOperation_t transposed = CUBLAS_OP_T;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t layouts[3];
  cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed);
  cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
  cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias);
  cublasLtMatrixLayoutCreate(&layouts[0], CUDA_R_16F, kK, kN, kK);
  cublasLtMatrixLayoutCreate(&layouts[1], CUDA_R_16F, kK, m, kK);
  cublasLtMatrixLayoutCreate(&layouts[2], CUDA_R_16F, kN, m, kN);
  if (wanted_results > 0) ask_heuristic(lt, operation, layouts);
  const cublasStatus_t status =
      cublasLtMatmul(lt, operation, &kTwo, w, layouts[0], x, layouts[1], &kZero, d, layouts[2], d, layouts[2],
                     algorithm, workspace, kWorkspaceBytes, NULL);
  for (int i = 0; i < 3; ++i) cublasLtMatrixLayoutDestroy(layouts[i]);
  cublasLtMatmulDescDestroy(operation);
  return status;
}

static cublasStatus_t with_device_scalars(void) {
  cublasSetPointerMode_v2(blas, CUBLAS_POINTER_MODE_DEVICE);
  if (driver.upload != NULL) require(driver.upload(workspace, &kMinusOne, sizeof kMinusOne), "uploading");
  const cublasStatus_t status = linear(workspace, workspace, kN);
  cublasSetPointerMode_v2(blas, CUBLAS_POINTER_MODE_HOST);
  return status;
}

/* Eight children, each with a call of its own M and many of the same. They run no exit handlers. */
static void fork_workers(void) {
  for (int child = 1; child <= 8; ++child) {
    if (fork() != 0) continue;
    for (int call = 0; call < 150; ++call) linear(&kTwo, &kZero, kN);
    for (m = 100 * child; m < 100 * child + 50; ++m) linear(&kTwo, &kZero, kN);
    _exit(0);
  }
  while (wait(NULL) > 0) continue;
}

static void print_counts(void) {
  void (*counts)(uint64_t*, uint64_t*);
  uint64_t own = 1, all = 0;
  *(void**)&counts = dlsym(dlopen(NULL, RTLD_LAZY), "tilehound_dropin_counts");
  require(counts == NULL, "finding the counts");
  counts(&own, &all);
  printf("%d of %d\n", (int)own, (int)all);
}

static void take(const char* step) {
  if (strcmp(step, "linear") == 0) report(step, linear(&kTwo, &kZero, kN));
  if (strcmp(step, "padded") == 0) report(step, linear(&kTwo, &kZero, kN + 8));
  if (strcmp(step, "invalid") == 0) report(step, linear(&kTwo, &kZero, kN - 1));
  if (strcmp(step, "batched") == 0) report(step, batched());
  if (strcmp(step, "half") == 0) report(step, half());
  if (strcmp(step, "floats") == 0) use_floats();
  if (strcmp(step, "single") == 0) report(step, single());
  if (strcmp(step, "single-batched") == 0) report(step, single_batched());
  if (strncmp(step, "compute=", 8) == 0) report(step, single_with(step));
  if (strcmp(step, "bias") == 0) report(step, fused(CUBLASLT_EPILOGUE_BIAS));
  if (strcmp(step, "relu") == 0) report(step, fused(CUBLASLT_EPILOGUE_RELU_BIAS));
  if (strcmp(step, "device-scalars") == 0) report(step, with_device_scalars());
  if (strncmp(step, "m=", 2) == 0) m = atoi(step + 2);
  if (strncmp(step, "reduction=", 10) == 0) build_algorithm(atoi(step + 10));
  sscanf(step, "heuristic=%1d,mask=%d,kib=%d", &wanted_results, &reduction_mask, &workspace_kib);
  if (strncmp(step, "math=", 5) == 0) require(cublasSetMathMode(blas, atoi(step + 5)), step);
  if (strncmp(step, "sms=", 4) == 0) require(cublasSetSmCountTarget(blas, atoi(step + 4)), step);
  if (strncmp(step, "workspace=", 10) == 0)
    require(cublasSetWorkspace_v2(blas, workspace, atoi(step + 10)), step);
  if (strcmp(step, "stream") == 0)
    require(cublasSetStream_v2(blas, (cudaStream_t)0x2), step); /* The thread's own. */
  if (strcmp(step, "counts") == 0) print_counts();
  if (strcmp(step, "fork") == 0) fork_workers();
  if (strcmp(step, "kill") == 0) raise(SIGKILL);
}

int main(int argc, char** argv) {
  if (argc > 1 && strcmp(argv[1], "gpu") == 0) use_gpu();
  require(cublasCreate_v2(&blas), "starting cuBLAS");
  for (int i = 1; i < argc; ++i) take(argv[i]);
  return cublasDestroy_v2(blas);
}
