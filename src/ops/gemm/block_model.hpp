// What the models of the portable and SIMT families share. Neither has clusters or producer warps, so blocks
// hide each other's waits.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "base/format.hpp"
#include "ops/gemm/model.hpp"

namespace tilehound::gemm {

constexpr double kBlockLaunchUs = 1.85;
constexpr double kL2BytesPerSmCycle = 28;  // When all SMs are loading.

// Why the query's call or GPU rules the launch out; null if neither does.
inline const char* launch_obstacle(const Query& query, const GemmLaunch& launch) {
  const Shape& shape = query.shape;
  if (launch.shared_bytes > query.device.shared_per_block) return "it needs too much shared memory";
  if (launch.dependent_launch != 0 && query.device.compute < 90)
    return "dependent launch needs sm_90 or later";
  if (launch.max_parts > 1 && !query.scratch) return "it needs scratch memory";
  if (shape.k > 0 && query.alignment.a < launch.a_alignment) return "A is not aligned well enough for it";
  if (shape.k > 0 && query.alignment.b < launch.b_alignment) return "B is not aligned well enough for it";
  if (query.alignment.d < launch.d_alignment) return "D is not aligned well enough for it";
  if (shape.n % launch.n_multiple != 0) return "N is not a multiple of the width of its stores";
  const int64_t tiles = ceil_div<int64_t>(shape.m, launch.tile_m) * ceil_div<int64_t>(shape.n, launch.tile_n);
  if (tiles > kMaxExtent / shape.batch) return "D has too many tiles";
  return violation(query.constraints, launch, shape);
}

inline int resident_blocks(const gpu::Device& device, int threads, int data_registers, int shared_bytes) {
  constexpr int kOtherRegisters = 44;  // Addresses and counters, typically.
  constexpr int kRegistersOnSm = 65536;
  constexpr int kThreadsOnSm = 1536;
  constexpr int kBlocksOnSm = 16;
  const int registers = ceil_div(data_registers + kOtherRegisters, 8) * 8;
  const int by_memory = device.shared_per_sm / (shared_bytes + gpu::kReservedSharedBytes);
  return std::clamp(std::min({kRegistersOnSm / (registers * threads), kThreadsOnSm / threads, by_memory}), 1,
                    kBlocksOnSm);
}

// Units that work side by side still get in each other's way: the share `exposed` of the shorter times shows.
inline double side_by_side(std::initializer_list<double> times, double exposed) {
  return std::lerp(std::max(times), std::accumulate(times.begin(), times.end(), 0.0), exposed);
}

// The busiest SM's time for so many work tiles. `wave` gives that of some that run together.
template <class Wave>
double in_waves(int64_t work_tiles, int64_t sms, int64_t resident, const Wave& wave) {
  const int64_t on_sm = ceil_div(work_tiles, sms);
  const int64_t full_waves = on_sm / resident;
  return static_cast<double>(full_waves) * wave(resident) +
         (on_sm % resident == 0 ? 0 : wave(on_sm % resident));
}

template <class Knobs>
struct TimedKnobs {
  Knobs knobs;
  double us = 0;
};

// `complete(block, split)` gives a block's best pipeline, with K split or whole. Each block comes at most
// twice, so that a short list is a varied one.
template <class Knobs, class Complete>
std::vector<Candidate> fastest_blocks(const Family& family, const std::vector<Knobs>& blocks, size_t count,
                                      const Complete& complete) {
  std::vector<TimedKnobs<Knobs>> found;
  for (const Knobs& block : blocks) {
    for (const bool split : {false, true}) {
      if (const auto best = complete(block, split)) found.push_back(*best);
    }
  }
  std::ranges::stable_sort(found, {}, &TimedKnobs<Knobs>::us);
  found.resize(std::min(found.size(), count));
  return mapped(found, [&](const auto& each) { return Candidate{config_of(family, each.knobs), each.us}; });
}

}  // namespace tilehound::gemm
