// From a thread's accumulators to D: directly, or through scratch and a second kernel where K is split.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/schedule.cuh"
#include "gemm/simt/product.cuh"

namespace tilehound::simt {

constexpr GemmLaunch kLaunch = make_launch(Config{}, Config::kind);
constexpr int kTileFloats = Config::tile_m * Config::tile_n;

using Tiles = Scheduler<kLaunch>;

// A thread's columns of D, of which the i-th is `first + Columns::offset(i)`. All its rows share their terms.
template <class Columns, int kCount>
struct RowWriter {
  const Epilogue epilogue;
  const int first;
  ColumnTerms terms[kCount];

  __device__ __forceinline__ RowWriter(const Epilogue& epilogue, int first)
      : epilogue(epilogue), first(first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) terms[i] = epilogue.column_terms(first + Columns::offset(i));
  }

  __device__ __forceinline__ void write(const float (&acc)[kCount], int row) const {
    const RowTerms row_terms = epilogue.row_terms(row);
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = epilogue.combine(acc[i], 0, {row_terms, terms[i]},
                                   epilogue.c_bits(row, first + Columns::offset(i)));
    }
#pragma unroll
    for (int i = 0; i < kCount; i += Config::store) {
      const int column = first + Columns::offset(i);
      if constexpr (Config::store == 1) {
        epilogue.store(values[i], row, column);
      } else if constexpr (Config::store == 2) {
        epilogue.store_pair(values[i], values[i + 1], row, column);
      } else if (epilogue.inside(row, column)) {
        float* target = static_cast<float*>(epilogue.params.d) + epilogue.d_index(row, column);
        *reinterpret_cast<float4*>(target) =
            make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
      }
    }
  }
};

// To a row of a tile of scratch, from this thread's first column on. Adding zero makes a copy: a wide store
// of the accumulators themselves would tie each to a register bank, and half of the products would conflict.
__device__ __forceinline__ void save_row(float* first, const float (&acc)[kThreadN]) {
  constexpr int kWidth = smaller(kVector, kThreadN);
  using Run = Runs<1, kWidth, kWidth>::Run;
#pragma unroll
  for (int i = 0; i < kThreadN; i += kWidth) {
    Run run;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) run.values[j] = acc[i + j] + 0.0F;
    *reinterpret_cast<Run*>(first + Slice::Columns::offset(i)) = run;
  }
}

// Calls visit(accumulators, row in the tile) for each of this thread's rows that is inside D.
template <class Visit>
__device__ __forceinline__ void for_each_row(const Accumulators& acc, int rows, Visit visit) {
#pragma unroll
  for (int i = 0; i < kThreadM; ++i) {
    const int row = Slice::row() + Slice::Rows::offset(i);
    if (row >= rows) break;
    visit(acc[i], row);
  }
}

__device__ __forceinline__ void store(const Accumulators& acc, const GemmParams& params, const Job& job) {
  if (Tiles::kCutsTiles && job.slot >= 0) {
    float* first = params.scratch + i64{job.slot} * kTileFloats + Slice::column();
    for_each_row(acc, params.m - job.m,
                 [&](const auto& own, int row) { save_row(first + row * Config::tile_n, own); });
  } else {
    const RowWriter<Slice::Columns, kThreadN> writer({params, job.batch}, job.n + Slice::column());
    for_each_row(acc, params.m - job.m, [&](const auto& own, int row) { writer.write(own, job.m + row); });
  }
}

__device__ __forceinline__ void add(float (&acc)[kVector], float4 more) {
  acc[0] += more.x;
  acc[1] += more.y;
  acc[2] += more.z;
  acc[3] += more.w;
}

// Adds up the parts of the tiles that were cut, always in the same order. A thread has four neighbours of a
// row, and its group's share of their parts.
__device__ __forceinline__ void add_parts(const GemmParams& params) {
  constexpr u32 kGroups = kPlan.finish_groups;
  constexpr u32 kLanes = kPlan.finish_lanes;
  constexpr u32 kBlocksInTile = kTileFloats / (kLanes * kVector);
  const GemmSchedule& schedule = params.schedule;
  const u32 group = threadIdx.x / kLanes;
  const u32 cut_tile = blockIdx.x / kBlocksInTile;
  const u32 element = (blockIdx.x % kBlocksInTile * kLanes + threadIdx.x % kLanes) * kVector;
  const Job tile = Tiles::whole_tile(schedule, schedule.whole_jobs + cut_tile, {});
  const int row = tile.m + element / Config::tile_n;
  const int column = tile.n + element % Config::tile_n;
  const bool inside = row < params.m && column < params.n;

  float acc[kVector] = {};
  const float* parts = params.scratch + i64{cut_tile} * schedule.parts.value * kTileFloats + element;
#pragma unroll 8
  for (u32 part = group; part < (inside ? schedule.parts.value : 0); part += kGroups) {
    add(acc, *reinterpret_cast<const float4*>(parts + part * kTileFloats));
  }
  if constexpr (kGroups > 1) {
    __shared__ float4 shares[kGroups * kLanes];
    shares[threadIdx.x] = make_float4(acc[0], acc[1], acc[2], acc[3]);
    __syncthreads();
    if (group > 0) return;
#pragma unroll
    for (u32 other = 1; other < kGroups; ++other) add(acc, shares[other * kLanes + threadIdx.x]);
  }
  if (inside) RowWriter<Runs<1, kVector, kVector>, kVector>({params, tile.batch}, column).write(acc, row);
}

}  // namespace tilehound::simt
