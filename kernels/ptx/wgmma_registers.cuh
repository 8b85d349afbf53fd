// Warpgroup matrix products whose first operand is in registers (sm_90a).
//
// The generated header has, for N = 16, 32, ... 256:
//
//   template <Dtype kType, bool kBKMajor>
//   void wgmma_from_registers(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool add);
//
// a[i] holds the elements that a sum of 16 columns has in d[2i] and d[2i + 1]. It must keep its value until
// the product has been waited for.
#pragma once

#include "ptx/wgmma.cuh"
#include "ptx/wgmma_register_shapes.cuh"
