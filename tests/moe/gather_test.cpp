#include <random>
#include <set>

#include "jit/pool.hpp"
#include "ops/moe/kernel.hpp"
#include "ops/moe/timed_routing.hpp"
#include "support/edited.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"

namespace tilehound::moe {
namespace {

ProblemPtr layer(std::string_view fields) { return parse_problem(formatted("moe:{}", fields)); }

const Shape& shape_of(const ProblemPtr& problem) { return static_cast<const MoeProblem&>(*problem).shape(); }

Config first_choice(const Problem& problem, const gpu::Device& device) {
  return problem.rank({device}, 1).front().config;
}

constexpr const char* kQwen = "experts=128,top=8,hidden=2048,intermediate=768,dtype=bf16";
constexpr const char* kFew = "tokens=30,experts=19,top=3,hidden=328,intermediate=200,dtype=bf16";
constexpr const char* kFewest = "tokens=10,experts=5,top=3,hidden=328,intermediate=200,dtype=f16";
constexpr const char* kMany = "tokens=3000,experts=19,top=3,hidden=328,intermediate=200,dtype=bf16";
constexpr const char* kFp8 = "tokens=2000,experts=9,top=3,hidden=384,intermediate=256,dtype=bf16,format=fp8";
constexpr const char* kPacked = "tokens=99,experts=9,top=3,hidden=336,intermediate=208,weights=mxfp4_wide";

TEST(MoeProblem, ItsTextReadsBackAndCountsOnlyTheChosenExperts) {
  const ProblemPtr problem = layer(kQwen);
  EXPECT_EQ(parse_problem(problem->text())->text(), problem->text());
  // An expert of Qwen3-30B-A3B has 4,718,592 weights.
  EXPECT_EQ(problem->bytes(), 2.0 * (8 * 4'718'592 + 2 * 2048));
  EXPECT_EQ(problem->with_tokens(8192)->flops(), 2.0 * 8192 * 8 * 4'718'592);
  EXPECT_EQ(layer(formatted("{},ranks=4,format=fp8", kQwen))->bytes(), 2 * 4'718'592 + 4 * 2048);
}

TEST(MoeProblem, EachFaultIsNamed) {
  const std::pair<const char*, const char*> faults[] = {
      {"experts=8,top=2,hidden=100,intermediate=64", "the hidden size is 100"},
      {"experts=8,top=2,hidden=128,intermediate=64,format=fp8", "a multiple of 128"},
      {"experts=8,top=2,hidden=128,intermediate=128,format=fp8,transposed", "only plain weights"},
      {"experts=513,top=2,hidden=64,intermediate=64", "experts is 513"},
      {"experts=8,top=2,hidden=64,intermediate=64,tokens=9000000", "split the call"},
      {"experts=8,top=2,hidden=64,intermediate=64,dtype=f32", "only f16 or bf16"},
      {"experts=8,top=2,hidden=64,intermediate=64,activation=relu", "expected swiglu or"}};
  for (const auto& [fields, message] : faults)
    EXPECT_TRUE(fails_with(Cause::kBadInput, message, [text = fields] { layer(text); }));
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "needs 9.0",
                         [] { layer(kFew)->rank({gpu::named_device("a100")}, 1); }));
}

TEST(MoeProblem, ScratchHoldsLittleMoreThanEachPairsTwoResults) {
  const size_t pairs = 8192 * 8;
  const size_t results = pairs * 2 * (768 + 2048);
  const size_t bytes = scratch_bytes(shape_of(layer(kQwen)->with_tokens(8192)), {});
  EXPECT_GT(bytes, results);
  EXPECT_LT(bytes, results + 4 * pairs + 4096);
}

TEST(MoeProblem, TheTimedRoutingIsUnevenAndNoTokenRepeatsAnExpert) {
  const ProblemPtr problem = layer(kQwen)->with_tokens(500);
  std::vector<int> ids = timed_ids(shape_of(problem));
  for (auto token = ids.begin(); token != ids.end(); token += 8) {
    std::sort(token, token + 8);
    EXPECT_EQ(std::adjacent_find(token, token + 8), token + 8);
  }
  const auto [least, most] = std::ranges::minmax(timed_counts(shape_of(problem)));
  EXPECT_GT(most, 5 * least);
}

TEST(MoeProblem, WithMoreIdsThanExpertsATokenTakesEachAndRepeatsSome) {
  const ProblemPtr problem = layer("tokens=2000,experts=4,top=10,ranks=2,hidden=64,intermediate=64");
  const std::vector<int> ids = timed_ids(shape_of(problem));
  for (auto token = ids.begin(); token != ids.end(); token += 10)
    EXPECT_EQ(std::set(token, token + 10), (std::set{-1, 0, 1, 2, 3}));
  for (int expert = 0; expert < 4; ++expert)
    EXPECT_NEAR(timed_counts(shape_of(problem))[expert], std::ranges::count(ids, expert), 100);
}

ProblemPtr random_layer(std::mt19937& random, int most_width, int most_log_tokens) {
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const std::string_view packed =
      std::array{"mxfp4", "nvfp4", "int4", "int4_g32_zeros", "fp8"}.at(up_to(5) - 1);
  const int unit = std::array{8, 8, 16, 128}.at(up_to(4) - 1);
  return layer(formatted(
      "tokens={},experts={},top={},hidden={},intermediate={},ranks={},dtype={},format={},weights={},"
      "activation={},"
      "interleaved={},transposed={}",
      up_to(1 << up_to(most_log_tokens)), up_to(1 << up_to(9)), up_to(12), unit * up_to(most_width / unit),
      unit * up_to(most_width / unit), up_to(2) == 1 ? 1 : up_to(8), up_to(2) == 1 ? "f16" : "bf16",
      unit == 128 ? "fp8" : "plain", unit == 16 ? packed : "dense",
      std::array{"swiglu", "geglu", "geglu_tanh", "relu2"}.at(up_to(4) - 1), up_to(2) - 1,
      unit == 8 ? up_to(2) - 1 : 0));
}

TEST(GatherFamily, EveryLayerHasAConfigThatCanRunIt) {
  std::mt19937 random(1);
  const gpu::Device device = gpu::named_device("h100");
  for (int i = 0; i < 100; ++i) {
    const ProblemPtr problem = random_layer(random, 16384, 17);
    for (const Candidate& candidate : problem->rank({device}, 3))
      EXPECT_EQ(problem->cannot_implement({device}, candidate.config), "") << problem->text();
    EXPECT_EQ(problem->cannot_implement({device}, problem->general_config(device)), "") << problem->text();
  }
}

TEST(GatherFamily, FirstChoicesCompileWithoutSpills) {
  const gpu::Device device = gpu::named_device("h200");
  jit::CompilePool pool(2);
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  const ProblemPtr fp8 = layer(formatted("{},format=fp8,tokens=8192", kQwen));
  for (const ProblemPtr& problem : {layer(kQwen), layer(kQwen)->with_tokens(8192), fp8})
    cubins.push_back(pool.submit(problem->program(device, first_choice(*problem, device))));
  EXPECT_STREQ(cannot_run(read_launch(*cubins[0].get()), shape_of(layer(kMany)), {}),
               "it takes fewer tokens");
  EXPECT_EQ(cannot_run(read_launch(*cubins[1].get()), shape_of(layer(kMany)), {.batch_invariant = true}),
            nullptr);
  EXPECT_NE(cannot_run(read_launch(*cubins[1].get()), shape_of(fp8), {}), nullptr);
  EXPECT_NE(cannot_run(read_launch(*cubins[2].get()), shape_of(fp8), {.sms = 8}), nullptr);
}

const std::pair<const char*, SourceEdit> kFlaws[] = {
    {kFew, {"moe/gate.cuh", "ptx::minimum(gate, params.limit)", "gate"}},
    {kFew, {"moe/combine.cuh", "rows[i] >= 0 ? given : 0", "given"}},
    {kFew, {"moe/pairs.cuh", "static_cast<u64>(id)", "static_cast<u32>(id)"}},
    {kFew, {"moe/gather/schedule.cuh", "ptx::wait_for_previous_kernel();", ";"}},
    {kFew,
     {"moe/gather/store.cuh", "if (product_.bias != nullptr)",
      "if (!P::kSecond && product_.bias != nullptr)"}},
    {kFp8, {"moe/prepare.cuh", "bit < 16", "bit < 8"}},
    {"route:tokens=99,experts=64,top=4,groups=8,top_groups=3,sigmoid",
     {"route/rowwise/kernel.cuh", "params.group_top > 1 ? second : 0", "0"}}};

ProblemPtr problem_of(std::string_view text) {
  return text.starts_with("route") ? parse_problem(text) : layer(text);
}

jit::Program flawed(const std::pair<const char*, SourceEdit>& flaw, const gpu::Device& device) {
  const ProblemPtr problem = problem_of(flaw.first);
  return edited_program(*problem, first_choice(*problem, device), device, flaw.second);
}

TEST(GatherFamily, EachPlantedFlawStillFitsTheSource) {
  for (const auto& flaw : kFlaws) EXPECT_NO_THROW(flawed(flaw, gpu::named_device("h100")));
}

class GpuExperts : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    device = gpu::query_device(0);
    if (device.compute != 90) GTEST_SKIP() << "a mixture of experts needs Hopper";
  }

  // With no config, the first choice.
  void expect_right(const std::vector<std::pair<ProblemPtr, std::string>>& problems_and_configs) {
    std::vector<std::shared_future<jit::CubinPtr>> cubins;
    cubins.reserve(problems_and_configs.size());
    for (const auto& [problem, config] : problems_and_configs) {
      cubins.push_back(pool.submit(
          problem->program(device, config.empty() ? first_choice(*problem, device) : parse_config(config))));
    }
    for (size_t i = 0; i < cubins.size(); ++i) {
      const auto& [problem, config] = problems_and_configs[i];
      const Verdict verdict = shared_referee().verify(*problem, cubins[i].get());
      EXPECT_EQ(verdict.outcome, Outcome::kTimed)
          << problem->text() << " " << config << ": " << verdict.reason;
    }
  }

  gpu::Device device;
  jit::CompilePool pool{8};
};

TEST_F(GpuExperts, RealAndRandomLayersPassTheReferee) {
  std::vector<std::pair<ProblemPtr, std::string>> cases;
  for (const int tokens : {1, 100, 5000}) cases.emplace_back(layer(kQwen)->with_tokens(tokens), "");
  std::mt19937 random(2);
  for (int i = 0; i < 14; ++i) cases.emplace_back(random_layer(random, 1024, 13), "");
  expect_right(cases);
}

TEST_F(GpuExperts, TheKnobsEndsPassTheReferee) {
  expect_right(
      {{layer(kFew), "gather:pairs=256,up_rows=64,up_tokens=16,down_tokens=48,blocks=2,lead=4"},
       {layer(kFew), "gather:up_rows=64,up_tokens=16,down_rows=64,down_tokens=16,slabs=4"},
       {layer(kFewest), "gather:pairs=32,up_tokens=16,down_tokens=16"},
       {layer(kMany), "gather:up_tokens=256,down_rows=256,trim=32,defer=1,spread=1"},
       {layer(kPacked), "gather:up_rows=64,up_tokens=16,down_rows=64,down_tokens=16,slabs=4,blocks=4"},
       {layer(kFp8), "gather:up_rows=256,up_tokens=64,down_tokens=32,spread=1"}});
}

TEST_F(GpuExperts, RoutingPassesTheReferee) {
  expect_right(
      {{parse_problem("route:tokens=999,experts=256,top=8,groups=8,top_groups=4,sigmoid,dtype=f32"), ""},
       {parse_problem("route:tokens=77,experts=60,top=4,dtype=bf16"), "rowwise:warps=8"},
       {parse_problem("route:tokens=5,experts=512,top=32,groups=32,top_groups=2"), "rowwise:warps=1"},
       {parse_problem("route:experts=1,top=1"), ""}});
}

TEST_F(GpuExperts, TheRefereeRefusesAFlawedKernel) {
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  for (const auto& flaw : kFlaws) cubins.push_back(pool.submit(flawed(flaw, device)));
  for (size_t i = 0; i < cubins.size(); ++i) {
    EXPECT_EQ(shared_referee().verify(*problem_of(kFlaws[i].first), cubins[i].get()).outcome, Outcome::kWrong)
        << kFlaws[i].second.before;
  }
}

}  // namespace
}  // namespace tilehound::moe
