// Adding up the partial sums of blocks that share a tile's K. The order is fixed, so the bits repeat.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// A unit is one fragment of a whole warp. Both ways of adding up keep sums in units, so no thread reorders
// them.
constexpr u32 kUnits = kFragments * kTileWarps;

__device__ __forceinline__ u32 unit_of(u32 fragment, u32 warp) { return fragment * kTileWarps + warp; }

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

// Within a cluster. The blocks own the units in turn; each sends its sums to their owners' buffers, and then
// finishes its own units. No block writes to an owner that has all its bytes, so it may then exit.
class ClusterReduction {
  static constexpr u32 kSplit = Config::split_k;
  static constexpr u32 kSlots = kPlan.reduction_slots;
  static constexpr u32 kRounds = ceil_div<u32>(kSlots, kTileWarps);
  static constexpr bool kFetchesEarly = kSplits && kRounds <= 4;

 public:
  // Made before the main loop. If this warp will finish only a few units, it fetches their terms now.
  __device__ __forceinline__ ClusterReduction(const Destination& from_warp_0, int warp) {
#pragma unroll
    for (u32 round = 0; kFetchesEarly && round < kRounds; ++round)
      terms_[round] = from_warp_0.fetch(place_of_unit(own_unit(round * kTileWarps + warp)));
  }

  // Called by one thread.
  static __device__ void init_barrier() {
    const u32 own_units = (kUnits + kSplit - 1 - Tiles::own_seat().k) / kSplit;
    ptx::init_barrier(barrier(), 1);
    ptx::arrive_and_expect(barrier(), own_units * kSplit * kFragmentBytes);
  }

  static __device__ __forceinline__ void send(const Accumulator& sum, int warp) {
    const Seat own = Tiles::own_seat();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const u32 unit = unit_of(fragment, warp);
      const u32 owner = Tiles::rank({own.m, own.n, unit % kSplit});
      ptx::send_to_peer(ptx::peer_address(address(own.k, unit / kSplit), owner), sum.fragment(fragment),
                        ptx::peer_address(barrier(), owner));
    }
  }

  __device__ __forceinline__ void add_and_store(const Destination& from_warp_0, int warp) const {
    ptx::wait(barrier(), 0);
#pragma unroll 4
    for (u32 first = 0; first < kSlots; first += kTileWarps) {
      const u32 slot = first + warp;
      const u32 unit = own_unit(slot);
      if (unit >= kUnits) break;
      float4 total = ptx::load_shared(address(0, slot));
#pragma unroll
      for (u32 sender = 1; sender < kSplit; ++sender) total = total + ptx::load_shared(address(sender, slot));
      const Place place = place_of_unit(unit);
      const FragmentTerms terms = kFetchesEarly ? terms_[first / kTileWarps] : from_warp_0.fetch(place);
      from_warp_0.store(place, from_warp_0.finish(terms, total));
    }
  }

 private:
  static __device__ u32 own_unit(u32 slot) { return slot * kSplit + Tiles::own_seat().k; }
  static __device__ Place place_of_unit(u32 unit) { return place_of(unit % kTileWarps, unit / kTileWarps); }

  static __device__ u32 barrier() { return shared_address(kPlan.barrier_offset + 16 * Config::stages); }

  static __device__ u32 address(u32 sender, u32 slot) {
    return shared_address(kPlan.output_offset + (sender * kSlots + slot) * kFragmentBytes +
                          16 * lane_index());
  }

  FragmentTerms terms_[kFetchesEarly ? kRounds : 1];
};

// Through scratch memory and a second kernel. No block waits for another, so they need not be resident
// together.
__device__ __forceinline__ float4* scratch_fragment(const GemmParams& params, u32 slot, u32 unit) {
  return reinterpret_cast<float4*>(params.scratch) + (slot * kUnits + unit) * 32 + lane_index();
}

__device__ __forceinline__ void store_part(const Accumulator& sum, const GemmParams& params, const Job& job,
                                           int warp) {
  float4* const first = scratch_fragment(params, job.slot, unit_of(0, warp));
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment)
    __stcg(first + 32 * unit_of(fragment, 0), sum.fragment(fragment));
}

// `tile` counts the block tiles that were cut.
__device__ __forceinline__ void add_parts_and_store(const GemmParams& params, u32 tile, u32 fragment,
                                                    u32 warp) {
  const GemmSchedule& schedule = params.schedule;
  const Job job = Tiles::whole_tile(schedule, schedule.whole_jobs + tile / Tiles::kClusterTiles,
                                    Tiles::seat(tile % Tiles::kClusterTiles));
  const Destination destination(params, job, warp);
  const Place place = place_of(0, fragment);
  if (!destination.inside(place)) return;
  const FragmentTerms terms = destination.fetch(place);

  constexpr u32 kGroup = 8;  // Loads in flight together.
  const u32 parts = schedule.parts.value;
  const float4* const first = scratch_fragment(params, tile * parts, unit_of(fragment, warp));
  float4 total{};
  for (u32 part = 0; part < parts; part += kGroup) {
    float4 sums[kGroup];
#pragma unroll
    for (u32 i = 0; i < kGroup; ++i)
      sums[i] = part + i < parts ? __ldcg(first + (part + i) * kUnits * 32) : float4{};
#pragma unroll
    for (u32 i = 0; i < kGroup; ++i) total = total + sums[i];
  }
  destination.store(place, destination.finish(terms, total));
}

}  // namespace tilehound::hopper
