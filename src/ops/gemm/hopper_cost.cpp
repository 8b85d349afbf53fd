#include "ops/gemm/hopper_cost.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/gemm/groups.hpp"
#include "ops/gemm/hopper_step.hpp"

namespace tilehound::hopper {
namespace {

int blocks_in_cluster(const GemmLaunch& launch) {
  return launch.cluster_m * launch.cluster_n * launch.cluster_k;
}

// One config on one problem. Its time is the launch, then the slowest of four resources (one SM, L2, DRAM and
// power), then whatever follows the last product.
class Estimate {
 public:
  Estimate(const gemm::Query& query, const Knobs& knobs, const Plan& plan, const Rates& rates)
      : query_(query), knobs_(knobs), plan_(plan), rates_(rates), work_(division_of(query, plan)) {
    const int size = blocks_in_cluster(plan.launch);
    const int64_t places = query.device.clusters.at(size);
    const int64_t at_once = std::min(work_.clusters, places * blocks_that_fit(plan, query.device));
    blocks_ = real(at_once * size);
    sharing_ = real(ceil_div(at_once, places));
    rounds_ = real(ceil_div(work_.jobs, at_once));
    const double job_steps = real(ceil_div<int64_t>(work_.steps, knobs.split_k));
    steps_ = work_.cut_tiles == 0 ? rounds_ * job_steps
                                  : (rounds_ - 1) * job_steps + real(ceil_div(work_.steps, work_.parts));
    if (plan.launch.blocks_per_sm == 0) {
      rounds_ = real(ceil_div(work_.jobs, places)) / sharing_;
      steps_ = rounds_ * job_steps;
    }
    // Rows past the edge are not loaded.
    tile_m_ = query.shape.kind.grouped ? knobs.tile_m : std::min<double>(knobs.tile_m, m_);
    tile_n_ = std::min<double>(knobs.tile_n, n_);
    if (query.shape.kind.grouped) measure_groups();
  }

  double total_us() const {
    const double l2 = l2_bytes();
    const double dram = dram_bytes();
    // Many short pieces of rows come more slowly than a few long ones.
    const double scatter = 1 + rates_.dram_scatter * std::max(tile_m_, tile_n_) / knobs_.tile_k;
    const double dram_us = (scatter + untrained_dram_share()) * dram /
                           (rates_.dram_share * query_.device.sustained_bandwidth * 1e-6);
    // DRAM reaches its rate only if the rings have enough bytes on their way.
    const double waits = rates_.dram_latency * std::max(0.0, steps_ / knobs_.stages - 1);
    const double shared = soft_max(std::max(l2 / rates_.l2_rate, hot_line_us()),
                                   soft_max(dram_us, waits, rates_.dram_softness), rates_.softness);
    // The first stage competes with the rest of the first lap.
    const double ramp = rates_.ramp * dram_us * std::min(1.0, knobs_.stages / steps_);
    const double busy = sm_us();
    const double slowdown = std::pow(std::max(1.0, power_us(l2, dram) / busy), rates_.throttling);
    const double work = soft_max(ramp + busy * slowdown, shared, rates_.softness);
    return launch_us() + quantising_us() + first_load_us() + work + last_store_us() + reduction_us();
  }

  void add_traits(Profile& profile) const {
    const double total = profile.predicted_us;
    const double l2 = l2_bytes();
    const double dram = dram_bytes();
    profile.add("start_share", (launch_us() + first_load_us()) / total);
    profile.add("sm_share", sm_us() / total);
    profile.add("l2_share", l2 / rates_.l2_rate / total);
    profile.add("hot_line_share", hot_line_us() / total);
    profile.add_flag("splits_sectors", splits_sectors(plan_.a) || splits_sectors(plan_.b));
    profile.add("dram_share", 1e6 * dram / query_.device.sustained_bandwidth / total);
    profile.add("power_share", power_us(l2, dram) / total);
    profile.add("store_share", rounds_ * store_us() * sharing_ / total);
    profile.add("reduction_share", reduction_us() / total);

    const double jobs = real(work_.jobs * blocks_in_cluster(plan_.launch));
    profile.add("blocks_per_sm", blocks_ / query_.device.sms);
    profile.add("busy_share", jobs / (std::ceil(jobs / query_.device.sms) * query_.device.sms));
    profile.add_log("rounds", rounds_);
    profile.add_flag("one_round", rounds_ <= 1);
    profile.add_log("steps", steps_);
    profile.add("laps", std::min(steps_ / knobs_.stages, 4.0));
    profile.add_log("step_us", step_us());
    profile.add_log("cut_parts", work_.parts);
    profile.add_log("cluster", blocks_in_cluster(plan_.launch));
    profile.add_log("band_height", std::min<int64_t>(knobs_.band, work_.rows));
    profile.add_log("wgmma_columns", plan_.columns);
    profile.add("row_blocks", plan_.row_blocks);
    profile.add_log("store_columns", plan_.box_columns);
    profile.add_log("narrowest_box", std::min(plan_.a.box.inner, plan_.b.box.inner));
    profile.add("shared_memory", real(plan_.launch.shared_bytes) / query_.device.shared_per_sm);
    profile.add_flag("room_for_next", has_room_for_next());
    profile.add_flag("moves_registers", plan_.moves_registers);
  }

 private:
  static double real(int64_t value) { return static_cast<double>(value); }

  // A group's last tile is partly empty, unless its tiles are trimmed. They are then of unequal height, and
  // blocks that take them in a fixed order finish unevenly.
  void measure_groups() {
    const double tiles =
        knobs_.cluster_m * gemm::expected_tiles_in_group(query_.shape, knobs_.tile_m * knobs_.cluster_m);
    if (knobs_.trim > 0) {
      tile_m_ = columns_ = std::min<double>(knobs_.tile_m, (m_ + knobs_.trim / 2.0) / tiles);
      const double spare = rates_.unevenness * (knobs_.tile_m / tile_m_ - 1) * knobs_.persistent;
      steps_ *= 1 + std::min(spare, 1.0) / std::sqrt(rounds_);
    }
    multiplied_m_ = tiles * tile_m_;
  }

  bool overlaps() const { return knobs_.pdl != kNextAfterExit && query_.mode == Mode::kOffline; }
  bool has_room_for_next() const { return blocks_that_fit(plan_, query_.device) > sharing_; }

  bool is_hidden() const { return overlaps() && (has_room_for_next() || 2 * blocks_ <= query_.device.sms); }

  double launch_us() const {
    const double cluster = blocks_in_cluster(plan_.launch) > 1 ? rates_.cluster_launch : 0;
    const double blocks = rates_.launch_per_block * blocks_;
    if (!overlaps()) return rates_.launch + cluster + blocks;
    return blocks + (is_hidden() ? rates_.hidden_launch : rates_.overlapped_launch + cluster);
  }

  double first_load_us() const {
    const double gain = is_hidden() && knobs_.prefetch > 0 ? rates_.prefetch_gain : 0;
    const int doublings = std::countr_zero(static_cast<unsigned>(knobs_.cluster_m * knobs_.cluster_n));
    const double past_k = real(work_.steps * knobs_.tile_k) - k_;
    return rates_.first_load - gain + rates_.multicast_latency * doublings +
           rates_.overhang * rounds_ * past_k * (tile_m_ + tile_n_);
  }

  // What the policy learns for 16-bit inputs: DRAM is a little slower with idle SMs, and with shallow stages.
  double untrained_dram_share() const {
    if (size_of(query_.shape.kind.in) == 2) return 0;
    return rates_.idle_sms * std::max(0.0, 1 - blocks_ / query_.device.sms) +
           rates_.shallow_stage * kSlabK / knobs_.tile_k;
  }

  double step_us() const {
    const double in_piece = knobs_.trim > 0 ? tile_m_ / knobs_.trim / knobs_.cluster_n : 1;
    const double boxes = std::max(in_piece * pieces(plan_.a), real(pieces(plan_.b)));
    const double products =
        rates_.cycle * std::max({multiplying_cycles(query_.shape, knobs_, plan_, rates_, columns_, sharing_),
                                 rates_.box_cycles * boxes, quantising_cycles()});

    const double extents = tile_m_ * narrowness(plan_.a) + tile_n_ * narrowness(plan_.b);
    const double loads = sharing_ * 2 * extents * std::min<double>(knobs_.tile_k, k_) / rates_.sm_rate;
    const double busy = soft_max(products, loads, rates_.step_softness);
    if (steps_ <= knobs_.stages) return busy;
    // Only products that stay in flight keep a stage beyond their step.
    const double held =
        plan_.partial_sums > 0 || query_.shape.kind.in == Dtype::kF32 ? rates_.promotion_held : 2;
    const double lap =
        rates_.load_latency + (plan_.transposes ? rates_.transposing_latency : 0) + held * busy / sharing_;
    return soft_max(busy, lap / knobs_.stages * (1 - knobs_.stages / steps_), rates_.lap_softness);
  }

  double quantising_cycles() const { return plan_.quantises ? rates_.quantising_cycles : 0; }

  // From the launch until the first stage could be whole.
  double quantising_us() const {
    if (plan_.quantises) return rounds_ * rates_.quantising_start;
    if (!plan_.has_prepass) return 0;
    return rates_.prepass_latency + 3 * batch_ * m_ * real(query_.shape.k) / rates_.prepass_rate;
  }

  int pieces(const OperandPlan& operand) const {
    return operand.k_major ? knobs_.tile_k / kSlabK : operand.extent / operand.box.inner;
  }

  // TMA and L2 work in lines, so a box with short rows, or rows that straddle lines, costs more for each
  // byte.
  double narrowness(const OperandPlan& operand) const {
    return 1 + rates_.narrow_load * (real(kSlabBytes) / (operand.unit * operand.box.inner) - 1) +
           (splits_sectors(operand)         ? rates_.splitting
            : row_bytes(operand) % 128 != 0 ? rates_.straddling
                                            : 0);
  }

  int64_t row_bytes(const OperandPlan& operand) const {
    const int64_t extent = &operand == &plan_.a ? query_.shape.m : query_.shape.n;
    return (operand.k_major ? query_.shape.k : extent) * size_of(query_.shape.kind.in);
  }

  // Loads of rows that begin within a sector of 32 bytes are not merged.
  bool splits_sectors(const OperandPlan& operand) const { return row_bytes(operand) % 32 != 0; }

  // All clusters that share such a row then ask one slice of L2 for it, at the same time.
  double hot_line_us() const {
    const int64_t readers =
        std::max(splits_sectors(plan_.a) ? work_.columns : 0, splits_sectors(plan_.b) ? work_.rows : 0);
    return rates_.hot_line * steps_ * knobs_.tile_k / kSlabK * std::min(real(readers), blocks_);
  }

  double store_us() const { return write_us() + formula_us(); }

  double formula_us() const {
    if (query_.shape.kind.formula.empty()) return 0;
    return rates_.formula * query_.shape.kind.output_columns(columns_ * plan_.rows) / knobs_.split_k;
  }

  double write_us() const {
    const double bytes =
        tile_m_ * query_.shape.kind.output_columns(tile_n_) * size_of(query_.shape.kind.out) / knobs_.split_k;
    if (knobs_.store != kStoreDirect) {
      const double boxes = real(plan_.chunk_columns / plan_.box_columns - 1);
      const double cost = 1 + boxes * (knobs_.swap != 0 ? rates_.short_store : rates_.narrow_store);
      return cost * bytes / rates_.staged_store_rate + rates_.staged_store_latency;
    }
    // Loads of C that follow the main loop are waited for, four fragments at a time.
    constexpr double kLateLoadUs = 3;
    const double loads = plan_.c_source == kCLate ? kLateLoadUs * plan_.fragments / 4 / knobs_.split_k : 0;
    return loads + bytes / (knobs_.swap != 0 ? rates_.swapped_store_rate : rates_.direct_store_rate);
  }

  double last_store_us() const {
    const double hidden = std::min(store_us(), knobs_.lag * step_us()) * rates_.lag_gain;
    return work_.cut_tiles > 0 ? 0 : store_us() * sharing_ - hidden;
  }

  double sm_us() const {
    const double products = steps_ * step_us();
    // The first stage must land whole before the first product, and the last product follows the last load.
    const double fill = step_us() / 2;
    const double exposure = knobs_.turns != 0                ? rates_.turns_exposure
                            : knobs_.store == kStoreDeferred ? rates_.deferred_exposure
                            : knobs_.store == kStoreBuffered ? rates_.buffered_exposure
                            : sharing_ > 1                   ? rates_.shared_exposure
                                                             : 1;
    const double between = knobs_.split_k > 1       ? rates_.rerun + cluster_reduction_us()
                           : knobs_.persistent == 0 ? rates_.rerun
                                                    : rates_.tile_switch;
    const double stores = (rounds_ - 1) * store_us() * sharing_;
    const double crowding =
        overlaps() && has_room_for_next() && 2 * blocks_ > query_.device.sms ? rates_.crowding : 0;
    return (std::max(products + exposure * stores, stores) + (rounds_ - 1) * between + fill) * (1 + crowding);
  }

  double cluster_reduction_us() const {
    return rates_.reduction_latency + 4.0 * knobs_.tile_m * knobs_.tile_n / rates_.reduction_rate;
  }

  double reduction_us() const {
    if (knobs_.split_k > 1) return cluster_reduction_us();
    if (work_.cut_tiles == 0) return 0;
    const double tiles = real(work_.cut_tiles * work_.parts * blocks_in_cluster(plan_.launch));
    return rates_.finish_latency + 2 * tiles * 4 * knobs_.tile_m * knobs_.tile_n / rates_.scratch_rate;
  }

  // Loads of the same bytes are merged within a cluster by multicast, and within a GPC if they come together.
  // A GPC gets about 16 consecutive blocks of a plain grid, but only every seventh or eighth cluster.
  double l2_bytes() const {
    const int size = blocks_in_cluster(plan_.launch);
    const double rows = real(std::min<int64_t>(knobs_.band, work_.rows));
    const double together = std::max(1.0, std::min(16.0, blocks_ / 8) / size);
    const double a_sharers = std::clamp(together / rows, 1.0, real(work_.columns));
    const double b_sharers = size > 1 ? 1 : std::min(rows, together);
    // Under dependent launch, a lone wave's blocks neither start together nor land side by side. Only a long
    // K was seen to suffer.
    constexpr double kLongK = 4096;
    const bool scattered = overlaps() && rounds_ <= 1 && k_ >= kLongK;
    const double merging = scattered ? 0 : size > 1 ? rates_.merged_in_clusters : rates_.merged;
    const auto reads = [&](const OperandPlan& operand, int64_t clusters, int receivers, double sharers) {
      const double count =
          real(clusters) * narrowness(operand) * (1 + rates_.multicast_cost * (receivers - 1));
      if (splits_sectors(operand)) return count * rates_.split_l2;
      return count * std::max(1 / sharers, 1 - merging * (1 - 1 / sharers));
    };
    const double a = m_ * reads(plan_.a, work_.columns, knobs_.cluster_n, a_sharers);
    const double b = n_ * reads(plan_.b, work_.rows, knobs_.cluster_m, b_sharers);
    return batch_ * (2 * k_ * (a + b) + output_bytes());
  }

  double output_bytes() const {
    return m_ * query_.shape.kind.output_columns(n_) * size_of(query_.shape.kind.out) *
           (query_.shape.kind.reads_c ? 2 : 1);
  }

  // The tiles in flight share their loads. Between waves, an operand is read again unless it stayed in L2.
  double dram_bytes() const {
    const double band = real(std::min<int64_t>(knobs_.band, work_.rows));
    const double wave_tiles = blocks_ / blocks_in_cluster(plan_.launch);
    const double wave_columns = std::clamp(wave_tiles / band, 1.0, real(work_.columns));
    const double wave_rows = std::clamp(wave_tiles / wave_columns, 1.0, real(work_.rows));
    const double wave_m = m_ * wave_rows / real(work_.rows);
    const double wave_n = n_ * wave_columns / real(work_.columns);

    const double room = rates_.l2_share * real(query_.device.l2_bytes);
    const auto missed = [&](double footprint) { return std::clamp(footprint / room - 0.5, 0.0, 1.0); };
    const double a_reads = 1 + (n_ / wave_n - 1) * missed(2 * (k_ * (wave_m + wave_n) + wave_m * wave_n));
    const double b_reads = 1 + (m_ / wave_m - 1) * missed(2 * (k_ * (wave_m + n_) + wave_m * n_));
    return batch_ * (2 * k_ * (m_ * a_reads + n_ * b_reads) + rates_.write_cost * output_bytes());
  }

  // A large product runs at the power limit, where every byte moved costs clock speed.
  double power_us(double l2, double dram) const {
    const double flops = 2 * batch_ * multiplied_m_ * n_ * k_;
    const double shared = flops / (2 * 16 * kWgmmaRows * columns_) * wgmma_bytes(columns_);
    const double promoting =
        plan_.column_scales > 0 ? rates_.power_of_scales * (knobs_.swap != 0 ? 1.5 : 1) : 0;
    const double energy = flops * (1 + promoting) + rates_.power_per_l2_byte * l2 +
                          rates_.power_per_dram_byte * dram + rates_.power_per_shared_byte * shared;
    const double us = energy / (rates_.power_share * query_.device.sustained_flops * 1e-6);
    return us * us / (us + rates_.power_delay);
  }

  const gemm::Query& query_;
  const Knobs& knobs_;
  const Plan& plan_;
  const Rates& rates_;
  gemm::Division work_;
  // Groups count as a batch of their mean size, and FP8 as 16-bit pairs.
  double batch_ =
      query_.shape.kind.grouped ? gemm::expected_busy_groups(query_.shape) : real(query_.shape.batch);
  double m_ = real(query_.shape.m) / (query_.shape.kind.grouped ? batch_ : 1);
  double n_ = real(query_.shape.n);
  double k_ = real(query_.shape.k) * size_of(query_.shape.kind.in) / 2;
  double multiplied_m_ = m_;        // With the rows of the next group that a tile takes in.
  double columns_ = plan_.columns;  // Of a wgmma, on average.
  double blocks_ = 0;               // Resident at once.
  double sharing_ = 0;              // Blocks on the busiest SM.
  double rounds_ = 0;               // Jobs of the busiest block.
  double steps_ = 0;                // Of all those jobs.
  double tile_m_ = 0;
  double tile_n_ = 0;
};

}  // namespace

int blocks_that_fit(const Plan& plan, const gpu::Device& device) {
  if (plan.moves_registers) return 1;
  const int by_memory = device.shared_per_sm / (plan.launch.shared_bytes + gpu::kReservedSharedBytes);
  const int warps_by_registers = 4 * std::min(16, 512 / (ceil_div(plan.registers, 8) * 8));
  return std::max(1, std::min(by_memory, warps_by_registers / (plan.consumer_warps + plan.producer_warps)));
}

gemm::Division division_of(const gemm::Query& query, const Plan& plan) {
  const GemmLaunch& launch = plan.launch;
  const int64_t resident =
      int64_t{query.device.clusters.at(blocks_in_cluster(launch))} * std::max(1, launch.blocks_per_sm);
  return gemm::expected_division(launch, query.shape, resident);
}

double predict_us(const gemm::Query& query, const Knobs& knobs, const Plan& plan, const Rates& rates) {
  return Estimate(query, knobs, plan, rates).total_us();
}

void add_traits(const gemm::Query& query, const Knobs& knobs, const Plan& plan, Profile& profile) {
  const Rates rates;
  Estimate(query, knobs, plan, rates).add_traits(profile);
}

}  // namespace tilehound::hopper
