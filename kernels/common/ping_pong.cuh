// The right to use the tensor cores goes round a block's consumer warpgroups, so that one's epilogue or
// softmax meets another's products (sm_90).
#pragma once

#include "ptx/barrier.cuh"

namespace tilehound::common {

// Warpgroup g waits at the named barrier kFirstBarrier + g. With kGroups = 1 nothing is waited for.
template <int kGroups, int kFirstBarrier>
class PingPong {
  static constexpr int kThreads = 2 * 128;
  static constexpr int kLastBarrier = kFirstBarrier + kGroups - 1;

 public:
  __device__ explicit PingPong(int group)
      : own_(kFirstBarrier + group), next_(own_ == kLastBarrier ? kFirstBarrier : own_ + 1) {
    if (own_ == kLastBarrier) pass();
  }

  __device__ void wait() const {
    if constexpr (kGroups > 1) ptx::sync_group<kThreads>(own_);
  }

  __device__ void pass() const {
    if constexpr (kGroups > 1) ptx::pass_group<kThreads>(next_);
  }

  // In the last round, after which the first warpgroup waits no more.
  __device__ void pass_finally() const {
    if (own_ != kLastBarrier) pass();
  }

 private:
  int own_;
  int next_;
};

}  // namespace tilehound::common
