// The consumers for few queries on an FP8 cache. All warps have the same 16 rows, and divide each step's
// keys. They widen K and V in registers, so a byte crosses shared memory twice where widen.cuh needs six
// times.
//
// The products are in f16, which holds e4m3 exactly. A row of bf16 queries is scaled into its range.
#pragma once

#include "attention/flash/mask.cuh"
#include "attention/flash/store.cuh"

namespace tilehound::flash {

constexpr int kColumnGroups = kPlan.width / 16;

// Of two blocks of 8 keys and two groups of 16 columns, as matrices of pairs of bytes. The second matrix has
// the first one's columns.
template <bool kTranspose>
__device__ __forceinline__ void load_fp8(u32 (&matrices)[4], int stage, u32 first_key, int group) {
  const u32 tile = shared_address(kPlan.fp8_offset + stage * kLoadedBytes + first_key * kPlan.fp8_row_bytes);
  ptx::load_matrices<kTranspose>(matrices,
                                 tile + fp8_place(lane_index() % 16, 16 * (group + lane_index() / 16)));
}

// A lane has 4 neighbouring columns of each 16, because that is how the bytes of K come.
class ScaledQueries {
 public:
  __device__ __forceinline__ void fetch(u32 warp) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const char* first = common::shared_memory + kPlan.query_offset +
                          warp / kGroupWarps * kPlan.group_bytes + own_row(row) * kSlabRowBytes +
                          lane_index() % 2 * 8;
#pragma unroll
      for (int group = 0; group < kColumnGroups; ++group) {
        const u32 piece = (group % 4 * 2 + lane_index() / 2 % 2) ^ own_row(0);
        const auto [low, high] =
            *reinterpret_cast<const uint2*>(first + group / 4 * kQuerySlabBytes + 16 * piece);
        held_[group][row] = low;
        held_[group][row + 2] = high;
      }
      if constexpr (kType == Dtype::kBf16) retype(row);
    }
  }

  __device__ __forceinline__ void multiply(Scores& scores, int stage, u32 first_key) const {
    float sums[kWarpKeys / 8][4] = {};
#pragma unroll
    for (int group = 0; group < kColumnGroups; group += 2) {
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        u32 bytes[4];
        load_fp8<false>(bytes, stage, first_key + key, group);
#pragma unroll
        for (int i = 0; i < 4 && group + i / 2 < kColumnGroups; ++i) {
          const uint2 k = ptx::widen_e4m3(bytes[i]);
          ptx::mma<Dtype::kF16>(sums[key / 8 + i % 2], held_[group + i / 2], k.x, k.y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) scores[i] = sums[i / 4][i % 4] * unscale_[row_of(i)];
  }

 private:
  // A power of two puts the row's largest element just below 2^15. All within 2^31 of it stay exact.
  __device__ __forceinline__ void retype(int row) {
    const auto element = [](u32 pair, int half) { return ptx::widen<Dtype::kBf16>(pair >> 16 * half); };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kColumnGroups; ++i)
      largest = fmaxf(largest, fabsf(element(held_[i / 4][row + i % 2 * 2], i / 2 % 2)));
    const u32 exponent = min(max(__float_as_uint(max_across_row(largest)) >> 23, 15U), 254U) - 14;
    const float scale = __uint_as_float((254 - exponent) << 23);
    unscale_[row] = __uint_as_float(exponent << 23);
#pragma unroll
    for (int i = 0; i < 2 * kColumnGroups; ++i) {
      u32& pair = held_[i / 2][row + i % 2 * 2];
      pair = ptx::narrow_pair<Dtype::kF16>(element(pair, 0) * scale, element(pair, 1) * scale);
    }
  }

  u32 held_[kColumnGroups][4];
  float unscale_[2] = {1, 1};
};

// Of each 16 columns, the first four elements of `o` get the even ones, and the next four the odd ones.
__device__ __forceinline__ void add_values(Output& o, const Probabilities& p, int stage, u32 first_key) {
  constexpr u32 kKeysTogether = 0x3120;  // From two columns of two keys, to two keys of two columns.
  auto& sums = reinterpret_cast<float(&)[2 * kColumnGroups][4]>(o);
#pragma unroll
  for (int key = 0; key < kWarpKeys; key += 16) {
#pragma unroll
    for (int group = 0; group < kColumnGroups; group += 2) {
      u32 bytes[4];
      load_fp8<true>(bytes, stage, first_key + key, group);
#pragma unroll
      for (int i = 0; i < 2 && group + i < kColumnGroups; ++i) {
        const uint2 early = ptx::widen_e4m3(__byte_perm(bytes[2 * i], 0, kKeysTogether));
        const uint2 late = ptx::widen_e4m3(__byte_perm(bytes[2 * i + 1], 0, kKeysTogether));
        ptx::mma<Dtype::kF16>(sums[2 * (group + i)], p.fragment(key / 16), early.x, late.x);
        ptx::mma<Dtype::kF16>(sums[2 * (group + i) + 1], p.fragment(key / 16), early.y, late.y);
      }
    }
  }
}

// Leaves the first warp with the sum of all, in a fixed order, and with its columns in the usual places.
__device__ __forceinline__ void join_warps(Output& o, RowStats& stats, float scale, u32 warp) {
  const u32 column = lane_index() % 4;
  const auto row_at = [](u32 owner, int row) {
    return reinterpret_cast<float*>(common::shared_memory + kPlan.output_offset) +
           (owner * kWarpRows + own_row(row)) * kPlan.part_row_floats;
  };
  const auto stats_at = [&](u32 owner, int row) -> float2& {
    return reinterpret_cast<float2*>(row_at(owner, row) + kPlan.width)[column];
  };
  ptx::sync_group<1, kLanes * kConsumerWarps>();  // The previous job's have been read.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    stats_at(warp, row) = {stats.max[row], stats.sum[row]};
#pragma unroll
    for (int i = 2 * row; i < kPlan.width / 2; i += 8)
      reinterpret_cast<float4*>(row_at(warp, row))[i / 8 * 4 + column] = {o[i], o[i + 4], o[i + 1], o[i + 5]};
  }
  ptx::sync_group<1, kLanes * kConsumerWarps>();
  if (warp > 0) return;

  clear(o);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (u32 owner = 1; owner < kConsumerWarps; ++owner)
      stats.max[row] = fmaxf(stats.max[row], stats_at(owner, row).x);
    stats.sum[row] = 0;
#pragma unroll 2
    for (u32 owner = 0; owner < kConsumerWarps; ++owner) {
      const auto [row_max, row_sum] = stats_at(owner, row);
      const float factor = rescale_factor(row_max, stats.max[row], scale);
      stats.sum[row] += row_sum * factor;
#pragma unroll
      for (int i = 2 * row; i < kPlan.width / 2; i += 4) {
        const float2 pair = reinterpret_cast<const float2*>(row_at(owner, row) + column_of(i))[column];
        o[i] += pair.x * factor;
        o[i + 1] += pair.y * factor;
      }
    }
  }
}

// Before a buffer is released. An arrival could overtake the warp's loads from it.
__device__ __forceinline__ void finish_reading() {
  ptx::fence_for_async_reads();
  __syncwarp();
}

__device__ __forceinline__ void consume_few_rows(const AttentionParams& params, const AttentionMaps& maps,
                                                 u32 warp) {
  const u32 first_key = warp * kWarpKeys;  // In a step.
  LoadRing ring;
#pragma unroll 1
  for (u32 number = 0;; ++number) {
    const Job& job = JobQueue::take(number, warp / kGroupWarps);
    const int steps = uniform(job.steps);
    if (steps == 0) return;
    ScaledQueries q;
    q.fetch(warp);
    finish_reading();
    JobQueue::release_queries(warp / kGroupWarps);
    Mask mask;
    mask.start(params, job, warp);
    Softmax softmax(softmax_scale(params));
    Output o;
    clear(o);
#pragma unroll 1
    for (int step = 0, key = uniform(job.first_key) + first_key; step < steps;
         ++step, key += Config::tile_keys) {
      Scores s;
      Probabilities p;
      const int keys = ring.take();
      q.multiply(s, keys, first_key);
      finish_reading();
      LoadRing::release(keys);
      if constexpr (kFeatures.softcap) cap(s, params);
      mask.apply(s, key, params, job, warp);
      if (step == 0) {
        softmax.prepare_first(s);
        softmax.finish_first(s, p);
      } else {
        softmax.prepare_next(s);
        softmax.finish_next(s, p, o);
      }
      const int values = ring.take();
      add_values(o, p, values, first_key);
      finish_reading();
      LoadRing::release(values);
    }
    RowStats stats = softmax.stats();
    join_warps(o, stats, softmax_scale(params), warp);
    if (warp == 0) store(o, stats, params, maps, job, warp);
  }
}

}  // namespace tilehound::flash
