// A warpgroup's two products: S = Q @ K^T, and O += P @ V. Both only start the tensor cores.
#pragma once

#include "attention/flash/block.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma_registers.cuh"

namespace tilehound::flash {

__device__ __forceinline__ u64 moved(u64 descriptor, u32 bytes) {
  return ptx::moved_descriptor(descriptor, bytes / 16);
}

template <int kLeadingBytes>
__device__ __forceinline__ u64 stage_descriptor(u32 stage) {
  const u64 first = ptx::matrix_descriptor<kSlabRowBytes, kLeadingBytes>(shared_address(0));
  return ptx::moved_descriptor(first, stage * (kPlan.stage_bytes / 16));
}

template <int kCount>
__device__ __forceinline__ void pin_all(float (&matrix)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::pin(matrix[i]);
}

// An initialiser would become a loop, and put the matrix in local memory.
template <int kCount>
__device__ __forceinline__ void clear(float (&matrix)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) matrix[i] = 0;
}

class Queries {
  static constexpr int kGroups = kPlan.width / 16;

 public:
  __device__ explicit Queries(u32 warp) : warp_(warp) {}

  // Once a job's Q has landed.
  __device__ __forceinline__ void fetch() {
    if constexpr (Config::q_registers) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        ptx::load_matrices<false>(held_[group],
                                  warp_rows_address(kPlan.query_offset, warp_) + matrices_offset(group));
      }
    }
  }

  __device__ __forceinline__ void multiply(Scores& scores, u32 stage) const {
    const u64 keys = stage_descriptor<0>(stage);
    u32 address = shared_address(kPlan.query_offset + warp_ / kGroupWarps * kPlan.group_bytes);
    // The compiler would keep all of Q's descriptors from step to step, and a large head has no room for
    // them.
    if constexpr (kPlan.width > 128) asm volatile("" : "+r"(address));
    const u64 queries = ptx::matrix_descriptor<kSlabRowBytes, 0>(address);
    ptx::begin_products();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const u64 b = moved(keys, group / 4 * kKeySlabBytes + group % 4 * 32);
      if constexpr (Config::q_registers) {
        ptx::wgmma_from_registers<kType, true>(scores, held_[group], b, group > 0);
      } else {
        ptx::wgmma<kType, true, true>(scores, moved(queries, group / 4 * kQuerySlabBytes + group % 4 * 32), b,
                                      group > 0);
      }
    }
    ptx::commit_products();
  }

 private:
  u32 warp_;
  u32 held_[kGroups][4];
};

// P: the exponentials of one step, rounded. They never leave the registers.
class Probabilities {
  static constexpr int kGroups = kWarpKeys / 16;

 public:
  __device__ __forceinline__ void set(int pair, u32 rounded) { held_[pair / 4][pair % 4] = rounded; }
  __device__ __forceinline__ const auto& fragment(int group) const { return held_[group]; }

  __device__ __forceinline__ void multiply(Output& output, u32 stage, bool add) const {
    const u64 values = stage_descriptor<kKeySlabBytes>(stage);
    ptx::begin_products();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ptx::wgmma_from_registers<kType, false>(output, held_[group], moved(values, group * 16 * kSlabRowBytes),
                                              add || group > 0);
    }
    ptx::commit_products();
  }

 private:
  u32 held_[kGroups][4];
};

}  // namespace tilehound::flash
