// What PagedScheduler asks of a warp.
#pragma once

#include "attention/paged_schedule.h"

namespace tilehound::flash {

using attention::kLanes;

__device__ __forceinline__ u32 lane_index() { return threadIdx.x % kLanes; }

struct Warp {
  template <class Holds>
  static __device__ __forceinline__ int first(int from, int end, Holds holds) {
#pragma unroll 1
    for (; from < end; from += kLanes) {
      const int own = from + lane_index();
      if (const u32 found = __ballot_sync(~0U, own < end && holds(own))) return from + __ffs(found) - 1;
    }
    return end;
  }

  static __device__ __forceinline__ bool any(bool flag) { return __any_sync(~0U, flag); }

  class Sums {
   public:
    template <class Value>
    __device__ __forceinline__ explicit Sums(Value value) : own_(value(lane_index())), running_(own_) {
      total_ = __reduce_add_sync(~0U, own_);
#pragma unroll
      for (u32 distance = 1; distance < kLanes; distance *= 2) {
        const u32 earlier = __shfl_up_sync(~0U, running_, distance);
        if (lane_index() >= distance) running_ += earlier;
      }
    }

    __device__ u32 total() const { return total_; }

    __device__ __forceinline__ int find(u32 position, u32& before) const {
      const int lane = __popc(__ballot_sync(~0U, running_ <= position));
      before = __shfl_sync(~0U, running_ - own_, lane);
      return lane;
    }

   private:
    u32 own_;
    u32 running_;
    u32 total_;
  };
};

}  // namespace tilehound::flash
