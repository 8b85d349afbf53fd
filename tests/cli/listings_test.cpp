// What tune and bench print, from figures that need no GPU.
#include "listings.hpp"

#include <random>

#include "program.hpp"

namespace tilehound::cli {
namespace {

Listing example_listing() {
  const auto measured = [](const char* problem, double us) {
    return search::Report{.entry = {parse_problem(problem)},
                          .status = search::Status::kMeasured,
                          .config = "family:a=1,b=2",
                          .comparison = {us, 0.01, {{"cublas", 12}, {"lt_tuned", 10}}}};
  };
  search::Report failed{.status = search::Status::kFailed, .reason = "too large\nby far"};
  failed.entry.problem = parse_problem("gemm:m=3,n=8,k=8");
  return measured_listing({failed, measured("gemm:m=1,n=8,k=8", 2), measured("gemm:m=2,n=8,k=8", 12.5)},
                          {gpu::named_device("h100"), {Mode::kOffline}}, "cuBLAS 13");
}

TEST(Listings, TheTableAndSummaryShowLossesAndFailures) {
  const Listing listing = example_listing();
  EXPECT_EQ(render(listing, Format::kTable),
            "problem       tilehound us  baseline us  baseline  speedup  of limit  config\n"
            "3x8x8 f16 tn             -            -  -               -         -  (failed: too large)\n"
            "1x8x8 f16 tn          2.00        10.00  lt_tuned   5.000x       50%  family:a=1,b=2\n"
            "2x8x8 f16 tn         12.50        10.00  lt_tuned   0.800x        8%  family:a=1,b=2\n");
  EXPECT_EQ(listing.summary, (Words{"NVIDIA H100 80GB HBM3, mode offline: 2 measured, 1 failed.",
                                    "Speedup over the best baseline: 2.000x (geometric mean).",
                                    "Won 1 of 2 (50%), 0 tied within noise, 1 lost. Median noise 1.0%.",
                                    "Worst: 0.800x at 2x8x8 f16 tn (lt_tuned).",
                                    "cuBLAS 13 stays faster on 1:", "  0.800x at 2x8x8 f16 tn (lt_tuned)"}));
}

TEST(Listings, EveryRowHasEveryKey) {
  const nlohmann::json rows = nlohmann::json::parse(render(example_listing(), Format::kJson));
  EXPECT_EQ(rows.at(0).size(), rows.at(1).size());
  EXPECT_TRUE(rows[0].at("cublas_us").is_null());
  EXPECT_EQ(rows[1].at("cublas_us"), 12);
  EXPECT_EQ(rows[1].at("tilehound_us"), 2);
  EXPECT_EQ(rows[1].at("speedup"), 5);
  EXPECT_EQ(rows[1].at("kernel"), "winner");
}

TEST(Listings, ALastColumnThatIsTooWideIsWrappedAtSpacesOrGoesBelow) {
  const auto table = [](const std::string& last) {
    return render(
        {.columns = {{"problem"}, {"config"}}, .lines = {{"a heading:"}, {std::string(30, 'p'), last}}},
        Format::kTable);
  };
  const std::string start(30, 'p');
  const std::string fits(88, 'x');
  EXPECT_TRUE(table(fits + " more")
                  .ends_with("a heading:\n" + start + "  " + fits + "\n" + std::string(32, ' ') + "more\n"));
  EXPECT_EQ(table(fits + "x"), "problem\n    config\na heading:\n" + start + "\n    " + fits + "x\n");
}

TEST(Listings, AShortConfigReadsBackAsTheWholeOne) {
  std::mt19937 random(1);
  for (const Family* family : builtin_families()) {
    Config config = default_config(*family);
    EXPECT_EQ(short_config(to_string(config)), family->name);
    for (int change = 0; change < 50; ++change) {
      const size_t knob = random() % family->knobs.size();
      config.values[knob] = family->knobs[knob].values[random() % family->knobs[knob].values.size()];
      EXPECT_EQ(parse_config(short_config(to_string(config))), config);
    }
  }
}

TEST(Listings, TextStaysTextInCsv) {
  EXPECT_EQ(render({.rows = {{{"a", "=1+1"}, {"b", "x,\"y\"\nz"}, {"c", -1.5}},
                             {{"c", "-1"}, {"d", "@x"}, {"a", Value{}}}}},
                   Format::kCsv),
            "a,b,c,d\n'=1+1,\"x,\"\"y\"\"\nz\",-1.5,\n,,'-1,'@x\n");
}

TEST(Listings, AnyBytesGiveValidJsonAndNoTerminalCodes) {
  std::string bytes;
  for (int byte = 255; byte >= 0; --byte) bytes += static_cast<char>(byte);
  EXPECT_TRUE(nlohmann::json::accept(render({.rows = {{{"text", bytes}}}}, Format::kJson)));
  EXPECT_FALSE(contains(render({.columns = {{"text"}}, .lines = {{bytes}}}, Format::kTable), "\033"));
}

}  // namespace
}  // namespace tilehound::cli
