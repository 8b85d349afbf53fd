// The host's side of GemmSchedule: how a call is divided into jobs, and among how many clusters.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "gemm/launch.h"

namespace tilehound::gemm {

// The launcher works from this, and so do the cost models.
struct Division {
  int64_t rows = 0;  // Of cluster tiles, in one matrix.
  int64_t columns = 0;
  int64_t tiles = 0;      // In the whole batch.
  int64_t cut_tiles = 0;  // The last ones, of `parts` jobs each.
  int64_t parts = 1;
  int64_t steps = 0;
  int64_t jobs = 0;
  int64_t clusters = 0;
};

// `resident` clusters can run at once. The number of tiles must not overflow.
inline Division divide(const GemmLaunch& launch, int64_t m, int64_t n, int64_t k, int64_t batch,
                       int64_t resident) {
  Division division;
  division.rows = ceil_div(m, int64_t{launch.tile_m} * launch.cluster_m);
  division.columns = ceil_div(n, int64_t{launch.tile_n} * launch.cluster_n);
  if (launch.kind.grouped) {
    // At most: each group with rows may end in a tile that has only one. Clusters that find no job just exit.
    const int64_t height = int64_t{launch.tile_m} * launch.cluster_m;
    division.rows = (m + std::min(m, batch) * (height - 1)) / height;
    batch = 1;
  }
  division.tiles = division.rows * division.columns * batch;
  // Steps past K multiply zeros. With them, every block has at least one.
  division.steps = std::max<int64_t>(ceil_div<int64_t>(k, launch.tile_k), launch.cluster_k);

  if (const int64_t left_over = launch.max_parts > 1 ? division.tiles % resident : 0; left_over > 0) {
    const int64_t parts = std::min({int64_t{launch.max_parts}, resident / left_over, division.steps / 2});
    if (parts > 1) {
      division.cut_tiles = left_over;
      division.parts = parts;
    }
  }
  division.jobs = division.tiles + division.cut_tiles * (division.parts - 1);

  if (launch.blocks_per_sm == 0 || division.jobs <= resident) {
    division.clusters = division.jobs;
  } else if (division.cut_tiles > 0 || launch.kind.grouped) {
    division.clusters = resident;
  } else {
    // As few as finish in the same number of waves: they contend less, and waves stay aligned with bands.
    division.clusters = ceil_div(division.jobs, ceil_div(division.jobs, resident));
  }
  return division;
}

inline GemmSchedule make_schedule(const GemmLaunch& launch, const Division& division) {
  const auto rows = static_cast<u32>(division.rows);
  const auto columns = static_cast<u32>(division.columns);
  const auto steps = static_cast<u32>(division.steps);
  const auto slices = static_cast<u32>(division.parts * launch.cluster_k);
  const auto band = static_cast<u32>(launch.band);
  const auto in_flight =
      static_cast<u32>(division.cut_tiles == division.tiles ? division.tiles : division.clusters);
  const u32 wave_rows = std::min({band, rows, in_flight});
  const u32 wave_columns = std::min(in_flight / wave_rows, columns);
  return {.jobs = static_cast<u32>(division.jobs),
          .clusters = static_cast<u32>(division.clusters),
          .whole_jobs = static_cast<u32>(division.tiles - division.cut_tiles),
          .columns = columns,
          .full_bands = rows / band,
          .steps = steps,
          .slice_steps = steps / slices,
          .long_slices = steps % slices,
          .a_readers = std::bit_floor(wave_columns),
          .b_readers = std::bit_floor(wave_rows),
          .batch_tiles = Divisor(rows * columns),
          .band_tiles = Divisor(std::min(band, rows) * columns),
          .last_band_height = Divisor(std::max(rows % band, 1U)),
          .parts = Divisor(static_cast<u32>(division.parts))};
}

}  // namespace tilehound::gemm
