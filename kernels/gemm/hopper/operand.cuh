// How a tile of A or B gets into a stage, and how wgmma finds it there.
#pragma once

#include "gemm/hopper/pipeline.cuh"
#include "ptx/tma_pairs.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::hopper {

// One job's share of an operand. Rows past the matrix's edge are not loaded: what is left in their place
// reaches only accumulators that are never stored.
template <bool kIsA>
class Operand {
  static constexpr OperandPlan kTile = kIsA ? kPlan.a : kPlan.b;
  static constexpr int kExtent = kTile.extent;
  static constexpr int kSpan = kTile.box.inner;
  static constexpr int kBoxRows = kTile.box.outer;
  static constexpr int kRowBytes = kTile.unit * kSpan;
  static constexpr int kStageOffset = kIsA ? 0 : kPlan.a.bytes;
  static constexpr ptx::Eviction kEviction = eviction_of(kIsA ? kEvictA : kEvictB);
  static constexpr bool kPairs = !kIsA && Config::kind.gated();
  static constexpr int kPacked = is_fp8(Config::kind.in) ? 2 : 1;  // Elements in a unit.
  static constexpr bool kTransposed = kPlan.transposes && kIsA == bool{Config::swap};

 public:
  static constexpr bool kKMajor = kTile.k_major;
  static constexpr int kPieceBytes = kRowBytes * (kKMajor ? kExtent : kTile.depth);  // A slab or strip.
  static constexpr int kPieces = kTile.bytes / kPieceBytes;

  __device__ Operand(const GemmParams& params, const GemmMaps& maps, const Job& job)
      : start_(kIsA ? job.m : job.n),
        inside_(max(0, min(kExtent, (!kIsA                  ? params.n
                                     : Config::kind.grouped ? job.group_end
                                                            : params.m) -
                                        start_))),
        batch_((kIsA ? params.stride_a : params.stride_b) == 0 ? 0 : job.batch),
        turn_(kIsA ? job.n / u32{Config::tile_n * Config::cluster_n}
                   : job.m / u32{Config::tile_m * Config::cluster_m}),
        turn_mask_((kIsA ? params.schedule.a_readers : params.schedule.b_readers) - 1),
        map_(kIsA ? &maps.a : &maps.b) {
    if constexpr (!kIsA) {
      const Sibling sibling = sibling_of(params, job);
      start_ -= sibling.first;
      batch_ += sibling.matrix;
    }
    // A group may end anywhere, so its boxes are whole, and reach into the next group.
    if (kIsA && Config::kind.grouped) inside_ = ceil_div<u32>(inside_, kBoxRows) * kBoxRows;
    if (kKMajor && inside_ - own_row() < kBoxRows) map_ = kIsA ? &maps.a_edge : &maps.b_edge;
  }

  // Does the arithmetic now, while the block is being set up, and not before the first load.
  __device__ __forceinline__ void prepare() {
    asm volatile("" : "+r"(start_), "+r"(inside_), "+r"(batch_), "+l"(map_));
  }

  // What lands in this block for each step, from all the blocks that share the tile.
  __device__ u32 bytes() const {
    return 2 * Config::tile_k * (kKMajor ? inside_ : ceil_div<u32>(inside_, kSpan) * kSpan);
  }

  // Whether or not they are in use: finding that out takes longer.
  static __device__ void prefetch_maps(const GemmMaps& maps) {
    ptx::prefetch_map(kIsA ? &maps.a : &maps.b);
    if constexpr (kKMajor) ptx::prefetch_map(kIsA ? &maps.a_edge : &maps.b_edge);
  }

  // The clusters that read the same tile take turns, so each step is prefetched about once.
  __device__ void prefetch(int step) const {
    if (((step + turn_) & turn_mask_) != 0) return;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (has_box(piece)) ptx::prefetch_box<kEviction>(map_, corner(step, piece));
    }
  }

  // All consumer threads prefetch this block's boxes of the job's first steps, a row each. Needs no tensor
  // map.
  __device__ __forceinline__ void warm(const GemmParams& params, const Job& job) const {
    constexpr u32 kRows = Config::warm * kPieces * kBoxRows;
    const int extent = kIsA ? params.m : params.n;
    const i64 first = batch_ * (kIsA ? params.stride_a : params.stride_b);
#pragma unroll
    for (u32 lap = 0; lap < kRows; lap += 32 * kConsumerWarps) {
      const u32 i = lap + threadIdx.x;
      const int step = i / (kPieces * kBoxRows);
      const ptx::Corner box = corner(job.first_step + step, i / kBoxRows % kPieces);
      const int outer = box.outer + i % kBoxRows;
      if (i < kRows && step < job.steps && box.inner < (kKMajor ? params.k / kPacked : extent) &&
          outer < (kKMajor ? extent : params.k)) {
        const int line = kPairs ? outer / 8 % 2 * (params.n / 2) + outer / 16 * 8 + outer % 8 : outer;
        const i64 shift = kPairs && outer / 8 % 2 == 1 ? params.up_shift : 0;
        const i64 index = (first + shift + line * (kIsA ? params.lda : params.ldb)) / kPacked + box.inner;
        ptx::prefetch_line(static_cast<const u16*>(kIsA ? params.a : params.b) + index * (kTile.unit / 2));
      }
    }
  }

  __device__ void fill(const Pipeline& pipeline, int step) const {
    u32 barrier = pipeline.acquire(kTransposed ? 0 : bytes());
    if constexpr (kTransposed) {
      barrier += kPlan.landing_offset - kPlan.barrier_offset;
      ptx::arrive_and_expect(barrier, bytes());
    }
    const u32 stage = pipeline.stage_address();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (!has_box(piece)) break;
      const u32 destination = stage + kStageOffset + piece * kPieceBytes + own_row() * kRowBytes;
      auto first = corner(step, piece);
      load(destination, first, barrier);
      if constexpr (kIsA && Config::trim > 0) {
        // A trimmed tile comes in many low boxes, which its sharers load in turn.
        constexpr int kStride = kBoxRows * kTile.sharers;
#pragma unroll
        for (int row = kStride; row < kExtent; row += kStride) {
          first.outer += kStride;
          if (own_row() + row < inside_) load(destination + row * kRowBytes, first, barrier);
        }
      }
    }
  }

  // The tile in stage 0, from its element `first` on, along M or N.
  static __device__ u64 descriptor(int first) {
    constexpr int kLeadingBytes = kKMajor || kTransposed ? 0 : kPieceBytes;
    return ptx::matrix_descriptor<kRowBytes, kLeadingBytes>(shared_address(kStageOffset + offset(first, 0)));
  }

  // What to add to a descriptor to move it.
  static constexpr u32 step_to(int first, int k) { return offset(first, k) / 16; }

  // Where TMA puts an element of 32 bits in stage 0. `line` is along M or N, and `k` is below 32.
  static __device__ __forceinline__ u32 address_of_float(u32 line, u32 k) {
    const u32 swizzle = (kKMajor ? line : k) % 8 * 16;
    return shared_address(kStageOffset + (distance_of_floats(line, k) ^ swizzle));
  }

  // From there to another, if the two differ by whole swizzle patterns.
  static constexpr u32 distance_of_floats(u32 lines, u32 k) {
    const u32 inner = kKMajor ? k : lines;
    return inner / kSpan * kPieceBytes + (kKMajor ? lines : k) * kRowBytes + inner % kSpan * 4;
  }

 private:
  // For wgmma, with `k` in 16 bits.
  static constexpr u32 offset(u32 first, u32 k) {
    return kKMajor || kTransposed ? k / kSlabK * kPieceBytes + first * kRowBytes + k % kSlabK * 2
                                  : first / kSpan * kPieceBytes + k * kRowBytes;
  }

  // The first row of each piece that this block loads for those that share the tile.
  static __device__ int own_row() { return (kIsA ? Tiles::own_seat().n : Tiles::own_seat().m) * kBoxRows; }

  static __device__ u16 sharers() {
    Seat seat = Tiles::own_seat();
    u32 ranks = 0;
#pragma unroll
    for (u32 i = 0; i < kTile.sharers; ++i) {
      (kIsA ? seat.n : seat.m) = i;
      ranks |= 1U << Tiles::rank(seat);
    }
    return ranks;
  }

  template <class Corner>
  __device__ __forceinline__ void load(u32 destination, Corner corner, u32 barrier) const {
    if constexpr (kTile.sharers == 1) {
      ptx::load_box<kEviction>(destination, map_, corner, barrier);
    } else {
      ptx::multicast_box<kEviction>(destination, map_, corner, barrier, sharers());
    }
  }

  __device__ bool has_box(int piece) const { return (kKMajor ? own_row() : piece * kSpan) < inside_; }

  __device__ auto corner(int step, int piece) const {
    const int k = step * kTile.depth;
    const ptx::Corner corner = kKMajor ? ptx::Corner{k + piece * kSpan, start_ + own_row(), batch_}
                                       : ptx::Corner{start_ + piece * kSpan, k + own_row(), batch_};
    if constexpr (kPairs) {
      return ptx::PairCorner{corner};
    } else {
      return corner;
    }
  }

  int start_;
  int inside_;  // How much of the tile's extent lies within the matrix.
  int batch_;
  u32 turn_;
  u32 turn_mask_;
  const TensorMap* map_;
};

using OperandA = Operand<true>;
using OperandB = Operand<false>;

// wgmma's first operand gives the rows of the product, and its second the columns.
using RowOperand = Operand<!Config::swap>;
using ColumnOperand = Operand<bool{Config::swap}>;

}  // namespace tilehound::hopper
