#include "policy/advisor.hpp"

#include <algorithm>

#include "ops/operation.hpp"

namespace tilehound::policy {
namespace {

// A longer walk, or one for smaller gains, follows the network's errors more than what it knows.
constexpr int kLongestWalk = 3;
constexpr double kLeastGain = 0.002;
constexpr size_t kLeastPolished = 2;
// Beyond this many, only a share of the candidates is polished.
constexpr size_t kAllPolished = 8;
constexpr float kLargestCorrection = 1;

// Beyond what it has seen, a network only guesses.
void keep_in_range(const Network& network, Batch& arranged) {
  for (size_t start = 0; start < arranged.values.size(); start += arranged.width) {
    for (size_t i = 0; i < arranged.width; ++i) {
      float& value = arranged.values[start + i];
      value = std::min(std::max(value, network.inputs[i].low), network.inputs[i].high);
    }
  }
}

// Null if there is no such network, or it has seen nothing of the domain.
const Network* trained_in(const Policy& policy, std::string_view name, const std::string& domain) {
  const auto found = policy.networks.find(name);
  if (found == policy.networks.end()) return nullptr;
  const Network& network = found->second;
  const auto input = std::ranges::find(network.inputs, domain, &Input::name);
  return input != network.inputs.end() && input->high > 0.5F ? &network : nullptr;
}

}  // namespace

Advisor::Advisor(const Policy& policy, const Problem& problem, const Target& target)
    : problem_(problem), target_(target), describer_(problem, target) {
  const std::string domain = domain_of(problem, target);
  for (const Family* family : builtin_families()) {
    if (family->operation != problem.operation().name) continue;
    if (const Network* network = trained_in(policy, family->name, domain)) trained_[family].network = network;
  }
  stock_ = trained_in(policy, stock_network(problem), domain);
}

double Advisor::stock_us() const {
  if (stock_ == nullptr) return 0;
  std::vector<Candidate> best = problem_.rank(target_, 1);
  Trained trained{stock_};
  correct(*best.at(0).config.family, trained, best);
  return best[0].predicted_us;
}

void Advisor::correct(const Family& family, Trained& trained, std::vector<Candidate>& candidates) const {
  Features& features = trained.features;
  features.batch.values.clear();
  features.predicted_us.clear();
  std::vector<Candidate*> described;
  for (Candidate& candidate : candidates) {
    if (candidate.config.family == &family && describer_.describe(candidate.config, features)) {
      described.push_back(&candidate);
    }
  }
  if (described.empty()) return;

  const Network& network = *trained.network;
  if (trained.places.empty()) trained.places = places_in(network, features.names);
  Batch inputs = arrange(network, trained.places, features.batch);
  keep_in_range(network, inputs);
  standardise(network, inputs);
  std::vector<float> corrections(described.size());
  for (const Weights& member : network.members) {
    const std::vector<float> outputs = forward(member, inputs).outputs;
    for (size_t i = 0; i < outputs.size(); ++i)
      corrections[i] += outputs[i] / static_cast<float>(network.members.size());
  }
  for (size_t i = 0; i < described.size(); ++i) {
    const float correction = std::fmin(std::fmax(corrections[i], -kLargestCorrection), kLargestCorrection);
    described[i]->predicted_us = features.predicted_us[i] * std::exp(correction);
  }
}

std::vector<Candidate> Advisor::reconsider(std::vector<Candidate> candidates) {
  const auto least_trained_us = [&] {
    double least = kNoLimit;
    for (const auto& [config, us] : candidates)
      least = trained_.contains(config.family) ? std::min(least, us) : least;
    return least;
  };
  const double before = least_trained_us();
  for (auto& [family, trained] : trained_) correct(*family, trained, candidates);
  // A family without a network must not overtake the others only because their model's hopes were corrected.
  if (const double after = least_trained_us(); after > before && before > 0) {
    for (auto& [config, us] : candidates) us *= trained_.contains(config.family) ? 1 : after / before;
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::predicted_us);
  return candidates;
}

double Advisor::time_of(const Config& config) {
  return reconsider({{config, problem_.profile(target_, config).predicted_us}})[0].predicted_us;
}

Candidate Advisor::polish(Candidate start, const Filter& allowed) {
  for (int step = 0; step < kLongestWalk && trained_.contains(start.config.family); ++step) {
    std::vector<Candidate> next = problem_.neighbours(target_, start.config);
    if (allowed) std::erase_if(next, [&](const Candidate& each) { return !allowed(each.config); });
    next = reconsider(std::move(next));
    if (next.empty() || next[0].predicted_us > start.predicted_us * (1 - kLeastGain)) break;
    start = std::move(next[0]);
  }
  return start;
}

std::vector<Candidate> Advisor::rank(size_t count, const Filter& allowed) {
  if (!is_trained() && !allowed) return problem_.rank(target_, count);
  std::vector<Candidate> ranked = problem_.rank(target_, std::max(count, kMenuSize));
  if (allowed) std::erase_if(ranked, [&](const Candidate& each) { return !allowed(each.config); });
  ranked = reconsider(std::move(ranked));
  const size_t polished = std::max(std::clamp(count, kLeastPolished, kAllPolished), count / kAllPolished);
  // A walk may end badly, so its start stays in the list.
  for (size_t i = 0, starts = std::min(polished, ranked.size()); i < starts; ++i) {
    Candidate better = polish(ranked[i], allowed);
    if (std::ranges::count(ranked, better.config, &Candidate::config) == 0)
      ranked.push_back(std::move(better));
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

}  // namespace tilehound::policy
