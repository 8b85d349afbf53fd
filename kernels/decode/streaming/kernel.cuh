// A whole decoding step as one persistent kernel, for Hopper. A step of few tokens is bound by reading its
// weights, and separate kernels leave DRAM idle between them. Here each block's producers stream its share of
// all weights, keys and values through one ring, and never wait for a result. Its consumers go through a
// layer's phases, and meet the other blocks' between them; the ring fills meanwhile. family.json has the
// knobs, and plan.h what follows from them.
#pragma once

#include "common/activations.cuh"
#include "decode/streaming/attention.cuh"
#include "decode/streaming/load.cuh"
#include "decode/streaming/product.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::streaming {

__device__ __forceinline__ float activation(float gate) {
  using Activations = common::Activations<Dtype::kF32>;
  return kKind.gelu ? Activations::gelu_tanh(gate) : Activations::silu(gate);
}

__device__ __forceinline__ void consume(const DecodeParams& params) {
  float* const qkv = in_scratch<float>(params, kPlan.sums_offset);
  u16* const attended = in_scratch<u16>(params, kPlan.attended_offset);
  u16* const gated = in_scratch<u16>(params, kPlan.gated_offset);
  const AttentionJobs jobs(params);
  Ring ring;
  GridBarrier grid(params);
  const void* h = params.x;

#pragma unroll 1
  for (Sublayer sublayer{params, 0}; sublayer.exists(); ++sublayer.number) {
    multiply_normed(
        sublayer.normed_product(), params, h, ring, grid, [&](float sum, int output, int token, bool exists) {
          const float up = __shfl_xor_sync(~0U, sum, 2);  // The row 8 further down.
          if (!exists) return;
          if (sublayer.is_mlp()) {
            ptx::store_element<kType>(gated, token * kKind.intermediate + output, activation(sum) * up);
          } else if (sublayer.is_head()) {
            ptx::store_element<kType>(params.logits, token * params.vocabulary + output, sum);
          } else {
            qkv[token * kQkvWidth + output] = sum;
          }
        });
    if (sublayer.is_head()) return;
    grid.arrive();

    if (!sublayer.is_mlp()) {
      attend(params, sublayer.layer_number(), jobs, ring, grid);
      grid.arrive();
      if (jobs.splits() > 1) {
        join_splits(params, jobs, grid);
        grid.arrive();
      }
    }

    multiply_and_add(sublayer.residual_product(), params, sublayer.is_mlp() ? gated : attended, h, ring,
                     grid);
    grid.arrive();
    if constexpr (kKind.output_norms) {
      normalise_and_add(params, sublayer.output_norm(), h, grid);
      grid.arrive();
    }
    h = params.y;
  }
}

extern "C" __device__ const DecodeLaunch tilehound_launch = kPlan.launch;

extern "C" __global__ void __launch_bounds__(kPlan.launch.threads, 1)
    tilehound_kernel(const __grid_constant__ DecodeParams params) {
  const int warp = warp_index();
  if (warp == kConsumerWarps && ptx::elect_one()) {
    Ring::init_barriers(kTileRows, kConsumerWarps);
    ptx::publish_barriers();
  }
  read_cursors(params);
  __syncthreads();

  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<kProducerRegisters>();
    if (lane_index() < kWarpRows) produce(params, warp - kConsumerWarps);
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    consume(params);
  }
}

}  // namespace tilehound::streaming
