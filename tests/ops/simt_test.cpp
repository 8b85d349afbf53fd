#include "gemm/simt/plan.h"

#include <algorithm>
#include <array>
#include <set>

#include "knobs/simt.hpp"
#include "ops/compiled_cases.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/guide.hpp"
#include "support/gpu.hpp"

namespace tilehound::simt {
namespace {

ProblemPtr random_problem(RandomCases& random, Dtype type) {
  gemm::Shape shape = random.shape();
  shape.kind.in = type;
  shape.kind.out = gemm::default_output(type);
  shape.m = ceil_div<int64_t>(shape.m, 2);
  if (random.between(0, 7) == 0) gemm::set_epilogue(shape.kind, "gelu(acc + bias) * row_scale + residual");
  return gemm::make_problem(shape);
}

// Random cases, each of which brings a knob value that none before it had, until there is none left.
std::vector<Case> covering_cases(unsigned seed, const gpu::Device& device) {
  constexpr std::array kTypes = {Dtype::kF32, Dtype::kTf32, Dtype::kF32,
                                 Dtype::kF16, Dtype::kF32,  Dtype::kBf16};
  const Family& family = find_family("simt");
  RandomCases random(seed);
  std::set<std::pair<size_t, int>> missing;
  for (size_t knob = 0; knob < family.knobs.size(); ++knob) {
    for (const int value : family.knobs[knob].values) missing.emplace(knob, value);
  }
  std::vector<Case> cases;
  for (int attempt = 0; attempt < 200'000 && !missing.empty(); ++attempt) {
    Config config{.family = &family};
    for (const Knob& knob : family.knobs)
      config.values.push_back(knob.values[random.between(0, std::ssize(knob.values) - 1)]);
    // The types take turns, unless one cannot have the value.
    if (attempt % 8 != 0) config.values[missing.begin()->first] = missing.begin()->second;
    const ProblemPtr problem =
        random_problem(random, kTypes[(cases.size() + attempt / 5000) % kTypes.size()]);
    if (!problem->cannot_implement({device}, config).empty()) continue;
    size_t covered = 0;
    for (size_t knob = 0; knob < config.values.size(); ++knob)
      covered += missing.erase({knob, config.values[knob]});
    if (covered > 0) cases.push_back({problem, config});
  }
  EXPECT_TRUE(missing.empty()) << family.knobs[missing.begin()->first].name << "=" << missing.begin()->second;
  return cases;
}

// With the general config, which a server falls back on.
std::vector<Case> first_choices(unsigned seed, int count, const gpu::Device& device) {
  RandomCases random(seed);
  std::vector<Case> cases;
  for (int i = 0; i < count; ++i) {
    const ProblemPtr problem = random_problem(random, i % 3 == 0 ? Dtype::kTf32 : Dtype::kF32);
    cases.push_back({problem, i % 4 == 3 ? problem->general_config(device)
                                         : problem->rank({device, {}}, 1).at(0).config});
  }
  return cases;
}

void expect_to_compile(const std::vector<Case>& cases, const gpu::Device& device) {
  for_each_compiled(cases, device, [&](const Case& each, const jit::CubinPtr& cubin) {
    const gemm::Shape& shape = *gemm::shape_of(*each.problem);
    EXPECT_STREQ(gemm::cannot_run(gemm::read_launch(*cubin), shape.kind, gemm::dense_call(shape)), nullptr);
  });
}

TEST(SimtFamily, WhatTheModelAcceptsCompilesAndAcceptsTheCall) {
  const gpu::Device h100 = gpu::named_device("h100");
  const gpu::Device a100 = gpu::named_device("a100");
  expect_to_compile(covering_cases(1, h100), h100);
  expect_to_compile(first_choices(1, 4, a100), a100);
}

TEST(SimtFamily, PaddingKeepsAWarpsTransposingStoresInDifferentBanks) {
  for (const int piece : {1, 4}) {
    for (const int pad : {4, 0}) {
      const OperandPlan operand = make_plan(Knobs{.pad = pad, .load_a = piece}, {.in = Dtype::kF32}).a;
      std::set<int> banks;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        banks.insert(
            (lane % operand.pieces_in_row() * piece * operand.stride + lane / operand.pieces_in_row()) % 32);
      }
      EXPECT_EQ(banks.size(), pad > 0 ? 32 : 4 * piece) << piece;
    }
  }
}

TEST(SimtFamily, IsOfferedFor32BitInputsOnlyAndSplitsALongK) {
  for (const std::string& name : gpu::device_names()) {
    const Target target{gpu::named_device(name), {}};
    const auto first = [&](const char* text) {
      return to_string(parse_problem(text)->rank(target, 1).at(0).config);
    };
    EXPECT_FALSE(first("gemm:m=1,n=1,k=1").starts_with("simt"));
    EXPECT_TRUE(first("gemm:m=3,n=3,k=3,dtype=tf32").starts_with("simt"));
    EXPECT_EQ(first("gemm:m=128,n=128,k=16384,dtype=f32").find("max_parts=1,"), std::string::npos) << name;
  }
}

TEST(SimtFamily, KeepsAnSmLimitAndBatchInvariance) {
  const ProblemPtr problem = parse_problem("gemm:m=4096,n=4096,k=16384,dtype=f32");
  const Target target{gpu::named_device("h100"), {.constraints = {.sms = 20, .batch_invariant = true}}};
  for (const Candidate& candidate : problem->rank(target, 8)) {
    EXPECT_NE(to_string(candidate.config).find("max_parts=1,persistent=1"), std::string::npos);
  }
}

TEST(GemmLadder, EachStepChangesTheOneBeforeAndAnUnalignedProblemLeavesSomeOut) {
  const auto left_out = [](const char* text, const char* gpu) {
    const ProblemPtr problem = parse_problem(text);
    const std::vector<LadderStep> steps = guide_of(*problem).ladder(*problem, {gpu::named_device(gpu), {}});
    std::set<std::string> names;
    std::set<std::string> configs;
    for (const LadderStep& step : steps) {
      if (!step.obstacle.empty()) names.insert(step.name);
      EXPECT_TRUE(!step.obstacle.empty() || configs.insert(to_string(step.config)).second) << step.name;
    }
    EXPECT_EQ(steps.back().obstacle, "");
    return names;
  };
  const std::set<std::string> hopper{"TMA and wgmma", "warp specialisation", "larger tile", "TMA stores",
                                     "multicast"};
  EXPECT_TRUE(left_out("gemm:m=2048,n=2048,k=2048", "h100").empty());
  EXPECT_TRUE(left_out("gemm:m=2048,n=2048,k=2048,dtype=f32", "h100").empty());
  EXPECT_EQ(left_out("gemm:m=2048,n=2048,k=2048", "a100"), hopper);
  EXPECT_TRUE(left_out("gemm:m=99,n=101,k=103", "h100").contains("cp.async"));
}

class GpuSimtFamily : public ::testing::Test {
 protected:
  void SetUp() override { TILEHOUND_REQUIRE_GPU(); }
};

TEST_F(GpuSimtFamily, EveryKnobValuePassesTheReferee) {
  std::vector<Case> cases;
  for (const unsigned seed : {1, 2})
    std::ranges::copy(covering_cases(seed, shared_referee().device()), std::back_inserter(cases));
  expect_right(cases);
}

TEST_F(GpuSimtFamily, TheModelsChoicesPassTheReferee) {
  expect_right(first_choices(2, 24, shared_referee().device()));
}

}  // namespace
}  // namespace tilehound::simt
