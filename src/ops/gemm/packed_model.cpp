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
  if (query.shape.k % plan.launch.k_multiple != 0) return "without wgmma, K must be whole tiles";
  return gemm::launch_obstacle(query, plan.launch);
}

// ---- Time. The rates are fitted to an H200.

constexpr double kLaunchUs = 2.0;
constexpr double kCyclesPerUs = 1850;
constexpr double kSchedulers = 4;
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 48;
constexpr double kLoadCycles = 1400;  // From DRAM, when it is busy.
constexpr double kCopyCycles = 25;    // That an SM takes to start one.

// For 16 of K in a strip.
double expansion_cycles(const GemmKind& kind) {
  if (is_int4(kind.format)) return 17;
  if (kind.format == Format::kMxfp4 && kind.in == Dtype::kF16) return 38;
  if (is_fp4(kind.format)) return 23;
  if (kind.format == Format::kE4m3Blocks) return 42;
  if (has_fp8_codes(kind.format)) return 22;
  return kind.format == Format::kLossless ? 20 : 2;
}

// A block's stage, in cycles of its SM.
struct StageCost {
  double multiplying = 0;
  double alone = 0;  // The same, if no other block fills its stalls.
  double loading = 0;
};

StageCost stage_cost(const Query& query, const Knobs& knobs, const Plan& plan) {
  const GemmKind& kind = query.shape.kind;
  const double fragments = knobs.tile_k / 16.0 * plan.slots;
  const double density = (is_sparse(kind.format) ? 0.5 : 1) * (is_fp8(kind.in) ? 0.5 : 1);
  const double tensor = density * (knobs.wgmma != 0 ? std::max(knobs.tile_m / 2, 16) : 7 * plan.token_groups);
  const double issue =
      expansion_cycles(kind) + (knobs.wgmma != 0 ? 3 : plan.token_groups * (1 + 1.0 / knobs.strips));
  const double warps = std::ceil(plan.consumer_warps / kSchedulers);
  const double per_warp = fragments / plan.consumer_warps;
  const double stalls = 60 + (knobs.wgmma != 0 ? 10 : 5) * per_warp;

  const double rows = std::min<double>(knobs.tile_m, static_cast<double>(query.shape.m));
  const double weight_bytes = 1.0 * plan.slots * plan.slot_bytes;
  const double bytes = weight_bytes + rows * knobs.tile_k * size_of(kind.in);
  const double token_reads =
      fragments * knobs.tile_m * 16 * size_of(kind.in) / (knobs.wgmma != 0 ? 4 : knobs.strips);
  const double shared = (bytes + weight_bytes + token_reads) / kSharedBytesPerCycle;
  const double busy = gemm::side_by_side({warps * per_warp * tensor, warps * per_warp * issue, shared}, 0.15);
  const double copies = plan.slots + (knobs.wgmma != 0 ? plan.stage_tiles * plan.layout.chunks : rows);
  return {busy + stalls / warps / 2, std::max(busy, per_warp * issue + stalls) + stalls / warps,
          std::max(bytes / kL2BytesPerCycle, copies * kCopyCycles)};
}

double time_us(const Query& query, const Knobs& knobs) {
  const gemm::Shape& shape = query.shape;
  const gpu::Device& device = query.device;
  const Plan plan(knobs, shape.kind);
  const int64_t sms = knobs.split_k == 1 ? device.sms : device.clusters.at(knobs.split_k) * knobs.split_k;
  const gemm::Division division =
      gemm::expected_division(plan.launch, shape, sms * knobs.blocks / knobs.split_k);
  const StageCost stage = stage_cost(query, knobs, plan);
  const double whole_steps = static_cast<double>(shape.k) / knobs.tile_k;
  const double steps = knobs.split_k == 1 ? whole_steps : std::ceil(whole_steps / knobs.split_k);

  const double units = 1.0 * plan.own_units * plan.halves;
  const double finishing =
      plan.parts == 1 ? 100 + 8 * units : (knobs.split_k > 1 ? 700 : 200) + units * (8 + 10 * plan.parts);
  const double in_flight = knobs.stages - (knobs.wgmma != 0 ? 1.3 : 0.7);
  const double cycles = gemm::in_waves(division.jobs * knobs.split_k, sms, knobs.blocks, [&](int64_t blocks) {
    const auto together = static_cast<double>(blocks);
    const double multiplying = std::max(stage.alone, together * stage.multiplying);
    const double waiting = steps > knobs.stages ? kLoadCycles / in_flight : 0;
    return steps * gemm::side_by_side({multiplying, together * stage.loading, waiting}, 0.1) + finishing +
           (knobs.split_k > 1 ? kLoadCycles / 2 : 0);
  });

  const double weights = shape.kind.grouped ? gemm::expected_busy_groups(shape) : 1;
  const double bytes = weights * static_cast<double>(plan.layout.matrix_bytes(static_cast<int>(shape.n),
                                                                              static_cast<int>(shape.k))) +
                       2.0 * static_cast<double>(shape.m * (shape.n + shape.k));
  const double dram_us = 1e6 * bytes / device.sustained_bandwidth + (stage.alone + finishing) / kCyclesPerUs;
  return kLaunchUs + gemm::side_by_side({(cycles + stage.loading) / kCyclesPerUs, dram_us}, 0.15);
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
  Knobs knobs{.pairs = static_cast<int>(paired), .pdl = 1, .prefetch = shape.kind.grouped ? 0 : 2};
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

// The deepest ring that is feasible, and of use.
bool choose_stages(const Query& query, Knobs& knobs) {
  constexpr int kEnoughBytes = 128 * 1024;
  const Plan plan(knobs, query.shape.kind);
  for (const int stages : {12, 10, 8, 6, 5, 4, 3, 2}) {
    knobs.stages = stages;
    if (stages > 4 && (stages - 2) * plan.slots * plan.slot_bytes * knobs.blocks > kEnoughBytes) continue;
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
    vary(&Knobs::prefetch, {0, 1, 2, 4, 8});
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
