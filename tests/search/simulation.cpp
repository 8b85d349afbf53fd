#include "simulation.hpp"

#include <algorithm>
#include <cmath>

#include "ops/gemm/problem.hpp"
#include "ops/profile.hpp"

namespace tilehound::search {
namespace {

Config config_in(const std::string& source) {
  for (const Family* family : builtin_families()) {
    if (source.find(family->source_path) == std::string::npos) continue;
    Config config{family};
    for (const Knob& knob : family->knobs) {
      const std::string opening = "int " + knob.name + " = ";
      config.values.push_back(std::stoi(source.substr(source.find(opening) + opening.size(), 8)));
    }
    return config;
  }
  throw std::logic_error("no family has this source");
}

}  // namespace

int knob_value(const Config& config, std::string_view name) {
  const std::vector<Knob>& knobs = config.family->knobs;
  const auto knob = std::ranges::find(knobs, name, &Knob::name);
  return knob == knobs.end() ? 0 : config.values[knob - knobs.begin()];
}

double simulated_us(const Problem& problem, const Target& target, const Config& config) {
  return problem.profile(target, config).predicted_us * (knob_value(config, "swap") != 0 ? 1.3 : 1) *
         (knob_value(config, "evict") == 0 ? 0.95 : 1);
}

double quirky_us(const Problem& problem, const Target& target, const Config& config) {
  double us = problem.profile(target, config).predicted_us;
  for (size_t i = 0; i < config.values.size(); ++i)
    us *= 1 - 0.15 * std::sin(2.0 * static_cast<double>(i) + 2 * std::log2(1 + config.values[i]));
  return us;
}

Verdict SimulatedReferee::verify(const Problem& /*problem*/, const jit::CubinPtr& kernel) {
  return {config_in(kernel->image).family->name == wrong_family ? Outcome::kWrong : Outcome::kTimed};
}

std::vector<Verdict> SimulatedReferee::screen(const Problem& problem, const Objective& objective,
                                              const std::vector<jit::CubinPtr>& kernels) {
  std::vector<Verdict> verdicts;
  for (const jit::CubinPtr& kernel : kernels) {
    const double luck = 1 + noise * std::uniform_real_distribution(-1.0, 1.0)(random_);
    const double us = luck * truth(problem, {device_, objective}, config_in(kernel->image));
    verdicts.push_back({us > 0 ? Outcome::kTimed : Outcome::kUnfit, us});
    ++screened;
  }
  return verdicts;
}

referee::Judgement SimulatedReferee::judge(const Problem& problem, const Objective& objective,
                                           const std::vector<jit::CubinPtr>& finalists) {
  const std::vector<Verdict> verdicts = screen(problem, objective, finalists);
  const auto best = std::ranges::min_element(verdicts, {}, &Verdict::us);
  Comparison comparison{.us = best->us};
  if (stock != nullptr) comparison.baselines.push_back({"cublas", stock(problem)});
  return {verdicts, best - verdicts.begin(), comparison};
}

std::vector<sources::Entry> random_entries(int count, unsigned seed) {
  std::mt19937 random(seed);
  const auto side = [&] { return int64_t{64} * static_cast<int64_t>(2 + random() % 40); };
  std::vector<sources::Entry> entries;
  for (int i = 0; i < count; ++i) entries.push_back({gemm::make_problem({side() / 4, side(), side()})});
  return entries;
}

Table simulated_table(const std::vector<sources::Entry>& entries,
                      double (*truth)(const Problem&, const Target&, const Config&)) {
  Table table;
  for (const sources::Entry& entry : entries) {
    Sheet& sheet = table.sheets.emplace_back(Sheet{entry.problem, {gpu::named_device("h200")}});
    const auto record = [&](const std::vector<Candidate>& candidates) {
      for (const auto& [config, us] : candidates) {
        if (sheet.find(config) == nullptr)
          sheet.timings.push_back({config, truth(*sheet.problem, sheet.target, config)});
      }
    };
    record(entry.problem->rank(sheet.target, 24));
    record(entry.problem->neighbours(sheet.target, std::ranges::min(sheet.timings, {}, &Timing::us).config));
  }
  return table;
}

}  // namespace tilehound::search
