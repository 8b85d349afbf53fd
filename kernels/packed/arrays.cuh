// The kernels that pack and unpack a weight, on any GPU. Each thread takes one item: a tile, or an element.
#pragma once

#include "packed/arrays.h"

namespace tilehound::packed {

__device__ inline i64 own_item() { return i64{blockIdx.x} * blockDim.x + threadIdx.x; }

extern "C" __global__ void survey_tiles(const __grid_constant__ Arrays arrays, i64 items) {
  if (own_item() < items) ArraySource(arrays, own_item()).survey();
}

extern "C" __global__ void pack_tiles(const __grid_constant__ Arrays arrays, i64 items) {
  if (own_item() < items) arrays.write(arrays.packed, ArraySource(arrays, own_item()));
}

extern "C" __global__ void unpack_elements(const __grid_constant__ Arrays arrays, i64 items) {
  if (own_item() < items) unpack_element(arrays, own_item());
}

}  // namespace tilehound::packed
