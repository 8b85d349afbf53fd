// The geometry of a block, and how a group's rows fall into steps. Host and device both include it.
#pragma once

#include "weight_gradient/launch.h"

namespace tilehound::ragged {

// The blocks of a cluster lie one above the other in a square of D, and share B.
constexpr int kCluster = 2;
constexpr int kConsumers = 2;
constexpr int kStrip = 64;  // The columns of a box, and the rows of D that a consumer has.
constexpr int kTile = kCluster * kConsumers * kStrip;
constexpr int kStripsOfB = kTile / kStrip;

constexpr int kSliceRows = 16;  // One wgmma's.
constexpr int kStepRows = 64;   // One stage's.
constexpr int kStepSlices = kStepRows / kSliceRows;

// The last step ends with the group, so only the first is short. It has as few slices as hold its rows, and
// zeros before those. An empty group is one slice of zeros.
struct Steps {
  int count;
  int first_rows;
  int first_slices;

  constexpr explicit Steps(int rows)
      : count(rows == 0 ? 1 : ceil_div(rows, kStepRows)),
        first_rows(rows - (count - 1) * kStepRows),
        first_slices(rows == 0 ? 1 : ceil_div(first_rows, kSliceRows)) {}

  // Both count from the group's first row. The first is for the first step, and the second for the others.
  constexpr int row_of_slice(int slice) const { return first_rows - (first_slices - slice) * kSliceRows; }
  constexpr int row_of_step(int step) const { return first_rows + (step - 1) * kStepRows; }
};

struct TilePlace {
  u32 row;
  u32 column;
};

// Of a group's tile number `index`, in bands of rows that are walked column by column.
constexpr TilePlace place_of(u32 index, u32 rows, u32 columns, u32 band_rows) {
  const u32 first = index / (band_rows * columns) * band_rows;
  const u32 height = rows - first < band_rows ? rows - first : band_rows;
  index -= first * columns;
  return {first + index % height, index / height};
}

}  // namespace tilehound::ragged
