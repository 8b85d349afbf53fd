// The functions that a program would have called without the drop-in.
#pragma once

#include <cublasLt.h>

#include "base/library.hpp"
#include "vendor/gemm_entries.hpp"

// clang-format off
#define TILEHOUND_ORIGINAL_BLAS(X) \
  X(cublasHgemm) X(cublasSgemm_v2) X(cublasSgemmStridedBatched) \
  X(cublasSetStream_v2) X(cublasSetWorkspace_v2) X(cublasDestroy_v2) \
  X(cublasGetStream_v2) X(cublasGetPointerMode_v2) X(cublasGetMathMode) X(cublasGetSmCountTarget)
#define TILEHOUND_ORIGINAL_LT(X) \
  X(cublasLtMatmul) X(cublasLtMatmulDescGetAttribute) X(cublasLtMatrixLayoutGetAttribute) \
  X(cublasLtMatmulAlgoConfigGetAttribute) X(cublasLtMatmulAlgoGetHeuristic) \
  X(cublasLtMatmulPreferenceGetAttribute)
// clang-format on

namespace tilehound::dropin {

// In both tables, a function is null if the library lacks it, or is not loaded.
struct Blas : vendor::GemmEntries {
  TILEHOUND_ORIGINAL_BLAS(TILEHOUND_DECLARE_ENTRY)
};

struct Lt {
  TILEHOUND_ORIGINAL_LT(TILEHOUND_DECLARE_ENTRY)
};

// Those of the library that the code at `caller` is linked to: a process may hold several releases of cuBLAS,
// and a handle is good only in its own. Thread-safe, and after a caller's first time they take no lock.
Blas blas_of(const void* caller);
Lt lt_of(const void* caller);

}  // namespace tilehound::dropin
