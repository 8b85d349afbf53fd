// What becomes of the sums of a sublayer's two products, with up to 16 tokens.
//
// RMSNorm commutes with the product that follows it. So whoever makes an element of h also multiplies it by
// the norm's weight and adds up its squares, and the next product multiplies its sums by the inverse RMS. f16
// has too little range for that, and an output norm needs a whole row first: there the norm is a phase of its
// own.
#pragma once

#include "decode/streaming/product.cuh"
#include "decode/streaming/routing.cuh"

namespace tilehound::streaming {

__device__ __forceinline__ float sum_across_rows(float value) {
  return across_lanes<1, kTileRows>(value, [](float a, float b) { return a + b; });
}

// One for each block, and then zeros.
__device__ __forceinline__ float* squares_of(const Sublayer& sublayer, int token) {
  return sublayer.squares() + token * kMaxDecodeBlocks;
}

// Makes q, k and v, or the gated activation, or the logits of the router or of the head.
class NormedEpilogue {
 public:
  struct Fetched {};

  __device__ explicit NormedEpilogue(const Sublayer& sublayer) : sublayer_(sublayer) {}

  __device__ Columns columns() const { return Columns::narrowest(sublayer_.params.tokens); }

  __device__ __forceinline__ void request() {
    if (sublayer_.has_norm_phase() || !columns().has_token(sublayer_.params.tokens)) return;
    const auto* first = reinterpret_cast<const uint4*>(squares_of(sublayer_, own_token())) + own_row();
#pragma unroll
    for (int i = 0; i < kSquareLoads; ++i) squares_[i] = ptx::load_relaxed(first + i * kTileRows);
  }

  __device__ __forceinline__ void prepare() {
    const DecodeParams& params = sublayer_.params;
    if (sublayer_.has_norm_phase() || own_column() >= Config::tile_tokens) return;
    float squares = 0;
    if (own_token() < params.tokens) {
      receive([&](Receiver& receiver) {
        squares = 0;
#pragma unroll
        for (const uint4& bits : squares_) {
          const auto [a, b, c, d] = receiver.four(bits);
          squares += (a + b) + (c + d);
        }
        if (!receiver.has_all()) request();
      });
    }
    factor_ = inverse_rms(sum_across_rows(squares), kKind.hidden, params);
  }

  __device__ WeightRow weights(int output) const { return sublayer_.normed_row(output); }
  __device__ Fetched fetch(int, bool) const { return {}; }

  __device__ __forceinline__ void finish(float sum, Fetched, int output, bool exists) {
    const DecodeParams& params = sublayer_.params;
    sum *= factor_;
    if (sublayer_.is_router()) {
      if (exists) send(sublayer_.router_logits(own_token()) + output, sum);
    } else if (kQuantised && sublayer_.is_mlp() && output / kTileRows % 2 == 0) {
      gate_ = sum;
    } else if (sublayer_.is_mlp()) {
      float value = kQuantised ? gated(gate_, sum) : gated(sum, __shfl_xor_sync(~0U, sum, kTileRows / 2));
      if (kRouted && exists) value = weighted(value, own_token(), output);
      if constexpr (kQuantised) output = weights(output).row;
      if (exists) send(sublayer_.in_area<u16>(kPlan.gated_offset) + input_index(own_token(), output), value);
    } else if (exists && sublayer_.is_head()) {
      ptx::store_element<kType>(params.logits, own_token() * params.vocabulary + output, sum);
    } else if (exists) {
      send(sublayer_.in_area<float>(kPlan.qkv_offset) + own_token() * kQkvWidth + output, sum);
    }
  }

 private:
  static constexpr int kSquareLoads = kMaxDecodeBlocks / (4 * kTileRows);

  __device__ int own_token() const { return columns().own_token(); }

  const Sublayer& sublayer_;
  uint4 squares_[kSquareLoads] = {};
  float factor_ = 1;
  float gate_ = 0;  // Quantised, it waits for the next tile.
};

// Adds to h, or leaves that to the next norm's phase. Either way, one thread alone touches an element of y.
class ResidualEpilogue {
 public:
  struct Fetched {
    u16 h = 0;
    u16 weight = 0;  // Of the next norm.
  };

  __device__ explicit ResidualEpilogue(const Sublayer& sublayer) : sublayer_(sublayer) {}

  __device__ Columns columns() const { return {}; }  // A thread's column is its token.
  __device__ void request() const {}
  __device__ void prepare() const {}
  __device__ WeightRow weights(int output) const { return sublayer_.residual_row(output); }

  __device__ __forceinline__ Fetched fetch(int output, bool exists) const {
    if (kSeparateNorms || !exists) return {};
    const auto* weights = static_cast<const u16*>(sublayer_.next().norm());
    return {sublayer_.input()[own_column() * kKind.hidden + output],
            weights == nullptr ? u16{} : weights[output]};
  }

  __device__ __forceinline__ void finish(float sum, Fetched fetched, int output, bool exists) {
    const int index = own_column() * kKind.hidden + output;
    if (!exists) return;
    if constexpr (kSeparateNorms)
      return send(norm_sums<float>(sublayer_.params, sublayer_.number + 1) + position_of(index), sum);
    const u16 rounded = ptx::narrow<kType>(sum + ptx::widen<kType>(fetched.h));
    const float h = ptx::widen<kType>(rounded);
    send(sublayer_.next().normed_input() + input_index(own_column(), output),
         h * (ptx::widen<kType>(fetched.weight) + sublayer_.params.norm_offset));
    static_cast<u16*>(sublayer_.params.y)[index] = rounded;
    squares_ = fmaf(h, h, squares_);
  }

  __device__ __forceinline__ void send_squares() const {
    const float squares = sum_across_rows(squares_);
    if (own_column() >= sublayer_.params.tokens) return;
#pragma unroll 1
    for (int block = blockIdx.x + own_row() * gridDim.x; block < kMaxDecodeBlocks;
         block += kTileRows * gridDim.x)
      send(squares_of(sublayer_.next(), own_column()) + block, block == blockIdx.x ? squares : 0);
  }

 private:
  const Sublayer& sublayer_;
  float squares_ = 0;
};

template <class Tiles = LayerTiles>
__device__ __forceinline__ void multiply_normed(const Sublayer& sublayer, Ring& ring, GridBarrier& grid) {
  NormedEpilogue epilogue(sublayer);
  multiply<kKind.hidden, Tiles>(sublayer.normed_product(), sublayer.normed_input(), sublayer.params.tokens,
                                ring, grid, epilogue);
}

__device__ __forceinline__ void multiply_residual(const Sublayer& sublayer, Ring& ring, GridBarrier& grid) {
  ResidualEpilogue epilogue(sublayer);
  multiply<kResidualMultiple, LayerTiles>(sublayer.residual_product(), sublayer.residual_input(),
                                          sublayer.params.tokens, ring, grid, epilogue);
  if constexpr (!kSeparateNorms) epilogue.send_squares();
}

}  // namespace tilehound::streaming
