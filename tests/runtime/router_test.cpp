// Which kernel a call gets. The kernels here are only launch descriptions, so no GPU is needed.
#include "runtime/router.hpp"

#include <semaphore>
#include <set>

#include "ops/gemm/vendor_solution.hpp"
#include "policy/shipped.hpp"
#include "runtime/allocations.hpp"
#include "runtime/product.hpp"
#include "support/stored.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::runtime {
namespace {

jit::CubinPtr compile_anything(const jit::Program& /*program*/) {
  static const jit::CubinPtr cubin = described_gemm();
  return cubin;
}

std::binary_semaphore compile_started(0);
std::binary_semaphore compile_may_end(0);

jit::CubinPtr compile_when_told(const jit::Program& program) {
  compile_started.release();
  compile_may_end.acquire();
  return compile_anything(program);
}

std::atomic<int> failures_left = 0;

jit::CubinPtr compile_after_failures(const jit::Program& program) {
  if (failures_left-- > 0) fail(Cause::kCompile, "it spills");
  return compile_anything(program);
}

constexpr bool kNoScratch = false;

gemm::GemmCall call_for(const Case& spec) { return call_of(args_for_query(spec), Purpose::kQuery); }

class Routing : public ::testing::Test {
 protected:
  db::Winner& add(const gemm::Shape& shape, const std::string& config, const std::string& fields = "",
                  const std::string& objective = "mixed") {
    const jit::CubinPtr cubin = described_gemm(fields);
    snapshot.cubins[cubin->hash] = cubin;
    return snapshot.winners.emplace_back(
        db::Winner{.key = {gemm::make_problem(shape)->text(), device.name, objective},
                   .config = config,
                   .cubin_hash = cubin->hash,
                   .provenance = {{"driver"}}});
  }

  // Without a compiler, compiling is off.
  void start(Builder::Compile compile = nullptr, bool background = false, Mode mode = Mode::kMixed) {
    catalog.emplace(snapshot, device, Catalog::Settings{mode, "driver", constraints}, sink);
    if (compile != nullptr) builder.emplace(device, background, compile, sink);
    router.emplace(*catalog, builder ? &*builder : nullptr, device, mode);
  }

  Choice choose(const Case& spec, bool scratch = true) {
    return router->choose(call_for(spec), Scope::kAnyKernel, scratch);
  }

  Choice choose_tuned(const Case& spec) { return router->choose(call_for(spec), Scope::kTunedOnly); }

  std::string config_for(const Case& spec, bool scratch = true) {
    const Binary* binary = choose(spec, scratch).binary;
    return binary != nullptr ? binary->config() : "none";
  }

  gpu::Device device = gpu::named_device("h100");
  Constraints constraints;
  db::Snapshot snapshot;
  std::vector<std::string> warnings;
  Warnings sink{[](const char* message, void* list) {
                  static_cast<std::vector<std::string>*>(list)->emplace_back(message);
                },
                &warnings};
  std::optional<Catalog> catalog;
  std::optional<Builder> builder;
  std::optional<Router> router;
};

TEST_F(Routing, AWinnerServesDownToTheNextOneButNotBelowHalf) {
  for (const int m : {512, 1, 16, 64, 96}) add({m, 64, 64}, std::to_string(m));
  add({2048, 64, 128}, "another problem");
  start();
  const std::vector<std::pair<int, int>> served = {{1, 1},   {2, 16},  {16, 16},   {32, 64},
                                                   {64, 64}, {65, 96}, {256, 512}, {511, 512}};
  for (const auto& [m, tuned] : served) {
    EXPECT_EQ(config_for({m, 64, 64}), std::to_string(tuned));
    EXPECT_EQ(choose({m, 64, 64}).source, m == tuned ? Source::kWinner : Source::kRange) << m;
  }
  for (const int m : {17, 31, 97, 255, 513, 2048})
    EXPECT_EQ(choose({m, 64, 64}).miss, Miss::kOutOfRange) << m;
  EXPECT_EQ(choose({64, 72, 64}).miss, Miss::kUntuned);
  EXPECT_EQ(choose({64, 64, 64, 2}).miss, Miss::kUntuned);
  EXPECT_EQ(choose({.m = 64, .n = 64, .k = 64, .bias = true}).miss, Miss::kUntuned);
}

TEST_F(Routing, AFirstChoiceComesWithItsExpectedTime) {
  device = gpu::named_device("h200");
  add({64, 64, 64}, "a winner");
  start(compile_anything);
  const auto estimate = [&](const Case& spec) { return router->estimate(call_for(spec), choose(spec)); };
  // The first guess for this problem took 9.2 µs in data/search/wide.json.gz.
  const policy::Estimate found = estimate({48, 1152, 11008}).value();
  EXPECT_NEAR(found.us / 9.2, 1, 0.15);
  EXPECT_TRUE(found.margin > 0.01 && found.margin < 0.15) << found.margin;
  EXPECT_FALSE(estimate({64, 64, 64}));
}

TEST_F(Routing, AForecastIsOfTheFirstChoiceAndNeedsNoCompiler) {
  const Case spec{48, 1152, 11008};
  device = gpu::named_device("h200");
  start();
  const double forecast_us = router->forecast(call_for(spec)).value().us;
  EXPECT_FALSE(router->forecast(call_for({0, 1152, 11008})));
  start(compile_anything);
  EXPECT_EQ(forecast_us, router->estimate(call_for(spec), choose(spec)).value().us);
}

TEST_F(Routing, OnlyWinnersOfTheSameConstraintsServe) {
  add({64, 64, 64}, "free");
  add({64, 64, 64}, "limited", "", "mixed:sms=4");
  start();
  EXPECT_EQ(config_for({64, 64, 64}), "free");
  constraints = {.sms = 4};
  start();
  EXPECT_EQ(config_for({64, 64, 64}), "limited");
  EXPECT_EQ(config_for({256, 64, 64}), "limited");
  EXPECT_EQ(config_for({257, 64, 64}), "none") << "five blocks";
  EXPECT_TRUE(warnings.empty());
  constraints = {.sms = 5};
  start();
  EXPECT_EQ(config_for({64, 64, 64}), "none");
  EXPECT_NE(warnings.at(0).find("at most 5 SMs"), std::string::npos);
}

TEST_F(Routing, NeitherASplitOfKNorAnotherFamilyServesABatchInvariantCall) {
  const std::string objective = "mixed:batch_invariant=1";
  add({1, 64, 64}, "hopper:splits", kCutting, objective);
  add({2, 64, 64}, "portable:another", "", objective);
  add({3, 64, 64}, "newcomer:unknown", "", objective);
  add({512, 64, 64}, "hopper:whole", kAligned, objective);
  constraints = {.batch_invariant = true};
  start();
  for (const int m : {1, 2, 3, 512, 9999}) EXPECT_EQ(config_for({m, 64, 64}), "hopper:whole") << m;
  EXPECT_EQ(config_for({.m = 2, .n = 64, .k = 64, .a = {.offset = 1}}), "none");
}

TEST_F(Routing, OneCallMayAskForBatchInvariance) {
  add({64, 64, 32768}, "hopper:splits", kCutting);
  add({512, 64, 32768}, "hopper:whole");
  start(compile_anything);
  const auto config = [&](int m, int32_t invariant) {
    tilehound_gemm_args args = args_for_query({m, 64, 32768});
    args.batch_invariant = invariant;
    return router->choose(call_of(args), Scope::kAnyKernel).binary->config();
  };
  const auto splits = [](const std::string& text) {
    return text.find("split_k=1,parts=1,") == std::string::npos;
  };
  EXPECT_EQ(config(64, 0), "hopper:splits");
  EXPECT_FALSE(splits(config(64, 1)));
  EXPECT_EQ(config(512, 1), "hopper:whole");
  // With no winner, neither kind of call gets the other's first choice.
  for (const int32_t invariant : {0, 1, 0}) EXPECT_EQ(splits(config(8, invariant)), invariant == 0);
}

TEST_F(Routing, TheWinnerQueryComparesWithUntunedCublasAndCompilesNothing) {
  add({64, 64, 64}, "measured", kAligned).comparison = {10, 0.01, {{"lt_tuned", 5}, {"cublas", 20}}};
  add({512, 64, 64}, "without baselines");
  start(compile_anything);
  EXPECT_EQ(choose_tuned({64, 64, 64}).source, Source::kWinner);
  EXPECT_EQ(choose_tuned({40, 64, 64}).source, Source::kRange);
  EXPECT_EQ(choose_tuned({40, 64, 64}).tuned->speedup, 2);
  EXPECT_EQ(choose_tuned({40, 64, 64}).tuned->noise, 0.01);
  EXPECT_EQ(choose_tuned({512, 64, 64}).tuned->speedup, 0);
  EXPECT_EQ(choose_tuned({100, 64, 64}).miss, Miss::kOutOfRange);
  EXPECT_EQ(choose_tuned({64, 72, 64}).miss, Miss::kUntuned);
  EXPECT_EQ(choose_tuned({.m = 64, .n = 64, .k = 64, .a = {1}}).miss, Miss::kOperands);
  EXPECT_EQ(builder->compiled(), 0);
}

TEST_F(Routing, AVerdictHoldsBelowTheTunedMOnlyAsFarAsTheMeasurementsSupport) {
  // Bound by arithmetic, so cuBLAS may get faster in step with M: 4096 / 1.25 / 1.01 is 3244.4.
  add({4096, 8192, 8192}, "ahead").comparison = {800, 0.01, {{"cublas", 1000}}};
  add({512, 8192, 8192}, "tied").comparison = {100, 0.01, {{"cublas", 100}}};
  // Bound by reading B, which a smaller M does not shorten.
  add({16, 8192, 8192}, "skinny").comparison = {50, 0.01, {{"cublas", 50}}};
  add({64, 8192, 8192}, "behind").comparison = {60, 0.01, {{"cublas", 50}}};
  add({128, 8192, 8192}, "without baselines");
  start();
  const auto miss = [&](int m) { return choose_tuned({m, 8192, 8192}).miss; };
  for (const int m : {4096, 3250, 512, 508, 16, 1, 128}) EXPECT_EQ(miss(m), Miss::kNone) << m;
  EXPECT_EQ(miss(64), Miss::kSlower);
  for (const int m : {3240, 2048, 500, 257, 63, 127}) {
    EXPECT_EQ(miss(m), Miss::kOutOfRange) << m;
    EXPECT_EQ(choose({m, 8192, 8192}).source, Source::kRange) << m;
  }
  const size_t before = allocations_so_far();
  miss(3250);
  miss(257);
  EXPECT_EQ(allocations_so_far(), before);
}

TEST_F(Routing, ThePreferredModeComesFirstAndAnyOtherWillDo) {
  add({64, 64, 64}, "mixed");
  add({64, 64, 64}, "offline", kAligned, "offline");
  add({48, 64, 64}, "server", "", "server:gap_us=5000");
  start(nullptr, false, Mode::kOffline);
  EXPECT_EQ(config_for({64, 64, 64}), "offline");
  EXPECT_EQ(config_for({.m = 64, .n = 64, .k = 64, .a = {1}}), "mixed");
  EXPECT_EQ(config_for({48, 64, 64}), "server");
}

TEST_F(Routing, TheNearestKernelThatTakesTheCallStandsInAndThenTheGeneralOne) {
  add({16, 4096, 4096}, "skinny", kAligned + ", .min_k = 1");
  add({4096, 4096, 4096}, "square", kCutting + kAligned + ", .min_k = 1");
  snapshot.general.push_back({{"gemm:m=1,n=1,k=1"}, "general", described_gemm()});
  start();
  EXPECT_EQ(config_for({32, 1024, 4096}), "skinny");
  EXPECT_EQ(config_for({8192, 1024, 4096}), "square");
  EXPECT_EQ(config_for({4096, 4096, 4096}, kNoScratch), "skinny");
  EXPECT_EQ(choose({4096, 4096, 4096}, kNoScratch).miss, Miss::kScratch);
  EXPECT_EQ(config_for({.m = 16, .n = 4096, .k = 4096, .a = {4}}), "general");
  EXPECT_EQ(choose({.m = 16, .n = 4096, .k = 4096, .a = {4}}).miss, Miss::kOperands);
  EXPECT_EQ(config_for({16, 4096, 0}), "general");
  EXPECT_EQ(config_for({16, 4096, 4096, 1, TILEHOUND_LAYOUT_NN}), "none");
}

TEST_F(Routing, EveryTokenCountTogetherCompilesFewKernels) {
  start(compile_anything);
  for (int m = 1; m <= 16384; ++m) ASSERT_EQ(choose({m, 4096, 4096}).source, Source::kFirstChoice) << m;
  EXPECT_LE(builder->compiled(), 22U);
  EXPECT_GE(builder->compiled(), 2U);
}

TEST_F(Routing, TheRealMDecidesTheAlignmentOfAnMContiguousA) {
  const ProblemPtr rounded = call_for({62, 64, 64, 1, TILEHOUND_LAYOUT_NT}).rounded();
  EXPECT_EQ(rounded->tokens(), 64);
  EXPECT_EQ(dynamic_cast<const gemm::GemmProblem&>(*rounded).alignment().a, 4);
}

TEST_F(Routing, ACallerWithoutScratchGetsAFirstChoiceThatNeedsNone) {
  start(compile_anything);
  EXPECT_EQ(config_for({64, 64, 32768}).find("parts=1,"), std::string::npos);
  EXPECT_NE(config_for({64, 64, 32768}, kNoScratch).find("parts=1,"), std::string::npos);
}

TEST_F(Routing, WithoutACompilerAStoredKernelStandsInAfterOneWarning) {
  add({64, 64, 64}, "stored");
  start([](const jit::Program&) -> jit::CubinPtr { fail(Cause::kUnavailable, "NVRTC is missing"); });
  EXPECT_EQ(config_for({1000, 64, 64}), "stored");
  EXPECT_EQ(config_for({3, 4096, 64}), "stored");
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_NE(warnings[0].find("NVRTC is missing"), std::string::npos);
}

TEST_F(Routing, TwoMoreGuessesAndTheCostModelsBestAreTriedBeforeTheGeneralConfig) {
  for (int m = 8; m <= 8192; m *= 2) {
    const Case spec{m, 5376, 3200};
    std::vector<std::string> tried;
    for (int failures = 0; failures <= 4; ++failures) {
      failures_left = failures;
      start(compile_after_failures);
      tried.push_back(config_for(spec));
      EXPECT_EQ(builder->compiled(), 1);
    }
    const ProblemPtr problem = call_for(spec).rounded();
    const policy::Policy& policy = policy::serving_policy().policy;
    EXPECT_EQ(tried.front(), to_string(policy::first_choices(policy, *problem, {device}, 1).at(0).config));
    EXPECT_EQ(std::ranges::count(tried, to_string(problem->propose({device}, 1).at(0).config)), 1) << m;
    EXPECT_EQ(std::set(tried.begin(), tried.end()).size(), tried.size()) << m;
    EXPECT_EQ(tried.back(), to_string(gemm::general_config({}, device)));
  }
}

TEST_F(Routing, ChoicesAreWarmAgainAfterBackgroundCompilesFail) {
  add({64, 64, 64}, "stored");
  const Case spec{1000, 64, 64};
  for (const int failures : {1, 4, 5}) {
    failures_left = failures;
    start(compile_after_failures, true);
    for (int attempt = 0; attempt <= failures; ++attempt) {
      const Build* build = choose(spec).build;
      while (!build->finished()) std::this_thread::yield();
    }
    const size_t before = allocations_so_far();
    const Source source = choose(spec).source;
    EXPECT_EQ(allocations_so_far(), before) << failures;
    EXPECT_EQ(source, failures < 5 ? Source::kFirstChoice : Source::kStandIn) << failures;
  }
}

TEST_F(Routing, ACompileHoldsUpNoOtherThread) {
  add({64, 64, 64}, "stored");
  start(compile_when_told);
  compile_may_end.release();
  choose({4096, 4096, 4096});
  compile_started.acquire();

  const std::jthread cold([&] { EXPECT_EQ(choose({1, 4096, 4096}).source, Source::kFirstChoice); });
  compile_started.acquire();
  EXPECT_EQ(config_for({64, 64, 64}), "stored");
  EXPECT_EQ(choose({4096, 4096, 4096}).source, Source::kFirstChoice);
  compile_may_end.release();
}

TEST_F(Routing, AStandInServesUntilTheBackgroundCompileEnds) {
  add({64, 64, 64}, "stored");
  start(compile_when_told, true);
  const Choice first = choose({1000, 64, 64});
  compile_started.acquire();
  EXPECT_EQ(first.source, Source::kStandIn);
  EXPECT_EQ(config_for({1000, 64, 64}), "stored");
  compile_may_end.release();
  while (!first.build->finished()) std::this_thread::yield();
  EXPECT_EQ(choose({1000, 64, 64}).source, Source::kFirstChoice);
}

TEST_F(Routing, AWarmChoiceAllocatesNothing) {
  add({64, 64, 64}, "stored");
  start(compile_anything);
  const size_t cold = allocations_so_far();
  choose({1000, 64, 64});
  const size_t warm = allocations_so_far();
  choose({1001, 64, 64});
  choose({60, 64, 64});
  EXPECT_GT(warm, cold);
  EXPECT_EQ(allocations_so_far(), warm);
}

TEST_F(Routing, StaleWinnersAreUsedAfterOneWarningAndUnknownOnesAreSkipped) {
  for (const int m : {16, 32}) add({m, 64, 64}, "hopper:old").provenance.versions.driver = "older driver";
  add({64, 64, 64}, "newer").key.problem = "convolution:size=3";
  start();
  EXPECT_EQ(choose({16, 64, 64}).source, Source::kWinner);
  ASSERT_EQ(warnings.size(), 3U);
  EXPECT_NE(warnings[0].find("older driver"), std::string::npos);
  EXPECT_NE(warnings[1].find("another version of their source"), std::string::npos);
  EXPECT_NE(warnings[2].find("are not used"), std::string::npos);
}

TEST_F(Routing, CublasLtNeedsAWinBeyondTheNoiseAndTheSameCall) {
  // Being of another version, it is refused with a warning as soon as it is wanted.
  const Baseline tuned{"lt_tuned", 9.9, vendor::to_recipe({})};
  db::Winner& winner = add({16, 64, 64}, "own");
  winner.provenance.versions.vendor = "cuBLAS 1.0.0";
  for (const auto& [us, wanted] : {std::pair{10.0, 0U}, {10.2, 1U}}) {
    winner.comparison = {us, 0.02, {{"cublas", 11, ""}, tuned}};
    catalog.emplace(snapshot, device, Catalog::Settings{.driver_version = "driver", .vendor = true}, sink);
    EXPECT_EQ(warnings.size(), wanted) << us;
  }
  const auto as_tuned = [](const Case& spec) {
    return gemm::is_as_tuned(call_for(spec), call_for(spec).pointers(), {16, 64, 64});
  };
  EXPECT_TRUE(as_tuned({16, 64, 64}));
  EXPECT_FALSE(as_tuned({15, 64, 64}));
  EXPECT_FALSE(as_tuned({.m = 16, .n = 64, .k = 64, .b = {.padding = 8}}));
  EXPECT_FALSE(as_tuned({.m = 16, .n = 64, .k = 64, .d = {.offset = 8}}));
}

TEST(AppendOnlyMapTest, ReadersSeeWholeEntriesAndItStopsGrowingWhenFull) {
  struct Key {
    int value;
    bool operator==(const Key&) const = default;
    size_t hash() const { return value / 4; }
  };
  AppendOnlyMap<Key, std::string> map(500);
  const auto fill = [&] {
    for (int i = 0; i < 1000; ++i) {
      map.insert({i}, std::to_string(i));
      const std::string* found = map.find({i});
      ASSERT_EQ(found != nullptr ? *found : "none", i < 500 ? std::to_string(i) : "none");
    }
  };
  const std::array<std::jthread, 3> threads = {std::jthread(fill), std::jthread(fill), std::jthread(fill)};
}

}  // namespace
}  // namespace tilehound::runtime
