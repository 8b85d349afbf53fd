// The ways of a warp's finished rows into O: from registers, through TMA, or in parts through scratch.
#pragma once

#include "attention/flash/softmax.cuh"
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::flash {

constexpr float kLn2 = 0.69314718F;

// A row of a job's tile, and its place in the tensors.
struct Row {
  const Job& job;
  u32 index;  // Token by token, and within a token head by head.

  __device__ int token() const { return job.token + index / Config::pack; }
  __device__ u32 head() const { return job.head + index % Config::pack; }
  __device__ bool exists() const { return token() < job.queries; }

  __device__ i64 offset(const HeadStrides& strides) const {
    return u32(job.sequence) * strides.batch + head() * strides.head +
           u32(job.query_start + token()) * strides.token;
  }

  __device__ float* in_scratch(const AttentionParams& params) const {
    return params.scratch + (job.slot * kLaunch.part_floats + index * kPlan.part_row_floats);
  }
};

// A row that saw no key has a row sum of 0, and gives zeros.
__device__ __forceinline__ float inverse_of(float row_sum) {
  return row_sum == 0 ? 0 : ptx::reciprocal(row_sum);
}

// Once a row has met all its keys: adds its sink, stores its log-sum-exp if this thread `speaks` for it, and
// returns a factor for O: the share of the weight that is left to the keys, times V's scale. `log_sum` is the
// base-2 logarithm of a row sum whose offset is exactly the scaled row max.
__device__ __forceinline__ float close_row(const AttentionParams& params, const Row& place, float row_max,
                                           float log_sum, bool speaks) {
  const bool stores = params.lse != nullptr && speaks;
  float factor = kFeatures.paged ? params.cache.whole_value_scale() : 1;
  if (!kFeatures.sinks && !stores) return factor;
  float log_sum_exp = fmaf(row_max, softmax_scale(params) * kLn2, log_sum * kLn2);
  if constexpr (kFeatures.sinks) {
    const float sink = params.sink_type == kType ? ptx::load_element<kType>(params.sinks, place.head())
                                                 : ptx::load_element<Dtype::kF32>(params.sinks, place.head());
    // Both may be minus infinity.
    const float lead = (ptx::maximum(sink, kLowestScore) - log_sum_exp) * (1 / kLn2);
    factor *= ptx::reciprocal(1 + ptx::exp2(lead));
    log_sum_exp = fmaf(ptx::log2(1 + ptx::exp2(-fabsf(lead))), kLn2, fmaxf(sink, log_sum_exp));
  }
  if (stores) params.lse[place.offset(params.lse_strides)] = log_sum_exp;
  return factor;
}

__device__ __forceinline__ u32 rounded_pair(const Output& o, int first, float factor) {
  return ptx::narrow_pair<kType>(o[first] * factor, o[first + 1] * factor);
}

// Neighbouring lanes trade pairs, so that a row's four lanes fill a whole 32-byte sector at a time.
__device__ __forceinline__ void store_from_registers(const Output& o, int row, float factor, u16* output,
                                                     bool exists) {
  const bool odd = lane_index() % 2;
  const u32 column = (odd ? 8 : 0) + lane_index() / 2 % 2 * 4;
#pragma unroll
  for (int group = 0; group < kPlan.width / 16; ++group) {
    const u32 left = rounded_pair(o, 8 * group + 2 * row, factor);
    const u32 right = rounded_pair(o, 8 * group + 2 * row + 4, factor);
    const u32 traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
    if (exists && (16 * group + 8 < kHeadSize || !odd)) {
      *reinterpret_cast<uint2*>(output + column + 16 * group) = {odd ? traded : left, odd ? right : traded};
    }
  }
}

// Each warp has a buffer and a box of its own, so it waits for no other.
__device__ __forceinline__ void store_staged(const Output& o, const float (&factor)[2], const TensorMap* map,
                                             Corner corner, u32 warp) {
  const u32 buffer = warp_rows_address(kPlan.output_offset, warp);
  ptx::wait_for_store_reads();
  __syncwarp();
#pragma unroll
  for (int group = 0; group < kPlan.width / 16; ++group) {
    u32 matrices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[i] = rounded_pair(o, 8 * group + 2 * i, factor[i % 2]);
    ptx::store_matrices<false>(true, buffer + matrices_offset(group), matrices);
  }
  ptx::fence_for_async_reads();
  __syncwarp();
  if (ptx::elect_one()) {
#pragma unroll
    for (int slab = 0; slab < kPlan.slabs; ++slab) {
      ptx::store_box_5d<eviction_of(kEvictQueries)>(map, in_slab(corner, slab),
                                                    buffer + slab * kQuerySlabBytes);
    }
    ptx::commit_stores();
  }
  __syncwarp();
}

__device__ __forceinline__ void store_part(const Output& o, int row, float factor, float2 stats,
                                           float* part) {
#pragma unroll
  for (int i = 2 * row; i < kPlan.width / 2; i += 4) {
    *reinterpret_cast<float2*>(part + 2 * (lane_index() % 4) + column_of(i)) = {o[i] * factor,
                                                                                o[i + 1] * factor};
  }
  if (lane_index() % 4 == 0) *reinterpret_cast<float2*>(part + kPlan.width) = stats;
}

__device__ __forceinline__ void store(const Output& o, const RowStats& stats, const AttentionParams& params,
                                      const AttentionMaps& maps, const Job& job, u32 warp) {
  const bool is_part = Config::parts > 1 && uniform(job.slot) >= 0;
  float factor[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Row place{job, warp_token(warp) * Config::pack + own_row(row)};
    const bool exists = !is_idle(row) && place.exists();
    const float sum = across_row(stats.sum[row], [](float a, float b) { return a + b; });
    const auto log_sum = [&] { return ptx::log2(sum) - offset_error(stats.max[row], softmax_scale(params)); };
    factor[row] = inverse_of(sum);
    if (is_part) {
      if (exists) store_part(o, row, factor[row], {stats.max[row], log_sum()}, place.in_scratch(params));
    } else {
      factor[row] *= close_row(params, place, stats.max[row], log_sum(), exists && lane_index() % 4 == 0);
      if constexpr (Config::store == kStoreDirect) {
        store_from_registers(o, row, factor[row],
                             static_cast<u16*>(params.o) + place.offset(params.o_strides), exists);
      }
    }
    // Without this the assembler takes all that follows to be divergent, and stops using uniform registers.
    __syncwarp();
  }
  if (Config::store == kStoreStaged && !is_part) {
    store_staged(o, factor, &maps.o, query_corner(params, job, job.token + warp_token(warp)), warp);
  }
}

// Two columns of one row of a tile that was cut. Parts are joined in a fixed order, so results repeat.
__device__ __forceinline__ void join_parts(const AttentionParams& params, const Row& place, u32 parts,
                                           u32 column) {
  // Parts whose loads are in flight together. A lone sequence with 8 heads of keys has 16.
  constexpr u32 kBatch = kFeatures.paged && Config::consumers == 1 ? 16 : 8;
  const float scale = softmax_scale(params);
  float row_max = kLowestScore;
  float row_sum = 0;
  float2 total{0, 0};
  for (u32 first = 0; first < parts; first += kBatch) {
    float2 stats[kBatch];
    float2 values[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const float* part = place.in_scratch(params) + min(first + i, parts - 1) * kLaunch.part_floats;
      stats[i] = __ldcg(reinterpret_cast<const float2*>(part + kPlan.width));
      values[i] = __ldcg(reinterpret_cast<const float2*>(part + column));
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const auto [part_max, log_sum] = stats[i];
      const float next = fmaxf(row_max, part_max);
      const float kept = ptx::exp2((row_max - next) * scale);
      const float added = first + i < parts ? ptx::exp2(fmaf(part_max - next, scale, log_sum)) : 0;
      row_max = next;
      row_sum = row_sum * kept + added;
      total = {total.x * kept + values[i].x * added, total.y * kept + values[i].y * added};
    }
  }
  const float factor =
      inverse_of(row_sum) * close_row(params, place, row_max, ptx::log2(row_sum), column == 0);
  ptx::store_pair<kType>(params.o, place.offset(params.o_strides) + column, total.x * factor,
                         total.y * factor);
}

}  // namespace tilehound::flash
