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
      rounded[2 * half + 1] = ptx::narrow_pair<kType>((piece[i + 2] + sum.z) * scale, (piece[i + 3] + sum.w) * scale);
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
    ptx::store_box_5d<Config::probe == 7 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal>(&maps.dq, corner, buffer + warp * kWarpPieceBytes);
}

constexpr u64 kLastNotice = ~u64{0};

__device__ __forceinline__ void post(const Handover& handover, u64 notice) {
  ptx::fence_block();
  ptx::spin_until([&] { return handover.notice() == 0; });
  handover.notice() = notice;
}

// The relay thread's side. A query tile has a counter for each warpgroup's pieces, which says which key tile may
// add to them next.
__device__ __forceinline__ void relay_pieces(const BackwardParams& params, const BackwardMaps& maps, u32 group) {
  const Handover handover{group};
  u32 parity = 0;
  u64 owed = 0;  // The notice that passes on the previous step's turn, if another key tile waits for it.
  // Returns what `next` held. The fence that releases one counter also acquires the other.
  const auto pass_turn = [&](const u32* next) TILEHOUND_INLINE {
    if (owed == 0) return 0U;
    u32 seen = 0;
    if constexpr (Config::probe == 4 || Config::probe == 5) seen = ptx::load_acquire(next);
    ptx::wait_for_stores();
    ptx::fence_global_copies();
    if constexpr (Config::probe != 4 && Config::probe != 5) seen = ptx::load_relaxed(next);
    if constexpr (Config::probe != 4) {
      ptx::fence_gpu();
      ptx::store_relaxed(params.query_counters + (owed >> 32), u32(owed));
    } else
    post(handover, owed);
    owed = 0;
    return seen;
  };

  for (u32 number = 0;; ++number) {
    JobSlot(number).wait();
    const Job& job = job_at(number);
    if (job.steps == 0) break;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      const QueryTile tile(params, job, step);
      const u32 counter = tile.index * kGroups + group;
      const bool begins = tile.tile >= job.begins_from;
      const bool finishes = tile.tile < job.finishes_below;
#pragma unroll 1
      for (u32 piece = group; piece < kPlan.pieces; piece += kGroups, parity ^= 1) {
        ptx::wait_for_store_reads();
        handover.handling() = !finishes ? kPassOn : begins ? kFinish : kFinishWithSum;
        if (begins || !finishes) ptx::arrive(handover.ready_barrier());
        if (piece == group) {
          const u32* const turn = params.query_counters + counter;
          if (pass_turn(turn) != job.key_tile && !begins && Config::probe != 1) ptx::wait_for_count(turn, job.key_tile);
          ptx::fence_global_copies();
        }
        float* const sum = params.query_sums + (u64{tile.index} * kPlan.pieces + piece) * kPieceFloats;
        if (finishes && !begins) {
          ptx::arrive_and_expect(handover.ready_barrier(), kPieceBytes);
          ptx::load_bytes(handover.buffer(), sum, kPieceBytes, handover.ready_barrier());
        }
        ptx::wait(handover.written_barrier(), parity);
        if (finishes) {
          store_rounded(maps, tile.corner(params, job), piece, handover.buffer());
        } else if (begins) {
          ptx::store_bytes(sum, handover.buffer(), kPieceBytes);
        } else {
          ptx::add_floats(sum, handover.buffer(), kPieceBytes);
        }
        ptx::commit_stores();
      }
      if (!finishes) owed = u64{counter} << 32 | (job.key_tile + 1);
    }
    JobSlot(number).release_by_thread();
  }
  pass_turn(params.query_counters);
  post(handover, kLastNotice);
  ptx::wait_for_store_reads();
}

// The herald publishes the relay threads' turns. A finished copy is visible to other SMs only after a fence,
// which would hold a relay thread up for most of a step.
__device__ __forceinline__ void publish_turns(const BackwardParams& params) {
  while (true) {
    const u64 notices[kGroups] = {Handover{0}.notice(), Handover{1}.notice()};
    if (notices[0] == kLastNotice && notices[1] == kLastNotice) return;
    const auto is_due = [&](u32 group) { return notices[group] != 0 && notices[group] != kLastNotice; };
    if (!is_due(0) && !is_due(1)) {
      __nanosleep(50);
      continue;
    }
    ptx::fence_gpu();
#pragma unroll
    for (u32 group = 0; group < kGroups; ++group) {
      if (!is_due(group)) continue;
      ptx::store_relaxed(params.query_counters + (notices[group] >> 32), u32(notices[group]));
      Handover{group}.notice() = 0;
    }
  }
}

}  // namespace tilehound::relay
