#include "chosen.hpp"

#include "base/error.hpp"
#include "console.hpp"
#include "jit/pool.hpp"
#include "ops/fields.hpp"
#include "search/bench.hpp"

namespace tilehound::cli {
namespace {

// Its family may have lost knobs or values since; those take today's defaults.
Config config_of(const db::Winner& winner, const Problem& problem) try {
  const Record record = parse_record(winner.config);
  return with_known_settings(default_config(find_family(record.name)), record.rest);
} catch (const Error& error) {
  fail(Cause::kBadInput, "{}: the winner is {}, but {}. Give its family's folder with --family",
       problem.label(), winner.config, error.what());
}

const db::Winner* find_winner(const std::vector<db::Winner>& winners, const Problem& problem,
                              const Target& target) {
  const db::Winner* found = nullptr;
  for (const db::Winner& winner : winners) {
    if (winner.key.problem != problem.text() || winner.key.gpu != target.device.name) continue;
    if (parse_objective(winner.key.objective).constraints != target.objective.constraints) continue;
    if (found == nullptr || winner.key.objective == to_string(target.objective)) found = &winner;
  }
  return found;
}

Chosen choose(const sources::Entry& entry, const Target& target, const std::vector<db::Winner>& winners,
              const FamilySet& families, const Arguments& arguments) {
  const Problem& problem = *entry.problem;
  Chosen chosen{.entry = entry, .target = target};
  if (!arguments.configs.empty()) {
    chosen.choice = search::Choice::kGiven;
    chosen.config = parse_config(arguments.configs.front());
  } else if (const db::Winner* winner = find_winner(winners, problem, target)) {
    chosen.choice = search::Choice::kWinner;
    chosen.config = config_of(*winner, problem);
    chosen.target.objective = parse_objective(winner->key.objective);
    if (winner->source_hash == chosen.config.family->headers->hash) {
      chosen.comparison = winner->comparison;
    } else {
      note(
          formatted("{}: the winner was tuned with other kernel source. This is its config on today's, which "
                    "has not been verified or timed; tune it again",
                    problem.label()));
    }
  } else {
    chosen.config =
        search::first_guesses(strategy_options(arguments.search), families, problem, target, 1).at(0).config;
  }
  if (const std::string objection = objection_to(chosen.config, problem, target); !objection.empty()) {
    fail(Cause::kBadInput, "{} cannot run {}: {}", to_string(chosen.config), problem.label(), objection);
  }
  chosen.program = problem.program(target.device, chosen.config);
  return chosen;
}

}  // namespace

std::vector<Chosen> choose_kernels(const sources::Workload& workload, const Arguments& arguments) {
  const Target target{device_to_predict_for(arguments), arguments.objective_or_default()};
  const auto database = arguments.configs.empty() ? open_existing(arguments) : nullptr;
  const FamilySet families = load_families(arguments);
  std::vector<db::Winner> winners = database ? database->winners() : std::vector<db::Winner>{};
  std::erase_if(winners, [&](const db::Winner& winner) { return !search::admits(families, winner.config); });

  jit::CompilePool pool(arguments.jobs);
  std::vector<Chosen> kernels;
  std::vector<search::PendingCubin> cubins;
  for (const sources::Entry& entry : workload.entries) {
    cubins.push_back(
        pool.submit(kernels.emplace_back(choose(entry, target, winners, families, arguments)).program));
  }
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i].cubin = cubins[i].get();
  return kernels;
}

std::string choice_text(search::Choice choice) {
  if (choice == search::Choice::kGiven) return "the given config";
  return choice == search::Choice::kWinner ? "the winner" : "the cost model's first choice";
}

}  // namespace tilehound::cli
