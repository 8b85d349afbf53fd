// A product's input where it needs a pass of its own: as FP8, with a scale for each 128 elements of a row, or
// with a token's row copied for each of its pairs.
#pragma once

#include "moe/gate.cuh"
#include "ptx/grid.cuh"
#include "ptx/narrow_fp8.cuh"

namespace tilehound::moe {

// Eight elements of a product's input. 16 neighbouring lanes of a whole warp make a block of FP8 together.
template <Dtype kType, bool kFp8>
class InputUnit {
 public:
  __device__ __forceinline__ explicit InputUnit(const uint4& eight) : bits_(eight) {
    if constexpr (kFp8) quantise(eight);
  }

  // `unit` counts through all rows.
  __device__ __forceinline__ void store(const MoeProduct& product, u64 unit) const {
    void* input = const_cast<void*>(product.input);
    if constexpr (kFp8) {
      static_cast<uint2*>(input)[unit] = {bits_.x, bits_.y};
      if (unit % 16 == 0) const_cast<float*>(product.input_scales)[unit / 16] = scale_;
    } else {
      static_cast<uint4*>(input)[unit] = bits_;
    }
  }

 private:
  __device__ __forceinline__ void quantise(const uint4& eight) {
    constexpr float kLargestE4m3 = 448;
    float largest = 1e-30F;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(element_of<kType>(eight, i)));
#pragma unroll
    for (int bit = 1; bit < 16; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, bit));
    scale_ = largest * (1 / kLargestE4m3);
    const float inverse = ptx::reciprocal(scale_);
    const auto at = [&](int i) { return element_of<kType>(eight, i) * inverse; };
    bits_.x = ptx::narrow_e4m3(at(0), at(1), at(2), at(3));
    bits_.y = ptx::narrow_e4m3(at(4), at(5), at(6), at(7));
  }

  uint4 bits_;
  float scale_ = 1;
};

// The grid has a row of blocks for each piece of the input's rows.
template <Dtype kType, bool kFp8, bool kSpreads>
__device__ __forceinline__ void prepare_input(const MoeParams& params, bool second) {
  constexpr int kBatch = 4;
  // The second product may load its weights while the first one ends.
  if (second) ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const MoeProduct& product = second ? params.down : params.up;
  const char* source = static_cast<const char*>(second ? params.up.output : params.x);
  const u64 pitch = second ? 2 * product.k : params.x_pitch;
  const u64 units = product.k / 8;
  const u32 unit = blockIdx.y * kMoeRowThreads + threadIdx.x;
  const int rows = second ? params.counts->rows : params.tokens;
  const int top = params.top.value;
#pragma unroll 1
  for (int first = blockIdx.x; first < rows; first += kBatch * gridDim.x) {
    uint4 loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * gridDim.x;
      if (row < rows && unit < units) loaded[i] = reinterpret_cast<const uint4*>(source + row * pitch)[unit];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * gridDim.x;
      if (row >= rows) break;
      const InputUnit<kType, kFp8> prepared(loaded[i]);
      if (unit >= units) continue;
      if (kSpreads && !second) {
#pragma unroll 4
        for (int pair = row * top; pair < (row + 1) * top; ++pair) {
          if (const int sorted = params.pair_rows[pair]; sorted >= 0)
            prepared.store(product, sorted * units + unit);
        }
      } else {
        prepared.store(product, row * units + unit);
      }
    }
  }
}

}  // namespace tilehound::moe
