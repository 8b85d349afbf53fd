// What becomes of the sums of a sublayer's two products, and the norm between one sublayer and the next.
//
// RMSNorm commutes with the product that follows it. So whoever makes an element of h also multiplies it by
// the norm's weight and adds up its squares, and the next product multiplies its sums by the inverse RMS. f16
// has too little range for that, and an output norm needs a whole row first: there the norm is a phase of its
// own.
#pragma once

#include "common/activations.cuh"
#include "decode/streaming/product.cuh"

namespace tilehound::streaming {

constexpr bool kSeparateNorms = kPlan.separate_norms;

__device__ __forceinline__ bool has_norm_phase(const Sublayer& sublayer) {
  return kSeparateNorms || sublayer.number == 0;
}

__device__ __forceinline__ float sum_across_rows(float value) {
  return across_lanes<1, kTileRows>(value, [](float a, float b) { return a + b; });
}

// One for each block, and then zeros.
__device__ __forceinline__ float* squares_of_own_token(const Sublayer& sublayer) {
  return sublayer.norm_sums() + own_token() * kMaxDecodeBlocks;
}

// Makes q, k and v, or the gated activation, or the logits.
class NormedEpilogue {
 public:
  struct Fetched {};

  __device__ explicit NormedEpilogue(const Sublayer& sublayer) : sublayer_(sublayer) {}

  __device__ __forceinline__ void prepare() {
    const DecodeParams& params = sublayer_.params;
    if (has_norm_phase(sublayer_) || threadIdx.x / 32 * 2 >= params.tokens) return;
    float squares = 0;
    if (own_token() < params.tokens) {
      receive([&](Receiver& receiver) {
        squares = 0;
#pragma unroll
        for (int i = 0; i < kMaxDecodeBlocks; i += 4 * kTileRows) {
          const auto [a, b, c, d] = receiver.four(squares_of_own_token(sublayer_) + 4 * own_row() + i);
          squares += (a + b) + (c + d);
        }
      });
    }
    factor_ = inverse_rms(sum_across_rows(squares), kKind.hidden, params);
  }

  __device__ Fetched fetch(int, bool) const { return {}; }

  __device__ __forceinline__ void finish(float sum, Fetched, int output, bool exists) const {
    using Activations = common::Activations<Dtype::kF32>;
    const DecodeParams& params = sublayer_.params;
    sum *= factor_;
    if (sublayer_.is_mlp()) {
      const float up = __shfl_xor_sync(~0U, sum, kTileRows / 2);
      const float gate = kKind.gelu ? Activations::gelu_tanh(sum) : Activations::silu(sum);
      if (exists)
        send(sublayer_.in_area<u16>(kPlan.gated_offset) + input_index(own_token(), output), gate * up);
    } else if (exists && sublayer_.is_head()) {
      ptx::store_element<kType>(params.logits, own_token() * params.vocabulary + output, sum);
    } else if (exists) {
      send(sublayer_.in_area<float>(kPlan.qkv_offset) + own_token() * kQkvWidth + output, sum);
    }
  }

 private:
  const Sublayer& sublayer_;
  float factor_ = 1;
};

// Adds to h, or leaves that to the next norm's phase. Either way, one thread alone touches an element of y.
class ResidualEpilogue {
 public:
  struct Fetched {
    u16 h = 0;
    u16 weight = 0;  // Of the next norm.
  };

  __device__ explicit ResidualEpilogue(const Sublayer& sublayer) : sublayer_(sublayer) {}

  __device__ void prepare() const {}

  __device__ __forceinline__ Fetched fetch(int output, bool exists) const {
    if (kSeparateNorms || !exists) return {};
    const auto* weights = static_cast<const u16*>(sublayer_.next().norm());
    return {sublayer_.input()[own_token() * kKind.hidden + output],
            weights == nullptr ? u16{} : weights[output]};
  }

  __device__ __forceinline__ void finish(float sum, Fetched fetched, int output, bool exists) {
    const int index = own_token() * kKind.hidden + output;
    if (!exists) return;
    if constexpr (kSeparateNorms) return send(sublayer_.next().norm_sums() + index, sum);
    const u16 rounded = ptx::narrow<kType>(sum + ptx::widen<kType>(fetched.h));
    const float h = ptx::widen<kType>(rounded);
    send(sublayer_.next().normed_input() + input_index(own_token(), output),
         h * (ptx::widen<kType>(fetched.weight) + sublayer_.params.norm_offset));
    static_cast<u16*>(sublayer_.params.y)[index] = rounded;
    squares_ = fmaf(h, h, squares_);
  }

  __device__ __forceinline__ void send_squares() const {
    const float squares = sum_across_rows(squares_);
    if (own_token() >= sublayer_.params.tokens) return;
#pragma unroll 1
    for (int block = blockIdx.x + own_row() * gridDim.x; block < kMaxDecodeBlocks;
         block += kTileRows * gridDim.x)
      send(squares_of_own_token(sublayer_.next()) + block, block == blockIdx.x ? squares : 0);
  }

 private:
  const Sublayer& sublayer_;
  float squares_ = 0;
};

// One token's row, spread over a block's consumers.
class Row {
  static constexpr int kLaps = ceil_div(kKind.hidden, kConsumerThreads);

 public:
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      const int column = lap * kConsumerThreads + threadIdx.x;
      if ((lap + 1) * kConsumerThreads <= kKind.hidden || column < kKind.hidden)
        visit(values_[lap], column, lap);
    }
  }

  __device__ __forceinline__ void normalise(const void* weights, const DecodeParams& params) {
    float squares = 0;
    for_each([&](float& value, int column, int) {
      squares = fmaf(value, value, squares);
      value *= ptx::load_element<kType>(weights, column) + params.norm_offset;
    });
    squares = sum_across_lanes(squares);
    sync_consumers();
    if (lane_index() == 0) shared().squares[threadIdx.x / 32] = squares;
    sync_consumers();
    squares = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) squares += shared().squares[warp];
    const float factor = inverse_rms(squares, kKind.hidden, params);
    for_each([&](float& value, int, int) { value *= factor; });
  }

  __device__ float at(int lap) const { return values_[lap]; }

 private:
  float values_[kLaps] = {};
};

// The norm as a phase, with a block for each token. It first adds the previous sublayer's sums to h.
__device__ __forceinline__ void normalise(const Sublayer& sublayer) {
  const DecodeParams& params = sublayer.params;
  const Sublayer previous{params, max(sublayer.number - 1, 0)};
#pragma unroll 1
  for (int token = blockIdx.x; token < params.tokens; token += gridDim.x) {
    const int first = token * kKind.hidden;
    Row h;
    h.for_each(
        [&](float& value, int column, int) { value = ptx::widen<kType>(previous.input()[first + column]); });
    if (kSeparateNorms && sublayer.number > 0) {
      Row sums;
      receive([&](Receiver& receiver) {
        sums.for_each([&](float& value, int column, int) {
          value = receiver.one(sublayer.norm_sums() + first + column);
        });
      });
      if constexpr (kKind.output_norms) sums.normalise(previous.output_norm(), params);
      h.for_each([&](float& value, int column, int lap) {
        const u16 rounded = ptx::narrow<kType>(value + sums.at(lap));
        static_cast<u16*>(params.y)[first + column] = rounded;
        value = ptx::widen<kType>(rounded);
      });
    }
    if (!sublayer.exists()) continue;
    h.normalise(sublayer.norm(), params);
    h.for_each([&](float value, int column, int) {
      send(sublayer.normed_input() + input_index(token, column), value);
    });
  }
}

}  // namespace tilehound::streaming
