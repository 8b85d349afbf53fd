#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/files.hpp"
#include "ops/gemm/problem.hpp"
#include "policy/advisor.hpp"
#include "policy/shipped.hpp"
#include "search/grpo.hpp"
#include "search/replay.hpp"
#include "search/train.hpp"
#include "search/tune.hpp"
#include "simulation.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {
namespace {

const Table& practice_table() {
  static const Table table = simulated_table(random_entries(24, 1));
  return table;
}

const Table& validation_table() {
  static const Table table = simulated_table(random_entries(12, 2));
  return table;
}

const policy::Policy& practised_policy() {
  static const policy::Policy policy = [] {
    policy::Policy trained;
    train_on_table(trained, practice_table(), {.passes = 50, .members = 2}, {});
    return trained;
  }();
  return policy;
}

Host host_without_compiler() {
  Host host;
  skip_compiling(host);
  return host;
}

void shake(policy::Policy& policy, float spread, std::mt19937& random) {
  for (auto& [family, network] : policy.networks) {
    for (float& weight : network.members[0]) weight += std::normal_distribution<float>(0, spread)(random);
  }
}

// Along the gradient within each layer, so that a mistake in one cannot hide behind the others.
TEST(Grpo, TheGradientIsTheSlopeOfTheLoss) {
  std::mt19937 random(3);
  std::vector<Example> examples;
  for (size_t i = 0; i < 3; ++i) examples.push_back(recorded_example(practice_table().sheets[i]));
  policy::Policy policy;
  prepare_inputs(policy, examples, 1, random);
  shake(policy, 0.02F, random);
  std::vector<Episode> episodes;
  for (const Example& example : examples)
    score(episodes.emplace_back(rollout(policy, 0, example, 16, random)));
  // The episodes are now another policy's: some ratios are clipped, and the others are not 1.
  for (Episode& episode : episodes) {
    for (Draw& draw : episode.groups[0].draws)
      draw.log_probability += std::array{-0.6, -0.05, 0.05, 0.6}[random() % 4];
  }

  Gradient gradient;
  loss(policy, 0, episodes, &gradient);
  const std::vector<float>& slopes = gradient.at("hopper");
  constexpr size_t kSecond = policy::kSecondLayer;
  const size_t bounds[] = {0,
                           1,
                           1 + kSecond,
                           1 + 2 * kSecond,
                           policy::weight_count(0) - policy::kFirstLayer,
                           policy::weight_count(0),
                           slopes.size()};
  for (size_t layer = 0; layer + 1 < std::size(bounds); ++layer) {
    for (const bool signs_only : {false, true}) {
      std::vector<double> direction(slopes.size());
      double length = 0;
      for (size_t i = bounds[layer]; i < bounds[layer + 1]; ++i) {
        direction[i] =
            signs_only ? std::copysign(static_cast<double>(random() % 2), slopes[i]) + 1e-9 : slopes[i];
        length = std::hypot(length, direction[i]);
      }
      const double step = (layer < 2 ? 3e-4 : 5e-3) / length;
      const auto loss_at = [&](double distance) {
        policy::Policy moved = policy;
        std::vector<float>& weights = moved.networks.at("hopper").members[0];
        for (size_t i = 0; i < weights.size(); ++i) weights[i] += static_cast<float>(distance * direction[i]);
        return loss(moved, 0, episodes, nullptr);
      };
      double expected = 0;
      for (size_t i = 0; i < slopes.size(); ++i) expected += slopes[i] * direction[i];
      ASSERT_NE(expected, 0) << layer;
      EXPECT_NEAR((loss_at(step) - loss_at(-step)) / (2 * step) / expected, 1, 0.02) << "layer " << layer;
    }
  }
}

TEST(Grpo, AnActionThatHasRisenBeyondTheClipIsPushedNoFurther) {
  std::mt19937 random(4);
  std::vector<Example> examples{recorded_example(practice_table().sheets[0])};
  policy::Policy policy;
  prepare_inputs(policy, examples, 1, random);
  Episode episode = rollout(policy, 0, examples[0], 1, random);
  episode.groups.resize(1);
  Draw& draw = episode.groups[0].draws[0];
  const double now = draw.log_probability;
  const auto gradient_with = [&](double ratio, double advantage) {
    draw = {draw.choice, now - std::log(ratio), advantage};
    Gradient gradient;
    loss(policy, 0, {&episode, 1}, &gradient);
    return gradient;
  };
  EXPECT_EQ(gradient_with(1.3, 1), gradient_with(1, 0));
  EXPECT_EQ(gradient_with(0.7, -1), gradient_with(1, 0));
  EXPECT_NE(gradient_with(1.3, -1), gradient_with(1, 0));
  EXPECT_NE(gradient_with(1.1, 1), gradient_with(1, 0));
}

TEST(Training, LearnsFromATableWhatTheCostModelLacks) {
  const Validator validator(validation_table());
  EXPECT_LT(validator.first_guess({}), 0.93);
  EXPECT_GT(validator.first_guess(practised_policy()), 0.985);
}

TEST(Training, ThePolicysTimesAreMicroseconds) {
  for (const Sheet& sheet : validation_table().sheets) {
    const Candidate first = policy::Advisor(practised_policy(), *sheet.problem, sheet.target).rank(1).at(0);
    EXPECT_NEAR(first.predicted_us / simulated_us(*sheet.problem, sheet.target, first.config), 1, 0.12);
  }
}

TEST(Policy, AnEnsemblesTimeIsTheGeometricMeanOfItsMembers) {
  const Sheet& sheet = validation_table().sheets[0];
  const policy::Policy both = policy::parse_policy(to_json(practised_policy()), "a test");
  const auto time_by = [&](const std::vector<policy::Weights>& members) {
    policy::Policy some = both;
    some.networks.at("hopper").members = members;
    return policy::Advisor(some, *sheet.problem, sheet.target).time_of(sheet.timings[0].config);
  };
  const std::vector<policy::Weights>& members = both.networks.at("hopper").members;
  ASSERT_EQ(members.size(), 2);
  EXPECT_NE(time_by({members[0]}), time_by({members[1]}));
  EXPECT_NEAR(time_by(members) / std::sqrt(time_by({members[0]}) * time_by({members[1]})), 1, 1e-5);
}

TEST(Training, ResumesFromItsFile) {
  policy::Policy resumed = policy::parse_policy(to_json(practised_policy()), "a test");
  const Validator validator(validation_table());
  EXPECT_NEAR(validator.first_guess(resumed), validator.first_guess(practised_policy()), 1e-3);
  train_on_table(resumed, practice_table(), {.passes = 2}, {});
  EXPECT_EQ(resumed.steps, practised_policy().steps + 3);
  EXPECT_GT(validator.first_guess(resumed), 0.98);
}

TEST(Training, LearnsOnlineAndStoresWhatItMeasures) {
  const TempFolder folder;
  db::Database database(folder / "online.db", db::Database::Access::kWrite);
  SimulatedReferee referee;
  referee.noise = 0.01;
  std::vector<Milestone> milestones;
  policy::Policy policy;
  train_online(
      policy, random_entries(24, 1),
      {.passes = 4, .members = 2, .reached = [&](const Milestone& each) { milestones.push_back(each); }},
      referee, database, host_without_compiler());

  EXPECT_GT(Validator(validation_table()).first_guess(policy), 0.97);
  EXPECT_EQ(milestones.front().measurements, 0);
  EXPECT_EQ(milestones.back().measurements, referee.screened);
  const Table stored = read_table(folder / "online.db");
  ASSERT_EQ(stored.sheets.size(), 24);
  const Sheet& sheet = stored.sheets[0];
  EXPECT_NEAR(sheet.timings.at(0).us / simulated_us(*sheet.problem, sheet.target, sheet.timings[0].config), 1,
              0.011);
}

TEST(Policy, LeavesOtherDomainsToTheCostModel) {
  const Target offline{gpu::named_device("h200"), {.mode = Mode::kOffline}};
  const Target older{gpu::named_device("a100")};
  const Problem& problem = *validation_table().sheets[0].problem;
  for (const Target* target : {&offline, &older}) {
    policy::Advisor advisor(practised_policy(), problem, *target);
    EXPECT_FALSE(advisor.is_trained());
    EXPECT_EQ(advisor.rank(1).at(0).config, problem.rank(*target, 1).at(0).config);
  }
}

TEST(Policy, AStrayFamilyIsNotLearntAndDoesNotOvertakeByDefault) {
  Table table = practice_table();
  Sheet& sheet = table.sheets[0];
  const Config stray = sheet.problem->general_config(sheet.target.device);
  sheet.timings.push_back({stray, 1});
  for (Sheet& each : table.sheets) {
    for (Timing& timing : each.timings) timing.us *= 2;
  }
  policy::Policy policy;
  train_on_table(policy, table, {.passes = 30, .members = 1}, {});
  EXPECT_FALSE(policy.networks.contains(stray.family->name));

  const Candidate first = sheet.problem->rank(sheet.target, 1).at(0);
  const auto ranked = policy::Advisor(policy, *sheet.problem, sheet.target)
                          .reconsider({first, {stray, 1.1 * first.predicted_us}});
  EXPECT_GT(ranked[0].predicted_us, 1.3 * first.predicted_us);
  EXPECT_EQ(ranked[0].config, first.config);
}

TEST(Policy, ALongRunCompilesFewKernelsOnlyWhereItIsTrained) {
  const auto compiled = [](int problems, Mode mode) {
    std::mutex mutex;
    std::set<std::string> sources;
    const Host host{.compile = [&](const jit::Program& program) {
      const std::lock_guard lock(mutex);
      sources.insert(program.source);
      return already_compiled(jit::make_cubin(program.source));
    }};
    SimulatedReferee referee;
    db::Database database;
    const Strategy strategy{Method::kPolicy, std::make_shared<policy::Policy>(practised_policy())};
    tune(random_entries(problems, 3), {.objective = {mode}, .strategy = strategy}, referee, database, host);
    return sources.size();
  };
  EXPECT_EQ(compiled(1, Mode::kMixed), 32);
  EXPECT_LE(compiled(8, Mode::kMixed), 3 * 32);
  EXPECT_LT(compiled(100, Mode::kMixed), 200) << "one in each round would make 300";
  EXPECT_GT(compiled(8, Mode::kOffline), 5 * 32);
}

TEST(LongRun, LeavesTheGpuAloneUntilTheRefereesOwnKernelsAreCompiled) {
  SimulatedReferee referee;
  referee.checks = jit::Program{"checks", jit::collect_headers("check/gemm.cuh")};
  std::promise<jit::CubinPtr> checks;
  const PendingCubin pending = checks.get_future();
  const Host host{.compile = [&](const jit::Program& program) {
    return program.source == "checks" ? pending : already_compiled(jit::make_cubin(program.source));
  }};
  db::Database database;
  auto reports =
      std::async(std::launch::async, [&] { return tune(random_entries(2, 3), {}, referee, database, host); });
  EXPECT_EQ(reports.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  EXPECT_EQ(referee.screened, 0);
  checks.set_value(jit::make_cubin("checks"));
  EXPECT_EQ(reports.get().at(1).status, Status::kMeasured);
}

TEST(Policy, OutlivesAChangeOfKnobs) {
  policy::Policy older = practised_policy();
  for (policy::Input& input : older.networks.at("hopper").inputs) {
    if (input.name.find("split_k") != std::string::npos) input.name += " as it once was";
  }
  const size_t inputs = older.networks.at("hopper").inputs.size();
  train_on_table(older, practice_table(), {.passes = 10}, {});
  EXPECT_GT(older.networks.at("hopper").inputs.size(), inputs);
  EXPECT_GT(Validator(validation_table()).first_guess(older), 0.98);
}

TEST(Policy, ADamagedFileIsRefusedByName) {
  const std::string good = to_json(practised_policy());
  const auto with = [&](std::string_view from, std::string_view to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  for (const std::string& bad :
       {good.substr(0, good.size() / 2), with("\"format\": 1", "\"format\": 2"),
        with("\"weights\": [", "\"weights\": [1,"), with("\"weights\": [", "\"weights\": [1e300,"),
        with("\"other_members\": [[", "\"other_members\": [[1,"), std::string("[]")}) {
    EXPECT_TRUE(fails_with(Cause::kBadInput, "mine.json", [&] { policy::parse_policy(bad, "mine.json"); }));
  }
}

TEST(ShippedTable, FindsEveryLineAndNothingElse) {
  const Target target{gpu::named_device("h200")};
  std::vector<std::string> lines;
  for (const Sheet& sheet : practice_table().sheets) {
    lines.push_back(policy::winner_line(*sheet.problem, {}, sheet.timings[1].config));
  }
  std::ranges::sort(lines);
  const std::string table = join(lines, "");
  for (const Sheet& sheet : practice_table().sheets) {
    EXPECT_EQ(policy::look_up(table, *sheet.problem, target), sheet.timings[1].config);
    EXPECT_FALSE(policy::look_up(table, *sheet.problem, {target.device, {.mode = Mode::kOffline}}));
    EXPECT_FALSE(policy::look_up(table, *sheet.problem->with_tokens(7), target));
    EXPECT_FALSE(policy::look_up("", *sheet.problem, target));
  }
  const Problem& problem = *practice_table().sheets[0].problem;
  EXPECT_FALSE(policy::look_up(problem.text() + " mixed hopper:gone=1\n", problem, target));
}

TEST(ShippedTable, EveryWinnerStillRunsAndIsTheFirstChoice) {
  ASSERT_GT(split(policy::shipped_file("h200.txt"), '\n').size(), 1000);
  for (const std::string gpu : {"h100", "h200"}) {
    const std::string_view own = policy::shipped_file(gpu + ".txt");
    const std::vector<std::string_view> lines =
        split(own.empty() ? policy::shipped_file("h200.txt") : own, '\n');
    for (const std::string_view line : std::span(lines).first(lines.size() - 1)) {
      const std::vector<std::string_view> words = split(line, ' ');
      const Target target{gpu::named_device(gpu), parse_objective(words.at(1))};
      const auto first = policy::first_choices(policy::shipped_policy(), *parse_problem(words[0]), target, 1);
      ASSERT_EQ(first.at(0).config, parse_config(words.at(2))) << line;
    }
  }
}

TEST(Table, ReadsBackWhatWasWritten) {
  const TempFolder folder;
  Table table = validation_table();
  table.sheets[0].timings[2] = {table.sheets[0].timings[2].config, 12.5, 12.25, Origin::kRandom};
  table.sheets[0].winner = table.sheets[0].timings[2].config;
  write_table(folder / "t.json.gz", table);
  const Table read = read_table(folder / "t.json.gz");
  ASSERT_EQ(read.sheets.size(), table.sheets.size());
  EXPECT_EQ(read.sheets.back().timings.back().config, table.sheets.back().timings.back().config);
  EXPECT_EQ(read.sheets[0].timings[2].origin, Origin::kRandom);
  EXPECT_EQ(read.sheets[0].best_us(), 12.25);

  folder.write("cut.gz", read_file(folder / "t.json.gz").substr(0, 500));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "cut.gz", [&] { read_table(folder / "cut.gz"); }));
}

}  // namespace
}  // namespace tilehound::search
