// Warpgroup matrix products and warp specialisation (sm_90a).
//
// The generated header has, for N = 8, 16, ... 256:
//
//   template <Dtype kType, bool kAKMajor, bool kBKMajor>
//   void wgmma(float (&d)[N / 2], u64 a, u64 b, bool add);    // d[64, N] = a[64, 16] @ b[16, N] + (add ? d :
//   0)
//
// d[i] of lane l in warp w is row 16w + l/4 + 8((i/2)%2), column 8(i/4) + 2(l%4) + i%2.
#pragma once

#include "common/types.h"
#include "ptx/wgmma_shapes.cuh"

namespace tilehound::ptx {

// The same for 32 of K, with both operands K-major. Parsing its overloads takes a fifth of a kernel's compile
// time, so they exist only where TILEHOUND_FP8 is defined.
template <Dtype kA, Dtype kB, int kCount>
__device__ void wgmma_fp8(float (&d)[kCount], u64 a, u64 b, bool add);

// A swizzled operand in shared memory. Adding bytes / 16 to the result moves its start.
template <int kSwizzleBytes, int kLeadingBytes>
__device__ __forceinline__ u64 matrix_descriptor(u32 address) {
  constexpr u64 kMode = kSwizzleBytes == 128 ? 1 : kSwizzleBytes == 64 ? 2 : 3;
  constexpr u64 kStrideBytes = 8 * kSwizzleBytes;
  return (address & 0x3FFFF) >> 4 | u64{kLeadingBytes >> 4} << 16 | (kStrideBytes >> 4) << 32 | kMode << 62;
}

// The start never carries into the upper half, so one 32-bit addition is enough.
__device__ __forceinline__ u64 moved_descriptor(u64 descriptor, u32 sixteenths) {
  return descriptor >> 32 << 32 | static_cast<u32>(descriptor) + sixteenths;
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once at most kPending committed groups are still running.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading an accumulator before the wait that precedes this.
__device__ __forceinline__ void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of the warp. The compiler knows that, and keeps what follows in uniform registers.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

}  // namespace tilehound::ptx
