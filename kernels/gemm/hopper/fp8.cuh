// What FP8 adds to the main loop. Its operands travel as 16-bit pairs, so a slab is 128 of K, and the rest of
// the kernel does not know. But the tensor cores keep only about 14 bits of a sum: each slab's products
// therefore go into partial sums, which are scaled and added in fp32.
#pragma once

#include "gemm/hopper/scales.cuh"

namespace tilehound::hopper {

// A stage is so many partial products, each of one slab in 64 of wgmma's rows. A consumer cannot multiply
// into a set of partial sums while it adds that up, and the other consumer's products hide only so much: all
// else that it does is therefore done while its own products run.
class Promotion {
  static constexpr int kBlocks = kPlan.row_blocks;
  static constexpr int kProducts = kSlabs * kBlocks;
  static constexpr int kSets = kPlan.partial_sums > 1 ? kPlan.partial_sums : 1;
  static constexpr int kSlices = kSlabK / 16;  // The wgmmas of a product.
  static constexpr int kCount = 4 * kBlockFragments;
  // Swapped, a stage's scales are too many to hold.
  static constexpr bool kLooksAhead = !(kBlockScales && Config::swap);

 public:
  // At the first of a job's steps.
  __device__ __forceinline__ Promotion(Accumulator& sum, const Descriptors& descriptors, Pipeline& pipeline,
                                       int steps, int tile_warp)
      : sum_(sum), descriptors_(descriptors), pipeline_(pipeline), steps_(steps), tile_warp_(tile_warp) {
    if constexpr (kLooksAhead) await(pipeline, true);
  }

  __device__ bool has_steps() const { return steps_ > 0; }

  // Adds the next stage to the sum, and releases it. With kVacates, the sum is still the previous tile's.
  template <bool kVacates, int kProduct = 0, class Output>
  __device__ __forceinline__ void step(Output& output) {
    constexpr int kLater = kProducts - 1 - kProduct;
    if constexpr (kProduct == 0 && !kLooksAhead) pipeline_.wait_until_full();
#pragma unroll
    for (int i = kProduct == 0 ? 0 : kSets - 1; i < kSets && i <= kLater; ++i)
      start<kVacates>(kProduct + i, output);
    if constexpr (kProduct == 0 && !kVacates) output.store_one_deferred();
    if constexpr (!kLooksAhead) read_scales(pipeline_, kProduct);
    SlabScales scales = scales_[kProduct];
    const int stage = pipeline_.stage();
    if constexpr (kLater == 0) {
      pipeline_.advance();
      --steps_;
      if constexpr (kLooksAhead) await(pipeline_, has_steps());
    }
    ptx::wait_for_products<(kLater < kSets ? kLater : kSets - 1)>();
    add<(kVacates && kProduct < kBlocks)>(sum_.acc[kProduct % kBlocks], partial_[kProduct % kSets], scales);
    if constexpr (kLater > 0) {
      step<kVacates, kProduct + 1>(output);
    } else {
      release_stage(stage);
    }
  }

 private:
  __device__ __forceinline__ void read_scales(const Pipeline& pipeline, int product) {
    scales_[product].read(pipeline.stage(), product / kBlocks, product % kBlocks, tile_warp_);
  }

  // The scales of a stage that is not `wanted` go unused.
  __device__ __forceinline__ void await(const Pipeline& pipeline, bool wanted) {
    if (wanted) pipeline.wait_until_full();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) read_scales(pipeline, product);
  }

  // A warp can issue only a little ahead of the tensor cores, so other work has to lie between its wgmmas.
  template <bool kVacates, class Output>
  __device__ __forceinline__ void start(int product, Output& output) {
    ptx::begin_products();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      descriptors_.multiply(partial_[product % kSets], pipeline_.stage(), product % kBlocks,
                            product / kBlocks * kSlabK + 16 * slice, slice > 0);
      if (slice + 1 == kSlices) ptx::commit_products();
      if constexpr (kVacates) {
        if (product < kBlocks) output.template vacate<kBlocks * kSlices>(product * kSlices + slice);
      }
    }
  }

  // With kFirst, what `total` holds is not this tile's.
  template <bool kFirst>
  static __device__ __forceinline__ void add(float (&total)[kCount], float (&partial)[kCount],
                                             SlabScales& scales) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) ptx::pin(partial[i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float before = kFirst ? 0 : total[i];
      total[i] = kBlockScales ? fmaf(partial[i], scales.take(i), before) : before + partial[i];
    }
  }

  Accumulator& sum_;
  const Descriptors& descriptors_;
  Pipeline& pipeline_;
  int steps_;
  int tile_warp_;
  SlabScales scales_[kProducts];
  float partial_[kSets][kCount];
};

}  // namespace tilehound::hopper
