// The contract between a family for a grouped product's weight gradient and the host's one launcher. Host and
// device both include it.
//
// A family's source is compiled after a `struct Config` that holds `type` (a Dtype) and one int for each
// knob. It defines, all extern "C":
//
//   __device__ const WeightGradientLaunch tilehound_launch;     how to launch it
//   __global__ void tilehound_prepare(WeightGradientParams);    one thread, which runs first
//   __global__ void tilehound_kernel(WeightGradientParams, WeightGradientMaps);    persistent clusters
//
// Stored cubins depend on the layout of these structs. They may grow at their ends; any other change needs a
// new kWeightGradientLaunchVersion.
#pragma once

#include "common/types.h"

namespace tilehound {

constexpr int kWeightGradientLaunchVersion = 6 << 24;

struct WeightGradientLaunch {
  int version = kWeightGradientLaunchVersion;
  Dtype type = Dtype::kF16;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 0;
  int tile = 0;  // The side of a cluster's square of D.
  // The rows of the maps' boxes, which all have 64 columns.
  int step_rows = 0;
  int slice_rows = 0;
  int store_rows = 0;
};

// D[g] = A[rows of g]^T @ B[rows of g], summed in fp32. A group's rows run from the previous group's end, or
// 0, to its own, which is clamped between that and `rows`. No other row may bear on D[g], nor may the
// group's place among them on its bits.
struct WeightGradientParams {
  int rows = 0;
  int groups = 0;
  int height = 0;           // A multiple of 8,
  int width = 0;            // like this.
  const void* a = nullptr;  // [rows, height]
  const void* b = nullptr;  // [rows, width]
  const int* group_ends = nullptr;
  void* d = nullptr;  // [groups, height, width], dense.
  i64 lda = 0;
  i64 ldb = 0;
  u32* counter = nullptr;  // In scratch memory.
};

struct RowMaps {
  TensorMap steps;  // By column and row.
  // By column, row and first row: the two rows add up. Where the middle one is negative TMA gives zeros, so
  // a box can reach back past a group's first row without reading the group before.
  TensorMap slices;
};

struct WeightGradientMaps {
  RowMaps a;
  RowMaps b;
  TensorMap d;  // By column, row and group.
};

}  // namespace tilehound
