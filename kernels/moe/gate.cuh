// The activation between the two products, on values that were rounded to the layer's type.
#pragma once

#include "common/activations.cuh"
#include "moe/launch.h"
#include "ptx/convert.cuh"

namespace tilehound::moe {

template <Dtype kType>
__device__ __forceinline__ float element_of(const uint4& eight, int index) {
  const u32 words[] = {eight.x, eight.y, eight.z, eight.w};
  return ptx::widen<kType>(words[index / 2] >> index % 2 * 16);
}

// Of value(0) to value(7).
template <Dtype kType, class Value>
__device__ __forceinline__ uint4 narrow_eight(Value value) {
  const auto pair = [&](int first) { return ptx::narrow_pair<kType>(value(first), value(first + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <Dtype kType, MoeActivation kActivation>
__device__ __forceinline__ float gated(float gate, float up, const MoeParams& params) {
  using Activations = common::Activations<kType>;
  const float scaled = ptx::minimum(gate, params.limit) * params.gate_scale;
  const float opened = kActivation == MoeActivation::kSwiglu  ? Activations::silu(scaled)
                       : kActivation == MoeActivation::kGeglu ? Activations::gelu(scaled)
                                                              : Activations::gelu_tanh(scaled);
  const float clamped = ptx::maximum(ptx::minimum(up, params.limit), -params.limit);
  return opened * ptx::reciprocal(params.gate_scale) * (clamped + params.up_offset);
}

__device__ __forceinline__ float relu_squared(float value) {
  const float positive = ptx::maximum(value, 0.0F);
  return positive * positive;
}

}  // namespace tilehound::moe
