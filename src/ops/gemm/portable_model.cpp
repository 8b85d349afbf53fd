// Which configs of the portable family are feasible, and how long they should take.
//
// The register counts come from compiling. The times are estimates from the hardware's structure, good for
// ordering configs and no more.
#include <algorithm>
#include <cmath>
#include <optional>

#include "gemm/portable/plan.h"
#include "knobs/portable.hpp"
#include "ops/gemm/block_model.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/schedule.hpp"

namespace tilehound::portable {
namespace {

using gemm::Query;
using Timed = gemm::TimedKnobs<Knobs>;

// A config with what follows from it.
struct Design {
  Design(const Knobs& knobs, const GemmKind& kind)
      : knobs(knobs), plan(make_plan(knobs, kind)), launch(make_launch(knobs, kind)) {}

  Knobs knobs;
  Plan plan;
  GemmLaunch launch;
};

// ---- Feasibility

// What a thread can take on within its 255 registers. The compiler works out addresses ahead of their loads,
// so a long run of loads can spill too.
struct Limits {
  int data_registers = 0;
  int pieces = 0;
};

Limits limits_of(const Plan& plan, const gpu::Device& device) {
  if (plan.warp_m < kMaxWarpSide || plan.warp_n < kMaxWarpSide) return {192, 40};
  return device.compute < 100 ? Limits{208, 24} : Limits{192, 16};
}

int pieces_per_thread(const Plan& plan) {
  return plan.a.pieces_per_thread(plan.threads) + plan.b.pieces_per_thread(plan.threads);
}

// Accumulators, two slices of fragments, and elements on their way to shared memory.
int data_registers(const Plan& plan) {
  const auto held = [&](const OperandPlan& operand) {
    return operand.through_registers() ? operand.piece() * operand.pieces_per_thread(plan.threads) : 0;
  };
  const int fragments = (plan.warp_m + plan.warp_n) / kFragment;
  return plan.warp_m * plan.warp_n / kWarpSize + 2 * 4 * fragments + held(plan.a) + held(plan.b);
}

const char* why_infeasible(const Query& query, const Design& design) {
  const auto& [knobs, plan, launch] = design;
  const gemm::Shape& shape = query.shape;
  if (size_of(shape.kind.in) != 2) return "it takes only 16-bit inputs";
  if (!plan.warps_fit()) return "each warp needs 16 to 64 of the tile's rows and columns";
  if (knobs.max_parts > 1 && (shape.kind.gated() || shape.kind.grouped))
    return "groups and gated pairs are not cut along K";
  if (shape.kind.gated() && knobs.store > 1) return "a gated pair is stored one element at a time";
  if (plan.b.run == 1 && plan.threads * plan.b.piece() < 2 * plan.b.inner)
    return "a pass of loads must cover a gate and its up";
  const Limits limits = limits_of(plan, query.device);
  if (data_registers(plan) > limits.data_registers) return "it needs too many registers";
  if (pieces_per_thread(plan) > limits.pieces) return "each thread would have too many loads in a step";
  return gemm::launch_obstacle(query, launch);
}

// ---- Time

constexpr double kCyclesPerUs = 1700;
constexpr double kDependentLaunchGainUs = 0.3;  // When the kernel before is one that allows it.
constexpr double kLoadLatencyUs = 0.5;
constexpr double kSectorBytes = 32;
constexpr double kDramShare = 0.9;  // Of the sustained bandwidth.

double overlapped(std::initializer_list<double> times) { return gemm::side_by_side(times, 0.12); }

// Where a GPU has newer tensor instructions, mma.sync gets only a part of their rate.
double mma_flops_per_us(const gpu::Device& device) {
  double share = 1;
  if (device.compute == 90) share = 0.68;
  if (device.compute >= 100 && device.compute < 120) share = 0.38;
  return share * device.sustained_flops * 1e-6;
}

double tensor_us(const Query& query) {
  const gemm::Shape& shape = query.shape;
  return 2.0 * static_cast<double>(shape.m * shape.n) * static_cast<double>(shape.k * shape.matrices()) /
         mma_flops_per_us(query.device);
}

int blocks_on_sm(const Design& design, const gpu::Device& device) {
  return gemm::resident_blocks(device, design.plan.threads, data_registers(design.plan),
                               design.launch.shared_bytes);
}

// What one k-block of one operand asks of an SM.
struct LoadCost {
  double pipe_cycles = 0;   // In the load-store pipeline, which ldmatrix uses too.
  double instructions = 0;  // Over all warps.
  double l2_bytes = 0;
};

// `filled` is the share of the tile that lies inside the matrix.
LoadCost load_cost(const OperandPlan& operand, double filled) {
  const double warp_pieces = static_cast<double>(operand.inner) * operand.outer / operand.piece() / kWarpSize;
  // A narrow load moves less and costs nearly as much. Through registers, a piece is two loads and a store.
  const double cycles = operand.through_registers() ? 6.0 : 3.0 + operand.load_bytes / 8.0;
  // Rows that need narrow loads straddle sectors.
  const double waste = (operand.load_bytes < 16 ? kSectorBytes : kSectorBytes / 4) / (operand.inner * 2);
  return {.pipe_cycles = warp_pieces * cycles,
          .instructions = warp_pieces * (operand.through_registers() ? 8 : 4),
          .l2_bytes = operand.stage_bytes() * filled * (1 + waste)};
}

// A part of a block's work: how long it keeps an SM busy, and how long it takes with the SM to itself.
struct Phase {
  double busy_us = 0;
  double alone_us = 0;
};

double filled(int64_t extent, int tile) { return std::min(1.0, static_cast<double>(extent) / tile); }

Phase k_block_phase(const Query& query, const Design& design) {
  constexpr double kLoopInstructions = 50;
  constexpr double kSliceLatencyCycles = 35;
  constexpr double kSchedulers = 4;
  const auto& [knobs, plan, launch] = design;
  const LoadCost a = load_cost(plan.a, filled(query.shape.m, knobs.tile_m));
  const LoadCost b = load_cost(plan.b, filled(query.shape.n, knobs.tile_n));
  const int slices = knobs.tile_k / kFragment;
  const int fragments = knobs.warps * slices * (plan.warp_m + plan.warp_n) / kFragment;

  const double flops = 2.0 * knobs.tile_m * knobs.tile_n * knobs.tile_k;
  const double tensor = flops * query.device.sms / mma_flops_per_us(query.device) * kCyclesPerUs;
  const double pipe = 4.0 * fragments + a.pipe_cycles + b.pipe_cycles;
  const double issue = (a.instructions + b.instructions + knobs.warps * kLoopInstructions) / kSchedulers;
  const double l2 = (a.l2_bytes + b.l2_bytes) / gemm::kL2BytesPerSmCycle;

  // A warp starts its loads and multiplies in turn. Only another warp of its scheduler can hide the one under
  // the other.
  const double warps_on_scheduler = knobs.warps / kSchedulers;
  const double loading = std::max(issue / std::min(1.0, warps_on_scheduler), a.pipe_cycles + b.pipe_cycles);
  const double multiplying =
      std::max(tensor / std::min(1.0, warps_on_scheduler), slices * kSliceLatencyCycles);
  const double in_turn = multiplying + loading / std::max(1.0, warps_on_scheduler);
  const int k_blocks_ahead = std::min(plan.a.stages, plan.b.stages) - 1;
  const double waiting = (kLoadLatencyUs * kCyclesPerUs + loading) / k_blocks_ahead;
  return {.busy_us = overlapped({tensor, pipe, issue, l2}) / kCyclesPerUs,
          .alone_us = overlapped({in_turn, waiting}) / kCyclesPerUs};
}

Phase store_phase(const Query& query, const Design& design) {
  constexpr double kCyclesForStore = 32;  // Of one warp.
  const Knobs& knobs = design.knobs;
  const GemmKind& kind = query.shape.kind;
  const double rows = std::max<double>(kFragment, knobs.tile_m * filled(query.shape.m, knobs.tile_m));
  const double warp_us = rows * knobs.tile_n / (kWarpSize * knobs.store) * kCyclesForStore *
                         (kind.reads_c ? 2 : 1) / kCyclesPerUs;
  const double waits = kind.reads_c ? design.plan.warp_m / kFragment : 0;
  return {.busy_us = warp_us / 4, .alone_us = 2 * warp_us / knobs.warps + waits * kLoadLatencyUs};
}

// Operands that fit in L2 are read once. Otherwise each wave reads the rows and columns that its tiles cover.
double dram_us(const Query& query, const Knobs& knobs, const gemm::Division& division, int64_t resident) {
  const gemm::Shape& shape = query.shape;
  const double batch =
      shape.kind.grouped ? gemm::expected_busy_groups(shape) : static_cast<double>(shape.batch);
  const double m = static_cast<double>(shape.m * shape.matrices()) / batch;
  const auto n = static_cast<double>(shape.n);
  const double line_bytes = 2.0 * static_cast<double>(shape.k);
  double read = (m + n) * line_bytes;
  if (read > 0.5 * static_cast<double>(query.device.l2_bytes)) {
    const auto tiles = static_cast<double>(division.rows * division.columns);
    const double wave = std::min(tiles, static_cast<double>(resident));
    const double columns = std::min(static_cast<double>(division.columns),
                                    wave / static_cast<double>(std::min<int64_t>(knobs.band, division.rows)));
    const double lines = std::min(m, wave / columns * knobs.tile_m) + std::min(n, columns * knobs.tile_n);
    read = std::max(read, tiles / wave * lines * line_bytes);
  }
  const double written = m * n * size_of(shape.kind.out) * (shape.kind.reads_c ? 2 : 1);
  return (read + written) * batch / (kDramShare * query.device.sustained_bandwidth * 1e-6);
}

// The second kernel: its launch, the parts' way to L2 and back, and a wait for every round of loads.
double finish_us(const Query& query, const Knobs& knobs, const gemm::Division& division) {
  if (division.cut_tiles == 0) return 0;
  const auto parts = static_cast<double>(division.parts);
  const double bytes = static_cast<double>(division.cut_tiles) * parts * 4 * knobs.tile_m * knobs.tile_n *
                       filled(query.shape.m, knobs.tile_m);
  return (knobs.pdl != 0 ? 1.3 : 1.9) +
         2 * bytes / (gemm::kL2BytesPerSmCycle * kCyclesPerUs * query.device.sms) +
         std::ceil(parts / (kFinishLoads * finish_lanes(knobs))) * kLoadLatencyUs / 2;
}

gemm::Division divide_call(const Query& query, const Design& design) {
  const int64_t resident = int64_t{blocks_on_sm(design, query.device)} * query.device.sms;
  return gemm::expected_division(design.launch, query.shape, resident);
}

double time_us(const Query& query, const Design& design) {
  const int64_t sms = query.device.sms;
  const int64_t blocks = blocks_on_sm(design, query.device);
  const gemm::Division division = divide_call(query, design);
  const Phase k_block = k_block_phase(query, design);
  const Phase store = store_phase(query, design);

  // The busiest SM's time for so many work tiles of so many k-blocks. One wait brings in all of a tile's
  // first k-blocks.
  const auto tiles_us = [&](int64_t work_tiles, int64_t k_blocks) {
    const auto count = static_cast<double>(k_blocks);
    const double waited = std::min<double>(count, std::min(design.plan.a.stages, design.plan.b.stages) - 1);
    const Phase tile{.busy_us = count * k_block.busy_us + store.busy_us,
                     .alone_us = kLoadLatencyUs + waited * k_block.busy_us +
                                 (count - waited) * std::max(k_block.busy_us, k_block.alone_us) +
                                 store.alone_us};
    return gemm::in_waves(work_tiles, sms, blocks, [&](int64_t together) {
      return overlapped({tile.alone_us, static_cast<double>(together) * tile.busy_us});
    });
  };
  const double sm_us =
      tiles_us(division.tiles - division.cut_tiles, division.steps) +
      tiles_us(division.cut_tiles * division.parts, ceil_div(division.steps, division.parts));

  // After an ordinary kernel, a dependent launch costs time instead of saving it.
  const double gain = design.knobs.pdl * kDependentLaunchGainUs * (query.mode == Mode::kOffline ? 1 : -0.5);
  return gemm::kBlockLaunchUs - gain +
         overlapped({sm_us, dram_us(query, design.knobs, division, blocks * sms)}) +
         finish_us(query, design.knobs, division);
}

// ---- The search space

// The widest loads and stores that the call allows; they are never slower.
Knobs widest_knobs(const Query& query) {
  const gemm::Shape& shape = query.shape;
  const bool pairs =
      !shape.kind.gated() && shape.n % 2 == 0 && query.alignment.d >= 2 * size_of(shape.kind.out);
  return {.load_a = query.alignment.a, .load_b = query.alignment.b, .store = pairs ? 2 : 1};
}

// A tile that is twice as long as the matrix has nothing over the next smaller one. 32 always stays:
// it is the least step, and two warps need it.
bool oversized(int tile, int64_t extent) { return tile > 32 && tile >= 2 * extent; }

class PortableModel final : public gemm::Model {
 public:
  const Family& family() const override { return family_; }

  const char* cannot_run(const Query& query, const Config& config) const override {
    return why_infeasible(query, {knobs_of<Knobs>(config), query.shape.kind});
  }

  double predict_us(const Query& query, const Config& config) const override {
    return time_us(query, {knobs_of<Knobs>(config), query.shape.kind});
  }

  std::vector<Candidate> propose(const Query& query, size_t count) const override {
    if (size_of(query.shape.kind.in) != 2) return {};
    const auto found = gemm::fastest_blocks(family_, blocks(query), count, [&](const Knobs& block, bool cut) {
      return best_pipeline(query, block, cut);
    });
    if (!found.empty()) return found;
    // Only a D that is larger than any GPU's memory has too many of the largest tiles. The launcher refuses
    // it.
    return {{gemm::portable_general_config(query.shape.kind, query.device), tensor_us(query)}};
  }

  std::vector<Config> neighbours(const Query& query, const Config& config) const override {
    const auto knobs = knobs_of<Knobs>(config);
    std::vector<Config> configs;
    const auto vary = [&](int Knobs::*knob, std::initializer_list<int> values) {
      for (const int value : values) {
        Knobs next = knobs;
        next.*knob = value;
        configs.push_back(config_of(family_, next));
      }
    };
    const auto halve_and_double = [&](int Knobs::*knob) { vary(knob, {knobs.*knob / 2, knobs.*knob * 2}); };
    vary(&Knobs::pdl, {1 - knobs.pdl});
    if (knobs.load_a > 2 || knobs.load_b > 2) {
      vary(&Knobs::stages,
           {knobs.stages == 4 ? 6 : knobs.stages + 1, knobs.stages == 6 ? 4 : knobs.stages - 1});
    }
    halve_and_double(&Knobs::tile_k);
    halve_and_double(&Knobs::warps);
    vary(&Knobs::max_parts, {knobs.max_parts == 64 ? 16 : knobs.max_parts / 2,
                             knobs.max_parts == 16 ? 64 : knobs.max_parts * 2});
    halve_and_double(&Knobs::tile_m);
    halve_and_double(&Knobs::tile_n);
    if (query.shape.m > int64_t{4} * knobs.tile_m) vary(&Knobs::band, {4, 8, 16});
    return configs;
  }

 private:
  const std::vector<int>& values(std::string_view knob) const {
    return std::ranges::find(family_.knobs, knob, &Knob::name)->values;
  }

  // Every tile and count of warps that is worth timing.
  std::vector<Knobs> blocks(const Query& query) const {
    const gemm::Shape& shape = query.shape;
    std::vector<Knobs> blocks;
    Knobs knobs = widest_knobs(query);
    for (const int tile_m : values("tile_m")) {
      for (const int tile_n : values("tile_n")) {
        if (oversized(tile_m, shape.m) || oversized(tile_n, shape.n)) continue;
        for (const int tile_k : tile_ks_) {
          if (oversized(tile_k, shape.k)) continue;
          for (const int warps : warps_) {
            knobs.tile_m = tile_m;
            knobs.tile_n = tile_n;
            knobs.tile_k = tile_k;
            knobs.warps = warps;
            if (make_plan(knobs, shape.kind).warps_fit()) blocks.push_back(knobs);
          }
        }
      }
    }
    return blocks;
  }

  // The best stages, and parts if `cut`, for a block. Of equals, the fewest.
  std::optional<Timed> best_pipeline(const Query& query, Knobs knobs, bool cut) const {
    std::optional<Timed> best;
    knobs.pdl = static_cast<int>(query.device.compute >= 90 && (cut || query.mode == Mode::kOffline));
    for (const int stages : {2, 3, 4, 6}) {
      knobs.stages = stages;
      for (const int parts : parts_) {
        if ((parts > 1) != cut) continue;
        knobs.max_parts = parts;
        const Design design(knobs, query.shape.kind);
        if (why_infeasible(query, design) != nullptr) return best;
        const int64_t made = divide_call(query, design).parts;
        if (cut && made == 1) break;
        const double us = time_us(query, design);
        if (!best || us < best->us) best = Timed{knobs, us};
        if (made < parts) break;  // A higher limit would change nothing.
      }
      if (knobs.load_a == 2 && knobs.load_b == 2) break;  // Neither operand has more than two stages.
    }
    return best;
  }

  const Family& family_ = find_family("portable");
  const std::vector<int>& tile_ks_ = values("tile_k");
  const std::vector<int>& warps_ = values("warps");
  const std::vector<int>& parts_ = values("max_parts");
};

}  // namespace
}  // namespace tilehound::portable

namespace tilehound::gemm {

const Model& portable_model() {
  static const portable::PortableModel model;
  return model;
}

// Small enough for every GPU and kind, and for several blocks on an SM to hide each other's loads.
Config portable_general_config(const GemmKind& /*kind*/, const gpu::Device& /*device*/) {
  return config_of(portable_model().family(), portable::Knobs{.tile_m = 64,
                                                              .tile_n = 64,
                                                              .tile_k = 32,
                                                              .warps = 4,
                                                              .stages = 2,
                                                              .load_a = 2,
                                                              .load_b = 2,
                                                              .store = 1});
}

}  // namespace tilehound::gemm
