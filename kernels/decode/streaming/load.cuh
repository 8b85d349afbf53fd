// The producers. Nothing that they load depends on this step, so they run a whole ring ahead of the
// consumers, from phase to phase and from layer to layer.
#pragma once

#include "decode/streaming/work.cuh"
#include "ptx/bulk_copy.cuh"

namespace tilehound::streaming {

// Each row of a stage has a thread of its own. A warp starts its lanes' copies one after another, so the rows
// are spread over several.
constexpr int kWarpRows = kTileRows / kProducerWarps;

__device__ __forceinline__ int row_of(int producer) { return producer * kWarpRows + lane_index(); }

class Loader {
 public:
  __device__ explicit Loader(int producer)
      : row_(row_of(producer)),
        room_((kPlan.rows_in_flight + kTileRows - kWarpRows * (producer + 1)) / kTileRows) {}

  // weights_of(output) are those that this thread's row takes.
  template <class WeightsOf>
  __device__ __forceinline__ void load_product(const Product& product, WeightsOf weights_of) {
    const int group_outputs = kGroupTiles * product.tile_outputs;
#pragma unroll 1
    for (int group = product.first; group < product.end; group += group_outputs) {
#pragma unroll 1
      for (int batch = 0; batch < product.k; batch += kBatchK) {
#pragma unroll 1
        for (int tile = group; tile < min(group + group_outputs, product.end); tile += product.tile_outputs) {
          const int output = tile + (row_ & (product.tile_outputs - 1));
          const u16* weights = weights_of(output);
#pragma unroll 1
          for (int k = batch; k < min(batch + kBatchK, product.k); k += kTileK)
            load_row(weights + k, output < product.end ? min(product.k - k, kTileK) : 0, kWeightPitch);
        }
      }
    }
  }

  __device__ __forceinline__ void load_cache(const DecodeParams& params, int layer) {
    const AttentionJobs jobs(params);
#pragma unroll 1
    for (int index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
      const AttentionJob job = jobs.job(index, params.layers[layer]);
#pragma unroll 1
      for (int first = job.first_key; first < job.end_key; first += kBlockKeys) {
        const int key = first + row_ * kPlan.row_keys;
#pragma unroll 1
        for (int values = 0; values < 2; ++values) {
          load_row(job.cached(params, values ? params.v_cache : params.k_cache, layer, key),
                   min(max(job.end_key - key, 0), kPlan.row_keys) * kHeadSize, kPlan.key_pitch);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ void load_row(const u16* source, int elements, int pitch) {
    if (room_ == 0) {
      oldest_.take();
    } else {
      --room_;
    }
    const u32 barrier = ring_.acquire(2 * elements);
    if (elements > 0)
      ptx::load_bytes_once(ring_.stage_address() + row_ * pitch, source, 2 * elements, barrier);
    ring_.advance();
  }

  int row_;
  Ring ring_;
  Ring oldest_;  // Of the stages that may still be on their way.
  int room_;     // For more of them.
};

// The consumers read these by themselves, and would otherwise wait for DRAM.
__device__ __forceinline__ void prefetch_vectors(const DecodeParams& params, int number, int thread) {
  const DecodeLayer& layer = params.layers[number];
  const auto prefetch = [&](const void* vector, int bytes) {
#pragma unroll 1
    for (int byte = 128 * thread; vector != nullptr && byte < bytes; byte += 128 * kTileRows * gridDim.x)
      ptx::prefetch_line(static_cast<const char*>(vector) + byte);
  };
  prefetch(layer.q_bias, 2 * kQueryWidth);
  prefetch(layer.k_bias, 2 * kKeyWidth);
  prefetch(layer.v_bias, 2 * kKeyWidth);
  prefetch(layer.q_norm, 2 * kHeadSize);
  prefetch(layer.k_norm, 2 * kHeadSize);
  prefetch(params.frequencies + number * (params.rotary_size / 2), 2 * params.rotary_size);
  prefetch(layer.mlp_norm, 2 * kKind.hidden);
  prefetch(Sublayer{params, 2 * number + 2}.norm(), 2 * kKind.hidden);
  prefetch(layer.attention_output_norm, 2 * kKind.hidden);
  prefetch(layer.mlp_output_norm, 2 * kKind.hidden);
}

__device__ __forceinline__ void produce(const DecodeParams& params, int producer) {
  const int row = row_of(producer);
  Loader loader(producer);
#pragma unroll 1
  for (Sublayer sublayer{params, 0}; sublayer.exists(); ++sublayer.number) {
    const auto weights_of = [](const void* weights, int output, int k) {
      return static_cast<const u16*>(weights) + i64{output} * k;
    };
    const bool attends = !sublayer.is_head() && !sublayer.is_mlp();
    const DecodeLayer& layer = params.layers[min(sublayer.layer_number(), params.layer_count - 1)];
    if (attends) prefetch_vectors(params, sublayer.layer_number(), blockIdx.x * kTileRows + row);

    const void* first = attends               ? layer.q
                        : sublayer.is_head()  ? params.head
                        : row < kTileRows / 2 ? layer.gate
                                              : layer.up;
    loader.load_product(sublayer.normed_product(), [&](int output) {
      const int key = attends ? output - kQueryWidth : -1;
      const int value = key - kKeyWidth;
      return weights_of(key < 0     ? first
                        : value < 0 ? layer.k
                                    : layer.v,
                        key < 0     ? output
                        : value < 0 ? key
                                    : value,
                        kKind.hidden);
    });
    if (sublayer.is_head()) return;

    if (attends) loader.load_cache(params, sublayer.layer_number());
    const Product product = sublayer.residual_product();
    const void* weights = attends ? layer.o : layer.down;
    loader.load_product(product, [&](int output) { return weights_of(weights, output, product.k); });
  }
}

}  // namespace tilehound::streaming
