// The kernel before: each query's statistics, cleared counters, and zeros in the rows that no job writes.
#pragma once

#include "attention_backward/relay/block.cuh"
#include "ptx/mma.cuh"

namespace tilehound::relay {

// Of one head, the rows from `first` up to `end`, by a whole block.
__device__ __forceinline__ void clear_rows(void* tensor, const HeadStrides& strides, const AttentionParams& call,
                                           int sequence, int head, int first, int end) {
  constexpr int kVectors = kHeadSize / 8;
  for (int i = threadIdx.x; i < (end - first) * kVectors; i += kLaunch.prepare_threads) {
    u16* const row = static_cast<u16*>(tensor) + row_offset(strides, call, sequence, head, first + i / kVectors);
    reinterpret_cast<uint4*>(row)[i % kVectors] = {};
  }
}

// With variable lengths, those of the `slot`-th kTokens rows that lie before or after all sequences.
template <int kTokens>
__device__ __forceinline__ void clear_spare_rows(void* tensor, const HeadStrides& strides,
                                                 const AttentionParams& call, const int* starts, int total,
                                                 u32 slot, int head) {
  if (starts == nullptr || slot > total / kTokens) return;
  const int first = slot * kTokens;
  const int end = min(first + kTokens, total);
  clear_rows(tensor, strides, call, 0, head, first, min(end, max(starts[0], first)));
  clear_rows(tensor, strides, call, 0, head, min(end, max(starts[call.batch], first)), end);
}

// The tensor cores sum delta as they sum dP. So where a row of O is a row of V, dP - delta is exactly 0.
__device__ __forceinline__ void compute_stats(const BackwardParams& params, const Sequence& sequence, int head,
                                              int tile, float* stats) {
  constexpr int kSteps = kPlan.width / 16;
  const AttentionParams& call = params.forward;
  const u32 lane = lane_index();
  const int first_row = threadIdx.x / 32 * kWarpRows + lane / 4;
  uint2 o[2][kSteps];
  uint2 d_o[2][kSteps];
  float lse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = tile * kTileQueries + first_row + 8 * half;
    const bool exists = token < sequence.queries;
    const auto offset = [&](const HeadStrides& strides) {
      return row_offset(strides, call, sequence.index, head, sequence.query_start + token);
    };
    const auto* outputs = reinterpret_cast<const uint2*>(static_cast<const u16*>(call.o) + offset(call.o_strides));
    const auto* gradients =
        reinterpret_cast<const uint2*>(static_cast<const u16*>(params.d_o) + offset(params.d_o_strides));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int at = 4 * step + lane % 4;
      const bool loads = exists && (16 * step + 16 <= kHeadSize || 4 * at < kHeadSize);
      o[half][step] = loads ? __ldg(outputs + at) : uint2{};
      d_o[half][step] = loads ? __ldg(gradients + at) : uint2{};
    }
    lse[half] = exists ? call.lse[offset(call.lse_strides)] : -infinity();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {0, 0, 0, 0};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::mma<kType>(sums, {o[0][step].x, o[1][step].x, o[0][step].y, o[1][step].y}, d_o[half][step].x,
                      d_o[half][step].y);
    }
    if (lane / 8 != lane % 4) continue;  // Only the diagonal is wanted.
    const int place = stats_place(first_row + 8 * half);
    // A query that sees no key, or is not there, gives every key a weight of 0.
    stats[place] = lse[half] == -infinity() ? infinity() : lse[half] * 1.44269504F;
    stats[kTileQueries + place] = lane / 4 % 2 == 0 ? sums[2 * half] : sums[2 * half + 1];
  }
}

// By one block. If starts do not ascend, a job might wait for one that is not there, so none is run.
__device__ __forceinline__ void prepare_units(const BackwardParams& params) {
  const AttentionParams& call = params.forward;
  bool descends = false;
  for (int i = threadIdx.x; call.query_starts != nullptr && i < call.batch; i += kLaunch.prepare_threads)
    descends |= call.query_starts[i] > call.query_starts[i + 1] || call.key_starts[i] > call.key_starts[i + 1];
  descends = __syncthreads_or(descends);
  if (threadIdx.x == 0) *params.next_unit = descends ? params.schedule.units : 0;
}

__device__ __forceinline__ void prepare_queries(const BackwardParams& params, u32 block) {
  const AttentionParams& call = params.forward;
  const u32 slot = block / call.heads;
  const int head = block % call.heads;
  clear_spare_rows<kTileQueries>(params.dq, params.dq_strides, call, call.query_starts, call.queries, slot, head);

  const auto slots = Jobs::query_slots(call);
  const Sequence sequence = attention_backward::sequence_at(call, slots.sequence_of(slot, call.batch));
  const int tile = slot - slots.first_of(sequence.index);
  if (tile < 0 || tile >= ceil_div(sequence.queries, kTileQueries)) return;
  const u32 index = Jobs::first_index(call, sequence.index) + head * params.schedule.head_tiles + tile;
  if (threadIdx.x < kPlan.pieces) params.query_counters[index * kPlan.pieces + threadIdx.x] = 0;
  const auto [first, end] = Jobs::tiles_seeing(sequence, call.mask, sequence.first_key, sequence.key_end);
  if (tile >= first && tile < end)
    return compute_stats(params, sequence, head, tile, params.row_stats + u64{index} * (2 * kTileQueries));
  clear_rows(params.dq, params.dq_strides, call, sequence.index, head, sequence.query_start + tile * kTileQueries,
             sequence.query_start + min((tile + 1) * kTileQueries, sequence.queries));
}

__device__ __forceinline__ void prepare_keys(const BackwardParams& params, u32 index) {
  const AttentionParams& call = params.forward;
  const u32 slot = index / call.kv_heads;
  const int head = index % call.kv_heads;
  if (threadIdx.x < kConsumerWarps) params.key_counters[u64{index} * kConsumerWarps + threadIdx.x] = 0;

  const auto slots = Jobs::key_slots(call);
  const Sequence sequence = attention_backward::sequence_at(call, slots.sequence_of(slot, call.batch));
  const int tile = slot - slots.first_of(sequence.index);
  const bool exists = tile >= 0 && tile < ceil_div(sequence.keys, kTileKeys);
  const auto clear_unseen = [&](void* tensor, const HeadStrides& strides) {
    clear_spare_rows<kTileKeys>(tensor, strides, call, call.key_starts, call.keys, slot, head);
    if (!exists) return;
    const int first = tile * kTileKeys;
    const int end = min(first + kTileKeys, sequence.keys);
    const auto within = [&](int key) { return sequence.key_start + min(max(key, first), end); };
    clear_rows(tensor, strides, call, sequence.index, head, within(first), within(sequence.first_key));
    clear_rows(tensor, strides, call, sequence.index, head, within(sequence.key_end), within(end));
  };
  clear_unseen(params.dk, params.dk_strides);
  clear_unseen(params.dv, params.dv_strides);
}

}  // namespace tilehound::relay
