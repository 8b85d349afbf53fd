// A whole decoding step as one persistent kernel, for Hopper. A step of few tokens is bound by reading its
// weights, and separate kernels leave DRAM idle between them. Here each block's producers stream its share of
// all weights, keys and values through one ring, and wait for no result but a routing. Its consumers go
// through a layer's phases, and exchange their results with the other blocks'; the ring fills meanwhile.
// family.json has the knobs, and plan.h what follows from them.
#pragma once

#include "decode/streaming/attention.cuh"
#include "decode/streaming/epilogues.cuh"
#include "decode/streaming/load.cuh"
#include "decode/streaming/norm.cuh"
#include "decode/streaming/wide.cuh"

namespace tilehound::streaming {

__device__ __forceinline__ void consume(const DecodeParams& params) {
  Ring ring;
  GridBarrier grid(params);
  Refills refills(params);
  refill_area(params, 0);
  refill(norm_sums<uint4>(params, 0), 2 * kPlan.sums_bytes);
  refills.announce();
  refills.await_all();
  sync_consumers();
#pragma unroll 1
  for (Sublayer sublayer{params, 0};; ++sublayer.number) {
    const int layer = sublayer.layer_number();
    if (sublayer.has_norm_phase()) normalise(sublayer);
    if (!sublayer.exists()) return;
    grid.hold_back();
    if (sublayer.is_mlp() == kWide) refill_area(params, layer + 1);

    if (kQuantised && !kKind.packed_head && sublayer.is_head())
      return multiply_normed<HeadTiles>(sublayer, ring, grid);
#pragma unroll 1
    for (sublayer.at_router = sublayer.is_routed();; sublayer.at_router = false) {
      kWide ? wide::multiply_normed(sublayer, ring, grid) : multiply_normed(sublayer, ring, grid);
      if (!sublayer.is_router()) break;
      route(sublayer, ring);
    }
    if (sublayer.is_head()) return;
    if (!sublayer.is_mlp()) {
      if constexpr (!kWide) refills.announce();
      attend(params, layer, ring);
      if (shared().most_splits > 1) join_splits(params, layer);
      if constexpr (!kWide) refills.await_all();
    }
    kWide&& sublayer.is_mlp() ? grid.arrive(true) : grid.hold_back();
    kWide ? wide::multiply_residual(sublayer, ring, grid) : multiply_residual(sublayer, ring, grid);
    if constexpr (kWide) grid.wait();  // A block without rows has not, and the next area may not be ready.
  }
}

extern "C" __device__ const DecodeLaunch tilehound_launch = kPlan.launch;

extern "C" __global__ void __launch_bounds__(kPlan.launch.threads, 1)
    tilehound_kernel(const __grid_constant__ DecodeParams params) {
  const int warp = warp_index();
  if (warp == kConsumerWarps && ptx::elect_one()) {
    Ring::init_barriers(kProducerWarps, kConsumerWarps);
    ptx::publish_barriers();
  }
  if (warp == 0) divide_attention(params);
  __syncthreads();

  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<kProducerRegisters>();
    if (ptx::elect_one()) produce(params, warp - kConsumerWarps);
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    consume(params);
  }
}

}  // namespace tilehound::streaming
