#pragma once

#include "rownorm/launch.h"

namespace tilehound::rownorm {

constexpr int kSlices = Config::slices;

// A row's factor follows its sums.
__device__ inline float* sums_of(const Params& params, i64 row) {
  return params.scratch + row * (kSlices + 1);
}

__device__ inline float across_warp(float value) {
  for (int lanes = kThreads / 2; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0U, value, lanes);
  return value;
}

extern "C" __device__ const Launch tilehound_launch{.slices = kSlices};

extern "C" __global__ void tilehound_kernel(Params params) {
  const i64 row = blockIdx.x / kSlices;
  const int slice = blockIdx.x % kSlices;
  float sum = 0;
  for (int column = slice * kThreads + threadIdx.x; column < params.columns; column += kSlices * kThreads) {
    const float x = params.x[row * params.columns + column];
    sum += x * x;
  }
  sum = across_warp(sum);
  if (threadIdx.x == 0) sums_of(params, row)[slice] = sum;
}

extern "C" __global__ void tilehound_combine(Params params) {
  float* sums = sums_of(params, blockIdx.x);
  const float sum = across_warp(threadIdx.x < kSlices ? sums[threadIdx.x] : 0);
  if (threadIdx.x == 0) sums[kSlices] = rsqrtf(sum / params.columns);
}

extern "C" __global__ void tilehound_finish(Params params) {
  const i64 first = i64{blockIdx.x} * params.columns;
  const float factor = sums_of(params, blockIdx.x)[kSlices];
  for (int column = threadIdx.x; column < params.columns; column += kThreads)
    params.y[first + column] = params.x[first + column] * factor;
}

}  // namespace tilehound::rownorm
