#include "ops/attention/flash_model.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "attention/flash/plan.h"
#include "ops/attention/kernel.hpp"
#include "ops/attention/schedule.hpp"

namespace tilehound::attention {
namespace {

using flash::Knobs;

constexpr double kFlopsPerClock = 4096;  // Of an SM.

const std::vector<int>& declared_values(std::string_view knob) {
  return std::ranges::find(find_family("flash").knobs, knob, &Knob::name)->values;
}

// Its only pointers are those that tell what kind of call it is.
AttentionParams planned_call(const Shape& shape) {
  static constexpr int kNeverRead = 0;
  AttentionParams call = dense_call(shape);
  if (shape.variable_lengths) call.query_starts = call.key_starts = &kNeverRead;
  if (shape.features.paged) call.cache.table = call.cache.lengths = std::exchange(call.key_starts, nullptr);
  if (shape.features.sinks) call.sinks = &kNeverRead;
  if (shape.features.key_ranges) call.key_ranges = &kNeverRead;
  return call;
}

flash::Plan plan_of(const Query& query, const Knobs& knobs) {
  return {knobs, query.shape.kind, query.shape.features};
}

bool fits_shared_memory(const Query& query, const Knobs& knobs) {
  return plan_of(query, knobs).launch.shared_bytes <= query.device.shared_per_block;
}

// A store through TMA if that leaves four stages, and then as many stages as help. An FP8 cache waits in a
// ring of its own, which makes better use of the room.
Knobs with_buffers(const Query& query, Knobs knobs) {
  knobs.stages = 4;
  knobs.store = knobs.consumers > 1 ? flash::kStoreStaged : flash::kStoreDirect;
  if (!fits_shared_memory(query, knobs)) knobs.store = flash::kStoreDirect;
  if (query.shape.features.fp8_cache) return knobs;
  for (Knobs deeper = knobs; const int stages : {5, 6, 8}) {
    deeper.stages = stages;
    if (fits_shared_memory(query, deeper)) knobs = deeper;
  }
  return knobs;
}

// Spare registers go to a lead where the softmax has little time to hide in, and then to Q.
Knobs with_registers(const Query& query, Knobs knobs) {
  const int size = query.shape.kind.head_size;
  const auto try_out = [&](int Knobs::*knob, int value) {
    Knobs changed = knobs;
    changed.*knob = value;
    if (flash_cannot_run(query, changed) == nullptr) knobs = changed;
  };
  knobs.lead = knobs.q_registers = 0;
  // With an FP8 cache, even a lone consumer has trouble keeping up with memory.
  const bool hurried = knobs.consumers == 1 && query.shape.features.fp8_cache;
  if ((knobs.consumers == 2 || hurried) && size <= 128)
    try_out(&Knobs::lead, size <= 64 && !hurried ? 16 : 32);
  // A paged batch has many short jobs, and the next one's Q can only be loaded once this one's has left.
  if (knobs.consumers > 1 || query.shape.features.paged) try_out(&Knobs::q_registers, 1);
  return knobs;
}

// Few queries wait only for memory. Small stages let the work start sooner.
Knobs for_decoding(const Query& query, Knobs knobs) {
  knobs.consumers = 1;
  const int size = query.shape.kind.head_size;
  knobs.tile_keys = size <= 64 ? 128 : size > 128 && query.shape.features.fp8_cache ? 32 : 64;
  knobs.evict = flash::kEvictKeys;
  knobs.pdl = query.mode != Mode::kServer;
  knobs = with_registers(query, with_buffers(query, knobs));
  // DRAM is slower with more pages on their way.
  if (query.shape.features.paged) knobs.stages = std::min(knobs.stages, 6);
  return knobs;
}

// For an FP8 cache, if one warp's rows hold a tile.
Knobs for_few_rows(const Query& query, Knobs knobs) {
  knobs = for_decoding(query, knobs);
  knobs.key_warps = flash::kGroupWarps;
  knobs.tile_keys = query.shape.kind.head_size > 128 ? 64 : 128;
  knobs.q_registers = 1;
  knobs.lead = 0;
  return knobs;
}

// A paged batch may be mostly single tokens, whatever its longest. Each pack of heads reads their keys again,
// so it takes the widest that leaves few rows idle.
int paged_pack(int64_t group) {
  int widest = 1;
  for (const int pack : declared_values("pack")) {
    if (group % pack == 0 && flash::kWarpRows % pack <= 2) widest = std::max(widest, pack);
  }
  return widest;
}

// The clocks of an SM for one step of all its warpgroups: the slowest of the tensor cores, the exponentials,
// and one warpgroup's own chain of instructions. Limits that lie close together cost more than either.
double step_clocks(const flash::Plan& plan, const Knobs& knobs) {
  constexpr double kExponentialClocksPerKey = 4.4;
  constexpr double kSoftmaxClocksPerKey = 6.6;
  constexpr double kWaitingClocks = 130;
  constexpr double kStepClocks = 80;
  constexpr double kSharpness = 8;
  constexpr double kWidenedPerClock = 30;  // Elements of an FP8 cache, in registers.
  if (knobs.key_warps > 1) return 2.0 * plan.width * knobs.tile_keys / kWidenedPerClock;
  const double products = 4.0 * flash::kGroupRows * plan.width * knobs.tile_keys / kFlopsPerClock;
  const double shared =
      knobs.consumers * (std::max(products, kExponentialClocksPerKey * knobs.tile_keys) + kStepClocks);
  const double chain =
      products + kSoftmaxClocksPerKey * (knobs.tile_keys - knobs.lead / 2.0) + kWaitingClocks;
  return std::pow(std::pow(shared, kSharpness) + std::pow(chain, kSharpness), 1 / kSharpness);
}

// The steps of an average tile.
double mean_steps(const Shape& shape, const AttentionLaunch& launch, double longest) {
  const auto queries = static_cast<double>(shape.queries);
  const double seen = visible_pairs(shape) / queries;
  if (seen >= static_cast<double>(shape.keys)) return longest;
  // A slanted edge is covered with whole tiles and whole steps, which line up if a tile is whole steps.
  const double tokens = std::min<double>(launch.tile_tokens, queries);
  const double edges = shape.mask.before < kMaxLength && shape.mask.after < kMaxLength ? 2 : 1;
  const double rounding = launch.tile_tokens % launch.tile_keys == 0 ? 0 : 0.45;
  return std::clamp((seen + edges * tokens / 2) / launch.tile_keys + rounding, 1.0, longest);
}

}  // namespace

const char* flash_cannot_run(const Query& query, const Knobs& knobs) {
  // Found by compiling: a paged kernel needs a few more, and so do three consumers that cannot cut tiles.
  const int other_registers =
      query.shape.features.paged || (knobs.consumers == 3 && knobs.parts == 1) ? 34 : 30;
  const flash::Plan plan = plan_of(query, knobs);
  if (!fits_shared_memory(query, knobs)) return "it needs too much shared memory";
  if (plan.held_registers + other_registers > plan.registers.consumer) return "it needs too many registers";
  if (knobs.key_warps > 1) {
    if (!query.shape.features.fp8_cache) return "only an FP8 cache's keys are divided among warps";
    if (knobs.key_warps != flash::kGroupWarps * knobs.consumers ||
        knobs.tile_keys % (16 * knobs.key_warps) != 0)
      return "every warp must get a multiple of 16 keys";
    if (!knobs.q_registers || knobs.lead > 0 || knobs.store != flash::kStoreDirect)
      return "warps that divide the keys keep Q in registers, have no lead, and store from registers";
  }
  if (query.shape.features.fp8_cache) {
    if (knobs.cluster > 1 || knobs.consumers > 2)
      return "an FP8 cache takes no cluster, and at most two consumers";
    // A product must also fit the registers that a thread has at launch.
    if (std::max(plan.width, knobs.tile_keys) / 2 + 26 > 65536 / plan.launch.threads)
      return "it needs too many registers";
  }
  if (knobs.parts > 1 && !query.scratch) return "it needs scratch memory";
  return cannot_run(plan.launch, query.shape.kind, planned_call(query.shape));
}

namespace {

struct Cost {
  double us = 0;
  double arithmetic_us = 0;
  double dram_us = 0;
  double fetching_us = 0;  // At the rate of one SM.
  double whole_rounds = 0;
  double cut_rounds = 0;
  double own_steps = 0;  // Of the busiest SM.
  double readers = 0;    // Of each key.
  double parts = 0;
  bool is_sorted = false;
};

Cost cost_of(const Query& query, const Knobs& knobs) {
  constexpr double kLaunchUs = 3.5;
  constexpr double kJoinUs = 2.5;
  constexpr double kClockRatio = 1.17;              // To the clock of a large GEMM, which draws more power.
  constexpr double kJobClocksPerColumn[] = {7, 3};  // By the way of storing.
  constexpr double kCrowding = 1.025;               // Of tiles that leave few registers or stages to spare.
  constexpr double kL2Share = 0.03;                 // Of a step's time, at 128 rows for each load of K and V.
  constexpr double kSmBytesPerUs = 6e4;             // The most that one SM draws from DRAM.
  const Shape& shape = query.shape;
  const gpu::Device& device = query.device;
  const flash::Plan plan = plan_of(query, knobs);
  const AttentionLaunch& launch = plan.launch;
  Shape full = shape;
  full.variable_lengths = full.features.paged = false;
  const AttentionParams call = dense_call(full);
  const int resident = std::max(device.sms / knobs.cluster, 1);
  const AttentionSchedule schedule = make_schedule(launch, call, resident, kMaxScratchBytes);

  const auto tiles = static_cast<double>(count_tiles(launch, call));
  const auto longest = static_cast<double>(longest_steps(launch, call));
  const double steps = mean_steps(shape, launch, longest);
  const double cut_rounds = ceil_div(schedule.units - schedule.whole_units, schedule.clusters);
  const double whole_rounds = schedule.sorted_units > 0 ? std::max(tiles / resident + 0.2, longest / steps)
                                                        : ceil_div(schedule.whole_units, schedule.clusters);
  const double own_steps = whole_rounds * steps + cut_rounds * std::ceil(steps / schedule.parts.value);

  const double clocks_per_us = kClockRatio * device.sustained_flops / kFlopsPerClock / device.sms / 1e6;
  const double step = step_clocks(plan, knobs) *
                      (knobs.tile_keys > 128 || (knobs.consumers == 3 && plan.width > 64) ? kCrowding : 1) *
                      (1 + kL2Share * 2 / (knobs.consumers * knobs.cluster));
  const double arithmetic =
      (own_steps * step + (whole_rounds + cut_rounds) * kJobClocksPerColumn[knobs.store] * plan.width) /
      clocks_per_us;

  // Heads that share their keys but not their tile find some of them in L2.
  const double step_bytes =
      2.0 * size_of(cache_type(shape.kind, shape.features)) * knobs.tile_keys * shape.kind.head_size;
  const double readers = static_cast<double>(schedule.group.value) / knobs.pack * schedule.strip_tiles.value;
  const double query_bytes = 4.0 * call.batch * call.heads * call.queries * shape.kind.head_size;
  const double dram = 1e6 * (tiles * steps * step_bytes / readers + query_bytes) / device.sustained_bandwidth;
  const double fetching = own_steps * step_bytes / kSmBytesPerUs / knobs.cluster;
  const double memory = std::max(dram, fetching);
  return {.us = kLaunchUs + std::max(arithmetic, memory) + 0.05 * std::min(arithmetic, memory) +
                (cut_rounds > 0 ? kJoinUs : 0),
          .arithmetic_us = arithmetic,
          .dram_us = dram,
          .fetching_us = fetching,
          .whole_rounds = whole_rounds,
          .cut_rounds = cut_rounds,
          .own_steps = own_steps,
          .readers = readers,
          .parts = cut_rounds > 0 ? 1.0 * schedule.parts.value : 1,
          .is_sorted = schedule.sorted_units > 0};
}

}  // namespace

double flash_us(const Query& query, const Knobs& knobs) { return cost_of(query, knobs).us; }

Profile flash_profile(const Query& query, const Knobs& knobs) {
  const Cost cost = cost_of(query, knobs);
  Profile profile{.predicted_us = cost.us};
  const Shape& shape = query.shape;
  const AttentionLaunch launch = plan_of(query, knobs).launch;
  const auto rows = static_cast<double>(ceil_div<int64_t>(shape.queries, launch.tile_tokens));
  const auto steps = static_cast<double>(ceil_div<int64_t>(shape.keys, launch.tile_keys));
  const double waves =
      rows * static_cast<double>(shape.batch * shape.heads) / knobs.pack * knobs.cluster / query.device.sms;
  profile.add_log("waves", waves);
  profile.add("busy_share", waves / std::ceil(waves));
  profile.add_log("steps", mean_steps(shape, launch, steps));
  profile.add_log("queries_filled", static_cast<double>(shape.queries) / (rows * launch.tile_tokens));
  profile.add_log("keys_filled", static_cast<double>(shape.keys) / (steps * launch.tile_keys));
  profile.add("shared_memory", 1.0 * launch.shared_bytes / query.device.shared_per_sm);
  profile.add_flag("tile_is_whole_steps", launch.tile_tokens % launch.tile_keys == 0);
  profile.add_log("rows_used", std::min<int64_t>(shape.queries, launch.tile_tokens) * knobs.pack);
  profile.add("arithmetic_share", cost.arithmetic_us / cost.us);
  profile.add("dram_share", cost.dram_us / cost.us);
  profile.add("fetching_share", cost.fetching_us / cost.us);
  profile.add_log("whole_rounds", 1 + cost.whole_rounds);
  profile.add("cut_rounds", cost.cut_rounds);
  profile.add_log("own_steps", 1 + cost.own_steps);
  profile.add_log("readers", cost.readers);
  profile.add_log("cut_parts", cost.parts);
  profile.add_flag("is_sorted", cost.is_sorted);
  return profile;
}

std::vector<Knobs> flash_proposals(const Query& query) {
  const Shape& shape = query.shape;
  const int64_t group = shape.heads / shape.kv_heads;
  std::vector<Knobs> proposals;
  for (const int pack : declared_values("pack")) {
    if (group % pack != 0) continue;
    Knobs knobs{.pack = pack, .parts = query.scratch ? 128 : 1, .pdl = query.mode == Mode::kOffline};
    if (shape.queries * group <= flash::kGroupRows) {
      const bool has_few_rows = shape.features.fp8_cache && shape.queries <= flash::kWarpRows / pack;
      proposals.push_back(has_few_rows ? for_few_rows(query, knobs) : for_decoding(query, knobs));
      continue;
    }
    if (shape.features.paged && pack != paged_pack(group)) continue;
    // Multicast saves energy, which limits only large heads. But it doubles the tile, and with it the waste
    // along a mask's edge or at the ends of ragged sequences.
    const bool may_multicast =
        shape.kind.head_size > 64 && !is_ragged(shape) && (pack > 1 || shape.mask == AttentionMask{});
    for (const int consumers : declared_values("consumers")) {
      for (const int tile_keys : declared_values("tile_keys")) {
        knobs.consumers = consumers;
        knobs.tile_keys = tile_keys;
        proposals.push_back(with_registers(query, with_buffers(query, knobs)));
        if (may_multicast) proposals.emplace_back(Knobs(proposals.back())).cluster = 2;
      }
    }
  }
  return proposals;
}

std::vector<Knobs> flash_neighbours(const Query& query, const Knobs& knobs) {
  std::vector<Knobs> found;
  const auto vary = [&](int Knobs::*knob, std::initializer_list<int> values) {
    for (const int value : values) (found.emplace_back(knobs).*knob) = value;
  };
  if (knobs.key_warps > 1) {
    for (const int consumers : {1, 2}) {
      for (const int warp_keys : {16, 32, 48}) {
        Knobs& other = found.emplace_back(knobs);
        other.consumers = consumers;
        other.key_warps = consumers * flash::kGroupWarps;
        other.tile_keys = other.key_warps * warp_keys;
      }
    }
  }
  vary(&Knobs::cluster, {1, 2});
  vary(&Knobs::q_registers, {0, 1});
  vary(&Knobs::lead, {32, 48, 16, 0});
  vary(&Knobs::turns, {0, 1});
  if (query.shape.mask.after < kMaxLength) vary(&Knobs::sorted, {2, 4, 1, 8});
  vary(&Knobs::pack, {knobs.pack * 2, knobs.pack / 2});
  vary(&Knobs::store, {0, 1});
  vary(&Knobs::pdl, {0, 1});
  vary(&Knobs::evict, {0, 1, 2});
  for (const int change : {16, -16, 32, -32}) {
    Knobs other = knobs;
    other.tile_keys += change;
    if (other.tile_keys > 0) found.push_back(with_registers(query, with_buffers(query, other)));
  }
  vary(&Knobs::stages, {knobs.stages + 1, knobs.stages - 1, knobs.stages + 2, knobs.stages - 2, 12});
  vary(&Knobs::parts, {1, 128});
  return found;
}

}  // namespace tilehound::attention
