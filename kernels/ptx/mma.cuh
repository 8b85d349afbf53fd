// The warp-level tensor-core instructions of sm_80 and later. All lanes of a warp call these together.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// Four 8x8 matrices of 16-bit elements from shared memory. Lane 8i + r gives the address of row r of matrix
// i. Lane l gets, in matrices[i], row l / 4, columns 2 * (l % 4) and the next, of matrix i or its transpose.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(u32 (&matrices)[4], u32 address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

// Of an 8x8 matrix that the lanes hold as load_matrices leaves it.
__device__ __forceinline__ u32 transpose_matrix(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sum[16x8] += A[16x16] @ B[16x8]. The 8x8 matrices a[i] start at m = 8 * (i % 2), k = 8 * (i / 2); b0 and b1
// are n by k, and start at k = 0 and 8. Lane l's sum[i] is row l / 4 + 8 * (i / 2), column 2 * (l % 4) + i
// % 2.
template <Dtype kType>
__device__ __forceinline__ void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kType == Dtype::kBf16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace tilehound::ptx
