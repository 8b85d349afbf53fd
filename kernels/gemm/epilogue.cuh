// What happens to a sum on its way into D. Every family uses it.
#pragma once

#include "gemm/launch.h"
#include "ptx/convert.cuh"

namespace tilehound {

// For one matrix of a batch. C may be D, so the compiler cannot move a load above a store: finish many sums
// first, and then store them.
struct Epilogue {
  static constexpr Dtype kOut = Config::kind.out;

  const GemmParams& params;
  int batch;

  __device__ bool inside(int row, int column) const { return row < params.m && column < params.n; }

  // The value of D[row, column], before rounding. Outside D it is meaningless, and reads nothing.
  __device__ __forceinline__ float finish(float sum, int row, int column) const {
    float value = params.alpha * sum;
    if constexpr (Config::kind.reads_c) {
      const i64 index = batch * params.stride_c + row * params.ldc + column;
      value = fmaf(params.beta, inside(row, column) ? ptx::load_element<kOut>(params.c, index) : 0.0F, value);
    }
    if constexpr (Config::kind.bias) {
      value += column < params.n ? ptx::load_element<kOut>(params.bias, column) : 0.0F;
    }
    return value;
  }

  __device__ __forceinline__ void store(float value, int row, int column) const {
    if (inside(row, column)) ptx::store_element<kOut>(params.d, d_index(row, column), value);
  }

  // Two neighbours in a row. Needs an even N and column, and D aligned to a pair.
  __device__ __forceinline__ void store_pair(float left, float right, int row, int column) const {
    if (inside(row, column)) ptx::store_pair<kOut>(params.d, d_index(row, column), left, right);
  }

  __device__ i64 d_index(int row, int column) const {
    return batch * params.stride_d + row * params.ldd + column;
  }
};

}  // namespace tilehound
