// The way of dQ. A piece goes from a warpgroup through shared memory to its relay thread, and from there into
// an fp32 sum in L2. Key tiles take their turns at a sum in ascending order, so it repeats bit for bit. The
// first one stores, so nothing has to be cleared. The last one loads the sum and rounds it, so no kernel has
// to follow.
#pragma once

#include "attention_backward/relay/pipeline.cuh"
#include "ptx/counter.cuh"

namespace tilehound::relay {

using Piece = float[kSlabElements / 2];

// A warp has a quarter of the buffer, in which its sums lie as its registers hold them.
constexpr int kWarpPieceBytes = kPieceBytes / kGroupWarps;

__device__ __forceinline__ void write_piece(Piece& piece, Handling handling, u32 warp, float scale) {
  const u32 own = Handover{warp / kGroupWarps}.buffer() + warp % kGroupWarps * kWarpPieceBytes;
  const u32 lane = fresh_lane_index();
  if (handling == kPassOn) {
#pragma unroll
    for (int i = 0; i < kSlabElements / 2; i += 4)
      ptx::store_shared(own + 16 * lane + 128 * i, {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]});
    return;
  }
  const auto round = [&](int group, u32(&rounded)[4]) TILEHOUND_INLINE {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = 8 * group + 4 * half;
      const float4 sum = handling == kFinishWithSum ? ptx::load_shared(own + 16 * lane + 128 * i) : float4{};
      rounded[2 * half] = ptx::narrow_pair<kType>((piece[i] + sum.x) * scale, (piece[i + 1] + sum.y) * scale);
      rounded[2 * half + 1] =
          ptx::narrow_pair<kType>((piece[i + 2] + sum.z) * scale, (piece[i + 3] + sum.w) * scale);
    }
  };
  const auto store = [&](int group, const u32(&rounded)[4]) TILEHOUND_INLINE {
    ptx::store_matrices<false>(true, own + (matrices_offset(lane) ^ group * 32), rounded);
  };
  // The rounded rows take the place of the first two groups' sums.
  u32 first[4], second[4];
  round(0, first);
  round(1, second);
  __syncwarp();
  store(0, first);
  store(1, second);
#pragma unroll
  for (int group = 2; group < kSlabElements / 16; ++group) {
    round(group, first);
    store(group, first);
  }
}

__device__ __forceinline__ void store_rounded(const BackwardMaps& maps, ptx::Corner5d corner, int piece,
                                              u32 buffer) {
  corner.x = piece_slab(piece) * kSlabElements;
  corner.z += piece_query(piece);
#pragma unroll 1
  for (int warp = 0; warp < kGroupWarps; ++warp, corner.z += kWarpRows)
    ptx::store_box_5d<ptx::Eviction::kFirst>(&maps.dq, corner, buffer + warp * kWarpPieceBytes);
}

// A query tile has a counter for each warpgroup's pieces. It says which key tile may add to their sums next,
// or that they are finished.
constexpr u32 kFinished = ~0U;

// A turn that has yet to be passed on.
class Turn {
 public:
  __device__ void owe(u32 counter, u32 value) { counter_ = counter, value_ = value; }

  // Returns the `next` counter, or 0 if nothing was owed. Without the fence, other SMs would miss
  // parts of a finished copy. It also acquires that counter.
  __device__ __forceinline__ u32 pass(u32* counters, u32 next) {
    if (value_ == 0) return 0;
    ptx::wait_for_stores();
    ptx::fence_global_copies();
    const u32 seen = ptx::load_relaxed(counters + next);
    ptx::fence_gpu();
    ptx::store_relaxed(counters + counter_, value_);
    value_ = 0;
    return seen;
  }

 private:
  u32 counter_ = 0;
  u32 value_ = 0;
};

// The relay thread's side. It passes a turn on before it waits for another, or two blocks could wait for each
// other.
__device__ __forceinline__ void relay_pieces(const BackwardParams& params, const BackwardMaps& maps,
                                             u32 group) {
  const Handover handover{group};
  u32* const counters = params.query_counters;
  u32 parity = 0;
  Turn turn;
  for (u32 number = 0;; ++number) {
    JobSlot(number).wait();
    const Job& job = job_at(number);
    if (job.steps == 0) break;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      const QueryTile tile(params, job, step);
      const bool begins = tile.tile >= job.begins_from;
      const Handling handling = tile.tile >= job.finishes_below ? kPassOn : begins ? kFinish : kFinishWithSum;
      const Divisor& sums = params.schedule.query_sums;
      const u32 counter = tile.index * kGroups + group;
      // A sum begins once the tile that had its memory is finished.
      const bool inherits = begins && handling == kPassOn && tile.index >= sums.value;
      const u32 awaited = counter - (inherits ? sums.value * kGroups : 0);
      const u32 expected = begins ? kFinished : job.key_tile;
      const auto wait_for_turn = [&]() TILEHOUND_INLINE {
        if (turn.pass(counters, awaited) != expected && (inherits || !begins))
          ptx::wait_for_count(counters + awaited, expected);
        ptx::fence_global_copies();
      };
#pragma unroll 1
      for (u32 piece = group; piece < kPlan.pieces; piece += kGroups, parity ^= 1) {
        const bool is_first = piece == group;
        float* const sum =
            params.query_sums +
            (u64{attention::remainder(tile.index, sums)} * kPlan.pieces + piece) * kPieceFloats;
        // The warpgroup will wait for such a sum, so its load goes ahead of all else if it can.
        const bool is_there =
            handling == kFinishWithSum && (!is_first || ptx::load_acquire(counters + awaited) == expected);
        ptx::wait_for_store_reads();
        handover.handling() = handling;
        if (handling == kFinishWithSum) {
          is_there ? ptx::fence_global_copies() : wait_for_turn();
          ptx::arrive_and_expect(handover.ready_barrier(), kPieceBytes);
          ptx::load_bytes(handover.buffer(), sum, kPieceBytes, handover.ready_barrier());
          turn.pass(counters, counter);
        } else {
          ptx::arrive(handover.ready_barrier());
          if (is_first) wait_for_turn();
        }

        ptx::wait(handover.written_barrier(), parity);
        if (handling != kPassOn) {
          store_rounded(maps, tile.corner(params, job), piece, handover.buffer());
        } else if (begins) {
          ptx::store_bytes(sum, handover.buffer(), kPieceBytes);
        } else {
          ptx::add_floats(sum, handover.buffer(), kPieceBytes);
        }
        ptx::commit_stores();
      }
      const bool has_heir = tile.index + sums.value < params.schedule.query_slots * params.forward.heads;
      if (handling == kPassOn) turn.owe(counter, job.key_tile + 1);
      if (handling == kFinishWithSum && has_heir) turn.owe(counter, kFinished);
    }
    JobSlot(number).release_by_thread();
  }
  turn.pass(counters, 0);
  ptx::wait_for_store_reads();
}

}  // namespace tilehound::relay
