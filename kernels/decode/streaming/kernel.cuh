// A whole decoding step as one persistent kernel, for Hopper. A step of few tokens is bound by reading its
// weights, and separate kernels leave DRAM idle between them. Here each block's producers stream its share of
// all weights, keys and values through one ring, and never wait for a result. Its consumers go through a
// layer's phases, and meet the other blocks' between them; the ring fills meanwhile. family.json has the
// knobs, and plan.h what follows from them.
#pragma once

#include "decode/streaming/attention.cuh"
#include "decode/streaming/epilogues.cuh"
#include "decode/streaming/load.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::streaming {

__device__ __forceinline__ void consume(const DecodeParams& params) {
  const AttentionJobs jobs(params);
  Ring ring;
  GridBarrier grid(params);
#pragma unroll 1
  for (Sublayer sublayer{params, 0};; ++sublayer.number) {
    if (has_norm_phase(sublayer)) {
      normalise(sublayer, grid);
      grid.arrive();
    }
    if (!sublayer.exists()) return;

    NormedEpilogue normed(sublayer);
    const Product first = sublayer.normed_product();
    multiply<kKind.hidden>(first, in_scratch<u16>(params, kPlan.normed_offset), params.tokens, ring, grid,
                           normed);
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

    ResidualEpilogue residual(sublayer);
    const Product second = sublayer.residual_product();
    const u16* input =
        in_scratch<u16>(params, sublayer.is_mlp() ? kPlan.gated_offset : kPlan.attended_offset);
    // A power of two that divides the union of their bits divides both.
    multiply<kQueryWidth | kKind.intermediate>(second, input, params.tokens, ring, grid, residual);
    residual.close();
    grid.arrive();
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
