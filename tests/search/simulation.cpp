#include "simulation.hpp"

#include <algorithm>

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

std::vector<Verdict> SimulatedReferee::screen(const Problem& problem, const Objective& objective,
                                              const std::vector<jit::CubinPtr>& kernels) {
  std::vector<Verdict> verdicts;
  for (const jit::CubinPtr& kernel : kernels) {
    const double luck = 1 + noise * std::uniform_real_distribution(-1.0, 1.0)(random_);
    verdicts.push_back(
        {Outcome::kTimed, luck * simulated_us(problem, {device_, objective}, config_in(kernel->image))});
    ++screened;
  }
  return verdicts;
}

referee::Judgement SimulatedReferee::judge(const Problem& problem, const Objective& objective,
                                           const std::vector<jit::CubinPtr>& finalists) {
  const std::vector<Verdict> verdicts = screen(problem, objective, finalists);
  const auto best = std::ranges::min_element(verdicts, {}, &Verdict::us);
  return {verdicts, best - verdicts.begin(), {.us = best->us}};
}

std::vector<sources::Entry> random_entries(int count, unsigned seed) {
  std::mt19937 random(seed);
  const auto side = [&] { return int64_t{64} * static_cast<int64_t>(2 + random() % 40); };
  std::vector<sources::Entry> entries;
  for (int i = 0; i < count; ++i) entries.push_back({gemm::make_problem({side() / 4, side(), side()})});
  return entries;
}

Table simulated_table(const std::vector<sources::Entry>& entries) {
  Table table;
  for (const sources::Entry& entry : entries) {
    Sheet& sheet = table.sheets.emplace_back(Sheet{entry.problem, {gpu::named_device("h200")}});
    const auto record = [&](const std::vector<Candidate>& candidates) {
      for (const auto& [config, us] : candidates) {
        if (sheet.find(config) == nullptr)
          sheet.timings.push_back({config, simulated_us(*sheet.problem, sheet.target, config)});
      }
    };
    record(entry.problem->rank(sheet.target, 24));
    record(entry.problem->neighbours(sheet.target, std::ranges::min(sheet.timings, {}, &Timing::us).config));
  }
  return table;
}

}  // namespace tilehound::search
