#include "wide.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "quality.hpp"
#include "search/replay.hpp"
#include "search/simulation.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {
namespace {

TEST(WideSearch, ResumesFindsTheBestAndScoresStrategiesAgainstIt) {
  const TempFolder folder;
  SimulatedReferee referee;
  referee.noise = 0.002;
  Host host;
  skip_compiling(host);
  Table table;
  for (const sources::Entry& entry : random_entries(3, 5))
    table.sheets.push_back({entry.problem, {referee.device()}});
  const Strategy random{.method = Method::kRandom, .seed = 9};
  const WideOptions options{.ranked = 60, .random = 10, .scored = {{random, 8}}, .save = [&] {
                              write_table(folder / "wide.gz", table);
                            }};

  host.interrupted = [&] { return referee.screened >= 100; };
  search_widely(table, options, referee, host);
  table = read_table(folder / "wide.gz");
  EXPECT_FALSE(table.sheets[0].winner);
  EXPECT_GT(table.sheets[0].timings.size(), 20);
  host.interrupted = [] { return false; };
  search_widely(table, options, referee, host);

  const auto truth = [](const Sheet& sheet, const Config& config) {
    return simulated_us(*sheet.problem, sheet.target, config);
  };
  for (const Sheet& sheet : table.sheets) {
    EXPECT_GE(std::ranges::count(sheet.timings, Origin::kRandom, &Timing::origin), 8);
    EXPECT_EQ(knob_value(sheet.winner.value(), "evict"), 0) << "only refinement finds that";
    for (const Timing& timing : sheet.timings) {
      EXPECT_EQ(&timing, sheet.find(timing.config)) << "timed twice";
      EXPECT_GT(truth(sheet, timing.config), 0.995 * sheet.best_us());
    }
  }

  EXPECT_EQ(replayed_quality(random, table, 8).recorded, 1);
  const Strategy model{Method::kModel};
  double product = 1;
  for (const Sheet& sheet : table.sheets)
    product *= truth(sheet, *sheet.winner) / truth(sheet, sheet.problem->rank(sheet.target, 1)[0].config);
  EXPECT_NEAR(replayed_quality(model, table, 1).share, std::cbrt(product), 0.005);
}

}  // namespace
}  // namespace tilehound::search
