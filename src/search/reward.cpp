#include "search/reward.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <queue>
#include <tuple>

#include "base/error.hpp"
#include "base/files.hpp"

namespace tilehound::search {
namespace {

using Settings = nlohmann::ordered_json;

constexpr int kRewardFormat = 1;
constexpr double kLargestSetting = 1e6;
constexpr size_t kLongestReward = 1 << 20;

[[noreturn]] void refuse(std::string_view name, const Settings& value, std::string_view expected) {
  fail(Cause::kBadInput, "{} is {}; expected {}", name,
       value.is_structured() ? value.type_name() : value.dump(), expected);
}

void require_keys(std::string_view name, const Settings& object, const std::vector<std::string>& known) {
  if (!object.is_object()) refuse(name, object, "an object");
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(known, key) == 0) {
      fail(Cause::kBadInput, "{} has no setting \"{}\"; it has {}", name, key, join(known, ", "));
    }
  }
}

double amount(std::string_view name, const Settings& value, double least = 0, double most = kLargestSetting) {
  if (!value.is_number() || value < least || value > most) {
    refuse(name, value, formatted("a number from {} to {}", least, most));
  }
  return value;
}

int whole(std::string_view name, const Settings& value, int least, int most) {
  if (!value.is_number_integer() || value < least || value > most) {
    refuse(name, value, formatted("a whole number from {} to {}", least, most));
  }
  return value;
}

// Whether the setting is there, and is not `usual` but `other`.
bool chooses(const Settings& settings, const char* name, const char* usual, const char* other) {
  const Settings value = settings.value(name, Settings(usual));
  if (value != usual && value != other) refuse(name, value, formatted(R"("{}" or "{}")", usual, other));
  return value == other;
}

void read_penalties_and_limits(const Settings& settings, Objective& objective) {
  std::vector<std::string> names;
  for (const Resource& resource : kResources) names.emplace_back(resource.name);
  const Settings penalties = settings.value("penalties", Settings::object());
  require_keys("penalties", penalties, names);
  const Settings limits = settings.value("limits", Settings::object());
  names.insert(names.end(), {"sms", "batch_invariant"});
  require_keys("limits", limits, names);

  for (const auto& [name, member, least] : kResources) {
    if (penalties.contains(name))
      objective.penalties.*member = amount(formatted("penalties.{}", name), penalties[name]);
    if (limits.contains(name))
      objective.limits.*member = amount(formatted("limits.{}", name), limits[name], least);
  }
  if (limits.contains("sms")) objective.constraints.sms = whole("limits.sms", limits["sms"], 1, kMostSms);
  const Settings invariant = limits.value("batch_invariant", Settings(false));
  if (!invariant.is_boolean()) refuse("limits.batch_invariant", invariant, "true or false");
  objective.constraints.batch_invariant = invariant;
}

Reward::Weight read_weight(const Settings& stored) {
  if (!stored.is_object() || !stored.contains("weight")) {
    refuse("an entry of weights", stored, R"(an object with a weight, such as {"m": 1, "weight": 10})");
  }
  Reward::Weight rule{.weight = amount("a weight", stored["weight"])};
  for (const auto& [key, value] : stored.items()) {
    if (key == "weight") continue;
    if (value.is_string()) {
      rule.fields.emplace_back(key, value.get<std::string>());
    } else if (value.is_number_integer()) {
      rule.fields.emplace_back(key, value.get<int64_t>());
    } else {
      refuse(formatted("a weight's {}", key), value,
             "a whole number or a text, as `shapes --json` prints it");
    }
  }
  return rule;
}

Reward read_settings(const Settings& settings) {
  constexpr int kLongestGapUs = 1'000'000;
  require_keys("a reward", settings,
               {"format", "mode", "gap_us", "operands", "aggregate", "weights", "penalties", "limits"});
  if (settings.contains("format") && settings["format"] != kRewardFormat) {
    refuse("format", settings["format"], formatted("{}, which this tilehound reads", kRewardFormat));
  }
  Reward reward{.aggregate =
                    chooses(settings, "aggregate", "mean", "worst") ? Aggregate::kWorst : Aggregate::kMean};
  Objective& objective = reward.objective;
  const Settings mode = settings.value("mode", Settings("mixed"));
  if (!mode.is_string()) refuse("mode", mode, "mixed, offline or server");
  objective.mode = parse_mode(mode.get<std::string>());
  if (settings.contains("gap_us")) {
    if (objective.mode != Mode::kServer) fail(Cause::kBadInput, "gap_us needs the mode server");
    objective.gap_us = whole("gap_us", settings["gap_us"], 0, kLongestGapUs);
  }
  objective.warm = chooses(settings, "operands", "cold", "warm");
  read_penalties_and_limits(settings, objective);

  const Settings weights = settings.value("weights", Settings::array());
  if (!weights.is_array()) refuse("weights", weights, "a list");
  for (const Settings& each : weights) reward.weights.push_back(read_weight(each));
  return reward;
}

bool is_for(const Reward::Weight& rule, const sources::Entry& entry) {
  const std::vector<Problem::Value> fields = entry.problem->fields();
  return std::ranges::all_of(rule.fields,
                             [&](const auto& field) { return std::ranges::count(fields, field) > 0; });
}

Settings weight_json(const Reward::Weight& rule) {
  Settings object;
  for (const Problem::Value& field : rule.fields) {
    std::visit([&](const auto& value) { object[field.first] = value; }, field.second);
  }
  object["weight"] = rule.weight;
  return object;
}

}  // namespace

double Reward::weight_of(const sources::Entry& entry) const {
  const auto rule = std::ranges::find_if(weights, [&](const Weight& each) { return is_for(each, entry); });
  return static_cast<double>(entry.calls) * (rule == weights.end() ? 1 : rule->weight);
}

Reward parse_reward(std::string_view json, std::string_view origin) {
  const auto shallow = [](int depth, Settings::parse_event_t /*event*/, Settings& /*value*/) {
    if (depth > 4) fail(Cause::kBadInput, "it is nested more deeply than a reward");
    return true;
  };
  try {
    return read_settings(Settings::parse(json, shallow, true, /*ignore_comments=*/true));
  } catch (const std::exception& error) {
    fail(Cause::kBadInput, "{}: {}", origin, error.what());
  }
}

Reward read_reward(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::file_size(path, error) > kLongestReward) {
    fail(Cause::kBadInput, "{}: {}; expected a reward, which is a small JSON file", path.string(),
         error ? error.message() : "it is too long");
  }
  return parse_reward(read_file(path), path.string());
}

std::string to_json(const Reward& reward) {
  const Objective& objective = reward.objective;
  Settings settings{{"format", kRewardFormat}, {"mode", to_string(objective.mode)}};
  if (objective.mode == Mode::kServer) settings["gap_us"] = objective.gap_us;
  settings["operands"] = objective.warm ? "warm" : "cold";
  settings["aggregate"] = reward.aggregate == Aggregate::kWorst ? "worst" : "mean";
  for (const Reward::Weight& rule : reward.weights) settings["weights"].push_back(weight_json(rule));
  for (const auto& [name, member, least] : kResources) {
    if (objective.penalties.*member > 0) settings["penalties"][name] = objective.penalties.*member;
    if (objective.limits.*member != kNoLimit) settings["limits"][name] = objective.limits.*member;
  }
  if (objective.constraints.sms > 0) settings["limits"]["sms"] = objective.constraints.sms;
  if (objective.constraints.batch_invariant) settings["limits"]["batch_invariant"] = true;
  return settings.dump();
}

std::vector<std::string> unused_weights(const Reward& reward, const std::vector<sources::Entry>& entries) {
  std::vector<std::string> idle;
  for (const Reward::Weight& rule : reward.weights) {
    if (std::ranges::none_of(entries, [&](const sources::Entry& entry) { return is_for(rule, entry); })) {
      idle.push_back(weight_json(rule).dump());
    }
  }
  return idle;
}

std::optional<double> overall_speedup(const Reward& reward, const std::vector<Report>& reports) {
  double own = 0;
  double baseline = 0;
  double worst = 0;
  for (const Report& report : reports) {
    const double weight = reward.weight_of(report.entry);
    const double gain = speedup(report.comparison);
    if (weight == 0 || gain == 0) continue;
    own += weight * report.comparison.us;
    baseline += weight * report.comparison.us * gain;
    worst = worst == 0 ? gain : std::min(worst, gain);
  }
  if (own == 0) return std::nullopt;
  return reward.aggregate == Aggregate::kWorst ? worst : baseline / own;
}

double possible_gain(const Reward& reward, const sources::Entry& entry, const gpu::Device& device,
                     double us) {
  // A time at the limit may still be a wrong prediction.
  constexpr double kLeastRoom = 0.02;
  const double limit = limit_us(*entry.problem, device);
  const double room = std::max(us - limit, kLeastRoom * us);
  const double weight = reward.weight_of(entry);
  if (reward.aggregate == Aggregate::kMean) return weight * room;
  return weight > 0 ? room / limit : 0;
}

// What a search still misses falls about as 1 / width, so the next candidate wins gain / (width (width + 1)).
std::vector<int> allot(const std::vector<double>& gains, int64_t candidates, int widest) {
  std::vector<int> widths(gains.size());
  std::priority_queue<std::tuple<bool, double, size_t>> offers;
  for (size_t i = 0; i < gains.size(); ++i) {
    if (gains[i] > 0) offers.emplace(true, gains[i], i);
  }
  for (; candidates > 0 && !offers.empty(); --candidates) {
    const size_t i = std::get<2>(offers.top());
    offers.pop();
    const int width = ++widths[i];
    if (width < widest) offers.emplace(false, gains[i] / (width * (width + 1.0)), i);
  }
  return widths;
}

}  // namespace tilehound::search
