#include "chosen.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "console.hpp"
#include "jit/pool.hpp"
#include "ops/fields.hpp"
#include "search/bench.hpp"

namespace tilehound::cli {
namespace {

// Its family may have lost knobs or values since; those take today's defaults.
Config config_of(const db::Winner& winner) try {
  const Record record = parse_record(winner.config);
  return with_known_settings(default_config(find_family(record.name)), record.rest);
} catch (const Error& error) {
  fail(Cause::kBadInput, "the winner is {}, but {}. Give its family's folder with --family", winner.config,
       error.what());
}

Chosen choose(const sources::Entry& entry, const Target& target, const std::vector<db::Winner>& winners,
              const FamilySet& families, const search::Strategy& strategy,
              const std::optional<Config>& given) {
  const Problem& problem = *entry.problem;
  Chosen chosen{.entry = entry, .target = target};
  if (given) {
    chosen.choice = search::Choice::kGiven;
    chosen.config = *given;
  } else if (const db::Winner* winner = search::find_winner(winners, problem, target, families)) {
    chosen.choice = search::Choice::kWinner;
    chosen.config = config_of(*winner);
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
    const auto elsewhere = std::ranges::find_if(winners, [&](const db::Winner& other) {
      return other.key.problem == problem.text() && other.key.gpu != target.device.name;
    });
    if (elsewhere != winners.end())
      note(formatted("{} has a winner only for {}; see --gpu", problem.label(), elsewhere->key.gpu));
    chosen.config = search::first_guesses(strategy, families, problem, target, 1).at(0).config;
  }
  if (const std::string obstacle = problem.cannot_implement(target, chosen.config); !obstacle.empty()) {
    fail(Cause::kBadInput, "{} cannot run it: {}", to_string(chosen.config), obstacle);
  }
  chosen.program = problem.program(target.device, chosen.config);
  return chosen;
}

}  // namespace

Choices choose_kernels(const sources::Workload& workload, const Arguments& arguments) {
  const Target target{device_to_predict_for(arguments), arguments.objective_or_default()};
  const auto database = arguments.configs.empty() ? open_existing(arguments) : nullptr;
  const FamilySet families = load_families(arguments);
  const std::vector<db::Winner> winners = database ? database->winners() : std::vector<db::Winner>{};

  const search::Strategy strategy = read_strategy(arguments.search);
  std::optional<Config> given;
  if (!arguments.configs.empty()) given = parse_config(arguments.configs.front());

  jit::CompilePool pool(arguments.jobs);
  Choices choices;
  std::vector<search::PendingCubin> cubins;
  for (const sources::Entry& entry : workload.entries) {
    try {
      choices.kernels.push_back(choose(entry, target, winners, families, strategy, given));
      cubins.push_back(pool.submit(choices.kernels.back().program));
    } catch (const Error& error) {
      note(formatted("{}: {}", entry.problem->label(), error.what()));
      choices.status = std::max(choices.status, exit_status(error));
    }
  }
  for (size_t i = 0; i < cubins.size(); ++i) choices.kernels[i].cubin = cubins[i].get();
  return choices;
}

std::string choice_text(search::Choice choice) {
  if (choice == search::Choice::kGiven) return "the given config";
  return choice == search::Choice::kWinner ? "the winner" : "the untuned first choice";
}

}  // namespace tilehound::cli
