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
  __device__ bool exists() const { return token() < job.queries; }

  __device__ i64 offset(const HeadStrides& strides) const {
    return u32(job.sequence) * strides.batch + (job.head + index % Config::pack) * strides.head +
           u32(job.query_start + token()) * strides.token;
  }

  __device__ float* in_scratch(const AttentionParams& params) const {
    return params.scratch + (job.slot * kLaunch.part_floats + index * kPlan.part_row_floats);
  }
};

// A row that saw no key has weight 0, and gives zeros.
__device__ __forceinline__ float inverse_of(float weight) {
  return weight == 0 ? 0 : ptx::reciprocal(weight);
}

__device__ __forceinline__ u32 rounded_pair(const Sums& sums, int first, float factor) {
  return ptx::narrow_pair<kType>(sums[first] * factor, sums[first + 1] * factor);
}

// Neighbouring lanes trade pairs, so that a row's four lanes fill a whole 32-byte sector at a time.
__device__ __forceinline__ void store_from_registers(const Sums& sums, int row, float factor, u16* output,
                                                     bool exists) {
  const bool odd = lane_index() % 2;
  const u32 column = (odd ? 8 : 0) + lane_index() / 2 % 2 * 4;
#pragma unroll
  for (int group = 0; group < kPlan.width / 16; ++group) {
    const u32 left = rounded_pair(sums, 8 * group + 2 * row, factor);
    const u32 right = rounded_pair(sums, 8 * group + 2 * row + 4, factor);
    const u32 traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
    if (exists && (16 * group + 8 < kHeadSize || !odd)) {
      *reinterpret_cast<uint2*>(output + column + 16 * group) = {odd ? traded : left, odd ? right : traded};
    }
  }
}

// Each warp has a buffer and a box of its own, so it waits for no other.
__device__ __forceinline__ void store_staged(const Sums& sums, const float (&factor)[2], const TensorMap* map,
                                             Corner corner, u32 warp) {
  const u32 buffer = warp_rows_address(kPlan.output_offset, warp);
  ptx::wait_for_store_reads();
  __syncwarp();
#pragma unroll
  for (int group = 0; group < kPlan.width / 16; ++group) {
    u32 matrices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[i] = rounded_pair(sums, 8 * group + 2 * i, factor[i % 2]);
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

__device__ __forceinline__ void store_part(const Sums& sums, int row, float factor, float log_weight,
                                           float* part) {
#pragma unroll
  for (int i = 2 * row; i < kPlan.width / 2; i += 4) {
    *reinterpret_cast<float2*>(part + 2 * (lane_index() % 4) + column_of(i)) = {sums[i] * factor,
                                                                                sums[i + 1] * factor};
  }
  if (lane_index() % 4 == 0) part[kPlan.width] = log_weight;
}

__device__ __forceinline__ void store(const Sums& sums, const Totals& totals, const AttentionParams& params,
                                      const AttentionMaps& maps, const Job& job, u32 warp) {
  const bool is_part = Config::parts > 1 && uniform(job.slot) >= 0;
  float factor[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Row place{job, warp_token(warp) * Config::pack + own_row(row)};
    const bool exists = own_row(row) < kPlan.warp_tokens * Config::pack && place.exists();
    const float weight = across_row(totals.weight[row], [](float a, float b) { return a + b; });
    const float log_weight = totals.level[row] + ptx::log2(weight);
    factor[row] = inverse_of(weight);
    if (is_part) {
      if (exists) store_part(sums, row, factor[row], log_weight, place.in_scratch(params));
    } else {
      if (params.lse != nullptr && exists && lane_index() % 4 == 0) {
        params.lse[place.offset(params.lse_strides)] = log_weight * kLn2;
      }
      if constexpr (Config::store == kStoreDirect) {
        store_from_registers(sums, row, factor[row],
                             static_cast<u16*>(params.o) + place.offset(params.o_strides), exists);
      }
    }
    // Without this the assembler takes all that follows to be divergent, and stops using uniform registers.
    __syncwarp();
  }
  if (Config::store == kStoreStaged && !is_part) {
    store_staged(sums, factor, &maps.o, query_corner(params, job, job.token + warp_token(warp)), warp);
  }
}

// Two columns of one row of a tile that was cut. Parts are joined in a fixed order, so results repeat.
__device__ __forceinline__ void join_parts(const AttentionParams& params, u32 tile, u32 row, u32 column) {
  constexpr u32 kBatch = 8;  // Parts whose loads are in flight together.
  const u32 parts = params.schedule.parts.value;
  const Job job = Jobs::job_of(params, params.schedule.whole_units + tile * parts, false);
  const Row place{job, row};
  ptx::wait_for_previous_kernel();
  if (job.steps == 0 || !place.exists()) return;

  float level = kLowestLevel;
  float weight = 0;
  float2 sum{0, 0};
  for (u32 first = 0; first < parts; first += kBatch) {
    float log_weights[kBatch];
    float2 values[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const float* part = place.in_scratch(params) + min(first + i, parts - 1) * kLaunch.part_floats;
      log_weights[i] = __ldcg(part + kPlan.width);
      values[i] = __ldcg(reinterpret_cast<const float2*>(part + column));
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const float raised = fmaxf(level, log_weights[i]);
      const float kept = ptx::exp2(level - raised);
      const float added = first + i < parts ? ptx::exp2(log_weights[i] - raised) : 0;
      level = raised;
      weight = weight * kept + added;
      sum = {sum.x * kept + values[i].x * added, sum.y * kept + values[i].y * added};
    }
  }
  const float factor = inverse_of(weight);
  ptx::store_pair<kType>(params.o, place.offset(params.o_strides) + column, sum.x * factor, sum.y * factor);
  if (params.lse != nullptr && column == 0) {
    params.lse[place.offset(params.lse_strides)] = (level + ptx::log2(weight)) * kLn2;
  }
}

}  // namespace tilehound::flash
