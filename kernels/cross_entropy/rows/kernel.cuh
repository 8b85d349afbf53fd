// Cross-entropy with its gradient. A block reads a row from DRAM for its log-sum-exp, and then again from L2,
// last part first, to write the gradient.
#pragma once

#include "cross_entropy/launch.h"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace tilehound::rows {

constexpr Dtype kType = Config::type;
constexpr int kRoundVectors = Config::threads * Config::loads;
constexpr float kLog2e = 1.44269504F;
constexpr float kLowest = -0x1.fffffep127F;  // Unlike minus infinity, it can be taken from itself.

// Eight logits. Those past the row's end are minus infinity.
struct Vector {
  u32 pairs[4];

  __device__ float operator[](int i) const { return ptx::widen<kType>(pairs[i / 2] >> i % 2 * 16); }
};

template <bool kLastUse>
__device__ __forceinline__ Vector load(const u16* row, int vector, int classes) {
  if (8 * vector + 8 <= classes) {
    const uint4* const place = reinterpret_cast<const uint4*>(row) + vector;
    const uint4 whole = kLastUse ? __ldcs(place) : __ldcg(place);
    return {whole.x, whole.y, whole.z, whole.w};
  }
  constexpr u32 kHidden = kType == Dtype::kF16 ? 0xfc00 : 0xff80;
  Vector part{};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    part.pairs[i / 2] |= (8 * vector + i < classes ? row[8 * vector + i] : kHidden) << i % 2 * 16;
  return part;
}

__device__ __forceinline__ void store(u16* row, int vector, int classes, const float (&values)[8]) {
  if (8 * vector + 8 <= classes) {
    const auto pair = [&](int i) { return ptx::narrow_pair<kType>(values[i], values[i + 1]); };
    return __stcs(reinterpret_cast<uint4*>(row) + vector, uint4{pair(0), pair(2), pair(4), pair(6)});
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (8 * vector + i < classes) row[8 * vector + i] = ptx::narrow<kType>(values[i]);
  }
}

__device__ __forceinline__ float relative_weight(float logit, float max) {
  return ptx::exp2((logit - max) * kLog2e);
}

// Of some logits: their maximum, and the sum of their weights relative to it.
struct Total {
  float max;
  float sum;

  __device__ void raise_to(float higher) {
    sum *= relative_weight(max, higher);
    max = higher;
  }
};

__device__ __forceinline__ Total across_warp(Total total) {
  float max = total.max;
  for (int distance = 16; distance > 0; distance /= 2) max = fmaxf(max, __shfl_xor_sync(~0U, max, distance));
  total.raise_to(max);
  for (int distance = 16; distance > 0; distance /= 2) total.sum += __shfl_xor_sync(~0U, total.sum, distance);
  return total;
}

__device__ __forceinline__ Total total_of(const u16* row, int classes) {
  Total total{kLowest, 0};
  for (int first = threadIdx.x; 8 * first < classes; first += kRoundVectors) {
    Vector vectors[Config::loads];
#pragma unroll
    for (int j = 0; j < Config::loads; ++j)
      vectors[j] = load<false>(row, first + j * Config::threads, classes);
#pragma unroll
    for (int j = 0; j < Config::loads; ++j) {
      float max = total.max;
#pragma unroll
      for (int i = 0; i < 8; ++i) max = fmaxf(max, vectors[j][i]);
      total.raise_to(max);
#pragma unroll
      for (int i = 0; i < 8; ++i) total.sum += relative_weight(vectors[j][i], max);
    }
  }
  __shared__ Total warps[Config::threads / 32];
  total = across_warp(total);
  __syncthreads();  // The previous row's have been read.
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
  __syncthreads();
  return across_warp(threadIdx.x % 32 < Config::threads / 32 ? warps[threadIdx.x % 32] : Total{kLowest, 0});
}

__device__ __forceinline__ void write_gradient(u16* gradient, const u16* row, int classes, int label,
                                               Total total, float weight) {
  const float share = weight / total.sum;
  for (int first = (classes - 1) / (8 * kRoundVectors) * kRoundVectors + threadIdx.x; first >= 0;
       first -= kRoundVectors) {
    Vector vectors[Config::loads];
#pragma unroll
    for (int j = 0; j < Config::loads; ++j)
      vectors[j] = load<true>(row, first + j * Config::threads, classes);
#pragma unroll
    for (int j = 0; j < Config::loads; ++j) {
      const int vector = first + j * Config::threads;
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = relative_weight(vectors[j][i], total.max) * share;
      if (vector == label / 8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] -= i == label % 8 ? weight : 0;
      }
      store(gradient, vector, classes, values);
    }
  }
}

extern "C" __device__ const CrossEntropyLaunch tilehound_launch{
    .type = kType, .threads = Config::threads, .blocks_per_sm = Config::blocks};

extern "C" __global__ void __launch_bounds__(Config::threads, 1)
    tilehound_kernel(const CrossEntropyParams params) {
  const int classes = params.classes;
  for (int index = blockIdx.x; index < params.rows; index += gridDim.x) {
    const u16* const row = static_cast<const u16*>(params.logits) + index * params.stride;
    u16* const gradient = static_cast<u16*>(params.gradients) + index * params.stride;
    const i64 label = params.labels[index];
    if (label == params.ignored || label < 0 || label >= classes) {
      const float value = label == params.ignored ? 0 : __uint_as_float(0x7fffffff);
      if (threadIdx.x == 0) params.losses[index] = value;
      for (int vector = threadIdx.x; params.gradients != nullptr && 8 * vector < classes;
           vector += Config::threads)
        store(gradient, vector, classes, {value, value, value, value, value, value, value, value});
      continue;
    }
    const float own = ptx::widen<kType>(row[label]);  // The gradient may take its place.
    const Total total = total_of(row, classes);
    if (threadIdx.x == 0) params.losses[index] = total.max - own + logf(total.sum);
    if (params.gradients == nullptr) continue;
    write_gradient(gradient, row, classes, static_cast<int>(label), total,
                   params.scale * (params.weights == nullptr ? 1 : params.weights[index]));
  }
}

}  // namespace tilehound::rows
