// Which configs of the SIMT family are feasible, and how long they should take.
//
// The times come from counting instructions and bytes. They are good for ordering configs and no more.
#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>

#include "gemm/simt/plan.h"
#include "knobs/simt.hpp"
#include "ops/gemm/block_model.hpp"
#include "ops/gemm/schedule.hpp"

namespace tilehound::simt {
namespace {

using gemm::Query;
using Timed = gemm::TimedKnobs<Knobs>;

// ---- Feasibility

constexpr int kMostDataRegisters = 208;
constexpr int kMostPasses = 24;  // The compiler works out addresses ahead of their loads.

int held_registers(const OperandPlan& operand) {
  return operand.async || operand.stages == 0 ? 0 : operand.passes() * operand.piece;
}

// Accumulators, two slices of operands, and elements on their way to shared memory.
int data_registers(const Knobs& knobs, const Plan& plan) {
  const int slice = plan.tensor_cores ? 2 * knobs.thread_m + knobs.thread_n : knobs.thread_m + knobs.thread_n;
  const int addresses = knobs.stages == 0 ? 4 * slice : 0;
  return knobs.thread_m * knobs.thread_n + 2 * slice + held_registers(plan.a) + held_registers(plan.b) +
         addresses;
}

const char* why_infeasible(const Query& query, const Knobs& knobs) {
  const gemm::Shape& shape = query.shape;
  if (const char* reason = contradiction(knobs, shape.kind)) return reason;
  const Plan plan = make_plan(knobs, shape.kind);
  // Tensor cores leave the compiler less choice of registers, and a formula then finds too few.
  const bool cramped = plan.tensor_cores && (!shape.kind.formula.empty() || knobs.thread_m > 8);
  if (data_registers(knobs, plan) > kMostDataRegisters - (cramped ? 32 : 0))
    return "it needs too many registers";
  if (knobs.stages > 0 && plan.a.passes() + plan.b.passes() > kMostPasses) {
    return "each thread would have too many loads in a step";
  }
  return gemm::launch_obstacle(query, make_launch(knobs, shape.kind));
}

// ---- Time

constexpr double kFinishUs = 2;
constexpr double kLoadLatency = 900;  // Cycles.
constexpr double kSchedulers = 4;

double overlapped(std::initializer_list<double> times) { return gemm::side_by_side(times, 0.1); }

// An A100's schedulers take two cycles over an FFMA.
double ffma_cycles(const gpu::Device& device) { return device.compute == 80 ? 2 : 1; }

double cycles_per_us(const gpu::Device& device) { return device.compute == 80 ? 1400 : 1850; }

int blocks_on_sm(const Query& query, const Knobs& knobs, const Plan& plan) {
  if (knobs.persistent != 0) return 1;
  // The assembler's count varies, and a block less than was expected costs a whole wave.
  constexpr int kSpareRegisters = 12;
  return gemm::resident_blocks(query.device, plan.threads, data_registers(knobs, plan) + kSpareRegisters,
                               4 * (plan.a.floats() + plan.b.floats()));
}

// What one k-block asks of one warp.
struct Demand {
  double instructions = 0;
  double pipe_cycles = 0;  // In L1 and shared memory, which all warps of an SM share.
};

// `count` elements for each of `lanes` lanes, for every value of K.
Demand reading(const OperandPlan& operand, int count, int lanes) {
  if (operand.stages == 0) {
    return {3.0 * count * operand.depth, 1.0 * count * operand.depth * (operand.k_major ? lanes : 1)};
  }
  const double reads = ceil_div(count, kVector) * operand.depth;
  return {reads, reads * (count >= kVector ? 2 : 1)};
}

Demand loading(const OperandPlan& operand) {
  if (operand.stages == 0) return {};
  const double stores = operand.k_major ? operand.piece : 1;
  const double lines = operand.k_major ? 1.0 * kWarpSize / operand.pieces_in_row() : operand.piece;
  const bool conflicts = operand.k_major && operand.stride == operand.side;
  return {operand.passes() * (5 + (operand.async ? 0 : stores)),
          operand.passes() * (lines + operand.piece * (conflicts ? operand.pieces_in_row() : 1))};
}

// A block's k-block, in cycles: how long it keeps an SM busy, and how long it takes with the SM to itself.
struct KBlock {
  double busy = 0;
  double alone = 0;
};

KBlock k_block_of(const Query& query, const Knobs& knobs, const Plan& plan) {
  constexpr double kLoopInstructions = 45;
  // Fitted to an H200: conflicts between register banks, and a loop that outgrows the instruction cache.
  const int outputs = knobs.thread_m * knobs.thread_n;
  const double conflicts = (knobs.thread_n > 8 ? 1.03
                            : outputs < 64     ? 1.25
                                               : 1.08) *
                           (outputs * knobs.tile_k > 1024 ? 1.1 : 1);
  const double warps = 1.0 * plan.threads / kWarpSize;
  const double products = 1.0 * outputs * knobs.tile_k;
  const double multiplying =
      plan.tensor_cores ? products / 3.5 : products * ffma_cycles(query.device) * conflicts;
  // With both operands on cp.async and nothing to transpose, the assembler orders a large tile's loop worse.
  const bool only_copies = plan.a.async && plan.b.async && knobs.async == kAsyncUntransposed && outputs > 64;
  Demand demand{.instructions =
                    multiplying * (knobs.unroll != 0 && !only_copies ? 1 : 1.05) + kLoopInstructions};
  const double read_share = plan.tensor_cores ? 0.25 : 1;
  for (const Demand read : {reading(plan.a, knobs.thread_m, 4), reading(plan.b, knobs.thread_n, 8)}) {
    demand.instructions += read.instructions * read_share;
    demand.pipe_cycles += read.pipe_cycles * read_share;
  }
  double burst = 0;
  for (const Demand load : {loading(plan.a), loading(plan.b)}) {
    demand.instructions += load.instructions;
    burst += warps * load.pipe_cycles;
  }

  const auto lines = static_cast<double>(std::min<int64_t>(knobs.tile_m, query.shape.m) +
                                         std::min<int64_t>(knobs.tile_n, query.shape.n));
  const double l2 = lines * knobs.tile_k * size_of(query.shape.kind.in) / gemm::kL2BytesPerSmCycle;
  const double busy =
      overlapped({demand.instructions * warps / kSchedulers, demand.pipe_cycles * warps + burst, l2});
  // A warp that is alone on its scheduler has nobody to fill its stalls, and all wait to issue long runs of
  // copies.
  const double working =
      std::max(busy, demand.instructions * 1.25) + burst * (knobs.async == kAsyncBoth ? 0.4 : 0.1);
  const int ahead = std::min(plan.a.stages, plan.b.stages) - 1;
  return {busy, ahead > 0 ? std::max(working, kLoadLatency / ahead + 0.2 * working) : working + kLoadLatency};
}

gemm::Division divide_call(const Query& query, const Knobs& knobs) {
  const gemm::Shape& shape = query.shape;
  const int64_t resident =
      int64_t{blocks_on_sm(query, knobs, make_plan(knobs, shape.kind))} * query.device.sms;
  return gemm::divide(make_launch(knobs, shape.kind), shape.m, shape.n, shape.k, shape.batch, resident);
}

double time_us(const Query& query, const Knobs& knobs) {
  const gemm::Shape& shape = query.shape;
  const Plan plan = make_plan(knobs, shape.kind);
  const int64_t blocks = blocks_on_sm(query, knobs, plan);
  const gemm::Division division = divide_call(query, knobs);
  const KBlock k_block = k_block_of(query, knobs, plan);
  const double tile_bytes =
      4.0 * knobs.tile_n * static_cast<double>(std::min<int64_t>(knobs.tile_m, shape.m));
  const double store = tile_bytes / gemm::kL2BytesPerSmCycle;

  // The busiest SM's cycles for so many work tiles of so many k-blocks.
  const auto cycles = [&](int64_t work_tiles, int64_t k_blocks) {
    const double busy = static_cast<double>(k_blocks) * k_block.busy + store;
    const double alone = kLoadLatency + static_cast<double>(k_blocks) * k_block.alone + store;
    return gemm::in_waves(work_tiles, query.device.sms, blocks, [&](int64_t together) {
      // A warp stays with its scheduler, so the one with the most warps ends last.
      const double on_scheduler = static_cast<double>(together * plan.threads) / kWarpSize / kSchedulers;
      const double uneven = on_scheduler > 1 ? std::ceil(on_scheduler) / on_scheduler : 1;
      return std::max(alone, static_cast<double>(together) * busy * uneven + kLoadLatency);
    });
  };
  const int64_t parts = division.cut_tiles * division.parts;
  const double sm_us = (cycles(division.tiles - division.cut_tiles, division.steps) +
                        cycles(parts, ceil_div(division.steps, division.parts))) /
                       cycles_per_us(query.device);

  const auto m = static_cast<double>(shape.m);
  const auto n = static_cast<double>(shape.n);
  const double bytes =
      ((m + n) * static_cast<double>(shape.k) * size_of(shape.kind.in) + m * n * size_of(shape.kind.out)) *
      static_cast<double>(shape.batch);
  const double finish_us = parts == 0 ? 0
                                      : kFinishUs + static_cast<double>(parts) * store / query.device.sms /
                                                        cycles_per_us(query.device);
  return gemm::kBlockLaunchUs + overlapped({sm_us, 1e6 * bytes / (0.9 * query.device.sustained_bandwidth)}) +
         finish_us;
}

// ---- The search space

// The widest loads and stores that the call allows; they are never slower.
Knobs widest_knobs(const Query& query) {
  const gemm::Shape& shape = query.shape;
  const auto load = [&](int alignment) {
    return alignment >= 16 && size_of(shape.kind.in) == 4 ? kVector : 1;
  };
  const auto stores = [&](int width) {
    return shape.n % width == 0 && query.alignment.d >= width * size_of(shape.kind.out);
  };
  return {.load_a = load(query.alignment.a),
          .load_b = load(query.alignment.b),
          .store = stores(kVector) ? kVector
                   : stores(2)     ? 2
                                   : 1,
          .persistent = static_cast<int>(query.constraints.sms > 0)};
}

// Every tile, and way to share it among threads, that is worth timing.
std::vector<Knobs> blocks_for(const Query& query) {
  std::vector<Knobs> blocks;
  Knobs knobs = widest_knobs(query);
  for (knobs.tile_n = 16; knobs.tile_n <= 256; knobs.tile_n *= 2) {
    for (knobs.tile_m = 16; knobs.tile_m <= 256; knobs.tile_m *= 2) {
      if (knobs.tile_m >= std::max<int64_t>(64, 2 * query.shape.m)) continue;
      if (knobs.tile_n >= std::max<int64_t>(64, 2 * query.shape.n)) continue;
      for (const auto& [rows, columns] :
           {std::pair{2, 4}, {4, 4}, {4, 8}, {8, 4}, {8, 8}, {8, 16}, {16, 8}}) {
        // TF32's largest come within a register or two of spilling, and a first choice has to compile.
        if (query.shape.kind.in == Dtype::kTf32 && rows * columns > 64) continue;
        knobs.thread_m = rows;
        knobs.thread_n = columns;
        if (contradiction(knobs, query.shape.kind) == nullptr) blocks.push_back(knobs);
      }
    }
  }
  return blocks;
}

// The best k-block, pipeline and, if `cut`, parts for a block.
std::optional<Timed> complete(const Query& query, Knobs knobs, bool cut) {
  std::optional<Timed> best;
  knobs.pdl = static_cast<int>(query.device.compute >= 90 && (cut || query.mode == Mode::kOffline));
  for (const int tile_k : {16, 8, 32}) {
    if (knobs.thread_m * knobs.thread_n * tile_k > 2048) continue;
    knobs.tile_k = tile_k;
    for (const auto& [async, stages] : {std::pair{kAsyncUntransposed, 3}, {kAsyncNone, 2}, {kAsyncBoth, 4}}) {
      knobs.async = async;
      knobs.stages = stages;
      for (knobs.max_parts = cut ? 2 : 1; knobs.max_parts <= (cut ? 128 : 1); knobs.max_parts *= 2) {
        if (why_infeasible(query, knobs) != nullptr) break;
        const int64_t made = divide_call(query, knobs).parts;
        if (cut && made == 1) break;
        if (const double us = time_us(query, knobs); !best || us < best->us) best = Timed{knobs, us};
        if (made < knobs.max_parts) break;  // A higher limit would change nothing.
      }
    }
  }
  return best;
}

class SimtModel final : public gemm::Model {
 public:
  const Family& family() const override { return family_; }

  const char* cannot_run(const Query& query, const Config& config) const override {
    return why_infeasible(query, knobs_of<Knobs>(config));
  }

  double predict_us(const Query& query, const Config& config) const override {
    return time_us(query, knobs_of<Knobs>(config));
  }

  void add_traits(const Query& query, const Config& config, Profile& profile) const override {
    const auto knobs = knobs_of<Knobs>(config);
    const Plan plan = make_plan(knobs, query.shape.kind);
    const int blocks = blocks_on_sm(query, knobs, plan);
    const gemm::Division division = divide_call(query, knobs);
    const KBlock k_block = k_block_of(query, knobs, plan);
    const int64_t work_tiles = division.tiles + division.cut_tiles * (division.parts - 1);
    const double waves = static_cast<double>(work_tiles) / blocks / query.device.sms;
    profile.add_log("threads", plan.threads);
    profile.add_log("blocks_per_sm", blocks);
    profile.add_log("registers", data_registers(knobs, plan));
    profile.add_log("waves", waves);
    profile.add("busy_share", waves / std::ceil(waves));
    profile.add_log("steps", 1 + division.steps);
    profile.add_log("cut_parts", division.parts);
    profile.add("cut_share", static_cast<double>(division.cut_tiles) / static_cast<double>(division.tiles));
    profile.add("busy_alone", k_block.busy / k_block.alone);
  }

  // 16-bit inputs are only for the ladder: tensor cores are always faster.
  std::vector<Candidate> propose(const Query& query, size_t count) const override {
    if (size_of(query.shape.kind.in) != 4) return {};
    const auto found =
        gemm::fastest_blocks(family_, blocks_for(query), count,
                             [&](const Knobs& block, bool cut) { return complete(query, block, cut); });
    if (!found.empty()) return found;
    // Only a D that is larger than any GPU's memory has too many of the largest tiles.
    return {{config_of(family_, widest_knobs(query)), time_us(query, widest_knobs(query))}};
  }

  std::vector<Config> neighbours(const Query& query, const Config& config) const override {
    const auto knobs = knobs_of<Knobs>(config);
    std::vector<Knobs> found;
    const auto vary = [&](int Knobs::*knob, std::initializer_list<int> values) {
      for (const int value : values) found.emplace_back(knobs).*knob = value;
    };
    const auto pipeline = [&](int async, int stages) {
      vary(&Knobs::async, {async});
      found.back().stages = stages;
    };
    const GemmKind& kind = query.shape.kind;
    if (kind.in == Dtype::kTf32) {
      pipeline(kAsyncBoth, 4);
      Knobs& largest = found.back();
      std::tie(largest.tile_m, largest.tile_n, largest.tile_k, largest.thread_m, largest.thread_n) =
          std::tuple{256, 128, 16, 8, 16};
    }
    vary(&Knobs::tile_k, {knobs.tile_k / 2, knobs.tile_k * 2});
    pipeline(kAsyncNone, 2);
    if (kind.a_k_major || kind.b_k_major) pipeline(kAsyncBoth, 3);
    if (!kind.a_k_major || !kind.b_k_major) pipeline(kAsyncUntransposed, 3);
    if (knobs.max_parts > 1) vary(&Knobs::max_parts, {knobs.max_parts / 2, knobs.max_parts * 2});
    // The stores also decide which registers the compiler gives the accumulators.
    vary(&Knobs::store, {knobs.store / 2});
    vary(&Knobs::unroll, {1 - knobs.unroll});
    vary(&Knobs::pdl, {1 - knobs.pdl});
    if (knobs.async != kAsyncNone) vary(&Knobs::stages, {2, 3, 4});
    if (query.shape.m > int64_t{8} * knobs.tile_m) vary(&Knobs::band, {4, 16});
    return mapped(found, [&](const Knobs& next) { return config_of(family_, next); });
  }

 private:
  const Family& family_ = find_family("simt");
};

}  // namespace
}  // namespace tilehound::simt

namespace tilehound::gemm {

const Model& simt_model() {
  static const simt::SimtModel model;
  return model;
}

Config simt_general_config() {
  return config_of(
      simt_model().family(),
      simt::Knobs{
          .tile_m = 64, .tile_n = 64, .thread_m = 4, .thread_n = 8, .load_a = 1, .load_b = 1, .store = 1});
}

}  // namespace tilehound::gemm
