// What follows from the knobs, for each of the two products: geometry, shared memory and registers. The
// kernel and the host share it.
#pragma once

#include "moe/launch.h"

namespace tilehound::gather {

constexpr int kBlockPairs = 256;
constexpr int kSlabBytes = 128;    // Of K: one span of the swizzle.
constexpr int kWgmmaBytes = 32;    // Of K.
constexpr int kWgmmaRows = 64;     // Weights are wgmma's rows, and tokens its columns.
constexpr int kGroupTokens = 16;   // Loaded, and stored, by one round of a warp's instructions.
constexpr int kChunkBytes = 4096;  // Of a consumer's results, on their way out.
constexpr int kQueuedJobs = 4;
constexpr int kJobBytes = 32;
constexpr int kSmKib = 228;  // Of shared memory, with one for each block that is the system's.
constexpr int kBand =
    16;  // Raster swizzle: the tiles of an expert's tokens that go through its weights together.
constexpr int kMostStages = 16;
constexpr int kScaleRows = 32;  // A stage has the scale of each so many rows of weights.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

struct Plan {
  bool second;
  bool halves;  // A consumer's rows are gates, and then their ups from the other half of the weights.
  int rows;
  int tokens;
  int consumers;
  int consumer_rows;
  int run_rows;        // Of a tile, so many are neighbours in the weights.
  int sums;            // In a consumer thread's registers.
  bool halves_tokens;  // A job with few of them multiplies only half a group.
  bool input_by_tma;
  bool quantises;  // Its results leave as FP8, since a tile has a whole block of them.
  bool defers;
  bool moves_registers;
  int token_warps;
  int launch_registers;  // Of each thread.
  int free_registers;    // Of a consumer thread, for sums and scales.

  // Shared memory, in bytes. A stage is slabs of tokens, and then slabs of weights, or strips of packed ones.
  int stage_tiles;  // In a strip.
  int strip_bytes;
  int weight_offset;
  int stage_bytes;
  int slab_scale_bytes;
  int stages;
  int chunk_offset;
  int scale_offset;
  int count_offset;
  int list_offset;
  int id_offset;
  int job_offset;
  int queue_offset;
  int barrier_offset;

  MoeProductLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const MoeKind& kind, bool is_second)
      : second(is_second),
        halves(!second && kind.gated() && kind.interleaved == 0),
        rows(second ? knobs.down_rows : knobs.up_rows),
        tokens(second ? knobs.down_tokens : knobs.up_tokens),
        consumers(rows > kWgmmaRows ? 2 : 1),
        consumer_rows(rows / consumers),
        run_rows(halves ? consumer_rows / 2 : consumer_rows),
        sums(consumer_rows * tokens / 128),
        halves_tokens(kind.is_packed() && tokens == kGroupTokens && consumer_rows == kWgmmaRows),
        input_by_tma(second || knobs.spread != 0),
        quantises(!second && kind.fp8() && kind.gated() && rows == 2 * kMoeScaleBlock),
        defers(second && knobs.defer != 0),
        moves_registers(consumers == 2 && knobs.blocks == 1),
        token_warps(input_by_tma || tokens <= 32 ? 1 : 3),
        stage_tiles(knobs.slabs / packed::Layout(kind.format).chunks),
        strip_bytes(kind.is_packed() ? stage_tiles * packed::Layout(kind.format).bytes
                                     : knobs.slabs * packed::kStripRows * kSlabBytes),
        weight_offset(knobs.slabs * tokens * kSlabBytes),
        stage_bytes(weight_offset + ceil_div(rows / packed::kStripRows * strip_bytes, 1024) * 1024),
        slab_scale_bytes(kind.fp8() ? 4 * (tokens + 256 / kScaleRows) : 0) {
    const int chunk_bytes = 2 * consumers * kChunkBytes;
    const int id_bytes = knobs.pairs == kBlockPairs && !second ? 2 * kBlockPairs : 0;
    const int list_bytes = input_by_tma ? 0 : 4 * tokens;
    const int fixed = chunk_bytes + 4 * kMaxExperts + list_bytes + id_bytes + kQueuedJobs * (kJobBytes + 16);
    stages =
        (1024 * (kSmKib / knobs.blocks - 1) - fixed) / (stage_bytes + knobs.slabs * slab_scale_bytes + 16);
    if (stages > kMostStages) stages = kMostStages;

    const int threads = 128 * consumers + (moves_registers ? 128 : 32 * (1 + token_warps));
    const int warps_of_scheduler = ceil_div(knobs.blocks * threads, 128);
    launch_registers = 512 / warps_of_scheduler / 8 * 8;
    const bool has_most = moves_registers || launch_registers > kConsumerRegisters;
    free_registers = (has_most ? kConsumerRegisters : launch_registers) - 32 - (defers ? sums / 2 : 0);

    chunk_offset = stages * stage_bytes;
    scale_offset = chunk_offset + chunk_bytes;
    count_offset = scale_offset + stages * knobs.slabs * slab_scale_bytes;
    list_offset = count_offset + 4 * kMaxExperts;
    id_offset = list_offset + list_bytes;
    job_offset = id_offset + id_bytes;
    queue_offset = job_offset + kQueuedJobs * kJobBytes;
    barrier_offset = queue_offset + kQueuedJobs * 16;

    const int span = run_rows < kWgmmaRows ? run_rows : kWgmmaRows;
    launch = {
        .threads = threads,
        .shared_bytes = barrier_offset + 16 * stages,
        .blocks = knobs.blocks,
        .tile_rows = rows,
        .box_bytes = kind.is_packed()       ? 0
                     : kind.transposed != 0 ? 2 * span
                                            : kSlabBytes,
        .box_rows = kind.transposed != 0 ? kSlabBytes / 2
                    : halves             ? run_rows
                                         : rows,
        .input_box_rows = input_by_tma ? knobs.trim : 0,
        .prepared = second ? kind.fp8() && !Plan(knobs, kind, false).quantises : kind.fp8() || input_by_tma};
  }
};

template <class Knobs>
constexpr MoeLaunch launch_of(const Knobs& knobs, const MoeKind& kind) {
  return {.kind = kind,
          .most_pairs = knobs.pairs,
          .batch_invariant = 1,
          .up = Plan(knobs, kind, false).launch,
          .down = Plan(knobs, kind, true).launch};
}

}  // namespace tilehound::gather
