// The baseline for a fused epilogue: one elementwise kernel that follows the vendor's GEMM. It is compiled
// for each kind, and moves 16 bytes at a time where the rows allow.
#pragma once

#include "gemm/epilogue.cuh"

namespace tilehound::check {

template <int kCount, Dtype kType = Config::kind.out>
struct alignas(kCount* size_of(kType) < 16 ? kCount * size_of(kType) : 16) Run {
  char bytes[kCount * size_of(kType)];

  static __device__ Run& at(const void* array, i64 index) {
    return *reinterpret_cast<Run*>(static_cast<char*>(const_cast<void*>(array)) + index * size_of(kType));
  }
  __device__ float operator[](int i) const { return ptx::load_element<kType>(bytes, i); }
};

// `product` is dense and has N columns; it may be D. A thread finishes one of the `runs_in_row` runs of a
// row.
template <int kCount>
__device__ __forceinline__ void finish_run(const GemmParams& params, const void* product, Divisor runs_in_row,
                                           u32 runs) {
  using Values = Run<kCount>;
  using Floats = Run<kCount, Dtype::kF32>;
  const u32 run = blockIdx.x * blockDim.x + threadIdx.x;
  if (run >= runs) return;
  const i64 row = runs_in_row.quotient(run);
  const int column = (run - row * runs_in_row.value) * kCount;
  const int columns = runs_in_row.value * kCount;

  const Values sums = Values::at(product, row * params.n + column);
  const Values ups = kGated ? Values::at(product, row * params.n + columns + column) : Values{};
  const Values c = Config::kind.reads_c ? Values::at(params.c, i64{run} * kCount) : Values{};
  const Values bias = Config::kind.bias ? Values::at(params.bias, column) : Values{};
  const Values up_bias = Config::kind.bias && kGated ? Values::at(params.bias, columns + column) : Values{};
  const Floats scales = Epilogue::kColumnScales ? Floats::at(params.column_scale, column) : Floats{};
  const float row_scale = Epilogue::kRowScales ? params.row_scale[row] : 0;
  Values results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Terms terms{sums[i], ups[i], bias[i], up_bias[i], c[i], row_scale, scales[i]};
    ptx::store_element<Config::kind.out>(results.bytes, i, evaluate(terms, params.beta));
  }
  Values::at(params.d, i64{run} * kCount) = results;
}

extern "C" __global__ void finish_runs(GemmParams params, const void* product, Divisor runs_in_row,
                                       u32 runs) {
  finish_run<16 / size_of(Config::kind.out)>(params, product, runs_in_row, runs);
}

extern "C" __global__ void finish_elements(GemmParams params, const void* product, Divisor columns,
                                           u32 count) {
  finish_run<1>(params, product, columns, count);
}

}  // namespace tilehound::check
