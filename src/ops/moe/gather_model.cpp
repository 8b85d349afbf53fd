#include "ops/moe/gather_model.hpp"

#include <algorithm>
#include <cmath>

#include "knobs/gather.hpp"
#include "moe/gather/plan.h"
#include "ops/moe/timed_routing.hpp"

namespace tilehound::moe {
namespace {

using gather::Knobs;
using gather::Plan;

// Fitted to an H200, in microseconds.
constexpr double kUnitTile = 256 * 128;  // Rows times tokens.
constexpr double kTensorUs = 0.347;      // A slab of a unit tile.
constexpr double kPromotion = 1.24;      // What FP8's scales make of that.
constexpr double kFeedUs = 0.00092;      // A slab of one row, or of one token, from L2.
constexpr double kGathering = 1.72;      // What cp.async makes of that.
constexpr double kStarving = 1.47;       // The stalls of a ring with one stage on its way.
constexpr double kStoreUs = 0.39;        // A unit tile.
constexpr double kJobUs = 0.28;
constexpr double kLatencyUs = 1.1;
constexpr double kSmBytesPerUs = 97'000;
constexpr double kSharedWeights = 0.25;  // DRAM's loss on weights that do not leave L2 first.
constexpr double kOverlap = 6.9;         // The norm by which the times of the SMs and of DRAM add up.
constexpr double kTail = 0.18;           // Of a job.
constexpr double kPassOverBytes = 1.8;   // The time of a kernel that only moves rows, over that of its bytes.
constexpr double kChainUs = 4.5;
constexpr double kSortUs = 2.9;
constexpr double kBlockSortUs = 0.7;
constexpr double kPrepareUs = 0.87;
constexpr double kHeadStartUs = 2;  // Of a second product that finds idle SMs.
// A slab of one packed row.
constexpr double kExpandUs = 0.001;
constexpr double kExpandLatencyUs = 0.0045;  // Which the warps share.
constexpr double kPackedTokenUs = 0.0000135;
constexpr double kPackedFeedUs = 0.0005;  // For the room of one token, whatever the rows.

constexpr int kExpandingRegisters = 72;
constexpr int kMostPackedSums = 80;

const Family& gather_family() { return find_family("gather"); }

const char* infeasibility(const Shape& shape, const gpu::Device& device, const Knobs& knobs, bool second) {
  const Plan plan(knobs, shape.kind, second);
  if (knobs.pairs != 0 && shape.pairs() > knobs.pairs) return "it takes fewer tokens";
  if (knobs.pairs != 0 && knobs.spread != 0) return "spreading needs the kernel that sorts";
  if (plan.stage_tiles == 0) return "a stage must hold a whole packed tile";
  if (plan.tokens % knobs.trim != 0) return "trim must divide a tile's tokens";
  if (plan.stages < 2 || plan.launch.shared_bytes > device.shared_per_block)
    return "it needs too much shared memory";
  // Products from registers get no more of those than a thread has at launch.
  const bool fits =
      shape.kind.is_packed()
          ? plan.sums <= std::min(plan.launch_registers - kExpandingRegisters, kMostPackedSums) &&
                !plan.defers
          : plan.sums + (shape.kind.fp8() ? plan.tokens / 2 : 0) <= plan.free_registers;
  return fits ? nullptr : "it needs too many registers";
}

class Model {
 public:
  Model(const Shape& shape, const gpu::Device& device)
      : shape_(shape),
        device_(device),
        counts_(timed_counts(shape)),
        pairs_(timed_load(shape).pairs),
        dram_(device.sustained_bandwidth / 1e6) {
    std::erase(counts_, 0);
  }

  int largest_count() const { return std::ranges::max(counts_); }

  double product_us(const Knobs& knobs, bool second) const {
    const Plan plan(knobs, shape_.kind, second);
    const int n = second ? shape_.hidden : shape_.up_outputs();
    const int k = second ? shape_.intermediate : shape_.hidden;
    const int input_bytes = shape_.kind.fp8() ? 1 : 2;
    const int grain = plan.halves_tokens ? plan.tokens / 2 : knobs.trim;
    double tiles = 0;
    double padded = 0;
    double experts = 0;
    for (const int count : counts_) {
      tiles += ceil_div(count, plan.tokens);
      padded += ceil_div(count, grain) * grain;
      experts += count > plan.tokens && !shape_.kind.is_packed() ? 1 + kSharedWeights : 1;
    }
    const double tokens = padded / tiles;
    const double units = plan.rows * tokens / kUnitTile;
    const double slabs = ceil_div(k * input_bytes, knobs.slabs * gather::kSlabBytes) * knobs.slabs;
    const double waves = tiles * ceil_div(n, plan.rows) / device_.sms;
    const double warps = 4 * plan.consumers * std::clamp<double>(waves, 1, knobs.blocks);
    const double busy_us =
        slabs * slab_us(plan, tokens, warps) + kStoreUs * units * (plan.defers ? 0.5 : 1) + kJobUs;
    const double job_bytes = 1.0 * plan.rows * k * shape_.weight_bytes();
    const double in_flight = job_bytes / slabs * knobs.slabs * (plan.stages - 1) * knobs.blocks;
    const double job_us = std::max(busy_us, job_bytes / std::min(in_flight / kLatencyUs, kSmBytesPerUs));

    const double row_bytes =
        input_bytes * (shape_.intermediate + (second ? 0 : knobs.spread * shape_.hidden)) +
        (second ? 2 * shape_.hidden : 0);
    const double dram_us = (experts * n * k * shape_.weight_bytes() + pairs_ * row_bytes) / dram_;
    const double both_us =
        std::pow(std::pow(waves * busy_us, kOverlap) + std::pow(dram_us, kOverlap), 1 / kOverlap);
    const double gain_us =
        !second && knobs.lead > 0 ? kHeadStartUs * std::clamp(4 * (1 - waves), 0.0, 1.0) : 0;
    return std::max(both_us + kTail * job_us, std::ceil(waves) * job_us) + preparing_us(knobs, plan, k) -
           gain_us;
  }

  double others_us(const Knobs& knobs) const {
    return kChainUs +
           (knobs.pairs == 0                     ? kSortUs
            : knobs.pairs == gather::kBlockPairs ? kBlockSortUs
                                                 : 0) +
           kPassOverBytes * 2 * (pairs_ + shape_.tokens) * shape_.hidden / dram_;
  }

 private:
  // Of an SM that has so many warps to multiply with.
  double slab_us(const Plan& plan, double tokens, double warps) const {
    if (shape_.kind.is_packed())
      return plan.rows * (kExpandUs + kExpandLatencyUs / warps + kPackedTokenUs * tokens) +
             kPackedFeedUs * plan.tokens;
    // A lone warpgroup leaves the tensor cores idle while it applies FP8's scales.
    const double promotion = !shape_.kind.fp8() ? 1 : warps < 8 ? 2 * kPromotion : kPromotion;
    const double fed_us = kTensorUs * plan.rows * tokens / kUnitTile * promotion +
                          kFeedUs * (plan.rows + tokens * (plan.input_by_tma ? 1 : kGathering));
    return fed_us * (1 + kStarving / std::pow((plan.stages - 1) * plan.launch.blocks, 2));
  }

  double preparing_us(const Knobs& knobs, const Plan& plan, int k) const {
    if (plan.launch.prepared == 0) return 0;
    const double read = plan.second ? pairs_ : shape_.tokens;
    const double written = knobs.spread != 0 ? pairs_ : read;
    return kPrepareUs + kPassOverBytes * k * (2 * read + (shape_.kind.fp8() ? 1 : 2) * written) / dram_;
  }

  const Shape& shape_;
  const gpu::Device& device_;
  std::vector<int> counts_;  // Of the experts that have any.
  double pairs_;
  double dram_;  // Bytes in a microsecond.
};

// The knobs that both products share.
std::vector<Knobs> chains_for(const Shape& shape, int largest_count) {
  std::vector<Knobs> chains;
  const int few_pairs = shape.pairs() <= kMoeWarpPairs ? kMoeWarpPairs : gather::kBlockPairs;
  for (const int pairs : {few_pairs, 0}) {
    const int lead = pairs == 0 ? 0 : shape.kind.is_packed() ? 2 : 4;
    if (shape.kind.is_packed()) {
      for (const int blocks : {2, 4}) {
        // The few jobs of a few tokens need the finer tiles to keep all SMs expanding.
        if (blocks == 4 || pairs != kMoeWarpPairs)
          chains.push_back({.pairs = pairs, .slabs = 4, .blocks = blocks, .lead = lead});
      }
    } else if (largest_count <= 128) {
      for (const int slabs : {2, 4}) chains.push_back({.pairs = pairs, .slabs = slabs, .lead = lead});
      chains.push_back({.pairs = pairs, .slabs = 2, .blocks = 2, .lead = lead});
    }
  }
  if (shape.kind.is_packed()) {
    chains.push_back({.trim = 32, .slabs = 2});
    chains.push_back({.slabs = 4, .lead = 2});
    return chains;
  }
  for (const int spread : {0, 1}) {
    for (const int defer : {0, 1}) {
      if (largest_count > 32 && (defer == 0 || !shape.kind.fp8()))
        chains.push_back({.spread = spread, .defer = defer});
    }
  }
  return chains;
}

struct Tile {
  int rows;
  int tokens;
  double us;
};

// The best few for one product.
std::vector<Tile> tiles_for(const Shape& shape, const gpu::Device& device, const Model& model, Knobs knobs,
                            bool second) {
  constexpr size_t kKept = 3;
  // A call's routing may be less even than the one that is timed.
  const int enough = std::min(2 * model.largest_count(), shape.tokens);
  std::vector<Tile> tiles;
  for (const int rows : {64, 128, 256}) {
    if (rows * knobs.slabs < 128) continue;  // DRAM is slower with such small loads.
    for (const int tokens : {16, 32, 64, 96, 112, 128, 160}) {
      if (tokens < std::min(enough, 64) && !(shape.kind.is_packed() && knobs.blocks > 1)) continue;
      (second ? knobs.down_rows : knobs.up_rows) = rows;
      (second ? knobs.down_tokens : knobs.up_tokens) = tokens;
      if (infeasibility(shape, device, knobs, second) == nullptr)
        tiles.push_back({rows, tokens, model.product_us(knobs, second)});
      if (tokens >= std::max(enough, knobs.trim)) break;
    }
  }
  std::ranges::stable_sort(tiles, {}, &Tile::us);
  tiles.resize(std::min(tiles.size(), kKept));
  return tiles;
}

}  // namespace

const char* gather_cannot_run(const Shape& shape, const gpu::Device& device, const Config& config) {
  if (config.family != &gather_family()) return nullptr;
  const char* reason = infeasibility(shape, device, knobs_of<Knobs>(config), false);
  return reason != nullptr ? reason : infeasibility(shape, device, knobs_of<Knobs>(config), true);
}

std::vector<Candidate> rank_gather(const Shape& shape, const gpu::Device& device) {
  if (!runs_on(gather_family(), device.compute)) {
    fail(Cause::kUnavailable,
         "{} has compute capability {}.{}; a mixture of experts needs 9.0, as in an H100 or H200",
         device.name, device.compute / 10, device.compute % 10);
  }
  const Model model(shape, device);
  std::vector<Candidate> ranked;
  for (Knobs knobs : chains_for(shape, model.largest_count())) {
    const std::vector<Tile> downs = tiles_for(shape, device, model, knobs, true);
    for (const Tile& up : tiles_for(shape, device, model, knobs, false)) {
      for (const Tile& down : downs) {
        std::tie(knobs.up_rows, knobs.up_tokens, knobs.down_rows, knobs.down_tokens) =
            std::tie(up.rows, up.tokens, down.rows, down.tokens);
        ranked.push_back({config_of(gather_family(), knobs), up.us + down.us + model.others_us(knobs)});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  return ranked;
}

Profile gather_profile(const Shape& shape, const gpu::Device& device, const Config& config) {
  if (config.family != &gather_family()) return {};
  const Model model(shape, device);
  const auto knobs = knobs_of<Knobs>(config);
  const double up_us = model.product_us(knobs, false);
  const double down_us = model.product_us(knobs, true);
  Profile found{.predicted_us = up_us + down_us + model.others_us(knobs)};
  found.add("up_share", up_us / found.predicted_us);
  found.add("down_share", down_us / found.predicted_us);
  found.add_log("largest_over_up", 1.0 * model.largest_count() / knobs.up_tokens);
  found.add_log("largest_over_down", 1.0 * model.largest_count() / knobs.down_tokens);
  found.add_log("up_stages", Plan(knobs, shape.kind, false).stages);
  found.add_log("down_stages", Plan(knobs, shape.kind, true).stages);
  return found;
}

Config general_gather_config() {
  return config_of(gather_family(), Knobs{.up_tokens = 64, .down_tokens = 64, .slabs = 2});
}

}  // namespace tilehound::moe
