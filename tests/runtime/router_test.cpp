// Which kernel a call gets. The kernels here are only launch descriptions, so no GPU is needed.
#include "runtime/router.hpp"

#include <semaphore>
#include <set>

#include "jit/compiler.hpp"
#include "ops/gemm/problem.hpp"
#include "runtime/allocations.hpp"
#include "runtime/product.hpp"
#include "runtime/vendor_plans.hpp"

namespace tilehound::runtime {
namespace {

// Of the default kind. `fields` follow tile_k in a GemmLaunch.
jit::CubinPtr described_as(const std::string& fields) {
  return jit::compile(
      {"#include \"gemm/launch.h\"\nextern \"C\" __device__ const tilehound::GemmLaunch tilehound_launch{"
       ".threads = 128, .tile_m = 64, .tile_n = 64, .tile_k = 64" +
           fields + "};",
       jit::collect_headers("gemm/launch.h"), "sm_90a"});
}

const std::string kAligned = ", .a_alignment = 16";
const std::string kCutting = ", .max_parts = 4, .finish_threads = 128, .finish_blocks = 1";

jit::CubinPtr compile_anything(const jit::Program& /*program*/) {
  static const jit::CubinPtr cubin = described_as("");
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

Call call_for(const Case& spec) {
  const tilehound_gemm_args args = args_for_query(spec);
  return read_call(&args, Purpose::kQuery);
}

class Routing : public ::testing::Test {
 protected:
  db::Winner& add(const gemm::Shape& shape, const std::string& config, const std::string& fields = "",
                  const std::string& objective = "mixed") {
    const jit::CubinPtr cubin = described_as(fields);
    snapshot.cubins[cubin->hash] = cubin;
    return snapshot.winners.emplace_back(
        db::Winner{.key = {gemm::make_problem(shape)->text(), device.name, objective},
                   .config = config,
                   .cubin_hash = cubin->hash,
                   .provenance = {{"driver"}}});
  }

  // Without a compiler, compiling is off.
  void start(Builder<Gemm>::Compile compile = nullptr, bool background = false, Mode mode = Mode::kMixed) {
    catalog.emplace(snapshot, device, mode, "driver", sink, constraints);
    if (compile != nullptr) builder.emplace(device, background, compile, sink);
    router.emplace(*catalog, builder ? &*builder : nullptr, device, mode);
  }

  Choice<Gemm> choose(const Case& spec, Scratch scratch = Scratch::kAllowed) {
    const Call call = call_for(spec);
    return router->choose(call, catalog->covering(call.shape()), scratch);
  }

  std::string config_for(const Case& spec, Scratch scratch = Scratch::kAllowed) {
    const Binary<Gemm>* binary = choose(spec, scratch).binary;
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
  std::optional<Catalog<Gemm>> catalog;
  std::optional<Builder<Gemm>> builder;
  std::optional<Router<Gemm>> router;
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

TEST_F(Routing, TheWinnerQueryComparesWithUntunedCublasAndCompilesNothing) {
  add({64, 64, 64}, "measured", kAligned).comparison = {10, 0.01, {{"lt_tuned", 5}, {"cublas", 20}}};
  add({512, 64, 64}, "without baselines");
  start(compile_anything);
  const auto winner = [&](const Case& spec) { return router->winner(call_for(spec)); };
  EXPECT_EQ(winner({64, 64, 64}).source, TILEHOUND_SOURCE_WINNER);
  EXPECT_EQ(winner({40, 64, 64}).source, TILEHOUND_SOURCE_RANGE);
  EXPECT_EQ(winner({40, 64, 64}).speedup, 2);
  EXPECT_EQ(winner({40, 64, 64}).noise, 0.01);
  EXPECT_EQ(winner({512, 64, 64}).speedup, 0);
  EXPECT_EQ(winner({100, 64, 64}).miss, TILEHOUND_MISS_OUT_OF_RANGE);
  EXPECT_EQ(winner({64, 72, 64}).miss, TILEHOUND_MISS_UNTUNED);
  EXPECT_EQ(winner({.m = 64, .n = 64, .k = 64, .a = {1}}).miss, TILEHOUND_MISS_OPERANDS);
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
  const auto miss = [&](int m) { return router->winner(call_for({m, 8192, 8192})).miss; };
  for (const int m : {4096, 3250, 512, 508, 16, 1, 64, 128}) EXPECT_EQ(miss(m), TILEHOUND_MISS_NONE) << m;
  for (const int m : {3240, 2048, 500, 257, 63, 127}) {
    EXPECT_EQ(miss(m), TILEHOUND_MISS_OUT_OF_RANGE) << m;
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
  snapshot.general.push_back({{"gemm:m=1,n=1,k=1"}, "general", described_as("")});
  start();
  EXPECT_EQ(config_for({32, 1024, 4096}), "skinny");
  EXPECT_EQ(config_for({8192, 1024, 4096}), "square");
  EXPECT_EQ(config_for({4096, 4096, 4096}, Scratch::kNone), "skinny");
  EXPECT_EQ(choose({4096, 4096, 4096}, Scratch::kNone).miss, Miss::kScratch);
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
  const gemm::Query query = first_choice_query(call_for({62, 64, 64, 1, TILEHOUND_LAYOUT_NT}), device,
                                               Mode::kMixed, Scratch::kNone);
  EXPECT_EQ(query.shape.m, 64);
  EXPECT_EQ(query.alignment.a, 4);
  EXPECT_FALSE(query.scratch);
}

TEST_F(Routing, WithoutACompilerAStoredKernelStandsInAfterOneWarning) {
  add({64, 64, 64}, "stored");
  start([](const jit::Program&) -> jit::CubinPtr { fail(Cause::kUnavailable, "NVRTC is missing"); });
  EXPECT_EQ(config_for({1000, 64, 64}), "stored");
  EXPECT_EQ(config_for({3, 4096, 64}), "stored");
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_NE(warnings[0].find("NVRTC is missing"), std::string::npos);
}

TEST_F(Routing, ThreeMoreRankedConfigsAreTriedBeforeTheGeneralOne) {
  const Case spec{4096, 4096, 4096};
  const std::vector<Candidate> ranked = Gemm::rank(call_for(spec), {device}, Scratch::kAllowed, 4);
  for (int failures = 0; failures <= 4; ++failures) {
    failures_left = failures;
    start(compile_after_failures);
    EXPECT_EQ(config_for(spec),
              to_string(failures < 4 ? ranked.at(failures).config : gemm::general_config({}, device)));
    EXPECT_EQ(builder->compiled(), 1);
  }
}

TEST_F(Routing, ChoicesAreWarmAgainAfterBackgroundCompilesFail) {
  add({64, 64, 64}, "stored");
  const Case spec{1000, 64, 64};
  for (const int failures : {1, 4, 5}) {
    failures_left = failures;
    start(compile_after_failures, true);
    for (int attempt = 0; attempt <= failures; ++attempt) {
      const Build<Gemm>* build = choose(spec).build;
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
  const Choice<Gemm> first = choose({1000, 64, 64});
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
  add({16, 64, 64}, "beaten").comparison = {10, 0.02, {{"cublas", 11, ""}, {"lt_tuned", 9.5, "recipe"}}};
  add({32, 64, 64}, "tied").comparison = {10, 0.02, {{"lt_tuned", 9.9, "recipe"}}};
  start();
  EXPECT_EQ(catalog->winners()[0].vendor_recipe, "recipe");
  EXPECT_EQ(catalog->winners()[1].vendor_recipe, "");
  EXPECT_TRUE(is_as_tuned(call_for({16, 64, 64}), {16, 64, 64}));
  EXPECT_FALSE(is_as_tuned(call_for({15, 64, 64}), {16, 64, 64}));
  EXPECT_FALSE(is_as_tuned(call_for({.m = 16, .n = 64, .k = 64, .b = {.padding = 8}}), {16, 64, 64}));
  EXPECT_FALSE(is_as_tuned(call_for({.m = 16, .n = 64, .k = 64, .d = {.offset = 8}}), {16, 64, 64}));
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
