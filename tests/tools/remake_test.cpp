// A rehearsal on simulated times, in a folder of its own.
#include "remake.hpp"

#include <gtest/gtest.h>

#include <atomic>

#include "base/files.hpp"
#include "base/format.hpp"
#include "policy/shipped.hpp"
#include "scores.hpp"
#include "search/replay.hpp"
#include "search/simulation.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {
namespace {

constexpr const char* kKept = "rownorm:rows=7,columns=7 mixed sliced:slices=4\n";

class Remake : public ::testing::Test {
 protected:
  Remake() {
    folder.write("search/problems.txt",
                 "[norm 8 30]\nrownorm:rows={100..200},columns={500..999}\n"
                 "[loss 8 4]\ncross_entropy:rows={256..1024},classes={32000|50304}\n");
    folder.write("search/layers.txt", "rownorm:rows={1|2},columns=640\n");
    folder.write("shipped/h200.txt", std::string(kKept) + "rownorm:rows=8,columns=8 mixed sliced:gone=1\n");
    skip_compiling(host);
    referee.truth = quirky_us;
  }

  bool run() {
    notes.clear();
    return remake(options, referee, host);
  }

  bool was_noted(std::string_view text) const { return notes.find(text) != std::string::npos; }
  policy::Policy policy() const { return policy::read_policy(folder / "shipped/policy.json"); }

  TempFolder folder;
  SimulatedReferee referee;
  Host host;
  std::string notes;
  RemakeOptions options{.data = folder.path(),
                        .database = folder / "layers.db",
                        .passes = 60,
                        .ranked = 40,
                        .note = [this](const std::string& text) { notes += text + "\n"; }};
};

TEST_F(Remake, GoesOnAfterAnInterruptAndMakesTablesPolicyScoresAndWinners) {
  std::atomic<bool> stop = false;
  options.note = [&](const std::string& text) { stop = text.find(" practice: ") != std::string::npos; };
  host.interrupted = [&] { return stop.load(); };
  EXPECT_FALSE(run());
  EXPECT_FALSE(std::filesystem::exists(folder / "shipped/policy.json"));
  const std::string practice = read_file(folder / "search/h200/loss.practice.json.gz");

  options.note = [this](const std::string& text) { notes += text + "\n"; };
  stop = false;
  referee.noise = 0.01;
  ASSERT_TRUE(run()) << notes;
  EXPECT_EQ(read_file(folder / "search/h200/loss.practice.json.gz"), practice) << "it was timed again";
  EXPECT_TRUE(was_noted("no practice for gemm") && !was_noted("another run")) << notes;
  EXPECT_EQ(policy().members(), 4);

  const std::string scores = read_file(folder / "search/scores.csv");
  const std::vector<std::string_view> loss = split(split(scores, '\n').at(1), ',');
  EXPECT_EQ(formatted("{} {}", loss.at(0), loss.at(1)), "h200/loss.held-out.json.gz 4");
  EXPECT_LT(std::stod(std::string(loss.at(3))), 0.9) << "the cost model's";
  EXPECT_GT(std::stod(std::string(loss.at(4))), 0.95) << "the policy's";
  const auto accuracies = policy::parse_accuracies(read_file(folder / "shipped/accuracy.json"));
  ASSERT_EQ(accuracies.size(), 1);
  EXPECT_EQ(accuracies[0].operation, "rownorm");

  // By quirky_us(), 4 slices take 1.15 of their predicted time, and 1 takes 0.86 of it.
  EXPECT_EQ(read_file(folder / "shipped/h200.txt"),
            std::string("rownorm:rows=1,columns=640 mixed sliced:slices=1\n"
                        "rownorm:rows=2,columns=640 mixed sliced:slices=1\n") +
                kKept);

  const size_t screened = referee.screened;
  ASSERT_TRUE(run()) << notes;
  EXPECT_EQ(referee.screened, screened);
}

TEST_F(Remake, TimesTheStockKernelOnlyWhereAHeadingAsks) {
  folder.write("search/problems.txt",
               "[norm 4 3 stock]\nrownorm:rows={100..200},columns=500\n"
               "[other 4 3]\nrownorm:rows={100..200},columns=600\n");
  referee.stock = [](const Problem& problem) { return 0.5 * static_cast<double>(problem.tokens()); };
  ASSERT_TRUE(run()) << notes;
  EXPECT_TRUE(was_noted("4 of 4 problems have the stock") && was_noted("3 of 3 problems have the stock"))
      << notes;
  for (const char* use : {"practice", "held-out"}) {
    for (const Sheet& sheet : read_table(folder / formatted("search/h200/norm.{}.json.gz", use)).sheets)
      EXPECT_NEAR(sheet.stock_us, referee.stock(*sheet.problem), 0.01);
    for (const Sheet& sheet : read_table(folder / formatted("search/h200/other.{}.json.gz", use)).sheets)
      EXPECT_EQ(sheet.stock_us, 0);
  }
}

TEST_F(Remake, ShipsNoNetworkWhoseFirstGuessIsWrong) {
  referee.wrong_family = "rows";
  EXPECT_FALSE(run());
  EXPECT_TRUE(was_noted("the network for rows is dropped")) << notes;
  EXPECT_TRUE(!policy().networks.contains("rows") && policy().networks.contains("sliced"));
}

TEST_F(Remake, EndsWithinItsBudgetWithAllThatItMakes) {
  host.clock = [&] { return Seconds{static_cast<double>(referee.screened)}; };
  options.budget = Seconds{300};
  EXPECT_TRUE(run()) << notes;
  EXPECT_TRUE(was_noted("another run would add more") && was_noted("2 of 2 layers")) << notes;
  EXPECT_LE(host.clock(), options.budget);
  EXPECT_FALSE(policy().networks.empty());
}

TEST_F(Remake, LearnsFromNoProblemThatIsHeldOut) {
  const Table table = simulated_table(random_entries(3, 1));
  write_table(folder / "search/practice.json.gz", table);
  write_table(folder / "search/h100/a.held-out.json.gz", {{table.sheets[1]}});
  const Table practice = read_practice(folder.path());
  ASSERT_EQ(practice.sheets.size(), 2);
  EXPECT_EQ(practice.sheets[1].problem->text(), table.sheets[2].problem->text());
}

}  // namespace
}  // namespace tilehound::search
