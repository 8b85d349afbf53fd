// A warp's way into D. Its rounded rows wait in registers, and a strip of them leaves through shared memory
// during each step of the next tile.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/tma.cuh"
#include "weight_gradient/ragged/jobs.cuh"

namespace tilehound::ragged {

using Accumulator = float[kTile / 2];

class DeferredStore {
 public:
  __device__ DeferredStore(const WeightGradientParams& params, const TensorMap& map, int warp)
      : params_(params), map_(map), warp_(warp) {}

  // The previous tile must have left.
  __device__ __forceinline__ void hold(const Accumulator& sum, const Job& job) {
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i)
      held_[i / 4][i % 4] = ptx::narrow_pair<Config::type>(sum[2 * i], sum[2 * i + 1]);
    first_ = {job.left, job.top + warp_ * kWarpRows, job.group};
    next_ = 0;
  }

  __device__ __forceinline__ void store_strip() {
    if (next_ == kStripsOfB) return;
    const u32 lane = threadIdx.x % 32;
    const u32 buffer = shared_address(kBufferOffset + (2 * warp_ + next_ % 2) * kBufferBytes);
    // With a branch for each strip, the compiler would merge them and index the registers in local memory.
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const u32 piece = square % kStripSquares * 2 + lane / 16;  // Of 16 bytes, in the lane's row.
      ptx::store_matrices<false>(square / kStripSquares == next_,
                                 buffer + lane % 16 * kRowBytes + (piece ^ lane % 8) * 16, held_[square]);
    }
    ptx::fence_for_async_reads();
    wait_for_reads();  // Now this buffer is complete, and the other one is free to be filled.
    const ptx::Corner corner{first_.inner + next_ * kStrip, first_.outer, first_.batch};
    if (lane == 0 && corner.inner < params_.width && corner.outer < params_.height) {
      ptx::store_box<kEviction>(&map_, corner, buffer);
      ptx::commit_stores();
    }
    ++next_;
  }

  __device__ __forceinline__ void store_rest() {
#pragma unroll 1
    while (next_ < kStripsOfB) store_strip();
  }

  // TMA reads shared memory, so the block must outlive its stores' reads.
  __device__ __forceinline__ void close() {
    store_rest();
    wait_for_reads();
  }

 private:
  static constexpr ptx::Eviction kEviction = Config::evict ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  // One stmatrix moves a square of 16 x 16.
  static constexpr int kSquares = kTile / 16;
  static constexpr int kStripSquares = kStrip / 16;

  static __device__ __forceinline__ void wait_for_reads() {
    if (threadIdx.x % 32 == 0) ptx::wait_for_store_reads();
    __syncwarp();
  }

  const WeightGradientParams& params_;
  const TensorMap& map_;
  int warp_;
  ptx::Corner first_{};
  int next_ = kStripsOfB;
  u32 held_[kSquares][4]{};
};

}  // namespace tilehound::ragged
