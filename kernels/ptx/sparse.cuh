// Products whose first operand is in registers, and has two zeros in every four (sm_90a). They are twice as
// deep as the dense ones. `metadata` has two indices for each four, in those lanes that kSelector names.
//
// The generated header has, for N = 16, 32, ... 256 and a K-major b, with FP8 only if TILEHOUND_FP8 is
// defined:
//
//   template <Dtype kA, Dtype kB, int kSelector>
//   void sparse_wgmma(float (&d)[N / 2], const u32 (&a)[4], u32 metadata, u64 b, bool add);
#pragma once

#include "ptx/wgmma.cuh"
#include "ptx/wgmma_sparse_shapes.cuh"

namespace tilehound::ptx {

// sum[16x8] += A[16x32] @ B[32x8]. b[i] is n by k, and starts at k = 8i.
template <Dtype kType, int kSelector>
__device__ __forceinline__ void sparse_mma(float (&sum)[4], const u32 (&a)[4], u32 metadata,
                                           const u32 (&b)[4]) {
  if constexpr (kType == Dtype::kBf16) {
    asm volatile(
        "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
          "r"(metadata), "n"(kSelector));
  } else {
    asm volatile(
        "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
          "r"(metadata), "n"(kSelector));
  }
}

}  // namespace tilehound::ptx
