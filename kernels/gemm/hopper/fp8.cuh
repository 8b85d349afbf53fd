// What FP8 adds to the main loop. Its operands travel as 16-bit pairs, so a slab is 128 of K, and the rest of
// the kernel does not know. But the tensor cores keep only about 14 bits of a sum: each slab's products
// therefore go into partial sums, which are scaled and added in fp32.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "ptx/async_copy.cuh"

namespace tilehound::hopper {

constexpr bool kBlockScales = Config::kind.scaling == Scaling::kBlock;
constexpr int kSlabs = Config::tile_k / kSlabK;

// Beside each stage lie its slabs' scales: one for each row of the tile, and then two for each 64 of its
// columns, the second for the up half of a gated pair. A whole warp copies them, four bytes at a time, so
// they may have any strides.
class ScaleLoader {
 public:
  __device__ ScaleLoader(const GemmParams& params, const GemmMaps&, const Job& job)
      : params_(&params), first_row_(job.m), batch_(job.batch) {
    const int column = job.n + lane_index() / 2 * 64;
    const int line = min(kGated ? column / 2 + lane_index() % 2 * (params.n / 2) : column, params.n - 1);
    b_ = params.b_scales.data + batch_ * params.b_scales.batch_stride +
         i64{line / kScaleBlock} * params.b_scales.line_stride;
  }

  static __device__ void prefetch_maps(const GemmMaps&) {}
  __device__ void prepare() {}

  // Lines past an edge take the last one's scale, and so do slabs past K, which are zeros.
  __device__ __forceinline__ void fill(const Pipeline& pipeline, int step) const {
    const Scales& a = params_->a_scales;
    pipeline.wait_until_empty();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const i64 block = min(step * kSlabs + slab, (params_->k - 1) / kScaleBlock);
      const u32 target = address(pipeline.stage(), slab) + 4 * lane_index();
      const float* of_block = a.data + batch_ * a.batch_stride + block * a.block_stride;
#pragma unroll 2
      for (int row = lane_index(); row < Config::tile_m; row += 32) {
        const i64 line = min(first_row_ + row, params_->m - 1);
        ptx::copy_async<4>(target + 4 * (row - lane_index()), of_block + line * a.line_stride, 4);
      }
      if (lane_index() < kPlan.column_scales)
        ptx::copy_async<4>(target + 4 * Config::tile_m, b_ + block * params_->b_scales.block_stride, 4);
    }
    ptx::arrive_after_copies(pipeline.full_barrier());
  }

  static __device__ u32 address(int stage, int slab) {
    return shared_address(kPlan.scale_offset +
                          4 * (stage * kSlabs + slab) * (Config::tile_m + kPlan.column_scales));
  }

 private:
  const GemmParams* params_;
  int first_row_;
  int batch_;
  const float* b_;  // This lane's.
};

// The accumulators of one slab in 64 of wgmma's rows.
class PartialSums {
  static constexpr int kCount = 4 * kBlockFragments;

 public:
  __device__ __forceinline__ void multiply(const Descriptors& descriptors, u32 stage, int slab, int block) {
#pragma unroll
    for (int k = 0; k < kSlabK; k += 16) descriptors.multiply(acc_, stage, block, slab * kSlabK + k, k > 0);
  }

  // While the products run. `first_row` is the first of wgmma's 64, in the tile.
  __device__ __forceinline__ void read_scales(int stage, int slab, int first_row, int warp) {
    if constexpr (kBlockScales) {
      rows_ = ScaleLoader::address(stage, slab);
      const u32 columns = rows_ + 4 * Config::tile_m;
      if constexpr (Config::swap) {
        of_b_[0] = ptx::load_shared_pair(columns + first_row / 64 * 8);
#pragma unroll
        for (int fragment = 0; kPlan.holds_scales && fragment < kBlockFragments; ++fragment)
          read_scales_of_a(fragment);
      } else {
        const u32 row = rows_ + 4 * (first_row + warp % 4 * 16 + lane_index() / 4);
        of_a_[0] = make_float2(ptx::load_shared_float(row), ptx::load_shared_float(row + 4 * 8));
#pragma unroll
        for (int i = 0; i < kPlan.column_scales / 2; ++i) of_b_[i] = ptx::load_shared_pair(columns + 8 * i);
      }
    }
  }

  // Once the products have been waited for.
  __device__ __forceinline__ void add_to(float (&total)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) ptx::pin(acc_[i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kBlockScales && Config::swap && !kPlan.holds_scales && i % 4 == 0) read_scales_of_a(i / 4);
      total[i] = kBlockScales ? fmaf(acc_[i], scale(i), total[i]) : total[i] + acc_[i];
    }
  }

 private:
  // Swapped, each fragment has two rows of A to itself.
  __device__ __forceinline__ void read_scales_of_a(int fragment) {
    of_a_[fragment] = ptx::load_shared_pair(rows_ + 4 * (fragment * 8 + lane_index() % 4 * 2));
  }

  __device__ __forceinline__ float scale(int i) const {
    const bool second_row = (Config::swap ? i : i / 2) % 2 == 1;
    const bool up = kGated && (Config::swap ? i / 2 : i / 4) % 2 == 1;
    const float2 of_b = of_b_[Config::swap ? 0 : i / 32];
    const float2 of_a = of_a_[Config::swap ? i / 4 : 0];
    return (second_row ? of_a.y : of_a.x) * (up ? of_b.y : of_b.x);
  }

  float acc_[kCount];
  u32 rows_;
  float2 of_a_[kBlockFragments];
  float2 of_b_[ceil_div(Config::tile_n, 64)];
};

// Adds one stage to `sum`, and returns when it has been read. While one consumer adds, another's products
// run.
__device__ __forceinline__ void multiply_and_promote(Accumulator& sum, const Descriptors& descriptors,
                                                     int stage, int tile_warp) {
  constexpr int kBlocks = kPlan.row_blocks;
  constexpr int kTogether = kPlan.partial_sums > 1 ? kPlan.partial_sums : 1;
#pragma unroll
  for (int first = 0; first < kSlabs * kBlocks; first += kTogether) {
    PartialSums partial[kTogether];
    ptx::begin_products();
#pragma unroll
    for (int i = first; i < first + kTogether; ++i)
      partial[i - first].multiply(descriptors, stage, i / kBlocks, i % kBlocks);
    ptx::commit_products();
#pragma unroll
    for (int i = first; i < first + kTogether; ++i) {
      const int first_row = tile_warp / 4 * kConsumerRows + i % kBlocks * kWgmmaRows;
      partial[i - first].read_scales(stage, i / kBlocks, first_row, tile_warp);
    }
    ptx::wait_for_products<0>();
#pragma unroll
    for (int i = first; i < first + kTogether; ++i) partial[i - first].add_to(sum.acc[i % kBlocks]);
  }
}

}  // namespace tilehound::hopper
