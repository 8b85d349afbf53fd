// The functions that a program would have called without the drop-in.
#pragma once

#include <cublasLt.h>

#include "base/library.hpp"

// clang-format off
#define TILEHOUND_ORIGINAL_BLAS(X) \
  X(cublasHgemm) X(cublasSetStream_v2) X(cublasSetWorkspace_v2) X(cublasDestroy_v2) \
  X(cublasGetStream_v2) X(cublasGetPointerMode_v2) X(cublasGetMathMode) X(cublasGetSmCountTarget)
#define TILEHOUND_ORIGINAL_LT(X) \
  X(cublasLtMatmul) X(cublasLtMatmulDescGetAttribute) X(cublasLtMatrixLayoutGetAttribute) \
  X(cublasLtMatmulAlgoConfigGetAttribute) X(cublasLtMatmulAlgoGetHeuristic) \
  X(cublasLtMatmulPreferenceGetAttribute)
// clang-format on

namespace tilehound::dropin {

// In both tables, a function is null if the library lacks it, or is not loaded.
struct Blas {
  TILEHOUND_ORIGINAL_BLAS(TILEHOUND_DECLARE_ENTRY)
  // The header overloads these two, so their types have to be spelt out.
  cublasStatus_t (*cublasGemmEx)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                                 const void*, const void*, cudaDataType, int, const void*, cudaDataType, int,
                                 const void*, void*, cudaDataType, int, cublasComputeType_t,
                                 cublasGemmAlgo_t) = nullptr;
  cublasStatus_t (*cublasGemmStridedBatchedEx)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                               int, const void*, const void*, cudaDataType, int, long long,
                                               const void*, cudaDataType, int, long long, const void*, void*,
                                               cudaDataType, int, long long, int, cublasComputeType_t,
                                               cublasGemmAlgo_t) = nullptr;
};

struct Lt {
  TILEHOUND_ORIGINAL_LT(TILEHOUND_DECLARE_ENTRY)
};

// Those of the library that the code at `caller` is linked to: a process may hold several releases of cuBLAS,
// and a handle is good only in its own. Thread-safe, and after a caller's first time they take no lock.
Blas blas_of(const void* caller);
Lt lt_of(const void* caller);

}  // namespace tilehound::dropin
