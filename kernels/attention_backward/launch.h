// The contract between a family of attention's backward pass and the host's one launcher. Host and device
// both include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (an AttentionKind), `softcap` (a
// bool) and one int for each knob. It defines, all extern "C":
//
//   __device__ const BackwardLaunch tilehound_launch;                 how to launch it
//   __global__ void tilehound_prepare(BackwardParams);                a block for each query tile and key
//   tile
//   __global__ void tilehound_kernel(BackwardParams, BackwardMaps);   persistent, as a dependent launch
//
// Stored cubins depend on the layout of these structs. BackwardLaunch and AttentionParams may grow at their
// ends; any other change needs a new kBackwardLaunchVersion.
#pragma once

#include "attention/launch.h"

namespace tilehound {

constexpr int kBackwardLaunchVersion = 3 << 24;

struct BackwardLaunch {
  int version = kBackwardLaunchVersion;
  AttentionKind kind;
  int softcap = 0;

  int threads = 0;
  int shared_bytes = 0;
  int prepare_threads = 0;

  // A job has tile_keys keys, and takes tile_queries queries of one head at a step. These are also the tokens
  // of the TMA boxes, which are 64 elements wide. Those of dQ have 16 tokens.
  int tile_keys = 0;
  int tile_queries = 0;

  // The scratch memory that a tile takes for its sums, and for the counters that order them.
  int query_tile_floats = 0;
  int query_tile_counters = 0;
  int key_tile_floats = 0;
  int key_tile_counters = 0;

  // The schedule starts neighbouring key tiles about this many tenths of a step apart, and divides the heads
  // that share their keys among jobs so that a job has about most_steps steps at most.
  int spacing = 0;
  int most_steps = 0;
};

// The jobs, in the order in which blocks take them. A strip is all the key tiles of one head of K and V of
// one sequence, with one share of the query heads. With variable lengths it runs through all sequences.
//
// Strips go down `lanes` lanes side by side, a key tile in each row, so that neighbouring tiles start a row
// apart. Each lane begins a little later than the one before, which keeps a steady mix of long and short
// jobs. The last strips get lanes of their own and start together, which leaves only short jobs for the end.
// From the slowest index to the fastest, a unit is (row, lane, query part). Some units are empty.
struct BackwardSchedule {
  u32 units = 0;
  Divisor query_parts;  // Jobs among which a key tile's query tiles are dealt.
  Divisor strip_tiles;
  Divisor lanes;
  u32 skew = 0;          // Lane i begins at row i * skew / lanes. At most strip_tiles.
  u32 early_strips = 0;  // A multiple of the lanes.
  u32 early_rows = 0;    // Those before the last strips start.
  Divisor last_lanes;    // In the other rows. They end with one for each of the last strips.
  u32 last_strips = 0;
  Divisor head_parts;  // Jobs among which the heads that share their keys are divided.
  Divisor job_heads;
  Divisor kv_heads;

  // Places in scratch memory for one head's tiles, of all sequences together.
  u32 query_slots = 0;
  u32 key_slots = 0;
  u32 head_tiles = 0;  // The query slots of one sequence, or with variable lengths of all.
  // Query tile i has the sum i % query_sums. If that was an earlier tile's, every job of that has a lower
  // unit.
  Divisor query_sums;
};

// With P = exp(logits - lse), dP = dO @ V^T, delta = the row sums of dO * O, and dS = P * (dP - delta):
//
//   dV = P^T @ dO        dK = scale * dS^T @ Q        dQ = scale * dS @ K
//
// A soft cap also multiplies dS by its derivative. Every row of dQ, dK and dV is written, with zeros if it
// has no part in the forward pass.
struct BackwardParams {
  BackwardSchedule schedule;

  const void* d_o = nullptr;
  void* dq = nullptr;
  void* dk = nullptr;
  void* dv = nullptr;
  HeadStrides d_o_strides;
  HeadStrides dq_strides;
  HeadStrides dk_strides;
  HeadStrides dv_strides;

  // Scratch memory, with arbitrary bytes on entry. schedule.h has the tiles' indices.
  u32* next_unit = nullptr;
  u32* query_counters = nullptr;
  u32* key_counters = nullptr;
  float* row_stats = nullptr;   // 2 * tile_queries for each query tile.
  float* query_sums = nullptr;  // Not there if no sequence has more than one key tile.
  float* key_sums = nullptr;    // Not there if each key tile is one job.

  // Its O and log-sum-exp are inputs. It has no pages, and its schedule and scratch are not used.
  AttentionParams forward;
};

// Coordinates are those of AttentionMaps.
struct BackwardMaps {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap d_o;
  TensorMap dq;
};

}  // namespace tilehound
