// A whole decoding step as one persistent kernel, for Hopper. A step of few tokens is bound by reading its
// weights, and separate kernels leave DRAM idle between them. Here each block's producers stream its share of
// all weights, keys and values through one ring, and never wait for a result. Its consumers go through a
// layer's phases, and exchange their results with the other blocks'; the ring fills meanwhile. family.json
// has the knobs, and plan.h what follows from them.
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
  refill_area(params, 0);
  grid.arrive(true);
#pragma unroll 1
  for (Sublayer sublayer{params, 0};; ++sublayer.number) {
    const int layer = sublayer.layer_number();
    if (has_norm_phase(sublayer)) {
      grid.wait();
      normalise(sublayer);
    }
    if (!sublayer.exists()) return;
    grid.hold_back();
    if (sublayer.is_mlp()) refill_area(params, layer + 1);

    NormedEpilogue normed(sublayer);
    multiply<kKind.hidden>(sublayer.normed_product(), sublayer.normed_input(), params.tokens, ring, grid,
                           normed);
    if (sublayer.is_head()) return;
    if (!sublayer.is_mlp()) {
      attend(params, layer, jobs, ring);
      if (jobs.splits() > 1) join_splits(params, layer, jobs);
    }
    sublayer.is_mlp() ? grid.arrive(true) : grid.hold_back();

    ResidualEpilogue residual(sublayer);
    const u16* input = sublayer.in_area<u16>(sublayer.is_mlp() ? kPlan.gated_offset : kPlan.attended_offset);
    // A power of two that divides the union of their bits divides both.
    multiply<kQueryWidth | kKind.intermediate>(sublayer.residual_product(), input, params.tokens, ring, grid,
                                               residual);
    if constexpr (!kSeparateNorms) {
      grid.wait();  // A block without rows has not, and the next area may not be ready.
      residual.send_squares();
    }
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
