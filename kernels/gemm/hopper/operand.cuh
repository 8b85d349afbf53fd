// How a tile of A or B gets into a stage, and how wgmma finds it there.
#pragma once

#include "gemm/hopper/block.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::hopper {

// One job's share of an operand. Rows past the matrix's edge are not loaded: what is left in their place
// reaches only sums that are never stored.
template <bool kIsA>
class Operand {
  static constexpr OperandPlan kTile = kIsA ? kPlan.a : kPlan.b;
  static constexpr int kExtent = kTile.extent;
  static constexpr int kSpan = kTile.box.inner;
  static constexpr int kBoxRows = kTile.box.outer;
  static constexpr int kRowBytes = 2 * kSpan;
  static constexpr int kPieceBytes =
      kRowBytes * (kTile.k_major ? kExtent : Config::tile_k);  // A slab or strip.
  static constexpr int kPieces = kTile.bytes / kPieceBytes;
  static constexpr int kStageOffset = kIsA ? 0 : kPlan.a.bytes;
  static constexpr bool kEvictFirst = (Config::evict & (kIsA ? kEvictA : kEvictB)) != 0;

 public:
  static constexpr bool kKMajor = kTile.k_major;

  __device__ Operand(const GemmParams& params, const GemmMaps& maps, const Job& job)
      : start_(kIsA ? job.m : job.n),
        inside_(max(0, min(kExtent, (kIsA ? params.m : params.n) - start_))),
        batch_((kIsA ? params.stride_a : params.stride_b) == 0 ? 0 : job.batch),
        turn_(kIsA ? job.n / u32{Config::tile_n * Config::cluster_n}
                   : job.m / u32{Config::tile_m * Config::cluster_m}),
        turn_mask_((kIsA ? params.schedule.a_readers : params.schedule.b_readers) - 1),
        map_(kIsA ? &maps.a : &maps.b) {
    if (kKMajor && inside_ - own_row() < kBoxRows) map_ = kIsA ? &maps.a_edge : &maps.b_edge;
  }

  // What lands in this block for each step, from all the blocks that share the tile.
  __device__ u32 bytes() const {
    return 2 * Config::tile_k * (kKMajor ? inside_ : ceil_div<u32>(inside_, kSpan) * kSpan);
  }

  static __device__ void prefetch_maps(const GemmParams& params, const GemmMaps& maps) {
    const u32 extent = kIsA ? params.m : params.n;
    if (!kKMajor || extent >= kBoxRows) ptx::prefetch_map(kIsA ? &maps.a : &maps.b);
    if (kKMajor && extent % kBoxRows != 0) ptx::prefetch_map(kIsA ? &maps.a_edge : &maps.b_edge);
  }

  // The clusters that read the same tile take turns, so each step is prefetched about once.
  __device__ void prefetch(int step) const {
    if (((step + turn_) & turn_mask_) != 0) return;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (has_box(piece)) ptx::prefetch_box(map_, corner(step, piece), ptx::l2_policy<kEvictFirst>());
    }
  }

  __device__ void load(int step, u32 stage, u32 barrier) const {
    const u64 policy = ptx::l2_policy<kEvictFirst>();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (!has_box(piece)) break;
      const u32 destination = stage + kStageOffset + piece * kPieceBytes + own_row() * kRowBytes;
      if constexpr (kTile.sharers == 1) {
        ptx::load_box(destination, map_, corner(step, piece), barrier, policy);
      } else {
        ptx::multicast_box(destination, map_, corner(step, piece), barrier, sharers(), policy);
      }
    }
  }

  // The tile from its element `first` on, along M or N.
  static __device__ u64 descriptor(u32 stage, int first) {
    return ptx::matrix_descriptor < kRowBytes,
           kKMajor ? 0 : kPieceBytes > (stage + kStageOffset + offset(first, 0));
  }

  // What to add to a descriptor to move it.
  static constexpr u64 step_to(int first, int k) { return offset(first, k) / 16; }

 private:
  static constexpr u32 offset(u32 first, u32 k) {
    return kKMajor ? k / kSpan * kPieceBytes + first * kRowBytes + k % kSpan * 2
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

  __device__ bool has_box(int piece) const { return (kKMajor ? own_row() : piece * kSpan) < inside_; }

  __device__ ptx::Corner corner(int step, int piece) const {
    const int k = step * Config::tile_k;
    if constexpr (kKMajor) return {k + piece * kSpan, start_ + own_row(), batch_};
    return {start_ + piece * kSpan, k + own_row(), batch_};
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
