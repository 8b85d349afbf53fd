// From the experts' counts to work tiles, and their way from the warp that finds them to the other roles.
#pragma once

#include "moe/gather/block.cuh"
#include "ptx/grid.cuh"

namespace tilehound::gather {

// Only a kernel that comes first, or right after the sort, has to wait before it reads the routing. The
// others start once that is complete.
template <class P>
__device__ __forceinline__ void wait_for_routing() {
  if constexpr (!P::kSecond && !P::kPlan.launch.prepared) ptx::wait_for_previous_kernel();
}

// By the whole block. It leaves each expert's count of pairs in shared memory.
template <class P>
__device__ __forceinline__ void count_pairs(const MoeParams& params) {
  constexpr int kThreads = P::kPlan.launch.threads;
  int* counts = in_shared<int>(P::kPlan.count_offset);
  if constexpr (!kSorted) {
    for (int expert = threadIdx.x; expert < kMaxExperts; expert += kThreads) counts[expert] = 0;
    __syncthreads();
  }
  wait_for_routing<P>();
  if constexpr (kSorted) {
#pragma unroll
    for (int first = 0; first < kMaxExperts; first += kThreads) {
      const int expert = first + threadIdx.x;
      if (expert < kMaxExperts) counts[expert] = __ldcg(&params.counts->pairs[expert]);
    }
  } else {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < params.pairs(); pair += kThreads) {
      const int expert = moe::expert_of(params, pair);
      if (expert >= 0) atomicAdd(&counts[expert], 1);
      if constexpr (!P::kSecond) {
        in_shared<short>(P::kPlan.id_offset)[pair] = expert;
        if (expert < 0 && blockIdx.x == 0) params.pair_rows[pair] = -1;
      }
    }
  }
  __syncthreads();
}

// Tickets number the work tiles, expert by expert. A whole warp looks one up: each lane knows where a group
// of experts ends.
template <class P>
class Schedule {
  static constexpr int kGroup = kMaxExperts / 32;

 public:
  __device__ explicit Schedule(const MoeParams& params)
      : row_tiles_(ceil_div<u32>(P::of(params).n, P::kRows)) {
    int pairs = 0;
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < kGroup / 4; ++i) {
      const int4 four = in_shared<int4>(P::kPlan.count_offset)[lane_index() * (kGroup / 4) + i];
      pairs += four.x + four.y + four.z + four.w;
      tiles += tiles_of(four.x) + tiles_of(four.y) + tiles_of(four.z) + tiles_of(four.w);
    }
    row_end_ = moe::running_sum(pairs);
    ticket_end_ = moe::running_sum(tiles) * row_tiles_;
  }

  __device__ int rows() const { return __shfl_sync(~0U, row_end_, 31); }
  __device__ u32 tickets() const { return __shfl_sync(~0U, ticket_end_, 31); }

  // `evicts` is whether its weights should leave L2 first, since no other job reads them.
  __device__ __forceinline__ Job find(u32 ticket, bool& evicts) const {
    const int group = __popc(__ballot_sync(~0U, ticket_end_ <= ticket));
    if (group == 32) return {};
    ticket -= before(ticket_end_, group);
    const int own = in_shared<int>(P::kPlan.count_offset)[group * kGroup + lane_index() % kGroup];
    const u32 ticket_end = moe::running_sum<kGroup>(tiles_of(own)) * row_tiles_;
    const int row_end = moe::running_sum<kGroup>(own);
    const int member = __ffs(__ballot_sync(~0U, ticket_end > ticket)) - 1;
    ticket -= before(ticket_end, member);
    const int pairs = __shfl_sync(~0U, own, member);
    Job job{group * kGroup + member, before(row_end_, group) + before(row_end, member), 0, pairs,
            static_cast<int>(ticket)};
    evicts = pairs <= P::kTokens;
    if (!evicts) cut(job, ticket);
    return job;
  }

 private:
  static __device__ u32 tiles_of(int pairs) { return ceil_div<u32>(pairs, P::kTokens); }

  template <class T>
  static __device__ T before(T end, int lane) {
    const T previous = __shfl_sync(~0U, end, lane - 1);
    return lane > 0 ? previous : 0;
  }

  // From all of an expert's tokens to those of its `ticket`-th job.
  __device__ __forceinline__ void cut(Job& job, u32 ticket) const {
    const u32 tiles = tiles_of(job.tokens);
    const u32 first = ticket / (kBand * row_tiles_) * kBand;
    const u32 height = min(tiles - first, kBand);
    const u32 in_band = ticket - first * row_tiles_;
    const u32 own = first + in_band % height;
    const u32 units = ceil_div<u32>(job.tokens, Config::trim);
    const u32 least = units / tiles;
    const u32 larger = units % tiles;
    job.tile = in_band / height;
    job.rank = (own * least + min(own, larger)) * Config::trim;
    job.row += job.rank;
    job.tokens = min(job.tokens - job.rank, (least + (own < larger)) * Config::trim);
  }

  u32 row_tiles_;
  int row_end_;
  u32 ticket_end_;
};

// The same for so few pairs that each has a lane, which spares the first load a microsecond.
template <class P>
class WarpSchedule {
 public:
  __device__ explicit WarpSchedule(const MoeParams& params)
      : row_tiles_(ceil_div<u32>(P::of(params).n, P::kRows)),
        pairs_(params),
        heads_(__ballot_sync(~0U, pairs_.expert >= 0 && pairs_.rank % P::kTokens == 0)) {}

  __device__ int rows() const { return __popc(__ballot_sync(~0U, pairs_.expert >= 0)); }
  __device__ u32 tickets() const { return __popc(heads_) * row_tiles_; }

  __device__ __forceinline__ Job find(u32 ticket, bool& evicts) const {
    const u32 tile = ticket - __popc(heads_ & moe::lanes_before()) * row_tiles_;
    const int head = __ffs(heads_ & __ballot_sync(~0U, tile < row_tiles_)) - 1;
    if (head < 0) return {};
    const auto of_head = [&](int value) { return __shfl_sync(~0U, value, head); };
    const int rank = of_head(pairs_.rank);
    evicts = true;
    return {of_head(pairs_.expert), pairs_.row_of(head), rank, min(of_head(pairs_.count) - rank, P::kTokens),
            of_head(tile)};
  }

 private:
  u32 row_tiles_;
  moe::WarpOfPairs pairs_;
  u32 heads_;  // The lanes that begin a tile of tokens.
};

template <class P>
__device__ __forceinline__ auto make_schedule(const MoeParams& params) {
  if constexpr (kFewPairs) {
    return WarpSchedule<P>(params);
  } else {
    return Schedule<P>(params);
  }
}

// Each role's warps walk the queue with an object of their own.
template <class P>
class JobQueue {
  static_assert(sizeof(Job) <= kJobBytes);

 public:
  __device__ __forceinline__ void push(const Job& job) {
    queue_.wait_until_empty();
    if (lane_index() == 0) {
      slot(queue_.stage()) = job;
      ptx::arrive(queue_.full_barrier());
    }
    __syncwarp();
    queue_.advance();
  }

  // False at the end of the work.
  __device__ __forceinline__ bool pop(Job& job) {
    const int taken = queue_.take();
    const Job read = slot(taken);
    job = {uniform(read.expert), uniform(read.row), uniform(read.rank), uniform(read.tokens),
           uniform(read.tile)};
    __syncwarp();
    P::Queue::release(taken);
    return job.tokens > 0;
  }

 private:
  static __device__ Job& slot(int index) { return *in_shared<Job>(P::kPlan.job_offset + index * kJobBytes); }

  typename P::Queue queue_;
};

}  // namespace tilehound::gather
