// The warp that takes the block's jobs and loads their weights. These depend on no product, so it never waits
// for one: the second product's stages fill while the first one ends.
#pragma once

#include "moe/gather/schedule.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::gather {

template <class P>
class WeightLoader {
  static constexpr Plan kPlan = P::kPlan;
  // A box covers this many of the tile's rows, in one slab.
  static constexpr int kBoxOutputs = kKind.transposed ? kPlan.launch.box_bytes / 2 : kPlan.launch.box_rows;

 public:
  __device__ WeightLoader(const MoeProduct& product, const TensorMap& map) : product_(product), map_(&map) {}

  __device__ __forceinline__ void load(const Job& job, int step, bool evicts) {
    ring_.wait_until_empty();
    if constexpr (kKind.is_packed()) {
      load_strips(job, step);
    } else {
      load_boxes(job, step, evicts);
    }
    __syncwarp();
    if constexpr (kKind.fp8()) load_scales(job, step);
    ring_.advance();
  }

  // DRAM would idle during the sort. With that many pairs most experts have some, so the first round of jobs
  // is likely to read the first experts' weights.
  __device__ __forceinline__ void prefetch_likely_job() const {
    constexpr int kSmBytes = 128 << 10;
    const u32 row_tiles = ceil_div<u32>(product_.n, P::kRows);
    const Job job{.expert = static_cast<int>(blockIdx.x / row_tiles),
                  .tile = static_cast<int>(blockIdx.x % row_tiles)};
#pragma unroll 1
    for (int step = 0; step < kSmBytes / Config::blocks / (P::kRows * kStepBytes); ++step)
      for_each_box(job, step,
                   [&](ptx::Corner corner, int) { ptx::prefetch_box<ptx::Eviction::kFirst>(map_, corner); });
  }

 private:
  __device__ __forceinline__ void load_boxes(const Job& job, int step, bool evicts) const {
    const u32 barrier = ring_.full_barrier();
    if (!ptx::elect_one()) return;
    ptx::arrive_and_expect(barrier, P::kRows * kStepBytes);
    for_each_box(job, step, [&](ptx::Corner corner, int offset) {
      const u32 target = ring_.stage_address() + offset;
      evicts ? ptx::load_box<ptx::Eviction::kFirst>(target, map_, corner, barrier)
             : ptx::load_box<ptx::Eviction::kNormal>(target, map_, corner, barrier);
    });
  }

  // A lane takes a strip. In place of those past the weights' edge, a stage keeps what it held.
  __device__ __forceinline__ void load_strips(const Job& job, int step) const {
    const int row = lane_index() * packed::kStripRows;
    const int output = P::output_at(product_, job.tile, row);
    const bool exists = row < P::kRows && output < product_.n;
    const u32 bytes = P::tiles_in(product_, step) * kLayout.bytes;
    const u32 strips = __popc(__ballot_sync(~0U, exists));
    if (lane_index() == 0) ptx::arrive_and_expect(ring_.full_barrier(), strips * bytes);
    if (!exists) return;
    ptx::load_bytes_once(ring_.stage_address() + kPlan.weight_offset + lane_index() * kPlan.strip_bytes,
                         P::strip_of(product_, job.expert, output) + step * kPlan.strip_bytes, bytes,
                         ring_.full_barrier());
  }

  // What lies past the weights' edges comes as zeros.
  template <class Use>
  __device__ __forceinline__ void for_each_box(const Job& job, int step, Use use) const {
#pragma unroll
    for (int row = 0; row < P::kRows; row += kBoxOutputs) {
      const int output = P::output_at(product_, job.tile, row);
#pragma unroll
      for (int slab = 0; slab < Config::slabs; ++slab) {
        const int byte = step * kStepBytes + slab * kSlabBytes;
        use(kKind.transposed ? ptx::Corner{2 * output, byte / 2, job.expert}
                             : ptx::Corner{byte, output, job.expert},
            kPlan.weight_offset + (slab * P::kRows + row) * kSlabBytes);
      }
    }
  }

  __device__ __forceinline__ void load_scales(const Job& job, int step) const {
    constexpr int kInSlab = P::kRows / kScaleRows;
    const int slab = lane_index() / kInSlab;
    const int output = P::output_at(product_, job.tile, lane_index() % kInSlab * kScaleRows);
    const u32 blocks = u32(product_.k) / kMoeScaleBlock;
    const u32 block = step * Config::slabs + slab;
    if (slab < Config::slabs) {
      ptx::copy_async_if<4>(
          block < blocks && output < product_.n,
          P::scales(ring_.stage(), slab) + 4 * (P::kTokens + lane_index() % kInSlab),
          product_.weight_scales + (u32(job.expert * product_.n + output) / kMoeScaleBlock * blocks + block));
    }
    ptx::arrive_after_copies(ring_.full_barrier());
  }

  const MoeProduct& product_;
  const TensorMap* map_;
  typename P::Ring ring_;
};

// Sorted, the jobs differ in size, and go to whichever block is about to need one.
template <class P>
__device__ __forceinline__ void produce_weights(const MoeParams& params, const MoeMaps& maps) {
  constexpr int kTicketLead = 4;  // Steps in which a ticket arrives.
  const MoeProduct& product = P::of(params);
  const auto schedule = make_schedule<P>(params);
  const int steps = P::steps(product);
  WeightLoader<P> loader(product, maps.weights);
  JobQueue<P> queue;
  for (u32 ticket = blockIdx.x;; ticket = uniform(ticket) + gridDim.x) {
    bool evicts = false;
    const Job job = schedule.find(ticket, evicts);
    queue.push(job);
    if (job.tokens == 0) break;
    const bool is_last = !kSorted && ticket + gridDim.x >= schedule.tickets();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (kSorted && step == max(steps - kTicketLead, 0) && lane_index() == 0)
        ticket = atomicAdd(&params.counts->tickets[P::kSecond], 1);
      if (!P::kSecond && Config::lead > 0 && is_last && step + Config::lead >= steps)
        ptx::let_next_kernel_start();
      loader.load(job, step, evicts);
    }
  }
  if constexpr (!P::kSecond) ptx::let_next_kernel_start();
  if constexpr (kKind.fp8()) {
    const int rows = schedule.rows();
    if (!P::kSecond && !kSorted && blockIdx.x == 0) params.counts->rows = rows;
    ptx::wait_for_all_copies();
  }
}

}  // namespace tilehound::gather
