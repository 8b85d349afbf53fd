// An operand's way from global memory into a ring of stages in shared memory, where it is always fp32.
#pragma once

#include "gemm/simt/plan.h"
#include "ptx/async_copy.cuh"
#include "ptx/convert.cuh"
#include "ptx/global.cuh"

namespace tilehound::simt {

constexpr Dtype kIn = Config::kind.in;
constexpr int kElementBytes = size_of(kIn);

__device__ __forceinline__ float to_float(u32 bits) {
  if constexpr (kElementBytes == 4) {
    return __uint_as_float(bits);
  } else {
    return ptx::widen<kIn>(static_cast<u16>(bits));
  }
}

// The part of an operand that a work tile multiplies. Its "side" is M for A and N for B.
struct Panel {
  const char* matrix;
  i64 ld;
  int side_begin;
  int side_end;  // Of the matrix.
  int k_begin;
  int k_end;
};

// The same place in a ring's next stage, in floats from the ring's start.
template <OperandPlan kOperand>
__device__ __forceinline__ int next_stage(int stage) {
  return stage == kOperand.floats() - kOperand.stage_floats() ? 0 : stage + kOperand.stage_floats();
}

// Fills the ring, k-block by k-block.
// Whatever lies outside the panel becomes zero without being read.
template <OperandPlan kOperand>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Panel& panel, float* ring)
      : own_(ring + place(own_outer(), own_inner())),
        row_bytes_(panel.ld * kElementBytes),
        side_left_(panel.side_end - panel.side_begin),
        k_left_(panel.k_end - panel.k_begin) {
    const int outer = own_outer() + (kOperand.k_major ? panel.side_begin : panel.k_begin);
    const int inner = own_inner() + (kOperand.k_major ? panel.k_begin : panel.side_begin);
    // A matrix of one row may have any stride, but even a copy that reads nothing needs an aligned address.
    row_bytes_ &= -i64{kPieceBytes};
    source_ = panel.matrix + outer * row_bytes_ + i64{inner} * kElementBytes;
  }

  // Starts to load the next k-block, if there is one. With cp.async, the oldest stage must be free.
  __device__ __forceinline__ void fetch() {
    if (has_piece()) {
      if (side_left_ >= kOperand.side && k_left_ >= kOperand.depth) {
        fetch_whole();
      } else if (k_left_ > 0) {
        fetch_at_edge();
      }
    }
    source_ += kOperand.k_major ? kOperand.depth * kElementBytes : kOperand.depth * row_bytes_;
    k_left_ -= kOperand.depth;
    if constexpr (kOperand.async) stage_ = next_stage<kOperand>(stage_);
  }

  // Stores what fetch() left in registers, if anything, into the oldest stage, which must be free.
  __device__ __forceinline__ void deposit() {
    if constexpr (!kOperand.async) {
      if (has_piece()) store_held();
      stage_ = next_stage<kOperand>(stage_);
    }
  }

 private:
  static constexpr int kPiece = kOperand.piece;
  static constexpr int kPieceBytes = kPiece * kElementBytes;
  static constexpr int kPasses = kOperand.passes();
  static constexpr int kPassesAcross = kOperand.passes_across();
  static constexpr int kPiecesInRow = kOperand.pieces_in_row();
  static constexpr int kRowsInPass = kOperand.rows_in_pass();
  static constexpr int kOuter = kOperand.outer();

  // Where this thread's first piece lies in a tile. A small tile has fewer pieces than the block has threads.
  static __device__ int own_outer() { return threadIdx.x / kPiecesInRow; }
  static __device__ int own_inner() { return threadIdx.x % kPiecesInRow * kPiece; }
  static __device__ bool has_piece() { return kRowsInPass <= kOuter || own_outer() < kOuter; }

  // From there to its piece of another pass.
  static __device__ int down(int pass) { return pass / kPassesAcross * kRowsInPass; }
  static __device__ int across(int pass) { return pass % kPassesAcross * kPiecesInRow * kPiece; }

  static __device__ int place(int outer, int inner) {
    return kOperand.k_major ? inner * kOperand.stride + outer : outer * kOperand.stride + inner;
  }
  __device__ float* target(int pass) const { return own_ + stage_ + place(down(pass), across(pass)); }
  __device__ const char* source(int pass) const {
    return source_ + down(pass) * row_bytes_ + across(pass) * kElementBytes;
  }

  __device__ __forceinline__ void fetch_whole() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (kOperand.async) {
        ptx::copy_async<kPieceBytes>(__cvta_generic_to_shared(target(pass)), source(pass), kPieceBytes);
      } else {
        ptx::load_global<kPieceBytes>(held_[pass], source(pass));
      }
    }
  }

  __device__ __forceinline__ void fetch_at_edge() {
    const int rows = (kOperand.k_major ? side_left_ : k_left_) - own_outer();
    const int columns = (kOperand.k_major ? k_left_ : side_left_) - own_inner();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int elements = down(pass) < rows ? max(0, min(columns - across(pass), kPiece)) : 0;
      if constexpr (kOperand.async) {
        ptx::copy_async<kPieceBytes>(__cvta_generic_to_shared(target(pass)), source(pass), 4 * elements);
      } else {
#pragma unroll
        for (int i = 0; i < kPiece; ++i) {
          held_[pass][i] = 0;
          if (i < elements)
            ptx::load_global<kElementBytes>(&held_[pass][i], source(pass) + i * kElementBytes);
        }
      }
    }
  }

  __device__ __forceinline__ void store_held() const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32(&held)[kPiece] = held_[pass];
      if constexpr (kPiece == kVector && !kOperand.k_major) {
        *reinterpret_cast<float4*>(target(pass)) =
            make_float4(to_float(held[0]), to_float(held[1]), to_float(held[2]), to_float(held[3]));
      } else {
#pragma unroll
        for (int i = 0; i < kPiece; ++i) target(pass)[place(0, i)] = to_float(held[i]);
      }
    }
  }

  float* own_;
  int stage_ = 0;
  const char* source_ = nullptr;  // Of this thread's first piece of the k-block.
  i64 row_bytes_;
  int side_left_;  // From the tile's corner to the edges.
  int k_left_;
  u32 held_[kPasses][kPiece] = {};
};

}  // namespace tilehound::simt
