// The producers. Only experts depend on this step, so elsewhere they run a whole ring ahead of the consumers,
// from phase to phase and from layer to layer.
#pragma once

#include "decode/streaming/jobs.cuh"
#include "decode/streaming/work.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/bulk_copy.cuh"

namespace tilehound::streaming {

// A producer is one lane of a warp, and loads a quarter of each stage. A stage takes half a microsecond, and
// one lane, or several of one warp, could not start all its copies in that time.
class Loader {
 public:
  __device__ explicit Loader(int producer)
      : producer_(producer),
        room_((kPlan.rows_in_flight + kTileRows - kProducerRows * (producer + 1)) / kTileRows) {}

  // row_of(output) is this producer's first row. Its others follow it.
  template <class RowOf>
  __device__ __forceinline__ void load_product(const Product& product, const TensorMap* map, RowOf row_of) {
    kWide     ? load_boxes(product, map, row_of)
    : kPacked ? load_strips(product, row_of)
    : kFp8    ? load_fp8(product, row_of)
              : load_rows<kWeightPitch>(product, row_of);
  }

  __device__ __forceinline__ void load_cache(const DecodeParams& params, int layer) {
#pragma unroll 1
    for (int index = blockIdx.x; index < shared().jobs; index = next_job(index)) {
      const AttentionJob job = attention_job(index, params.layers[layer]);
      const auto page_of = [&](int key) { return key < job.end_key ? job.page_of(params, key) : 0; };
      const int own_key = producer_ * kProducerKeys;
      int next_page = page_of(job.first_key + own_key);
#pragma unroll 1
      for (int key = job.first_key + own_key; key - own_key < job.end_key; key += kBlockKeys) {
        const int page = next_page;
        next_page = page_of(key + kBlockKeys);
        const int keys = min(max(job.end_key - key, 0), kProducerKeys);
#pragma unroll
        for (int stage = 0; stage < kBlockStages; ++stage)
          load_keys(job.cached(params, layer, page, key, stage == 1), keys);
      }
    }
  }

  template <int kPitch, class RowOf>
  __device__ __forceinline__ void load_rows(const Product& product, RowOf row_of) {
    for_each_tile(product, [&](int tile, int batch, int left) {
      const int output = tile + (producer_ * kProducerRows & (product.tile_outputs - 1));
      const int rows = min(max(product.end - output, 0), kProducerRows);
      const u16* weights = row_of(output).dense(product.k) + batch;
#pragma unroll 1
      for (; left > 0; left -= kTileK, weights += kTileK) {
        const int bytes = 2 * min(left, kTileK);
        rows == kProducerRows&& left >= kTileK
            ? load_whole_rows(weights, product.k, kPitch, 2 * kTileK)
            : load_some_rows(weights, product.k, kPitch, bytes, rows * bytes);
      }
    });
  }

  // The other side of route().
  __device__ __forceinline__ void wait_for_routing() {
    Ring next_lap = ring_;
    next_lap.skip(Config::stages);
    fill(0, [](u32, u32) {});
    next_lap.wait_until_empty();
  }

  // The chosen experts' matrices, side by side along K.
  __device__ __forceinline__ void load_experts(const Product& product, const void* matrices) {
    constexpr u32 kWidth = kKind.intermediate;
    for_each_tile(product, [&](int tile, u32 k, int left) {
      const int output = tile + producer_ * kProducerRows;
      const int rows = min(max(product.end - output, 0), kProducerRows);
#pragma unroll 1
      for (; left > 0; left -= kTileK) {
        const u32 end = k + min(left, kTileK);
        fill(2 * rows * (end - k), [&](u32 stage, u32 barrier) {
#pragma unroll 1
          for (u32 to = stage + producer_ * kProducerRows * kWeightPitch; k < end;) {
            const u32 depth = min(end - k, kWidth - k % kWidth);
            const WeightRow first{matrices, routing().experts[k / kWidth] * kKind.hidden + output};
            const u16* from = first.dense(kWidth) + k % kWidth;
#pragma unroll
            for (int row = 0; row < kProducerRows; ++row) {
              if (row < rows)
                ptx::load_bytes_once(to + row * kWeightPitch, from + row * kWidth, 2 * depth, barrier);
            }
            k += depth;
            to += 2 * depth;
          }
        });
      }
    });
  }

 private:
  // Calls load(first output, first k, depth) in the order of the consumers, with up to 16 tokens.
  template <class Load>
  static __device__ __forceinline__ void for_each_tile(const Product& product, Load load) {
    const int group_outputs = kGroupTiles * product.tile_outputs;
#pragma unroll 1
    for (int group = product.first; group < product.end; group += group_outputs) {
#pragma unroll 1
      for (int batch = 0; batch < product.k; batch += kBatchK) {
#pragma unroll 1
        for (int tile = group; tile < min(group + group_outputs, product.end); tile += product.tile_outputs)
          load(tile, batch, min(product.k - batch, kBatchK));
      }
    }
  }

  template <class RowOf>
  __device__ __forceinline__ void load_strips(const Product& product, RowOf row_of) {
    constexpr int kOwnK = kPlan.strip_k / kProducerWarps;
    const int place = kOwnK / kLayout.depth * kLayout.bytes * producer_;
    for_each_tile(product, [&](int tile, int batch, int left) {
      const char* tiles = row_of(tile).strip(product.k) + batch / kLayout.depth * kLayout.bytes + place;
#pragma unroll 1
      for (; left > 0; left -= kPlan.strip_k, tiles += kPlan.strip_k / kLayout.depth * kLayout.bytes) {
        const int bytes =
            packed::Layout(kKind.format).tiles(min(max(left - producer_ * kOwnK, 0), kOwnK)) * kLayout.bytes;
        fill(bytes, [&](u32 stage, u32 barrier) {
          if (bytes > 0) ptx::load_bytes_once(stage + place, tiles, bytes, barrier);
        });
      }
    });
  }

  template <class RowOf>
  __device__ __forceinline__ void load_fp8(const Product& product, RowOf row_of) {
    constexpr int kOwnScales = kStageScales / kProducerWarps;
    for_each_tile(product, [&](int tile, int k, int left) {
      const WeightRow weights = row_of(tile + producer_ * kProducerRows);
      const u32 blocks = u32(product.k) / kScaleBlock;
#pragma unroll 1
      for (; left > 0; left -= kFp8TileK, k += kFp8TileK) {
        const int bytes = min(left, kFp8TileK);
        fill(kProducerRows * bytes, [&](u32 stage, u32 barrier) {
          if constexpr (kKind.scaling == Scaling::kBlock) {
#pragma unroll
            for (int i = 0; i < kOwnScales; ++i) {
              const u32 own = producer_ * kOwnScales + i;
              const u32 block = min(u32(k) / kScaleBlock + own, blocks - 1);
              ptx::copy_async<4>(stage + kFp8TileK + 4 * own,
                                 weights.scales + (u32(weights.row) / kScaleBlock * blocks + block), 4);
            }
            ptx::hold_until_copied(barrier);  // The rows' bytes keep it open until here.
          }
          copy_rows(stage, weights.fp8(product.k) + k, product.k, kWeightPitch, bytes, barrier);
        });
      }
    });
  }

  // A stage has two chunks, in two slabs of K. A producer loads the first or the second half of one chunk.
  // Where the rows of a head end within a box, it begins earlier.
  template <class RowOf>
  __device__ __forceinline__ void load_boxes(const Product& product, const TensorMap* map, RowOf row_of) {
    const int chunk = producer_ % 2;
    const int row = producer_ / 2 * kWeightBoxRows;
    const int place = 2 * kWeightBoxK * (chunk * kChunkRows + row);
    const int own_output = chunk * product.tile_outputs + (row & (product.tile_outputs - 1));
    const int group_outputs = kGroupChunks * product.tile_outputs;
#pragma unroll 1
    for (int group = product.first; group < product.end; group += group_outputs) {
#pragma unroll 1
      for (int batch = product.first_k; batch < product.end_k; batch += kWideBatchK) {
#pragma unroll 1
        for (int tile = group; tile < min(group + group_outputs, product.end);
             tile += 2 * product.tile_outputs) {
          const auto address = reinterpret_cast<u64>(
              row_of(min(tile + own_output, product.end - kWeightBoxRows)).dense(product.k) + batch);
          const int inner = address % (1 << kWeightSpanBits) / 2;
          const int span = address >> kWeightSpanBits;
#pragma unroll
          for (int k = 0; k < kWideBatchK; k += kWideStageK) {
            const int left =
                (kKind.hidden | kResidualMultiple) % kWideBatchK == 0 ? kWideBatchK : product.end_k - batch;
            if (k >= left) break;
            const int slabs = tile + own_output >= product.end ? 0 : min(left - k, kWideStageK) / kWeightBoxK;
            fill(slabs * 2 * kWeightBoxRows * kWeightBoxK, [&](u32 stage, u32 barrier) {
#pragma unroll
              for (int slab = 0; slab < 2; ++slab) {
                if (slab < slabs) {
                  ptx::load_box<ptx::Eviction::kFirst>(stage + place + slab * 2 * kWideRows * kWeightBoxK,
                                                       map, {inner + k + slab * kWeightBoxK, 0, span},
                                                       barrier);
                }
              }
            });
          }
        }
      }
    }
  }

  __device__ __forceinline__ void load_keys(const u16* first, int keys) {
    constexpr int kRow = kPlan.row_keys * kKind.key_stride();
    if (keys == kProducerKeys) return load_whole_rows(first, kRow, kPlan.key_pitch, 2 * kRow);
    load_some_rows(first, kRow, kPlan.key_pitch, 2 * kRow, 2 * keys * kKind.key_stride());
  }

  // The rows lie `stride` elements apart.
  __device__ __forceinline__ void load_whole_rows(const u16* first, int stride, int pitch, int row_bytes) {
    fill(kProducerRows * row_bytes,
         [&](u32 stage, u32 barrier) { copy_rows(stage, first, stride, pitch, row_bytes, barrier); });
  }

  __device__ __forceinline__ void copy_rows(u32 stage, const auto* first, int stride, int pitch,
                                            int row_bytes, u32 barrier) const {
#pragma unroll
    for (int row = 0; row < kProducerRows; ++row)
      ptx::load_bytes_once(stage + (producer_ * kProducerRows + row) * pitch, first + row * stride, row_bytes,
                           barrier);
  }

  __device__ __forceinline__ void load_some_rows(const u16* first, int stride, int pitch, int row_bytes,
                                                 int bytes) {
    fill(bytes, [&](u32 stage, u32 barrier) {
#pragma unroll 1
      for (u32 to = stage + producer_ * kProducerRows * pitch; bytes > 0;
           bytes -= row_bytes, to += pitch, first += stride)
        ptx::load_bytes_once(to, first, min(bytes, row_bytes), barrier);
    });
  }

  template <class Load>
  __device__ __forceinline__ void fill(int bytes, Load load) {
    if (room_ == 0) {
      oldest_.take();
    } else {
      --room_;
    }
    const u32 barrier = ring_.acquire(bytes);
    load(ring_.stage_address(), barrier);
    ring_.advance();
  }

  int producer_;
  Ring ring_;
  Ring oldest_;  // Of the stages that may still be on their way.
  int room_;     // For more of them.
};

// The consumers read these by themselves, and would otherwise wait for DRAM.
__device__ __forceinline__ void prefetch_vectors(const DecodeParams& params, int number, int thread) {
  const DecodeLayer& layer = params.layers[number];
  const auto prefetch = [&](const void* vector, int bytes) {
#pragma unroll 1
    for (int byte = 128 * thread; vector != nullptr && byte < bytes; byte += 128 * kProducerWarps * gridDim.x)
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
  if constexpr (kKind.scaling == Scaling::kRow || kKind.scaling == Scaling::kTensor) {
    const auto prefetch_scales = [&](const float* scales, int rows) {
      prefetch(scales, 4 * (kKind.scaling == Scaling::kRow ? rows : 1));
    };
    prefetch_scales(layer.o_scales, kKind.hidden);
    prefetch_scales(layer.gate_scales, kKind.intermediate);
    prefetch_scales(layer.up_scales, kKind.intermediate);
    prefetch_scales(layer.down_scales, kKind.hidden);
  }
}

__device__ __forceinline__ void produce(const DecodeParams& params, int producer) {
  Loader loader(producer);
#pragma unroll 1
  for (Sublayer sublayer{params, 0}; sublayer.exists(); ++sublayer.number) {
    const bool attends = !sublayer.is_head() && !sublayer.is_mlp();
    if (attends) prefetch_vectors(params, sublayer.layer_number(), blockIdx.x * kProducerWarps + producer);

    const auto normed_row = [&](int output) {
      return sublayer.normed_row(output, producer >= kProducerWarps / 2);
    };
    if (kQuantised && !kKind.packed_head && sublayer.is_head())
      return loader.load_rows < kPacked ? kMatrixPitch
                                        : kWeightPitch > (sublayer.normed_product(), normed_row);
#pragma unroll 1
    for (sublayer.at_router = sublayer.is_routed();; sublayer.at_router = false) {
      loader.load_product(sublayer.normed_product(), &params.weight_maps[kOfHidden], normed_row);
      if (!sublayer.is_router()) break;
      loader.wait_for_routing();
    }
    if (sublayer.is_head()) return;
    if (sublayer.is_routed()) {
      loader.load_experts(sublayer.residual_product(), sublayer.layer().down);
      continue;
    }

    if (attends) loader.load_cache(params, sublayer.layer_number());
    loader.load_product(sublayer.residual_product(),
                        &params.weight_maps[attends ? kOfQueryWidth : kOfIntermediate],
                        [&](int output) { return sublayer.residual_row(output); });
  }
}

}  // namespace tilehound::streaming
