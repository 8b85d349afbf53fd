// Which configs of the packed family are feasible, and how long they should take.
#include <algorithm>
#include <cmath>
#include <optional>

#include "gemm/packed/plan.h"
#include "knobs/packed.hpp"
#include "ops/gemm/block_model.hpp"
#include "ops/gemm/groups.hpp"

namespace tilehound::packed {
namespace {

using gemm::Query;
using Timed = gemm::TimedKnobs<Knobs>;

// ---- Feasibility

const char* contradiction(const Knobs& knobs, const GemmKind& kind) {
  if (!kind.is_packed()) return "it needs a packed weight";
  if (knobs.tile_n % (kStripRows * knobs.strips * (knobs.wgmma != 0 ? 4 : 1)) != 0)
    return "its warps cannot share the tile's columns evenly";
  if (kind.gated() && knobs.strips % 2 != 0) return "a gated pair needs an even number of strips";
  if (knobs.tile_k % (Layout(kind.format).depth * knobs.slices) != 0)
    return "its slices cannot share a stage's tiles evenly";
  if (knobs.wgmma != 0)
    return knobs.tile_m % 16 != 0 ? "wgmma needs a tile_m that is a multiple of 16" : nullptr;
  if (is_fp8(kind.in)) return "FP8 activations need wgmma";
  return knobs.tile_m > 32 ? "more than 32 rows need wgmma" : nullptr;
}

const char* why_infeasible(const Query& query, const Knobs& knobs) {
  const gpu::Device& device = query.device;
  if (const char* reason = contradiction(knobs, query.shape.kind)) return reason;
  const Plan plan(knobs, query.shape.kind);
  if (plan.launch.threads > 1024 || plan.launch.threads * knobs.blocks > 2048)
    return "it has too many threads";
  if (plan.registers > plan.register_limit) return "it needs too many registers";
  // One wgmma needs this many of the registers that a thread has at launch.
  if (knobs.wgmma != 0 && (knobs.tile_m / 2 + 32) * plan.launch.threads * knobs.blocks > 65536)
    return "it has too few registers at launch";
  if (knobs.blocks * (plan.launch.shared_bytes + gpu::kReservedSharedBytes) > device.shared_per_sm)
    return "it needs too much shared memory";
  if (knobs.split_k > 1 && query.shape.kind.grouped) return "groups cannot split K";
  if (knobs.split_k > 1 && device.clusters.at(knobs.split_k) == 0)
    return "the GPU has no room for its clusters";
  return gemm::launch_obstacle(query, plan.launch);
}

// ---- Time

// Fitted to an H200. Unless a name says otherwise, they are cycles.
struct Rates {
  double launch_us = 2.39;
  double cycles_per_us = 1950;
  double throttling = 0.0213;  // The share of that rate which full tensor cores cost, through their power.
  double mma = 6.82;           // For 8 tokens. A scheduler issues nothing else meanwhile.
  double wgmma = 8.21;
  double wgmma_per_token = 0.278;
  double per_instruction = 0.922;  // Of the expansion.
  double per_column = 19.9;
  double per_stage = 2.43;
  double fragment_latency = 4.08;  // These two show if a scheduler has few warps.
  double stage_latency = 172;
  double latency_shown = 0.29;
  double shared_bytes_per_cycle = 166;
  double l2_bytes_per_cycle = 62;
  double copy = 22.9;  // To start one.
  double load = 1560;  // From DRAM, when it is busy.
  double loads_shown = 0.06;
  double first_stage = 0.035;  // In stages of the whole GPU, at DRAM's rate.
  double last_stage = 1.32;
  double store = 409;
  double store_per_unit = 3.28;
  double reduction = 27.9;
  double reduction_per_part = 0.843;
  double cluster = 678;
  double cluster_per_part = 24.8;
  double next_cluster = 3020;  // An SM starts one only after the one before it has ended.
  double dram_share = 1.07;
  double dram_shown = 0.241;
  double short_copies = 0.11;  // What DRAM loses to copies under 4 KiB. Known for lossless, up to 16 rows.
  double crowding = 0.141;     // What blocks that share an SM lose to uneven ends, if they have several jobs.
  double exceptions = 18.8;  // A lossless tile's loop over them keeps wgmma's operands from being made early.
};
constexpr Rates kRates;

constexpr double kSchedulers = 4;

// For 16 of K in a strip.
double expansion_instructions(const GemmKind& kind) {
  const Layout layout(kind.format);
  const double conversion = is_mxfp4(kind.format) && kind.in == Dtype::kF16 ? 12 : 0;
  if (is_int4(kind.format)) return (layout.zeros || kind.in == Dtype::kF16 ? 13 : 9) + 80.0 / layout.group;
  if (is_fp4(kind.format)) return conversion + (kind.format == Format::kMxfp4 ? 17 : 21);
  if (has_fp8_codes(kind.format)) return layout.group > 0 ? 38 : 19;
  return kind.format == Format::kLossless ? 16 : 1;
}

// A block's stage.
struct StageCost {
  double tensor = 0;
  double multiplying = 0;  // How long it keeps an SM busy,
  double latency = 0;      // and how long a warp would take with the SM to itself.
  double loading = 0;
};

StageCost stage_cost(const Query& query, const Knobs& knobs, const Plan& plan) {
  const GemmKind& kind = query.shape.kind;
  const double density = (is_sparse(kind.format) ? 0.6 : 1) * (is_fp8(kind.in) ? 0.5 : 1);
  const double tensor = density * knobs.tile_m / 2;
  const double product = knobs.wgmma != 0 ? kRates.wgmma + kRates.wgmma_per_token * knobs.tile_m
                                          : kRates.mma * plan.token_groups;
  const double exceptions = knobs.wgmma != 0 && kind.format == Format::kLossless ? kRates.exceptions : 0;
  const double fragment = std::max(
      tensor, density * product + exceptions + kRates.per_instruction * expansion_instructions(kind));
  const double warps = std::ceil(plan.consumer_warps / kSchedulers);
  const double fragments = knobs.tile_k / 16.0 * knobs.strips / knobs.slices;  // Of a warp.
  const double overhead = kRates.per_stage + kRates.per_column * plan.stage_tiles / knobs.slices;

  const double rows = std::min<double>(knobs.tile_m, static_cast<double>(query.shape.m));
  const double bytes = 1.0 * plan.slots * plan.slot_bytes + rows * knobs.tile_k * size_of(kind.in);
  const double token_reads = 1.0 * plan.a_bytes * plan.slots / (knobs.wgmma != 0 ? 4 : knobs.strips);
  const double shared = (bytes + plan.slots * plan.slot_bytes + token_reads) / kRates.shared_bytes_per_cycle;
  const double copies = plan.slots + plan.stage_tiles * plan.layout.chunks;
  return {warps * fragments * tensor, std::max(warps * (fragments * fragment + overhead), shared),
          fragments * (fragment + kRates.fragment_latency) + kRates.stage_latency,
          std::max(bytes / kRates.l2_bytes_per_cycle, copies * kRates.copy)};
}

double finishing_cycles(const Knobs& knobs, const Plan& plan) {
  const double units = 1.0 * plan.own_units * plan.halves;
  const double stores = kRates.store + kRates.store_per_unit * units;
  if (knobs.split_k > 1) return stores + kRates.cluster + kRates.cluster_per_part * units * plan.parts;
  return stores + (plan.parts > 1 ? kRates.reduction + kRates.reduction_per_part * units * plan.parts : 0);
}

double time_us(const Query& query, const Knobs& knobs) {
  const gemm::Shape& shape = query.shape;
  const gpu::Device& device = query.device;
  const Plan plan(knobs, shape.kind);
  const int64_t sms =
      knobs.split_k == 1 ? device.sms : int64_t{device.clusters.at(knobs.split_k)} * knobs.split_k;
  const int64_t jobs =
      gemm::expected_division(plan.launch, shape, sms * knobs.blocks / knobs.split_k).jobs * knobs.split_k;
  const StageCost stage = stage_cost(query, knobs, plan);
  const auto steps = static_cast<double>(ceil_div<int64_t>(shape.k, int64_t{knobs.tile_k} * knobs.split_k));
  const double finishing = finishing_cycles(knobs, plan);
  const double in_flight = knobs.stages - (knobs.wgmma != 0 ? 1.3 : 0.7);
  const double waiting = steps > knobs.stages || jobs > sms * knobs.blocks ? kRates.load / in_flight : 0;
  const double restart = knobs.split_k > 1 ? kRates.next_cluster : 0;
  const double cycles =
      gemm::in_waves(jobs, sms, knobs.blocks,
                     [&](int64_t blocks) {
                       const auto together = static_cast<double>(blocks);
                       const double multiplying = gemm::side_by_side(
                           {together * stage.multiplying, stage.latency},
                           kRates.latency_shown * stage.latency / (stage.latency + stage.tensor));
                       return steps * gemm::side_by_side({multiplying, together * stage.loading, waiting},
                                                         kRates.loads_shown) +
                              finishing + restart;
                     }) -
      restart;
  const double tensor_load = static_cast<double>(jobs) / device.sms * steps * stage.tensor / cycles;
  const double cycles_per_us = kRates.cycles_per_us * (1 - kRates.throttling * tensor_load);

  // The first stage must land before any product, and the last is multiplied after all loads.
  const bool copies_are_short =
      shape.kind.format == Format::kLossless && shape.m <= 16 && plan.slot_bytes < 4096;
  const double bytes_per_us = kRates.dram_share * device.sustained_bandwidth / 1e6 /
                              (1 + (copies_are_short ? kRates.short_copies : 0));
  const double weights = shape.kind.grouped ? gemm::expected_busy_groups(shape) : 1;
  const auto matrix =
      static_cast<double>(plan.layout.matrix_bytes(static_cast<int>(shape.n), static_cast<int>(shape.k)));
  const double bytes = weights * matrix + 2.0 * static_cast<double>(shape.m * (shape.n + shape.k));
  const double first_bytes = static_cast<double>(std::min(jobs, sms * knobs.blocks)) * plan.stage_bytes;
  const double sm_us = kRates.first_stage * first_bytes / bytes_per_us + cycles / cycles_per_us;
  const double dram_us =
      bytes / bytes_per_us + (kRates.last_stage * stage.multiplying + finishing) / cycles_per_us;
  const double crowding = knobs.blocks > 1 && jobs > sms * knobs.blocks ? kRates.crowding : 0;
  return kRates.launch_us + gemm::side_by_side({sm_us, dram_us}, kRates.dram_shown) * (1 + crowding);
}

// ---- The search space

const std::vector<int>& values_of(const Family& family, std::string_view knob) {
  return std::ranges::find(family.knobs, knob, &Knob::name)->values;
}

// A tile is worth timing if it is the lowest that covers the rows in its number of tiles, or a round one.
bool suits_rows(const gemm::Shape& shape, int tile_m, bool wgmma) {
  const int grain = wgmma ? 16 : 8;
  const double mean =
      static_cast<double>(shape.m) / (shape.kind.grouped ? gemm::expected_busy_groups(shape) : 1);
  const int64_t rows = std::min(shape.m, static_cast<int64_t>(shape.kind.grouped ? 2 * mean : mean));
  if (rows > (wgmma ? 8 * tile_m : 32) && tile_m < 64) return false;
  return ceil_div<int64_t>(ceil_div<int64_t>(rows, ceil_div<int64_t>(rows, tile_m)), grain) * grain ==
             tile_m ||
         (tile_m % 64 == 0 && tile_m < rows);
}

// Every tile, and way to share it among warps, that is worth timing.
std::vector<Knobs> blocks_for(const Family& family, const Query& query) {
  const gemm::Shape& shape = query.shape;
  const bool paired =
      shape.kind.output_columns(shape.n) % 2 == 0 && query.alignment.d >= 2 * size_of(shape.kind.out);
  std::vector<Knobs> blocks;
  Knobs knobs{.pairs = static_cast<int>(paired), .pdl = static_cast<int>(query.mode == Mode::kOffline)};
  const auto add_ways_to_share = [&] {
    for (const int strips : values_of(family, "strips")) {
      for (const int slices : values_of(family, "slices")) {
        knobs.strips = strips;
        knobs.slices = slices;
        knobs.tile_k = Layout(shape.kind.format).depth * slices;
        const int warps = knobs.tile_n / kStripRows / strips * slices;
        if (warps >= 4 && warps <= 16 && contradiction(knobs, shape.kind) == nullptr) blocks.push_back(knobs);
      }
    }
  };
  for (const int wgmma : {1, 0}) {
    for (const int tile_m : values_of(family, "tile_m")) {
      if (!suits_rows(shape, tile_m, wgmma != 0)) continue;
      for (const int tile_n : values_of(family, "tile_n")) {
        knobs.wgmma = wgmma;
        knobs.tile_m = tile_m;
        knobs.tile_n = tile_n;
        knobs.evict = static_cast<int>(shape.m <= tile_m * (shape.kind.grouped ? shape.batch : 1));
        add_ways_to_share();
      }
    }
  }
  return blocks;
}

// The deepest ring that is feasible, and of use: more bytes in flight only delay the first stage.
bool choose_stages(const Query& query, Knobs& knobs) {
  constexpr int kEnoughBytes = 88 * 1024;
  const Plan plan(knobs, query.shape.kind);
  for (const int stages : {12, 10, 8, 6, 5, 4, 3}) {
    knobs.stages = stages;
    if (stages > (knobs.wgmma != 0 ? 4 : 3) &&
        stages * plan.slots * plan.slot_bytes * knobs.blocks > kEnoughBytes)
      continue;
    if (stages * plan.stage_bytes > query.device.shared_per_block) continue;
    if (why_infeasible(query, knobs) == nullptr) return true;
  }
  return false;
}

// The best pipeline for a block, with K split within a cluster or not.
std::optional<Timed> complete(const Family& family, const Query& query, const Knobs& block, bool split) {
  const gemm::Shape& shape = query.shape;
  const int64_t tiles = ceil_div<int64_t>(shape.m, block.tile_m) * ceil_div<int64_t>(shape.n, block.tile_n);
  std::optional<Timed> best;
  Knobs knobs = block;
  for (const int split_k : values_of(family, "split_k")) {
    if (split != (split_k > 1) || (split && tiles * split_k > 3 * int64_t{query.device.sms})) continue;
    knobs.split_k = split_k;
    for (const int tile_k : values_of(family, "tile_k")) {
      if (tile_k % block.tile_k != 0 || tile_k > 4 * block.tile_k) continue;
      knobs.tile_k = tile_k;
      for (knobs.blocks = 1; knobs.blocks <= 3 && choose_stages(query, knobs); ++knobs.blocks) {
        if (const double us = time_us(query, knobs); !best || us < best->us) best = Timed{knobs, us};
        if (tiles * split_k <= int64_t{knobs.blocks} * query.device.sms && !shape.kind.grouped) break;
      }
    }
  }
  return best;
}

class PackedModel final : public gemm::Model {
 public:
  const Family& family() const override { return family_; }

  const char* cannot_run(const Query& query, const Config& config) const override {
    return why_infeasible(query, knobs_of<Knobs>(config));
  }

  double predict_us(const Query& query, const Config& config) const override {
    return time_us(query, knobs_of<Knobs>(config));
  }

  std::vector<Candidate> propose(const Query& query, size_t count) const override {
    if (!query.shape.kind.is_packed()) return {};
    return gemm::fastest_blocks(
        family_, blocks_for(family_, query), count,
        [&](const Knobs& block, bool split) { return complete(family_, query, block, split); });
  }

  std::vector<Config> neighbours(const Query& query, const Config& config) const override {
    const auto knobs = knobs_of<Knobs>(config);
    std::vector<Knobs> found;
    const auto vary = [&](int Knobs::*knob, std::initializer_list<int> values, bool refit = false) {
      for (const int value : values) {
        Knobs next = knobs;
        next.*knob = value;
        const bool declared = value > 0 && has_declared_values(config_of(family_, next));
        if (!refit ||
            (declared && contradiction(next, query.shape.kind) == nullptr && choose_stages(query, next)))
          found.push_back(next);
      }
    };
    vary(&Knobs::tile_k, {knobs.tile_k / 2, knobs.tile_k * 2}, true);
    vary(&Knobs::pdl, {1 - knobs.pdl});
    vary(&Knobs::evict, {1 - knobs.evict});
    vary(&Knobs::stages, {knobs.stages - 1, knobs.stages - 2, knobs.stages + 1, knobs.stages + 2});
    vary(&Knobs::blocks, {knobs.blocks - 1, knobs.blocks + 1}, true);
    vary(&Knobs::split_k, {knobs.split_k / 2, knobs.split_k + 1, knobs.split_k * 2}, true);
    if (query.shape.m > int64_t{4} * knobs.tile_m) vary(&Knobs::band, {4, 16});
    return mapped(found, [&](const Knobs& next) { return config_of(family_, next); });
  }

 private:
  const Family& family_ = find_family("packed");
};

}  // namespace
}  // namespace tilehound::packed

namespace tilehound::gemm {

const Model& packed_model() {
  static const packed::PackedModel model;
  return model;
}

Config packed_general_config() {
  return config_of(packed_model().family(), packed::Knobs{.tile_m = 32, .strips = 2, .pairs = 0});
}

}  // namespace tilehound::gemm
