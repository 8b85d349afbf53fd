// An operand's way from global memory, through a ring of stages in shared memory, into mma's fragments.
#pragma once

#include "gemm/portable/plan.h"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace tilehound::portable {

// A stage holds a tile with the major that it has in global memory. The 16-byte chunks of each 128 bytes are
// permuted by the row number, so that neither a row nor a column of 8 chunks has two in one bank.
template <OperandPlan kOperand>
struct Stage {
  static constexpr u32 kRowBytes = kOperand.inner * 2;
  static constexpr u32 kLineBytes = kRowBytes > 128 ? kRowBytes : 128;
  static constexpr u32 kChunks = kRowBytes > 128 ? 8 : kRowBytes / 16;
  static constexpr u32 kPermutedBits = 0x70;

  static constexpr u32 offset(u32 outer, u32 inner) {
    const u32 plain = outer * kRowBytes + inner * 2;
    return plain ^ (plain / kLineBytes % kChunks * 16);
  }
  static constexpr u32 offset_at(u32 side, u32 k) {
    return kOperand.k_major ? offset(side, k) : offset(k, side);
  }

  // From the address of one position and the offset of another, which have no bit in common, to the address
  // of their sum. Stages are aligned to 128 bytes. Most of the constant goes into the instruction, for free.
  static constexpr u32 combine(u32 own, u32 constant) {
    return (own ^ (constant & kPermutedBits)) + (constant & ~kPermutedBits);
  }

  // The same place in the ring's next stage.
  static constexpr u32 in_next_stage(u32 address, u32 ring) {
    constexpr u32 kLastStage = kOperand.bytes() - kOperand.stage_bytes();
    return address >= ring + kLastStage ? address - kLastStage : address + kOperand.stage_bytes();
  }
};

// The part of an operand that a work tile multiplies. Its "side" is M for A and N for B.
struct Panel {
  const u16* matrix;
  i64 ld;
  int side_begin;
  int side_end;  // Of the matrix.
  int k_begin;
  int k_end;
  i64 up_shift = 0;  // As in GemmParams.
};

// Fills the ring, a k-block at a time. The block's threads cover whole rows of a tile in each of several
// passes. Whatever lies outside the panel becomes zero without being read.
template <OperandPlan kOperand, int kThreads>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Panel& panel, u32 ring)
      : ring_(ring),
        own_(ring + Layout::offset(own_outer(), own_inner())),
        k_left_(panel.k_end - panel.k_begin) {
    int side = panel.side_begin + (kOperand.k_major ? own_outer() : own_inner());
    side_left_ = panel.side_end - side;
    const u16* matrix = panel.matrix;
    if constexpr (kOperand.run > 0) {
      constexpr int kRun = kOperand.run;
      const int half = panel.side_end / 2;
      const int column = side / (2 * kRun) * kRun + side % kRun;
      matrix += side / kRun % 2 * panel.up_shift;
      side = side / kRun % 2 * half + column;
      side_left_ = half - column;
    }
    const int k = panel.k_begin + own_k();
    // A matrix of one row may have any stride, but even a copy that reads nothing needs an aligned address.
    ld_ = panel.ld & -i64{kOperand.load_bytes / 2};
    source_ = matrix + (kOperand.k_major ? side * ld_ + k : k * ld_ + side);
  }

  // Starts to load the next k-block, if there is one. With cp.async, the oldest stage must be free.
  __device__ __forceinline__ void fetch() {
    if (has_piece()) {
      if (k_left_ >= kStep) {
        fetch_passes<true>();
      } else if (k_left_ > 0) {
        fetch_passes<false>();
      }
    }
    source_ += kOperand.k_major ? kStep : kStep * ld_;
    k_left_ -= kStep;
    if constexpr (!kOperand.through_registers()) own_ = Layout::in_next_stage(own_, ring_);
  }

  // Stores what fetch() left in registers, if anything, into the oldest stage, which must be free.
  __device__ __forceinline__ void deposit() {
    if constexpr (kOperand.through_registers()) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const u32 pair = __byte_perm(held_[pass][0], held_[pass][1], 0x5410);
        if (has_piece()) ptx::store_shared_u32(target(pass), pair);
      }
      own_ = Layout::in_next_stage(own_, ring_);
    }
  }

 private:
  using Layout = Stage<kOperand>;
  static constexpr int kStep = kOperand.k_major ? kOperand.inner : kOperand.outer;
  static constexpr int kPiece = kOperand.piece();
  static constexpr int kPiecesInRow = kOperand.inner / kPiece;
  static constexpr int kRowsInPass = kThreads / kPiecesInRow;
  static constexpr int kPasses = kOperand.pieces_per_thread(kThreads);
  static constexpr int kSourceRowsInPass = kOperand.run == 1 ? kRowsInPass / 2 : kRowsInPass;
  static_assert(kSourceRowsInPass >= 1);

  // Where this thread's first piece lies in a tile. A small tile has fewer pieces than the block has threads.
  static __device__ int own_outer() { return threadIdx.x / kPiecesInRow; }
  static __device__ int own_inner() { return threadIdx.x % kPiecesInRow * kPiece; }
  static __device__ int own_k() { return kOperand.k_major ? own_inner() : own_outer(); }
  static __device__ bool has_piece() { return kRowsInPass <= kOperand.outer || own_outer() < kOperand.outer; }

  __device__ u32 target(int pass) const {
    return Layout::combine(own_, Layout::offset(pass * kRowsInPass, 0));
  }

  // A whole k-block has only one edge to watch. The k-block in which K ends has two, but comes once: its loop
  // stays rolled where it can, and so costs the others no registers.
  template <bool kWhole>
  __device__ __forceinline__ void fetch_passes() {
    const int k_left = kWhole ? kStep : k_left_ - own_k();
    const int rows = kOperand.k_major ? side_left_ : k_left;
    const int elements = max(0, min(kOperand.k_major ? k_left : side_left_, kPiece));
    const u16* source = source_;
#pragma unroll(kWhole || kOperand.through_registers() ? kPasses : 1)
    for (int pass = 0; pass < kPasses; ++pass, source += kSourceRowsInPass * ld_) {
      ptx::conceal(source);
      const bool inside = pass * kSourceRowsInPass < rows;
      if constexpr (kOperand.through_registers()) {
        held_[pass][0] = ptx::load_u16_if<0>(inside && elements > 0, source);
        held_[pass][1] = ptx::load_u16_if<1>(inside && elements > 1, source);
      } else if constexpr (kWhole && kOperand.k_major) {
        ptx::copy_async_if<kOperand.load_bytes>(inside, target(pass), source);
      } else {
        ptx::copy_async<kOperand.load_bytes>(target(pass), source, inside ? 2 * elements : 0);
      }
    }
  }

  u32 ring_;
  u32 own_;            // Where this thread's first piece of the next k-block goes...
  const u16* source_;  // ...where it comes from...
  int side_left_;      // ...and how far that is from the matrix's edge.
  int k_left_;         // From the start of the next k-block.
  i64 ld_;
  u32 held_[kPasses][2] = {};
};

enum class Role { kA, kB };

// Reads a warp's kSide rows of A, or columns of B, from the ring, in slices of kFragment along K.
template <OperandPlan kOperand, Role kRole, int kSide>
class Reader {
 public:
  static constexpr int kCount = kSide / kFragment;
  using Fragments = u32[kCount][4];

  __device__ __forceinline__ Reader(u32 ring, int first) : ring_(ring) {
    // mma takes the four 8x8 matrices of A along M first, and those of B along K first.
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 low = lane & 8;
    const u32 high = (lane & 16) / 2;
    const u32 side = first + (kRole == Role::kA ? low : high);
    const u32 k = kRole == Role::kA ? high : low;
    own_ =
        ring + (kOperand.k_major ? Layout::offset(side + lane % 8, k) : Layout::offset(k + lane % 8, side));
  }

  __device__ __forceinline__ void read(Fragments& fragments, int slice) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 address = Layout::combine(own_, Layout::offset_at(i * kFragment, slice * kFragment));
      ptx::load_matrices<!kOperand.k_major>(fragments[i], address);
    }
  }

  __device__ void next_stage() { own_ = Layout::in_next_stage(own_, ring_); }

 private:
  using Layout = Stage<kOperand>;

  u32 ring_;
  u32 own_;
};

}  // namespace tilehound::portable
