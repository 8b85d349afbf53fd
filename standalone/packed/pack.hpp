// Packs a weight on the host. The bytes are those of tilehound's own packer, which also checks its input.
#pragma once

#include <vector>

#include "packed/arrays.h"

namespace tilehound::packed {

// From row-major codes, and the scales and zero points that the format has. Copy the result to the GPU.
inline std::vector<char> pack(Arrays arrays) {
  Survey survey;
  arrays.survey = &survey;
  for (i64 tile = 0; arrays.format == Format::kLossless && tile < arrays.tiles(); ++tile)
    ArraySource(arrays, tile).survey();
  std::vector<char> bytes(arrays.bytes() + 16 * ceil_div<u64>(survey.listed, 4));
  arrays.packed = bytes.data();
  survey = {};
  for (i64 tile = 0; tile < arrays.tiles(); ++tile) arrays.write(arrays.packed, ArraySource(arrays, tile));
  return bytes;
}

}  // namespace tilehound::packed
