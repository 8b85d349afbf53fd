// Fits the Hopper cost model's rates to a database's or a table's measurements:
//
//   calibrate data/search/tuned.json.gz src/ops/gemm/hopper_rates.inc
#include <algorithm>
#include <cmath>
#include <iostream>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/gemm/hopper_cost.hpp"
#include "ops/gemm/model.hpp"
#include "ops/gemm/problem.hpp"
#include "search/table.hpp"

namespace tilehound::hopper {
namespace {

struct NamedRate {
  const char* name;
  double Rates::*member;
};

constexpr NamedRate kRates[] = {
#define TILEHOUND_RATE(name, value) {#name, &Rates::name},
#include "ops/gemm/hopper_rates.inc"
#undef TILEHOUND_RATE
};

struct Sample {
  Knobs knobs;
  Plan plan;
  double us;
};

// One problem, GPU and mode, with its samples from the fastest to the slowest.
struct Group {
  gemm::Query query;
  std::vector<Sample> samples;
};

// The groups refer to the table's devices.
std::vector<Group> groups_of(const search::Table& table) {
  std::vector<Group> groups;
  for (const search::Sheet& sheet : table.sheets) {
    const gemm::Shape* shape = gemm::shape_of(*sheet.problem);
    const Mode mode = sheet.target.objective.mode;
    if (shape == nullptr || mode == Mode::kServer || sheet.target.objective != Objective{mode}) continue;
    Group group{{*shape, {}, sheet.target.device, mode}, {}};
    for (const search::Timing& timing : sheet.timings) {
      if (timing.us == 0 || timing.config.family->name != "hopper") continue;
      const auto knobs = knobs_of<Knobs>(timing.config);
      group.samples.push_back({knobs, Plan(knobs, shape->kind), timing.us});
    }
    std::ranges::sort(group.samples, {}, &Sample::us);
    if (!group.samples.empty()) groups.push_back(std::move(group));
  }
  return groups;
}

// Ranking needs the differences within a problem, and most of all among its fast configs. The error that all
// its configs share counts less.
double loss(const std::vector<Group>& groups, const Rates& rates) {
  constexpr double kSharedWeight = 0.25;
  const auto robust = [](double error) { return std::sqrt(error * error + 0.0001); };
  double total = 0;
  std::vector<std::pair<double, double>> errors;
  for (const Group& group : groups) {
    errors.clear();
    double weights = 0;
    double shared = 0;
    for (const Sample& sample : group.samples) {
      const double error = std::log(predict_us(group.query, sample.knobs, sample.plan, rates) / sample.us);
      const double weight = group.samples.front().us / sample.us;
      errors.emplace_back(error, weight);
      weights += weight;
      shared += weight * error;
    }
    shared /= weights;
    for (const auto& [error, weight] : errors) total += weight / weights * robust(error - shared);
    total += kSharedWeight * robust(shared);
  }
  return total / static_cast<double>(groups.size());
}

// The speed of the model's first choice as a share of the best measured, as a geometric mean.
double first_choice_share(const std::vector<Group>& groups, const Rates& rates) {
  double sum = 0;
  for (const Group& group : groups) {
    const auto chosen = std::ranges::min_element(group.samples, {}, [&](const Sample& sample) {
      return predict_us(group.query, sample.knobs, sample.plan, rates);
    });
    sum += std::log(group.samples.front().us / chosen->us);
  }
  return std::exp(sum / static_cast<double>(groups.size()));
}

// Pattern search: a rate's step grows while it helps, and otherwise turns round and shrinks.
Rates fit(const std::vector<Group>& groups) {
  constexpr int kPasses = 80;
  constexpr double kLeastGain = 2e-6;  // Rates that the data say nothing about stay where they are.
  Rates rates;
  double best = loss(groups, rates);
  std::vector<double> steps(std::size(kRates), 0.2);
  for (int pass = 0; pass < kPasses; ++pass) {
    for (size_t i = 0; i < steps.size(); ++i) {
      Rates trial = rates;
      trial.*kRates[i].member *= std::exp(steps[i]);
      if (const double value = loss(groups, trial); value < best - kLeastGain) {
        best = value;
        rates = trial;
        steps[i] = std::clamp(1.5 * steps[i], -0.4, 0.4);
      } else {
        steps[i] *= std::abs(steps[i]) > 0.02 ? -0.7 : -1.0;
      }
    }
  }
  return rates;
}

void rewrite(const std::string& path, const Rates& rates) {
  std::string text = read_file(path);
  for (const auto& [name, member] : kRates) {
    const std::string opening = formatted("TILEHOUND_RATE({}, ", name);
    const size_t found = text.find(opening);
    if (found == std::string::npos) fail(Cause::kBadInput, "{} has no rate {}", path, name);
    const size_t start = found + opening.size();
    text.replace(start, text.find(')', start) - start, formatted("{:.4g}", rates.*member));
  }
  write_file_atomically(path, text);
}

void calibrate(const std::string& measurements, const std::string& rates_file) {
  const search::Table table = search::read_table(measurements);
  const std::vector<Group> groups = groups_of(table);
  if (groups.empty()) fail(Cause::kBadInput, "{} has no device times of the hopper family", measurements);
  const Rates fitted = fit(groups);
  for (const auto& [label, rates] : {std::pair{"before", Rates{}}, {"after", fitted}}) {
    std::cout << formatted("{}: loss {:.4f}, first choice at {:.3f} of the best, on the {} problems fitted\n",
                           label, loss(groups, rates), first_choice_share(groups, rates), groups.size());
  }
  rewrite(rates_file, fitted);
}

}  // namespace
}  // namespace tilehound::hopper

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: calibrate MEASUREMENTS RATES.inc\n";
    return 2;
  }
  tilehound::hopper::calibrate(argv[1], argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "calibrate: " << error.what() << '\n';
  return 1;
}
