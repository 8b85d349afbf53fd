// A block's share of each phase. Its producers and consumers both walk it, in the same order.
#pragma once

#include "decode/streaming/exchange.cuh"

namespace tilehound::streaming {

// A product, and this block's share of its outputs.
struct Product {
  int k;
  int tile_outputs;
  int first;
  int end;
  int split = 0;
  int first_k = 0;
  int end_k = 0;

  // Wide, shares are whole chunks, and neighbouring blocks divide their K. `splits` is a power of two.
  // Otherwise they are multiples of 1 << unit_bits.
  __device__ Product(u32 outputs, int k, bool gated, u32 splits, int unit_bits = 0)
      : k(k), tile_outputs((kWide ? kChunkRows : kTileRows) >> int{gated}) {
    if constexpr (kWide) {
      const int bits = 31 - __clz(splits);
      const u32 teams = gridDim.x >> bits;
      const u32 chunks = ceil_div<u32>(outputs << int{gated}, kChunkRows);
      const auto share = [&](u32 team) {
        return min(chunks * min(team, teams) / teams * tile_outputs, outputs);
      };
      const auto slice = [&](int split) {
        return (ceil_div<u32>(k, kWideBatchK) * split >> bits) * kWideBatchK;
      };
      first = share(blockIdx.x >> bits);
      end = share((blockIdx.x >> bits) + 1);
      split = blockIdx.x & (splits - 1);
      first_k = slice(split);
      end_k = min(static_cast<int>(slice(split + 1)), k);
    } else {
      const u32 units = (outputs + (1 << unit_bits) - 1) >> unit_bits;
      first = units * blockIdx.x / gridDim.x << unit_bits;
      end = min(units * (blockIdx.x + 1) / gridDim.x << unit_bits, outputs);
    }
  }
};

// Tiles go through K in groups of this many. On a whole GPU that is all of a block's share of h, if the
// registers allow. One thread must finish a quantised tile of the gate and the next, which is of up.
constexpr int kOwnTiles = kQuantised && kKind.hidden <= 2048 ? 2 : ceil_div(kKind.hidden, 128 * kTileRows);
constexpr bool kCramped = kRouted || kKind.scaling == Scaling::kBlock;
constexpr int kMostTiles = kPlan.token_tiles == 1 ? 6 : kCramped ? 2 : 3;
constexpr int kGroupTiles = kOwnTiles < kMostTiles ? kOwnTiles : kMostTiles;

// Where an output's weights are.
struct WeightRow {
  const void* matrix;
  int row;
  const float* scales = nullptr;  // The matrix's, in FP8.

  __device__ const u16* dense(int k) const { return static_cast<const u16*>(matrix) + i64{row} * k; }
  __device__ const char* fp8(int k) const { return static_cast<const char*>(matrix) + i64{row} * k; }
  __device__ const char* strip(int k) const {
    return static_cast<const char*>(matrix) +
           i64{row / packed::kStripRows} * static_cast<int>(packed::Layout(kKind.format).strip_bytes(k));
  }
};

// Half a layer: a norm and a product, attention or the gate, and a product that is added to the residual. The
// head is a last one with only the first of these. All take the same code, which so fits the instruction
// cache. An MLP of experts begins with one more product, the router's.
struct Sublayer {
  const DecodeParams& params;
  int number;
  bool at_router = false;

  __device__ bool exists() const { return number < 2 * params.layer_count + int{params.vocabulary > 0}; }
  __device__ bool is_head() const { return number == 2 * params.layer_count; }
  __device__ bool is_mlp() const { return number % 2 == 1; }
  __device__ bool is_routed() const { return kRouted && is_mlp(); }
  __device__ bool is_router() const { return kRouted && at_router; }
  __device__ bool has_norm_phase() const { return kSeparateNorms || number == 0; }
  __device__ int layer_number() const { return number / 2; }
  __device__ const DecodeLayer& layer() const { return params.layers[layer_number()]; }

  __device__ Sublayer next() const { return {params, number + 1}; }

  __device__ const u16* input() const { return static_cast<const u16*>(number == 0 ? params.x : params.y); }

  template <class T>
  __device__ T* in_area(int offset) const {
    return streaming::in_area<T>(params, layer_number(), offset);
  }
  __device__ u16* normed_input() const { return in_area<u16>(is_mlp() * kPlan.sublayer_bytes); }
  __device__ float* squares() const {
    return in_area<float>(is_mlp() * kPlan.sublayer_bytes + kPlan.squares_offset);
  }
  __device__ const u16* residual_input() const {
    return in_area<u16>(is_mlp() ? kPlan.gated_offset : kPlan.attended_offset);
  }

  __device__ float* router_logits(int token) const {
    return in_area<float>(kPlan.router_offset) + token * kKind.experts;
  }
  __device__ int mlp_width() const { return (kRouted ? routing().count : 1) * kKind.intermediate; }

  // Null after the last layer, if there is no head.
  __device__ const void* norm() const {
    return is_head() ? params.final_norm : is_mlp() ? layer().mlp_norm : layer().attention_norm;
  }
  __device__ const void* output_norm() const {
    return is_mlp() ? layer().mlp_output_norm : layer().attention_output_norm;
  }

  // The first half of a gated tile, or chunk, is rows of the gate, and the second the same of up. Quantised,
  // their tiles take turns, and both count as outputs.
  __device__ Product normed_product() const {
    if (is_router()) return Product(kKind.experts, kKind.hidden, false, 1);
    if (kQuantised && is_mlp()) return Product(2 * kKind.intermediate, kKind.hidden, false, 1, 5);
    const bool is_qkv = !is_head() && !is_mlp();  // A producer's four rows must be of one matrix.
    return Product(is_head()  ? params.vocabulary
                   : is_mlp() ? mlp_width()
                              : kQkvWidth,
                   kKind.hidden, is_mlp(), is_qkv ? kPlan.qkv_splits : 1,
                   kQuantised              ? 4
                   : is_qkv || is_routed() ? 2
                                           : 0);
  }
  __device__ Product residual_product() const {
    return Product(kKind.hidden, is_mlp() ? mlp_width() : kQueryWidth, false, kPlan.residual_splits,
                   kQuantised ? 4 : 0);
  }

  __device__ WeightRow normed_row(int output, bool is_up = false) const {
    if (is_head()) return {params.head, output};
    if (is_router()) return {layer().router, output};
    if (is_routed()) {
      const u32 expert = routing().experts[u32(output) / kKind.intermediate];
      output = 2 * kKind.intermediate * expert + u32(output) % kKind.intermediate;
    }
    if (kQuantised && is_mlp()) {
      is_up = output / kTileRows % 2 == 1;
      output = output / (2 * kTileRows) * kTileRows + output % kTileRows;
    }
    if (is_mlp())
      return {is_up ? layer().up : layer().gate, output, is_up ? layer().up_scales : layer().gate_scales};
    const int key = output - kQueryWidth;
    const int value = key - kKeyWidth;
    return key < 0     ? WeightRow{layer().q, output, layer().q_scales}
           : value < 0 ? WeightRow{layer().k, key, layer().k_scales}
                       : WeightRow{layer().v, value, layer().v_scales};
  }
  __device__ WeightRow residual_row(int output) const {
    return {is_mlp() ? layer().down : layer().o, output, is_mlp() ? layer().down_scales : layer().o_scales};
  }
};

// A power of two that divides the union of their bits divides both.
constexpr int kResidualMultiple = kQueryWidth | kKind.intermediate;

}  // namespace tilehound::streaming
