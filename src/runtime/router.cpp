#include "runtime/router.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "policy/shipped.hpp"

namespace tilehound::runtime {
namespace {

// About 2 MiB. Beyond it, calls of new shapes are planned every time, and their kernels are still shared.
constexpr size_t kMaxRoutes = 32768;

// The cost model only estimates register use, so a config that it ranks may not compile. Attempts count from
// 0 through this many ranked configs, and the one after them is the general config.
constexpr int kRankedAttempts = 4;

// Operands that lie unusually, and constraints, are left to the cost model.
std::vector<Candidate> best_guesses(const Problem& problem, const Target& target, size_t count) {
  if (problem.is_tunable() && !target.objective.constraints.any()) {
    const auto fits = [&](const Config& config) { return problem.cannot_implement(target, config).empty(); };
    std::vector<Candidate> choices =
        policy::first_choices(policy::serving_policy().policy, problem, target, count, fits);
    if (choices.size() == count) return choices;
  }
  return problem.propose(target, count);
}

// The cost model has the last place, since a policy's choices are often neighbours, which spill together.
void add_reserves(std::vector<Candidate>& ranked, const Problem& problem, const Target& target) {
  const auto fill = [&](int size, const std::vector<Candidate>& from) {
    for (const Candidate& each : from) {
      if (std::ssize(ranked) < size && std::ranges::count(ranked, each.config, &Candidate::config) == 0)
        ranked.push_back(each);
    }
  };
  fill(kRankedAttempts - 1, best_guesses(problem, target, kRankedAttempts - 1));
  fill(kRankedAttempts, problem.propose(target, kRankedAttempts));
}

}  // namespace

Router::Router(const Catalog& catalog, Builder* builder, const gpu::Device& device, Mode mode)
    : catalog_(catalog), builder_(builder), device_(device), mode_(mode), routes_(kMaxRoutes) {}

Choice Router::choose(const Call& call, Scope scope, bool scratch, int largest_cluster) {
  Demands demands{catalog_.constraints(), scratch, largest_cluster};
  demands.constraints.batch_invariant |= call.batch_invariant;
  const Signature signature = call.problem().signature();
  const std::span<const Tuned> covering = catalog_.covering(signature);
  // A vendor takes an SM count only as a hint, and promises no order of sums.
  const VendorSolution* vendor =
      covering.empty() || demands.constraints.any() ? nullptr : covering.front().vendor.get();

  Miss miss = !covering.empty()                ? Miss::kOperands
              : catalog_.has_series(signature) ? Miss::kOutOfRange
                                               : Miss::kUntuned;
  for (const Tuned& tuned : covering) {
    if (!tuned.binary->can_run(call, demands, device_)) {
      if (!scratch && tuned.binary->can_run(call, {demands.constraints, true, largest_cluster}, device_))
        miss = Miss::kScratch;
      continue;
    }
    if (scope == Scope::kTunedOnly && signature.tokens < tuned.fewest_supported_tokens)
      return {.miss = Miss::kOutOfRange};
    if (scope == Scope::kTunedOnly && tuned.slower)
      return {.miss = Miss::kSlower, .tuned = &tuned, .vendor = vendor};
    return {.binary = tuned.binary,
            .source = tuned.signature.tokens == signature.tokens ? Source::kWinner : Source::kRange,
            .tuned = &tuned,
            .vendor = vendor};
  }
  Choice choice = scope == Scope::kTunedOnly ? Choice{} : choose_untuned(call, demands);
  choice.miss = miss;
  choice.vendor = vendor;
  return choice;
}

std::optional<policy::Estimate> Router::estimate(const Call& call, const Choice& choice) const {
  if (choice.source != Source::kFirstChoice) return std::nullopt;
  return policy::estimate(policy::serving_policy().policy, call.problem(), target_of(call),
                          parse_config(choice.binary->config()));
}

std::optional<policy::Estimate> Router::forecast(const Call& call) const {
  const Target target = target_of(call);
  const policy::Policy& policy = policy::serving_policy().policy;
  if (call.empty() || !policy::has_accuracy(policy, call.problem(), target)) return std::nullopt;
  return policy::estimate(policy, call.problem(), target,
                          best_guesses(call.problem(), target, 1).at(0).config);
}

Target Router::target_of(const Call& call) const {
  Target target{device_, {.mode = mode_, .constraints = catalog_.constraints()}};
  target.objective.constraints.batch_invariant |= call.batch_invariant;
  return target;
}

// A key is coarser than a call, so a remembered route is checked against the call itself.
Choice Router::choose_untuned(const Call& call, const Demands& demands) {
  if (!can_be_constrained(call.problem(), {.constraints = demands.constraints})) return {};
  Route route = attempt(call, demands, 0);
  for (int next = 1; route.build != nullptr && route.build->finished(); ++next) {
    const Binary* built = route.build->binary();
    if (built != nullptr && built->can_run(call, demands, device_))
      return {.binary = built, .source = Source::kFirstChoice, .build = route.build};
    if (route.last_resort) break;
    // What keeps one ranked kernel from a call would keep the next from it too.
    route = attempt(call, demands, built == nullptr ? next : kRankedAttempts);
  }
  const Binary* stand_in = route.stand_in;
  if (stand_in != nullptr && !stand_in->can_run(call, demands, device_))
    stand_in = catalog_.stand_in(call, demands);
  return {.binary = stand_in,
          .source = stand_in != nullptr ? Source::kStandIn : Source::kNone,
          .build = route.build};
}

Router::Route Router::attempt(const Call& call, const Demands& demands, int number) {
  const uint64_t key =
      hash_of(call.route_key(), number, demands.scratch, demands.largest_cluster, call.batch_invariant);
  if (const Route* known = routes_.find(key)) return *known;
  const Route made = make_route(call, demands, number);
  routes_.insert(key, made);
  return made;
}

Router::Route Router::make_route(const Call& call, const Demands& demands, int number) const {
  Route route{.stand_in = catalog_.stand_in(call, demands)};
  if (builder_ == nullptr) return route;
  const ProblemPtr problem = call.rounded();
  Target target{device_, {.mode = mode_, .constraints = demands.constraints}, demands.scratch};
  std::fill(target.device.clusters.begin() + demands.largest_cluster + 1, target.device.clusters.end(), 0);
  std::vector<Candidate> ranked = best_guesses(*problem, target, 1);
  if (number > 0) add_reserves(ranked, *problem, target);
  route.last_resort = number >= std::ssize(ranked);
  route.build = &builder_->request(
      *problem, route.last_resort ? problem->general_config(device_) : ranked[number].config);
  return route;
}

}  // namespace tilehound::runtime
