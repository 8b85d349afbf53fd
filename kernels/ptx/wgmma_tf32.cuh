// Warpgroup products of TF32, 8 of K at a time (sm_90a). The low 13 bits of an operand are ignored.
//
// The generated header has overloads for N = 8, 16, ... 256, where TILEHOUND_TF32 is defined: parsing them
// would slow every other kernel's compilation. The accumulators lie as in wgmma.cuh.
#pragma once

#include "ptx/wgmma.cuh"

#ifdef TILEHOUND_TF32
#include "ptx/wgmma_tf32_shapes.cuh"
#endif

namespace tilehound::ptx {

// Both operands are K-major.
template <int kCount>
__device__ void wgmma_tf32(float (&d)[kCount], u64 a, u64 b, bool add);

// a[i] of lane l in warp w is row 16w + l/4 + 8(i%2), at K of l%4 + 4(i/2).
template <int kCount>
__device__ void wgmma_tf32(float (&d)[kCount], const u32 (&a)[4], u64 b, bool add);

// Keeps the compiler from computing an operand after the fence that follows this.
__device__ __forceinline__ void pin(u32& operand) { asm volatile("" : "+r"(operand)::"memory"); }

}  // namespace tilehound::ptx
