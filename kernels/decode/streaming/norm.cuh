// The norm between two sublayers as a phase of its own, with a block for each token. It first adds the
// previous sublayer's sums to h.
#pragma once

#include "decode/streaming/input.cuh"
#include "decode/streaming/work.cuh"

namespace tilehound::streaming {

constexpr int kRowPieces = kKind.hidden / 8;
constexpr int kRowLaps = ceil_div(kRowPieces, kConsumerThreads);

// A row is spread over a block's consumers.
template <class Visit>
__device__ __forceinline__ void for_own_pieces(Visit visit) {
#pragma unroll
  for (int lap = 0; lap < kRowLaps; ++lap) {
    const int piece = lap * kConsumerThreads + thread_index();
    if ((lap + 1) * kConsumerThreads <= kRowPieces || piece < kRowPieces) visit(lap, piece);
  }
}

// A dense vector, as it was loaded. Nothing waits for it until it is used.
struct Vector {
  uint4 pieces[kRowLaps] = {};

  __device__ __forceinline__ explicit Vector(const void* dense) {
    if (dense == nullptr) return;
    for_own_pieces([&](int lap, int piece) {
      const auto pair = [&](int i) { return static_cast<const u32*>(dense)[column_of(piece, i) / 2]; };
      pieces[lap] = {pair(0), pair(2), pair(4), pair(6)};
    });
  }
};

struct Row {
  Piece pieces[kRowLaps] = {};

  __device__ __forceinline__ void receive_sums(const Sublayer& sublayer, int token) {
    const auto floats = [&](int piece) {
      return norm_sums<float>(sublayer.params, sublayer.number) + token * kKind.hidden + 8 * piece;
    };
    const auto splits = [&](int piece) {
      return norm_sums<u16>(sublayer.params, sublayer.number) + piece_index(token, piece);
    };
    receive([&](Receiver& receiver) {
      for_own_pieces([&](int lap, int piece) {
        if constexpr (kWide) {
          receiver.add_splits<kPlan.residual_splits>(pieces[lap], splits(piece), kKind.hidden);
        } else {
#pragma unroll
          for (int i = 0; i < 8; i += 4) {
            const auto [a, b, c, d] = receiver.four(floats(piece) + i);
            pieces[lap][i] = a, pieces[lap][i + 1] = b, pieces[lap][i + 2] = c, pieces[lap][i + 3] = d;
          }
        }
      });
    });
  }

  __device__ __forceinline__ void normalise(const Vector& weights, const DecodeParams& params) {
    float squares = 0;
    for_own_pieces([&](int lap, int) {
#pragma unroll
      for (const float value : pieces[lap]) squares = fmaf(value, value, squares);
    });
    squares = sum_across_lanes(squares);
    sync_consumers();
    if (lane_index() == 0) shared().squares[thread_index() / 32] = squares;
    sync_consumers();
    squares = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) squares += shared().squares[warp];
    const float factor = inverse_rms(squares, kKind.hidden, params);
    for_own_pieces([&](int lap, int) {
      Piece weight = {};
      add_piece(weight, weights.pieces[lap]);
#pragma unroll
      for (int i = 0; i < 8; ++i) pieces[lap][i] *= factor * (weight[i] + params.norm_offset);
    });
  }

  // Rounds the sum to the type, and leaves it in `h` too.
  __device__ __forceinline__ void add_to(Vector& h) {
    for_own_pieces([&](int lap, int) {
      add_piece(pieces[lap], h.pieces[lap]);
      h.pieces[lap] = narrow_piece(pieces[lap]);
#pragma unroll
      for (float& value : pieces[lap]) value = 0;
      add_piece(pieces[lap], h.pieces[lap]);
    });
  }
};

__device__ __forceinline__ void store_and_refill(const Sublayer& sublayer, int token, const Vector& h) {
  constexpr int kParts = kWide ? kPlan.residual_splits : 2;
  u32* const y = static_cast<u32*>(sublayer.params.y) + token * (kKind.hidden / 2);
  uint4* const sums = norm_sums<uint4>(sublayer.params, sublayer.number);
  for_own_pieces([&](int lap, int piece) {
    const u32 pairs[] = {h.pieces[lap].x, h.pieces[lap].y, h.pieces[lap].z, h.pieces[lap].w};
#pragma unroll
    for (int i = 0; i < 4; ++i) y[column_of(piece, 2 * i) / 2] = pairs[i];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      refill(sums + (kWide ? piece_index(token, piece) / 8 + part * Config::tile_tokens * kRowPieces
                           : 2 * (token * kRowPieces + piece) + part));
    }
  });
}

__device__ __forceinline__ void normalise(const Sublayer& sublayer) {
  const DecodeParams& params = sublayer.params;
  const Sublayer previous{params, max(sublayer.number - 1, 0)};
  const bool has_sums = kSeparateNorms && sublayer.number > 0;
#pragma unroll 1
  for (int token = blockIdx.x; token < params.tokens; token += gridDim.x) {
    Vector h(previous.input() + token * kKind.hidden);
    const Vector weights(sublayer.norm());
    Row row;
    if (has_sums) {
      const Vector output_weights(kKind.output_norms ? previous.output_norm() : nullptr);
      row.receive_sums(sublayer, token);
      if constexpr (kKind.output_norms) row.normalise(output_weights, params);
    }
    row.add_to(h);
    if (sublayer.exists()) {
      row.normalise(weights, params);
      for_own_pieces([&](int lap, int piece) {
        send(sublayer.normed_input() + piece_index(token, piece), row.pieces[lap]);
      });
    }
    if (has_sums) store_and_refill(sublayer, token, h);
  }
}

}  // namespace tilehound::streaming
