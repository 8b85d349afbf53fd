// The warps that load a job's tokens. The first product gathers rows of x, 16 bytes a thread, into the
// swizzled layout that TMA would give. A tile's other columns keep whatever they held, and are never stored.
#pragma once

#include "moe/gather/schedule.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::gather {

// The warps take turns with a tile's groups of tokens.
template <class P>
class TokenLoader {
  static constexpr Plan kPlan = P::kPlan;
  static constexpr int kRound = kPlan.token_warps * kGroupTokens;
  static constexpr int kRounds = ceil_div(P::kTokens, kRound);

 public:
  __device__ TokenLoader(const MoeParams& params, const TensorMap& map, int warp)
      : params_(params), product_(P::of(params)), map_(&map), first_(warp * kGroupTokens) {
    if constexpr (kFewPairs && !P::kSecond) expert_ = moe::own_expert(params);
  }

  // Lists the input's row for each of this warp's tokens, and -1 to the end of their group.
  __device__ __forceinline__ void list_rows(const Job& job) const {
    if constexpr (kPlan.input_by_tma) return;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; round += 2) {
      const int token = own_token(round);
      const int row = kSorted && token < job.tokens ? __ldcg(&params_.row_tokens[job.row + token]) : -1;
      if (token < P::kTokens) list()[token] = row;
    }
    __syncwarp();
    if constexpr (!kSorted && !kPlan.input_by_tma) search_ids(job);
  }

  __device__ __forceinline__ void load(const Job& job, int step) {
    ring_.wait_until_empty();
    if constexpr (kPlan.input_by_tma) {
      load_boxes(job, step);
    } else {
      gather(job, step);
    }
    if constexpr (kKind.fp8()) load_scales(job, step);
    if constexpr (kKind.fp8() || !kPlan.input_by_tma) ptx::arrive_after_copies(ring_.full_barrier());
    ring_.advance();
  }

 private:
  static __device__ int* list() { return in_shared<int>(kPlan.list_offset); }

  // With a lane for each token, a warp covers two rounds.
  __device__ int own_token(int round) const {
    return first_ + (round + lane_index() / kGroupTokens) * kRound + lane_index() % kGroupTokens;
  }

  // An expert's pairs keep their order, so all blocks agree on it.
  __device__ __forceinline__ void search_ids(const Job& job) const {
    int found = -job.rank;
#pragma unroll 1
    for (int first = 0; found < job.tokens; first += 32) {
      const int pair = first + lane_index();
      const bool chosen =
          kFewPairs ? expert_ == job.expert
                    : pair < params_.pairs() && in_shared<short>(kPlan.id_offset)[pair] == job.expert;
      const u32 lanes = __ballot_sync(~0U, chosen);
      const u32 token = found + __popc(lanes & moe::lanes_before());
      if (chosen && token < job.tokens && token % kRound - first_ < kGroupTokens) {
        list()[token] = params_.top.quotient(pair);
        if (!kFewPairs && job.tile == 0) params_.pair_rows[pair] = job.row + token;
      }
      found += __popc(lanes);
    }
    __syncwarp();
  }

  // Eight lanes copy a row's slab, for four neighbouring tokens in turn.
  __device__ __forceinline__ void gather(const Job& job, int step) const {
    const int token = first_ + lane_index() / 8 * 4;
    const int byte = step * kStepBytes + lane_index() % 8 * 16;
    const int left = product_.k * kInputBytes - byte;
    const char* source = static_cast<const char*>(product_.input) + byte;
    const u32 target = ring_.stage_address() + token * kSlabBytes + (lane_index() % 8 ^ token % 8) * 16;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (first_ + round * kRound >= job.tokens) break;
      const int4 four = *reinterpret_cast<const int4*>(list() + token + round * kRound);
      const int rows[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* row = source + u64{static_cast<u32>(rows[i])} * product_.input_pitch;
#pragma unroll
        for (int slab = 0; slab < Config::slabs; ++slab) {
          ptx::copy_async_if<16>(
              rows[i] >= 0 && slab * kSlabBytes < left,
              (target ^ 16 * i) + (round * kRound + i) * kSlabBytes + slab * P::kTokens * kSlabBytes,
              row + slab * kSlabBytes);
        }
      }
    }
  }

  __device__ __forceinline__ void load_boxes(const Job& job, int step) const {
    if (ptx::elect_one()) {
      const int boxes = ceil_div<u32>(job.tokens, Config::trim);
      ptx::arrive_and_expect(ring_.full_barrier(), boxes * Config::trim * kStepBytes);
#pragma unroll 1
      for (int token = 0; token < job.tokens; token += Config::trim) {
#pragma unroll
        for (int slab = 0; slab < Config::slabs; ++slab) {
          ptx::load_box<ptx::Eviction::kNormal>(
              ring_.stage_address() + (slab * P::kTokens + token) * kSlabBytes, map_,
              {step * kStepBytes + slab * kSlabBytes, job.row + token, 0}, ring_.full_barrier());
        }
      }
    }
    __syncwarp();
  }

  // Within a group, the four that a consumer thread needs become neighbours.
  __device__ __forceinline__ void load_scales(const Job& job, int step) const {
    const u32 blocks = u32(product_.k) / kMoeScaleBlock;
#pragma unroll
    for (int round = 0; round < kRounds; round += 2) {
      const u32 token = own_token(round);
      if (token >= job.tokens) break;
      const u32 row = kPlan.input_by_tma ? job.row + token : list()[token];
      const u32 place = token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
#pragma unroll
      for (int slab = 0; slab < Config::slabs; ++slab) {
        const u32 block = step * Config::slabs + slab;
        ptx::copy_async_if<4>(block < blocks, P::scales(ring_.stage(), slab) + 4 * place,
                              product_.input_scales + u64{row} * blocks + block);
      }
    }
  }

  const MoeParams& params_;
  const MoeProduct& product_;
  const TensorMap* map_;
  int first_;
  int expert_ = -1;  // With few pairs, that of this lane's.
  typename P::Ring ring_;
};

// No result is written before these warps have waited for the previous kernel.
template <class P>
__device__ __forceinline__ void produce_tokens(const MoeParams& params, const MoeMaps& maps, int warp) {
  const int steps = P::steps(P::of(params));
  TokenLoader<P> loader(params, maps.input, warp);
  JobQueue<P> queue;
  Job job;
  bool has_job = queue.pop(job);
  if (has_job) loader.list_rows(job);
  ptx::wait_for_previous_kernel();
  if constexpr (P::kSecond) ptx::let_next_kernel_start();
  while (has_job) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) loader.load(job, step);
    has_job = queue.pop(job);
    if (has_job) loader.list_rows(job);
  }
  ptx::wait_for_all_copies();
}

}  // namespace tilehound::gather
