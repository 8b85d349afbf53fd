// What follows from the knobs: geometry, shared memory, registers and scratch. The kernel and the host share
// it.
#pragma once

#include "decode/launch.h"

namespace tilehound::streaming {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kProducerWarps = 4;
constexpr int kConsumerRegisters = 232;
constexpr int kProducerRegisters = 40;

// The tensor instruction's shape. Weights or keys are its rows, and tokens or heads its columns.
constexpr int kTileRows = 16;
constexpr int kTileColumns = 8;
constexpr int kProducerRows = kTileRows / kProducerWarps;

constexpr int kChunkK = 32;    // Of an input, four lanes read 16 bytes each.
constexpr int kTileK = 512;    // In a stage.
constexpr int kBatchK = 2048;  // In one set of registers.

// The padding spreads rows over the banks of shared memory. ldmatrix would want 16 bytes of it, but TMA then
// reads 4% slower.
constexpr int kWeightPitch = 2 * kTileK + 64;
constexpr int kMatrixPitch = 2 * kTileK + 16;
constexpr int kSumPitch = kTileRows + 4;

// A stage of FP8 is twice as deep. Its block scales lie in the padding of its first row.
constexpr int kFp8TileK = 2 * kTileK;
constexpr int kStageScales = kFp8TileK / kScaleBlock;

// With this many tokens, they are wgmma's rows, and a stage's weights its columns. A chunk of those is
// finished at a time, and a block has accumulators for a group of chunks.
constexpr int kWideTokens = 64;
constexpr int kWideRows = 64;
constexpr int kWideStageK = 2 * kWeightBoxK;
constexpr int kWideBatchK = 2 * kWideStageK;
constexpr int kChunkRows = 32;
constexpr int kGroupChunks = 8;

// As many as leave each block of a whole GPU at most one group.
constexpr int splits_of(int outputs, int k, int most) {
  while (most > 1 && (most * outputs > 128 * kGroupChunks * kChunkRows || most * kWideBatchK > k)) most /= 2;
  return most;
}

constexpr int largest_divisor(int number, int most) {
  while (number % most != 0) --most;
  return most;
}

struct Plan {
  bool wide;
  int qkv_splits;  // Of K, among blocks. Their sums are added up by whoever reads them.
  int residual_splits;
  int token_tiles;
  int stage_bytes = kTileRows * kWeightPitch;
  int strip_k = kBatchK;  // Packed, a stage has this much of one strip.
  int rows_in_flight;     // Sixteenths of a stage.
  int row_keys = 1;       // A stage's row holds this many neighbouring keys, or values, or paged both.
  int key_pitch;
  int pack;         // Heads that share their keys in one job.
  int part_floats;  // A head's unnormalised output is followed by its row max and row sum.

  // Shared memory, in bytes: the stages, and then these.
  int reduction_offset;
  int small_offset;
  int barrier_offset;
  int routing_offset;
  int most_experts;  // That a layer reads.

  int choices_bytes;  // Of scratch, before the areas.

  // A layer's area of scratch, in bytes. Each of its two sublayers begins with a normalised input, and with
  // the squares that a folded norm takes.
  int squares_offset;
  int sublayer_bytes;
  int qkv_offset;
  int parts_offset;
  int attended_offset;
  int router_offset;
  int gated_offset;
  int area_bytes;
  int areas = wide ? 2 : 3;  // Layers take them in turn; see exchange.cuh.
  bool separate_norms;       // Each is a phase of its own.
  int sums_bytes;            // What such a phase adds to h. Each sublayer's follow the areas.

  DecodeLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const DecodeKind& kind)
      : wide(knobs.tile_tokens == kWideTokens),
        qkv_splits(splits_of(kind.query_width() + 2 * kind.key_width(), kind.hidden, knobs.split_k)),
        residual_splits(splits_of(kind.hidden, kind.query_width(),
                                  splits_of(kind.hidden, kind.intermediate, knobs.split_k))),
        token_tiles(wide ? 2 : knobs.tile_tokens / kTileColumns),
        rows_in_flight(512 * knobs.in_flight / kTileK),
        pack(largest_divisor(kind.heads / kind.kv_heads, kTileColumns)),
        part_floats(kind.head_size + 4) {
    if (kind.is_packed()) {
      const packed::Layout layout(kind.format);
      const int most_bytes = (token_tiles == 1 ? 26 : 18) << 10;  // A deeper stage takes more registers.
      while (layout.tiles(strip_k) * layout.bytes > most_bytes) strip_k /= 2;
      const int bytes = layout.tiles(strip_k) * layout.bytes;
      stage_bytes = bytes > stage_bytes ? bytes : stage_bytes;
      rows_in_flight =
          (knobs.in_flight * 1024 * kTileRows / kProducerRows + bytes / 2) / bytes * kProducerRows;
      if (rows_in_flight < 2 * kTileRows) rows_in_flight = 2 * kTileRows;
    }
    reduction_offset = knobs.stages * stage_bytes;

    // A producer's keys must lie in one page.
    while (2 * row_keys * kind.key_stride() <= kTileK && !(kind.paged && kProducerRows * row_keys == 16))
      row_keys *= 2;
    key_pitch = 2 * row_keys * kind.key_stride() + 16;

    // A warp's floats. Wide, it also adds up the splits of three heads there.
    const int of_products = !wide ? 2 * kSumPitch * knobs.tile_tokens : kind.head_size > 160 ? 768 : 512;
    const int of_attention = pack * part_floats;
    small_offset =
        reduction_offset + 4 * kConsumerWarps * (of_products > of_attention ? of_products : of_attention);
    barrier_offset =
        small_offset + 2 * pack * (kind.head_size + 8) + 4 * kind.head_size + 20 * knobs.tile_tokens + 128;

    const int pairs = knobs.tile_tokens * kind.top;
    most_experts = !kind.is_routed() ? 1 : pairs < kind.experts ? pairs : kind.experts;
    routing_offset = barrier_offset + 16 * knobs.stages;
    choices_bytes = 4 * kMaxDecodeLayers * pairs;

    separate_norms = kind.type == Dtype::kF16 || kind.output_norms || wide;
    const auto sum_bytes = [&](int splits) { return (wide ? 2 * splits : 4) * knobs.tile_tokens; };
    sums_bytes = separate_norms ? sum_bytes(residual_splits) * kind.hidden : 0;
    squares_offset = 2 * knobs.tile_tokens * kind.hidden;
    sublayer_bytes = squares_offset + (separate_norms ? 0 : 4 * knobs.tile_tokens * kMaxDecodeBlocks);
    qkv_offset = 2 * sublayer_bytes;
    parts_offset = qkv_offset + sum_bytes(qkv_splits) * (kind.query_width() + 2 * kind.key_width());
    attended_offset = parts_offset + 4 * kMaxDecodeBlocks * pack * part_floats;
    router_offset = attended_offset + 2 * knobs.tile_tokens * kind.query_width();
    gated_offset = router_offset + 4 * knobs.tile_tokens * 4 * ceil_div(kind.experts, 4);
    area_bytes = gated_offset + 2 * knobs.tile_tokens * (most_experts * kind.intermediate + kBatchK);
    launch = {.version = kDecodeLaunchVersion,  // nvcc drops these designators, so none may be skipped.
              .kind = kind,
              .threads = kConsumerThreads + 32 * kProducerWarps,
              .shared_bytes = routing_offset + (kind.is_routed() ? 8 * pairs + 16 : 0),
              .tokens = knobs.tile_tokens,
              .scratch_bytes = kZeroedScratchBytes + choices_bytes + areas * area_bytes + 2 * sums_bytes,
              .least_blocks = qkv_splits > residual_splits ? qkv_splits : residual_splits};
  }
};

}  // namespace tilehound::streaming
