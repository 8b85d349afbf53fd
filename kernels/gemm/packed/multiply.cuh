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

// Where a lane reads its first column of tiles in stage 0. The shuffles keep the assembler from working this
// out again after each wait for a stage.
struct Reader {
  Share share;
  Places<kFormat> weights;
  u32 a[2];  // For mma, the rows that it names in both halves of a chunk. For wgmma, a descriptor's low word.

  __device__ __forceinline__ explicit Reader(Share own)
      : share(own), weights{kPlan.a_bytes + own.first_slot * kPlan.slot_bytes + own.slice * kLayout.bytes} {
    const auto hidden = [](int value) { return __shfl_sync(~0U, value, lane_index()); };
    weights.plane = hidden(weights.plane);
    weights.rest = hidden(weights.rest);
    const u32 slab = shared_address(own.slice * kLayout.chunks * kPlan.slab_bytes);
    const u32 row = lane_index() % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      a[half] = Config::wgmma ? common::uniform(ptx::matrix_descriptor<kChunkBytes, 0>(slab))
                              : hidden(slab + row * kChunkBytes + 16 * ((4 * half + lane_index() / 8) ^ row));
    }
  }
};

// A warp's way through a job's stages.
struct Walk {
  Ring& ring;
  const Strips& strips;
  const Reader& reader;
  const Job& job;

  __device__ __forceinline__ bool has(int step) const { return step < job.first_step + job.steps; }
};

// A warp's tiles that have the same part of K.
struct Column {
  const Walk& walk;
  int step;
  int stage;
  int tile;  // From the warp's first of the stage.

  // Past the weight's edge, stale bytes could send a lossless tile's reader anywhere.
  __device__ __forceinline__ Chunk<kFormat, kType> load(int chunk, int strip) const {
    const auto [first_slot, slice] = walk.reader.share;
    if constexpr (kFormat == Format::kLossless) strip = min(strip, walk.strips.slots() - 1 - first_slot);
    const int offset = stage * kPlan.stage_bytes + strip * kPlan.slot_bytes + tile * kLayout.bytes;
    return {common::shared_memory + offset, chunk,
            walk.strips.address(first_slot + strip, step) + (slice + tile) * kLayout.bytes,
            walk.reader.weights};
  }

  __device__ __forceinline__ u32 rows_of_a(int half) const {
    return walk.reader.a[half] + stage * kPlan.stage_bytes + tile * kLayout.chunks * kPlan.slab_bytes;
  }

  __device__ __forceinline__ u64 slabs() const {
    const u32 low =
        walk.reader.a[0] + stage * (kPlan.stage_bytes / 16) + tile * (kLayout.chunks * kPlan.slab_bytes / 16);
    return ptx::moved_descriptor(ptx::matrix_descriptor<kChunkBytes, 0>(0), low);
  }
};

// Waits for a step's stage, and returns it once work(column) has been called for each of the warp's.
template <class Work>
__device__ __forceinline__ int for_each_column(const Walk& walk, int step, Work work) {
  const int tiles = walk.strips.tiles(step) - walk.reader.share.slice;
  const int stage = walk.ring.take();
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile += Config::slices) {
    work(Column{walk, step, stage, tile});
    if constexpr (kPlan.stage_tiles == Config::slices) break;
  }
  return stage;
}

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

template <class Sums>
__device__ __forceinline__ void multiply_column(Sums& sums, const Column& column) {
#pragma unroll
  for (int chunk = 0; chunk < kLayout.chunks; ++chunk) {
    u32 x[kTokenGroups][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kTokenGroups; ++i)
      ptx::load_matrices<false>(x[i / 2][i % 2],
                                column.rows_of_a(i % 2) + i / 2 * 8 * kChunkBytes + chunk * kPlan.slab_bytes);
#pragma unroll
    for (int strip = 0; strip < Config::strips; ++strip) {
      const auto weights = column.load(chunk, strip);
      repeat<kFragments>(
          [&]<int kFragment>() { multiply_fragment<kFragment>(sums.values[strip], weights, x); });
    }
  }
}

// An arrival can overtake the warp's loads from the stage. It cannot overtake a store that depends on them.
__device__ __forceinline__ void wait_for_loads(const Sums& sums) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < Config::strips * kTokenGroups; ++i)
    bits ^= __float_as_uint(sums.fragment(i / kTokenGroups, i % kTokenGroups).x);
  *reinterpret_cast<volatile u32*>(common::shared_memory + kUnreadOffset) = bits;
  __syncwarp();
}

template <class Sums>
__device__ __forceinline__ void multiply_with_mma(Sums& sums, const Walk& walk) {
  int step = walk.job.first_step;
#pragma unroll 1
  do {
    const int stage =
        for_each_column(walk, step, [&](const Column& column) { multiply_column(sums, column); });
    wait_for_loads(sums);
    Ring::release(stage);
  } while (walk.has(++step));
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
    const u64 slab = ptx::moved_descriptor(column.slabs(), kPiece / Config::strips * kPlan.slab_bytes / 16);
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
  // A sparse tile is loaded straight into the products' operands, and the assembler would let the next
  // column's loads overwrite those that are still being read.
  if constexpr (is_sparse(kFormat)) ptx::wait_for_products<0>();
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

template <class Sums>
__device__ __forceinline__ void multiply_with_wgmma(Sums& sums, const Walk& walk) {
  constexpr int kNone = -1;
  int previous = kNone;  // A stage that products may still read.
  int stage = kNone;
  const auto release_previous = [&] {
    if (previous != kNone) Ring::release(previous);
    previous = kNone;
  };
  int step = walk.job.first_step;
#pragma unroll 1
  do {
    previous = stage;
    stage = for_each_column(walk, step, [&](const auto& column) {
      if constexpr (is_fp8(kType) && !Config::kind.fast_sums) {
        promote_column(sums, column, release_previous);
      } else {
        start_column(sums, column, release_previous);
      }
    });
  } while (walk.has(++step));
  ptx::wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < Config::strips * 4 * kTokenGroups; ++i)
    ptx::pin(sums.values[i / (4 * kTokenGroups)][i % (4 * kTokenGroups)]);
  release_previous();  // The last step may have had no tile for this slice.
  Ring::release(stage);
}

// These are templates, because each config can compile only its own instructions.
template <class Sums>
__device__ __forceinline__ void multiply(Sums& sums, const Walk& walk) {
  if constexpr (Config::wgmma) {
    multiply_with_wgmma(sums, walk);
  } else {
    multiply_with_mma(sums, walk);
  }
}

}  // namespace tilehound::packed
