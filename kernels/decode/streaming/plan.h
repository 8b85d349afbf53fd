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
constexpr int kChunkK = 32;  // A row's four lanes read 16 bytes of it each.

// A normalised input stays in registers for all of its product's tiles. The others pass through them in
// batches.
constexpr int kMostInputRegisters = 128;
constexpr int kBatchK = 2048;

constexpr int largest_divisor(int number, int most) {
  while (number % most != 0) --most;
  return most;
}

struct Plan {
  int token_tiles;
  int chunks;  // Of a warp in each stage.
  int input_registers;

  // The padding spreads a stage's rows over the banks.
  int weight_pitch;
  int row_keys = 1;  // A row holds this many neighbouring keys, or values.
  int key_pitch;
  int stage_bytes;
  int rows_in_flight;

  int pack;         // Heads that share their keys in one job.
  int part_floats;  // A head's unnormalised output is followed by its row max and row sum.

  // Shared memory, in bytes: the stages, and then these.
  int reduction_offset;
  int small_offset;
  int barrier_offset;

  // Scratch, in bytes.
  int sums_offset = kZeroedScratchBytes;  // Of q, k and v, or of what an output norm takes.
  int attended_offset;
  int gated_offset;
  int parts_offset;

  DecodeLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const DecodeKind& kind)
      : token_tiles(knobs.tile_tokens / kTileColumns),
        chunks(knobs.tile_k / (kConsumerWarps * kChunkK)),
        input_registers(4 * token_tiles * ceil_div(kind.hidden, kConsumerWarps * kChunkK)),
        weight_pitch(2 * knobs.tile_k + 64),
        stage_bytes(kTileRows * weight_pitch),
        rows_in_flight(512 * knobs.in_flight / knobs.tile_k),
        pack(largest_divisor(kind.heads / kind.kv_heads, kTileColumns)),
        part_floats(kind.head_size + 4),
        reduction_offset(knobs.stages * stage_bytes) {
    while (2 * row_keys * kind.head_size <= knobs.tile_k) row_keys *= 2;
    key_pitch = 2 * row_keys * kind.head_size + 16;

    const int of_products = 2 * kTileRows * knobs.tile_tokens;
    const int of_attention = pack * part_floats;
    small_offset =
        reduction_offset + 4 * kConsumerWarps * (of_products > of_attention ? of_products : of_attention);
    barrier_offset = small_offset + 2 * pack * (kind.head_size + 8) + 4 * kind.head_size + 1024;

    const int widths = kind.query_width() + 2 * kind.key_width();
    attended_offset = sums_offset + 4 * knobs.tile_tokens * (widths > kind.hidden ? widths : kind.hidden);
    gated_offset = attended_offset + 2 * knobs.tile_tokens * kind.query_width();
    parts_offset = gated_offset + 2 * knobs.tile_tokens * kind.intermediate;
    launch = {.kind = kind,
              .threads = kConsumerThreads + 32 * kProducerWarps,
              .shared_bytes = barrier_offset + 16 * knobs.stages,
              .tokens = knobs.tile_tokens,
              .scratch_bytes = parts_offset + 4 * kMaxDecodeBlocks * pack * part_floats};
  }
};

}  // namespace tilehound::streaming
