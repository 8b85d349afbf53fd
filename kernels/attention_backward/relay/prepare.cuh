// The kernel before: each query's statistics, cleared counters, and zeros in the rows that no job writes.
#pragma once

#include "attention_backward/relay/block.cuh"
#include "ptx/global.cuh"
#include "ptx/mma.cuh"

namespace tilehound::relay {

// Of one head, the rows from `first` up to `end`, by a whole block.
__device__ __forceinline__ void clear_rows(void* tensor, const HeadStrides& strides,
                                           const AttentionParams& call, int sequence, int head, int first,
                                           int end) {
  constexpr int kVectors = kHeadSize / 8;
  for (int i = threadIdx.x; i < (end - first) * kVectors; i += kLaunch.prepare_threads) {
    u16* const row =
        static_cast<u16*>(tensor) + row_offset(strides, call, sequence, head, first + i / kVectors);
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

// A lane's quarter of 32 elements of a row.
using Chunk = u32[4];

// From 8 elements in a run, to 4 of the first 16 and then 4 of the second.
__device__ __forceinline__ void regroup(Chunk& chunk, u32 lane) {
  const bool upper = lane & 2;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 traded = __shfl_xor_sync(~0U, upper ? chunk[i] : chunk[i + 2], 2);
    chunk[i] = upper ? traded : chunk[i];
    chunk[i + 2] = upper ? chunk[i + 2] : traded;
  }
}

// The tensor cores sum delta as they sum dP. So where a row of O is a row of V, dP - delta is exactly 0.
__device__ __forceinline__ void compute_stats(const BackwardParams& params, const Sequence& sequence,
                                              int head, int tile, float* stats) {
  constexpr int kChunks = ceil_div(kHeadSize, 32);
  const AttentionParams& call = params.forward;
  const u32 lane = lane_index();
  const int first_row = threadIdx.x / 32 * kWarpRows + lane / 4;
  Chunk o[2][kChunks]{};
  Chunk d_o[2][kChunks]{};
  float lse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = tile * kTileQueries + first_row + 8 * half;
    const bool exists = token < sequence.queries;
    const auto offset = [&](const HeadStrides& strides) {
      return row_offset(strides, call, sequence.index, head, sequence.query_start + token);
    };
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = 32 * chunk + 8 * (lane % 4);
      if (!exists || (32 * chunk + 32 > kHeadSize && column >= kHeadSize)) continue;
      ptx::load_global<16>(o[half][chunk], static_cast<const u16*>(call.o) + offset(call.o_strides) + column);
      ptx::load_global<16>(d_o[half][chunk],
                           static_cast<const u16*>(params.d_o) + offset(params.d_o_strides) + column);
    }
    lse[half] = exists ? call.lse[offset(call.lse_strides)] : -infinity();
  }
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    regroup(o[i % 2][i / 2], lane);
    regroup(d_o[i % 2][i / 2], lane);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {0, 0, 0, 0};
#pragma unroll
    for (int step = 0; step < kPlan.width / 16; ++step) {
      const int chunk = step / 2, at = step % 2 * 2;
      ptx::mma<kType>(sums, {o[0][chunk][at], o[1][chunk][at], o[0][chunk][at + 1], o[1][chunk][at + 1]},
                      d_o[half][chunk][at], d_o[half][chunk][at + 1]);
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
    descends |=
        call.query_starts[i] > call.query_starts[i + 1] || call.key_starts[i] > call.key_starts[i + 1];
  descends = __syncthreads_or(descends);
  if (threadIdx.x == 0) *params.next_unit = descends ? params.schedule.units : 0;
}

__device__ __forceinline__ void prepare_queries(const BackwardParams& params, u32 block) {
  const AttentionParams& call = params.forward;
  const u32 slot = block / call.heads;
  const int head = block % call.heads;
  clear_spare_rows<kTileQueries>(params.dq, params.dq_strides, call, call.query_starts, call.queries, slot,
                                 head);

  const auto slots = Jobs::query_slots(call);
  const Sequence sequence = attention_backward::sequence_at(call, slots.sequence_of(slot, call.batch));
  const int tile = slot - slots.first_of(sequence.index);
  if (tile < 0 || tile >= ceil_div(sequence.queries, kTileQueries)) return;
  const u32 index = Jobs::first_index(call, sequence.index) + head * params.schedule.head_tiles + tile;
  if (threadIdx.x < kGroups) params.query_counters[index * kGroups + threadIdx.x] = 0;
  const auto [first, end] = Jobs::tiles_seeing(sequence, call.mask, sequence.first_key, sequence.key_end);
  if (tile >= first && tile < end)
    return compute_stats(params, sequence, head, tile, params.row_stats + u64{index} * (2 * kTileQueries));
  clear_rows(params.dq, params.dq_strides, call, sequence.index, head,
             sequence.query_start + tile * kTileQueries,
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
