// Real problems, families and cost models, on a GPU whose true times are known.
#pragma once

#include <atomic>
#include <random>

#include "referee/referee.hpp"
#include "search/table.hpp"
#include "sources/sources.hpp"

namespace tilehound::search {

// 0 if the config has no such knob.
int knob_value(const Config& config, std::string_view name);

// The cost model's time, except that swapped operands cost 30% more and an evict of 0 saves 5%.
double simulated_us(const Problem& problem, const Target& target, const Config& config);

// For any family: the cost model's time, changed by up to 15% for each knob's value.
double quirky_us(const Problem& problem, const Target& target, const Config& config);

// Its cubins are those of skip_compiling(). It adds `noise` to each time, and judges as it screens.
class SimulatedReferee final : public referee::Referee {
 public:
  const gpu::Device& device() const override { return device_; }
  const Versions& versions() const override { return versions_; }
  std::optional<jit::Program> own_program(const Problem& /*problem*/) const override { return checks; }
  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const std::vector<jit::CubinPtr>& kernels) override;
  referee::Judgement judge(const Problem& problem, const Objective& objective,
                           const std::vector<jit::CubinPtr>& finalists) override;
  Verdict verify(const Problem& problem, const jit::CubinPtr& kernel) override;

  double (*truth)(const Problem&, const Target&, const Config&) = simulated_us;  // 0 refuses a kernel.
  std::string wrong_family;                                                      // Its kernels fail verify().
  double (*stock)(const Problem&) = nullptr;                                     // The baseline's time.
  std::optional<jit::Program> checks;
  double noise = 0;
  std::atomic<size_t> screened = 0;

 private:
  gpu::Device device_ = gpu::named_device("h200");
  Versions versions_{"driver", "compiler", "vendor"};
  std::mt19937 random_;
};

// Different ones for different seeds.
std::vector<sources::Entry> random_entries(int count, unsigned seed);

// The true times of the cost model's best 24 for each entry, and of the fastest one's neighbours.
Table simulated_table(const std::vector<sources::Entry>& entries,
                      double (*truth)(const Problem&, const Target&, const Config&) = simulated_us);

}  // namespace tilehound::search
