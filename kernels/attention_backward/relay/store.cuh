// The way of a warp's finished rows into dK and dV. Where several jobs share a key tile, they take their
// turns at an fp32 sum, and the last rounds it.
#pragma once

#include "attention_backward/relay/products.cuh"

namespace tilehound::relay {

// Among a row's four lanes, lane l gets every lane's pairs[l].
__device__ __forceinline__ uint4 transpose_pairs(u32 (&pairs)[4], u32 lane) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const u32 traded = __shfl_xor_sync(~0U, upper ? pairs[low] : pairs[low + distance], distance);
      pairs[low] = upper ? traded : pairs[low];
      pairs[low + distance] = upper ? pairs[low + distance] : traded;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// `row` is the warp's first in the tile.
__device__ __forceinline__ void store_rows(const KeyGradient& sum, float scale, void* tensor,
                                           const HeadStrides& strides, const AttentionParams& call,
                                           const Job& job, int row) {
  const u32 lane = fresh_lane_index();
  const Sequence& sequence = job.sequence;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = job.key + row + lane / 4 + 8 * half;
    u16* const output = static_cast<u16*>(tensor) + 8 * (lane % 4) +
                        row_offset(strides, call, sequence.index, job.kv_head, sequence.key_start + key);
    const bool exists = key < sequence.key_end;
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 32) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = column / 2 + 4 * j + 2 * half;
        pairs[j] = i < kPlan.width / 2 ? ptx::narrow_pair<kType>(sum[i] * scale, sum[i + 1] * scale) : 0;
      }
      const uint4 eight = transpose_pairs(pairs, lane);
      if (exists && (column + 32 <= kHeadSize || column + 8 * (lane % 4) < kHeadSize))
        __stcs(reinterpret_cast<uint4*>(output + column), eight);
    }
  }
  __syncwarp();
}

// A warp's share of a key tile's sum. The `which`-th matrix lies in it as the registers hold it.
class KeySum {
  static constexpr int kVectors = kPlan.width / 8;
  static constexpr int kWarpVectors = kLaunch.key_tile_floats / 4 / kConsumerWarps;

 public:
  __device__ KeySum(const BackwardParams& params, const Job& job, u32 warp)
      : part_(uniform(job.part)), parts_(uniform(job.parts)) {
    const u64 index = (u64{job.key_slot} * params.forward.kv_heads + job.kv_head) * kConsumerWarps + warp;
    counter_ = params.key_counters + index;
    sums_ = reinterpret_cast<float4*>(params.key_sums) + index * kWarpVectors + fresh_lane_index();
    if (part_ > 0) ptx::wait_for_count(counter_, part_);
    __syncwarp();
  }

  __device__ bool is_last() const { return part_ == parts_ - 1; }

  // By the last job.
  __device__ __forceinline__ void collect(KeyGradient& sum, int which) const {
    if (parts_ == 1) return;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 earlier = __ldcg(sums_ + 32 * (which * kVectors + i));
      sum[4 * i] += earlier.x, sum[4 * i + 1] += earlier.y, sum[4 * i + 2] += earlier.z,
          sum[4 * i + 3] += earlier.w;
    }
  }

  // By the others.
  __device__ __forceinline__ void add(const KeyGradient& sum, int which) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float4* const place = sums_ + 32 * (which * kVectors + i);
      const float4 own{sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3]};
      part_ == 0 ? __stcg(place, own) : ptx::add_to_global(place, own);
    }
  }

  __device__ void pass_turn() const {
    __syncwarp();
    if (lane_index() == 0) ptx::count_up(counter_, true);
    __syncwarp();
  }

 private:
  int part_;
  int parts_;
  u32* counter_;
  float4* sums_;
};

}  // namespace tilehound::relay
