// The main loop. The weight is the tensor instruction's first operand, and comes from registers.
#pragma once

#include "gemm/packed/block.cuh"
#include "packed/expand.cuh"
#include "ptx/mma.cuh"
#include "ptx/sparse.cuh"
#include "ptx/wgmma_registers.cuh"

namespace tilehound::packed {

constexpr int kFragments = Chunk<kFormat, kType>::kFragments;

// Calls work<i>() for each i below kEnd.
template <int kEnd, int kIndex = 0, class Work>
__device__ __forceinline__ void repeat(Work work) {
  if constexpr (kIndex < kEnd) {
    work.template operator()<kIndex>();
    repeat<kEnd, kIndex + 1>(work);
  }
}

// One column of tiles in a stage, as a warp sees it.
struct Column {
  const Strips& strips;
  int first_slot;
  int step;
  int stage;
  int tile;

  // Past the weight's edge, stale bytes could send a lossless tile's reader anywhere.
  __device__ __forceinline__ Chunk<kFormat, kType> load(int chunk, int strip) const {
    const int slot =
        kFormat == Format::kLossless ? min(first_slot + strip, strips.slots() - 1) : first_slot + strip;
    const int offset =
        stage * kPlan.stage_bytes + kPlan.a_bytes + slot * kPlan.slot_bytes + tile * kLayout.bytes;
    return {common::shared_memory + offset, chunk, strips.address(slot, step) + tile * kLayout.bytes};
  }

  // Of A, from the start of the stages.
  __device__ __forceinline__ u32 a_offset() const {
    return stage * kPlan.stage_bytes + tile * kLayout.chunks * (Config::wgmma ? kPlan.a_pitch : kChunkBytes);
  }
  __device__ __forceinline__ u64 slabs() const {
    return ptx::moved_descriptor(ptx::matrix_descriptor<kChunkBytes, 0>(shared_address(0)), a_offset() / 16);
  }
};

// ---- With mma

template <int kFragment, class Weights>
__device__ __forceinline__ void multiply_fragment(float* sums, const Weights& weights,
                                                  const u32 (&x)[kTokenGroups][2][4]) {
  u32 a[4];
  weights.expand(kFragment, a);
#pragma unroll
  for (int group = 0; group < kTokenGroups; ++group) {
    auto& sum = *reinterpret_cast<float(*)[4]>(sums + 4 * group);
    if constexpr (is_sparse(kFormat)) {
      ptx::sparse_mma<kType, Weights::selector(kFragment)>(sum, a, weights.metadata(kFragment),
                                                           x[group][kFragment]);
    } else {
      const u32* b = x[group][kFragment / 2] + kFragment % 2 * 2;
      ptx::mma<kType>(sum, a, b[0], b[1]);
    }
  }
}

__device__ __forceinline__ void multiply_column(Sums& sums, const Column& column) {
  const u32 own_row =
      shared_address(lane_index() % 8 * kPlan.a_pitch + lane_index() / 8 * 16) + column.a_offset();
#pragma unroll
  for (int chunk = 0; chunk < kLayout.chunks; ++chunk) {
    u32 x[kTokenGroups][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kTokenGroups; ++i)
      ptx::load_matrices<false>(x[i / 2][i % 2],
                                own_row + i / 2 * 8 * kPlan.a_pitch + chunk * kChunkBytes + i % 2 * 64);
#pragma unroll
    for (int strip = 0; strip < Config::strips; ++strip) {
      const auto weights = column.load(chunk, strip);
      repeat<kFragments>(
          [&]<int kFragment>() { multiply_fragment<kFragment>(sums.values[strip], weights, x); });
    }
  }
}

// An arrival can overtake the warp's loads from the stage. It cannot overtake a store that depends on them.
__device__ __forceinline__ void release_after(const Sums& sums, int stage) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < Config::strips * kTokenGroups; ++i)
    bits ^= __float_as_uint(sums.fragment(i / kTokenGroups, i % kTokenGroups).x);
  *reinterpret_cast<volatile u32*>(common::shared_memory + kUnreadOffset) = bits;
  __syncwarp();
  Ring::release(stage);
}

template <bool kWgmma>
requires(!kWgmma) __device__ __forceinline__
    void multiply(Sums& sums, Ring& ring, const Strips& strips, const Job& job, Share share) {
#pragma unroll 1
  for (int step = job.first_step; step < job.first_step + job.steps; ++step) {
    const int stage = ring.take();
#pragma unroll 1
    for (int tile = share.slice; tile < strips.tiles(step); tile += Config::slices)
      multiply_column(sums, {strips, share.first_slot, step, stage, tile});
    release_after(sums, stage);
  }
}

// ---- With wgmma

template <int kFragment, int kCount, class Weights>
__device__ __forceinline__ void start_product(float (&sums)[kCount], const u32 (&a)[4],
                                              const Weights& weights, u64 slab, bool add = true) {
  const u64 x = ptx::moved_descriptor(slab, kFragment * kChunkBytes / kFragments / 16);
  if constexpr (is_sparse(kFormat)) {
    ptx::sparse_wgmma<Config::kind.b_type(), kType, Weights::selector(kFragment)>(
        sums, a, weights.metadata(kFragment), x, add);
  } else {
    ptx::wgmma_from_registers<kType, true>(sums, a, x, add);
  }
}

// Products start in batches, and one runs while the next is expanded. So two sets of registers take turns,
// and a column has an even number of batches. `after_first` is called once all earlier columns are done.
template <int kPieces = kLayout.chunks* Config::strips, class AfterFirst>
__device__ __forceinline__ void start_column(Sums& sums, const Column& column, AfterFirst after_first) {
  constexpr int kBatches = kPieces % 2 == 0 ? 1 : 2;  // Of a piece, which is one strip's chunk.
  constexpr int kBatch = kFragments / kBatches;
  auto next = column.load(0, 0);
  repeat<kPieces>([&]<int kPiece>() {
    const auto weights = next;
    if constexpr (kPiece + 1 < kPieces)
      next = column.load((kPiece + 1) / Config::strips, (kPiece + 1) % Config::strips);
    const u64 slab = ptx::moved_descriptor(column.slabs(), kPiece / Config::strips * kPlan.a_pitch / 16);
    repeat<kBatches>([&]<int kNumber>() {
      u32 a[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) weights.expand(kNumber * kBatch + i, a[i]);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));  // Before the fence.
      ptx::begin_products();
      repeat<kBatch>([&]<int kIndex>() {
        start_product<kNumber * kBatch + kIndex>(sums.values[kPiece % Config::strips], a[kIndex], weights,
                                                 slab);
      });
      ptx::commit_products();
      ptx::wait_for_products<1>();
      if (kPiece == 0 && kNumber == 0) after_first();
    });
  });
}

// FP8's tensor cores keep only about 14 bits of a sum, so each tile's is added in fp32. Other warpgroups
// multiply meanwhile.
__device__ __forceinline__ void promote_column(Sums& sums, const Column& column, auto after_first) {
#pragma unroll
  for (int strip = 0; strip < Config::strips; ++strip) {
    const auto weights = column.load(0, strip);
    float partial[4 * kTokenGroups];
    u32 a[kFragments][4];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights.expand(i, a[i]);
    ptx::begin_products();
    repeat<kFragments>([&]<int kIndex>() {
      start_product<kIndex>(partial, a[kIndex], weights, column.slabs(), kIndex > 0);
    });
    ptx::commit_products();
    if (strip == 0) after_first();
    ptx::wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < 4 * kTokenGroups; ++i) {
      ptx::pin(partial[i]);
      sums.values[strip][i] += partial[i];
    }
  }
}

template <bool kWgmma>
requires(kWgmma) __device__ __forceinline__
    void multiply(Sums& sums, Ring& ring, const Strips& strips, const Job& job, Share share) {
  constexpr int kNone = -1;
  int previous = kNone;  // A stage that products may still read.
  int stage = kNone;
  const auto release_previous = [&] {
    if (previous != kNone) Ring::release(previous);
    previous = kNone;
  };
  int step = job.first_step;
#pragma unroll 1
  do {
    previous = stage;
    stage = ring.take();
#pragma unroll 1
    for (int tile = share.slice; tile < strips.tiles(step); tile += Config::slices) {
      const Column column{strips, share.first_slot, step, stage, tile};
      if constexpr (is_fp8(kType) && !Config::kind.fast_sums) {
        promote_column(sums, column, release_previous);
      } else {
        start_column(sums, column, release_previous);
      }
    }
  } while (++step < job.first_step + job.steps);
  ptx::wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < Config::strips * 4 * kTokenGroups; ++i)
    ptx::pin(sums.values[i / (4 * kTokenGroups)][i % (4 * kTokenGroups)]);
  release_previous();  // The last step may have had no tile for this slice.
  Ring::release(stage);
}

}  // namespace tilehound::packed
