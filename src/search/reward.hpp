// What a user wants of a search or of training: the objective of each problem, how problems add up, and so
// how they share a budget.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "search/report.hpp"

namespace tilehound::search {

enum class Aggregate { kMean, kWorst };

struct Reward {
  // For the problems that have all of these fields.
  struct Weight {
    std::vector<Problem::Value> fields;
    double weight = 1;
  };

  Objective objective;
  std::vector<Weight> weights;
  Aggregate aggregate = Aggregate::kMean;

  // Its calls, times the first weight that is for it.
  double weight_of(const sources::Entry& entry) const;
};

// Throws Cause::kBadInput, naming `origin` and the setting.
Reward parse_reward(std::string_view json, std::string_view origin);
Reward read_reward(const std::filesystem::path& path);

// On one line, with every setting. It reads back as the same reward.
std::string to_json(const Reward& reward);

// The weights that are for none of the entries, as JSON.
std::vector<std::string> unused_weights(const Reward& reward, const std::vector<sources::Entry>& entries);

// The speedup over the best baselines of the weighted sum of the times, or of the worst problem that has a
// weight. Nothing without baselines.
std::optional<double> overall_speedup(const Reward& reward, const std::vector<Report>& reports);

// What a search might win for a problem that now takes `us`: the weighted time above the hardware limit, or
// under Aggregate::kWorst how many times the limit it is above it.
double possible_gain(const Reward& reward, const sources::Entry& entry, const gpu::Device& device, double us);

// Widths from 0 to `widest` that add up to `candidates`, if that many fit. A problem gets a second candidate
// only when all with a gain have one.
std::vector<int> allot(const std::vector<double>& gains, int64_t candidates, int widest);

}  // namespace tilehound::search
