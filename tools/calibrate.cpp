// Fits the Hopper cost model's rates to measurements:
//
//   tilehound db list --measurements --json > measured.json
//   calibrate measured.json src/ops/gemm/hopper_rates.inc
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/gemm/hopper_cost.hpp"
#include "ops/gemm/model.hpp"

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

gemm::Query query_of(const nlohmann::json& row) {
  static std::map<std::string, gpu::Device> devices;
  const std::string name = row.at("gpu");
  gemm::Shape shape{row.at("m"), row.at("n"), row.at("k"), row.at("batch")};
  shape.kind.in = gemm::parse_dtype(row.at("dtype").get<std::string>());
  shape.kind.out = gemm::parse_dtype(row.at("out_dtype").get<std::string>());
  gemm::set_layout(shape.kind, row.at("layout").get<std::string>());
  gemm::set_epilogue(shape.kind, row.at("epilogue").get<std::string>());
  return {shape,
          {},
          devices.try_emplace(name, gpu::named_device(name)).first->second,
          parse_mode(row.at("mode").get<std::string>())};
}

std::vector<Group> read_groups(const std::string& path) {
  std::vector<Group> groups;
  for (const auto& row : nlohmann::json::parse(read_file(path))) {
    if (row.at("outcome") != "timed" || row.at("mode") == "server") continue;
    if (row.contains("sms") && !row.at("sms").is_null()) continue;
    const Config config = parse_config(row.at("config").get<std::string>());
    if (config.family->name != "hopper") continue;
    const gemm::Query query = query_of(row);
    auto group = std::find_if(groups.rbegin(), groups.rend(), [&](const Group& other) {
      return other.query.shape == query.shape && other.query.mode == query.mode &&
             &other.query.device == &query.device;
    });
    Group& found = group == groups.rend() ? groups.emplace_back(Group{query, {}}) : *group;
    const auto knobs = gemm::knobs_of<Knobs>(config);
    found.samples.push_back({knobs, Plan(knobs, query.shape.kind), row.at("us")});
  }
  if (groups.empty()) fail(Cause::kBadInput, "{} has no device times of the hopper family", path);
  for (Group& group : groups) std::ranges::sort(group.samples, {}, &Sample::us);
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
  constexpr int kPasses = 300;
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
  const std::vector<Group> groups = read_groups(measurements);
  const Rates fitted = fit(groups);
  for (const auto& [label, rates] : {std::pair{"before", Rates{}}, {"after", fitted}}) {
    std::cout << formatted("{}: loss {:.4f}, first choice at {:.3f} of the best, on the {} problems fitted\n",
                           label, loss(groups, rates), first_choice_share(groups, rates), groups.size());
  }
  rewrite(rates_file, fitted);
}

}  // namespace
}  // namespace tilehound::hopper

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: calibrate MEASUREMENTS.json RATES.inc\n";
    return 2;
  }
  try {
    tilehound::hopper::calibrate(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << "calibrate: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
