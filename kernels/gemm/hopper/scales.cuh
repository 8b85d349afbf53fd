// FP8's block scales: how they get beside a stage, and from there to a consumer.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "ptx/async_copy.cuh"

namespace tilehound::hopper {

constexpr bool kBlockScales = Config::kind.has_block_scales();

// A slab has one scale for each row of the tile,
__device__ __forceinline__ u32 scales_of_a(int stage, int slab) {
  return shared_address(kPlan.scale_offset + 4 * (stage * kSlabs + slab) * Config::tile_m);
}

// and two for each 64 of its columns, the second for the up half of a gated pair.
__device__ __forceinline__ u32 scales_of_b(int stage, int slab) {
  return scales_of_a(Config::stages, 0) + 4 * (stage * kSlabs + slab) * kPlan.column_scales;
}

// A whole warp copies them, so they may have any strides. Rows past the edge and slabs past K get zeros. A
// stage is refilled no sooner than they arrive, so the addresses are ready before it is free.
class ScaleLoader {
  static constexpr int kOfB = kBlockScales ? kPlan.column_scales : 1;

 public:
  __device__ ScaleLoader(const GemmParams& params, const GemmMaps&, const Job& job) : params_(&params) {
    const Scales& a = params.a_scales;
    const Scales& b = params.b_scales;
    const i64 block = job.first_step * kSlabs;
    a_ = a.data + job.batch * a.batch_stride + i64{job.m} * a.line_stride + block * a.block_stride;
    const int rows = min(params.m - job.m, Config::tile_m);
    in_fours_ = Config::tile_m > 32 && a.line_stride == 1 &&
                (reinterpret_cast<u64>(a_) / 4 | a.block_stride | rows) % 4 == 0;
    const int own_row = lane_index() * (in_fours_ ? 4 : 1);
    a_ += i64{own_row} * a.line_stride;
    rows_ = rows - own_row;

    const int column = job.n + lane_index() % kOfB / 2 * 64;
    const int line = min(kGated ? column / 2 + lane_index() % 2 * (params.n / 2) : column, params.n - 1);
    b_ = b.data + job.batch * b.batch_stride + i64{line / kScaleBlock} * b.line_stride +
         (block + lane_index() / kOfB) * b.block_stride;
  }

  static __device__ void prefetch_maps(const GemmMaps&) {}
  __device__ void prepare() {}

  // Steps come in order.
  __device__ __forceinline__ void fill(const Pipeline& pipeline, int step) {
    in_fours_ ? copy<4>(pipeline, step) : copy<1>(pipeline, step);
    ptx::arrive_after_copies(pipeline.full_barrier());
    a_ += i64{kSlabs} * params_->a_scales.block_stride;
    b_ += i64{kSlabs} * params_->b_scales.block_stride;
  }

 private:
  // A lane takes kRun neighbouring rows at a time.
  template <int kRun>
  __device__ __forceinline__ void copy(const Pipeline& pipeline, int step) const {
    const Scales& a = params_->a_scales;
    // Only a block that shares a tile can have a whole step past K.
    const int slabs = kSlabs == 1 && !kSplits ? 1 : ceil_div(params_->k, kScaleBlock) - step * kSlabs;
    const u32 of_a = scales_of_a(pipeline.stage(), 0) + 4 * kRun * lane_index();
    const u32 of_b = scales_of_b(pipeline.stage(), 0) + 4 * lane_index();
    pipeline.wait_until_empty();
#pragma unroll
    for (int slab = 0; slab < kSlabs && !kPlan.quantises; ++slab) {
      const float* source = a_ + i64{slab} * a.block_stride;
#pragma unroll 2
      for (int row = 0; row < Config::tile_m; row += 32 * kRun) {
        if (Config::tile_m % (32 * kRun) == 0 || row + kRun * lane_index() < Config::tile_m)
          ptx::copy_async_if<4 * kRun>(slab < slabs && row < rows_, of_a + 4 * (slab * Config::tile_m + row),
                                       source);
        source += i64{32 * kRun} * (kRun > 1 ? 1 : a.line_stride);
      }
    }
    if (lane_index() < kSlabs * kOfB)
      ptx::copy_async_if<4>((kSlabs == 1 ? 0 : lane_index() / kOfB) < slabs, of_b, b_);
  }

  const GemmParams* params_;
  bool in_fours_;
  int rows_;        // From this lane's first to the edge.
  const float* a_;  // This lane's first, in the next step.
  const float* b_;
};

// What a lane multiplies its sums of one slab by, in 64 of wgmma's rows.
class SlabScales {
 public:
  __device__ __forceinline__ void read(int stage, int slab, int block, int tile_warp) {
    if constexpr (kBlockScales) {
      const int first_row = tile_warp / 4 * kConsumerRows + block * kWgmmaRows;
      rows_ = scales_of_a(stage, slab);
      if constexpr (Config::swap) {
        of_b_[0] = ptx::load_shared_pair(scales_of_b(stage, slab) + first_row / 64 * 8);
#pragma unroll
        for (int fragment = 0; kPlan.holds_scales && fragment < kBlockFragments; ++fragment)
          read_of_fragment(fragment);
      } else {
        const u32 row = rows_ + 4 * (first_row + tile_warp % 4 * 16 + lane_index() / 4);
        of_a_[0] = make_float2(ptx::load_shared_float(row), ptx::load_shared_float(row + 4 * 8));
#pragma unroll
        for (int i = 0; i < ceil_div(Config::tile_n, kSharing); ++i)
          of_b_[i] = ptx::load_shared_pair(scales_of_b(stage, slab) + i * kSharing / 8);
      }
    }
  }

  // Of accumulator i. They are taken in order.
  __device__ __forceinline__ float take(int i) {
    if (Config::swap && !kPlan.holds_scales && i % 4 == 0) read_of_fragment(i / 4);
    const bool second_row = (Config::swap ? i : i / 2) % 2 == 1;
    const bool up = kGated && (Config::swap ? i / 2 : i / 4) % 2 == 1;
    const float2 of_b = of_b_[Config::swap ? 0 : 2 * i / kSharing];
    const float2 of_a = of_a_[Config::swap ? i / 4 : 0];
    return (second_row ? of_a.y : of_a.x) * (up ? of_b.y : of_b.x);
  }

 private:
  // Columns that have the same scales in any tile.
  static constexpr int kSharing = Config::tile_n % kScaleBlock == 0 ? kScaleBlock : 64;

  // Swapped, each fragment has two rows of A to itself.
  __device__ __forceinline__ void read_of_fragment(int fragment) {
    of_a_[fragment] = ptx::load_shared_pair(rows_ + 4 * (fragment * 8 + lane_index() % 4 * 2));
  }

  u32 rows_;
  float2 of_a_[kBlockFragments];
  float2 of_b_[4];
};

}  // namespace tilehound::hopper
