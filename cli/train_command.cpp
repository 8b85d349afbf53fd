#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "inputs.hpp"
#include "jit/pool.hpp"
#include "policy/shipped.hpp"
#include "search/train.hpp"

namespace tilehound::cli {
namespace {

// Of the tables, or else of the database; and only of the problems and the objective that are named, if any
// are.
search::Table table_to_train_on(const sources::Workload& workload, const Arguments& arguments) {
  const std::vector<std::string>& files = arguments.search.files;
  if (files.empty() && !open_existing(arguments)) {
    fail(Cause::kBadInput,
         "there is nothing to learn from at {}; run `tilehound tune`, or name a SOURCE or --from FILE",
         arguments.database.string());
  }
  search::Table table = read_tables(files.empty() ? std::vector{arguments.database.string()} : files);
  std::set<std::string> named;
  for (const sources::Entry& entry : workload.entries) named.insert(entry.problem->text());
  const bool any_objective = !arguments.objective && !arguments.constraints.any();
  std::erase_if(table.sheets, [&](const search::Sheet& sheet) {
    return (!named.empty() && !named.contains(sheet.problem->text())) ||
           (!any_objective && sheet.target.objective != arguments.objective_or_default());
  });
  return table;
}

void train_on_gpu(policy::Policy& policy, const sources::Workload& workload,
                  const search::TrainOptions& options, const Arguments& arguments) {
  const auto referee = start_referee(arguments, "training on a SOURCE without --from");
  db::Database database(arguments.database, db::Database::Access::kWrite);
  jit::CompilePool pool(arguments.jobs);
  search::train_online(policy, workload.entries, options, *referee, database,
                       console_host("training", &pool));
}

policy::Policy policy_to_resume(const std::filesystem::path& path, bool fresh) {
  // Also with --fresh, so that no other kind of file is replaced.
  policy::Policy policy =
      std::filesystem::exists(path) ? policy::read_policy(path) : policy::shipped_policy();
  return fresh ? policy::Policy{} : policy;
}

}  // namespace

Exit train_command(const Arguments& arguments, const sources::Workload& workload) {
  const SearchArguments& search = arguments.search;
  const std::filesystem::path path = search.policy.empty() ? policy::default_path() : search.policy;
  policy::Policy policy = policy_to_resume(path, search.fresh);
  const search::Table validation =
      search.validation.empty() ? search::Table{} : read_tables({search.validation});
  const search::Validator validator(validation);
  if (!search.validation.empty() && validator.problems() == 0) {
    fail(Cause::kBadInput, "{} has times of none of the cost model's choices", search.validation.string());
  }

  Listing listing{
      .columns = {{"steps", kRight}, {"measurements", kRight}, {"time", kRight}, {"first guess", kRight}}};
  const int64_t steps_before = policy.steps;
  const auto reached = [&](const search::Milestone& milestone) {
    const double share = validator.first_guess(policy);
    listing.rows.push_back({{"steps", milestone.steps},
                            {"measurements", static_cast<int64_t>(milestone.measurements)},
                            {"seconds", milestone.elapsed.count()},
                            {"first_guess", known(share)}});
    const std::vector<std::string>& line = listing.lines.emplace_back(
        std::vector{std::to_string(milestone.steps), std::to_string(milestone.measurements),
                    duration_text(milestone.elapsed), share > 0 ? formatted("{:.4f}", share) : "-"});
    note(formatted("training: step {} after {}{}", line[0], line[2],
                   share > 0 ? ", first guess " + line[3] : ""));
    if (policy.steps == steps_before) return;
    policy.accuracies = policy::accuracies_of(search::observe_first_guesses(policy, validation));
    write_file_atomically(path, to_json(policy));
  };
  const search::TrainOptions options{
      .reward = search.reward.value_or(search::Reward{arguments.objective_or_default()}),
      .passes = search.passes,
      .budget = arguments.budget,
      .seed = search.seed,
      .command = arguments.command_line,
      .reached = reached};
  if (search.files.empty() && !arguments.sources.empty()) {
    train_on_gpu(policy, workload, options, arguments);
  } else {
    search::train_on_table(policy, table_to_train_on(workload, arguments), options, console_host("training"));
  }

  if (validator.problems() > 0) {
    listing.summary.push_back(formatted(
        "First guess: its speed over the best in {}, on {}; the cost model's is {:.4f}.",
        search.validation.string(), counted(validator.problems(), "problem"), validator.first_guess({})));
  }
  const bool learnt = policy.steps > steps_before;
  listing.summary.push_back(learnt ? formatted("The policy is in {}.", path.string())
                                   : "Nothing was learnt.");
  print(listing, arguments.format);
  return learnt && !interrupted() ? Exit::kDone : Exit::kFailed;
}

}  // namespace tilehound::cli
