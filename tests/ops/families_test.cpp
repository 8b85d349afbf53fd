#include <gtest/gtest.h>

#include <algorithm>

#include "base/format.hpp"
#include "ops/compiled_cases.hpp"
#include "ops/gemm/kernel.hpp"
#include "support/gpu.hpp"

namespace tilehound {
namespace {

std::vector<Case> a_case_for_every_knob_value(const Family& family, const gpu::Device& device) {
  RandomCases random(2);
  std::vector<Case> cases;
  for (size_t knob = 0; knob < family.knobs.size(); ++knob) {
    for (const int value : family.knobs[knob].values) {
      if (const std::optional<Case> found = random.with_value(family, knob, value, device)) {
        cases.push_back(*found);
      } else {
        ADD_FAILURE() << "no feasible config has " << family.knobs[knob].name << "=" << value;
      }
    }
  }
  return cases;
}

// Random knobs seldom make large tiles or long pipelines of several waves. The model's choices do.
std::vector<Case> choices_of_the_model(const Family& family, const gpu::Device& device) {
  RandomCases random(3);
  std::vector<Case> cases;
  for (int i = 0; i < 60; ++i) {
    gemm::Shape shape = random.shape();
    (i % 2 == 0 ? shape.m : shape.k) *= 4;
    const ProblemPtr problem = gemm::make_problem(shape);
    const std::vector<Candidate> ranked = problem->rank({device, {.mode = Mode::kOffline}}, 4);
    const Config& config = ranked.at(i % ranked.size()).config;
    if (config.family == &family) cases.push_back({problem, config});
  }
  EXPECT_FALSE(cases.empty());
  return cases;
}

TEST(HopperFamily, WhatTheModelAcceptsCompilesAndAcceptsTheCall) {
  const gpu::Device device = gpu::named_device("h100");
  std::vector<Case> cases = a_case_for_every_knob_value(find_family("hopper"), device);
  std::ranges::copy(choices_of_the_model(find_family("hopper"), device), std::back_inserter(cases));
  for_each_compiled(cases, device, [&](const Case& each, const jit::CubinPtr& cubin) {
    const gemm::Shape& shape = *gemm::shape_of(*each.problem);
    const GemmLaunch launch = gemm::read_launch(*cubin);
    EXPECT_STREQ(gemm::cannot_run(launch, shape.kind, gemm::dense_call(shape)), nullptr);
    EXPECT_LE(launch.shared_bytes, device.shared_per_block);
  });
}

class GpuFamilies : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (shared_referee().device().compute > find_family(GetParam()).max_compute ||
        shared_referee().device().compute < find_family(GetParam()).min_compute) {
      GTEST_SKIP() << "the family is not for this GPU";
    }
  }
};

TEST_P(GpuFamilies, EveryKnobValuePassesTheReferee) {
  expect_right(a_case_for_every_knob_value(find_family(GetParam()), shared_referee().device()));
}

TEST_P(GpuFamilies, TheModelsChoicesPassTheReferee) {
  expect_right(choices_of_the_model(find_family(GetParam()), shared_referee().device()));
}

std::vector<Case> deferred_tiles_of_one_chunk() {
  const ProblemPtr problem = parse_problem("gemm:m=12288,n=64,k=2048");
  std::vector<Case> cases;
  for (const int pdl : {0, 1, 2, 3}) {
    cases.push_back(
        {problem, parse_config(formatted(
                      "hopper:tile_n=32,stages=10,cluster_m=2,cluster_n=2,store=2,prefetch=4,pdl={}", pdl))});
  }
  return cases;
}

// With one step of K, the next tile's loads come from L2 and overtake C.
std::vector<Case> turns_with_c_in_the_stages() {
  const ProblemPtr problem = parse_problem("gemm:m=9984,n=1160,k=40,layout=nn,epilogue=beta+bias");
  std::vector<Case> cases;
  for (const int stages : {2, 3, 4}) {
    cases.push_back({problem, parse_config(formatted("hopper:stages={},store=1,turns=1", stages))});
  }
  return cases;
}

TEST(HopperFamily, TheCasesThatAreWrittenByHandAreFeasible) {
  for (const std::vector<Case>& cases : {deferred_tiles_of_one_chunk(), turns_with_c_in_the_stages()}) {
    for (const auto& [problem, config] : cases)
      EXPECT_EQ(problem->cannot_implement({gpu::named_device("h100")}, config), "") << to_string(config);
  }
}

class GpuHopperFamily : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (shared_referee().device().compute != 90) GTEST_SKIP() << "the family is not for this GPU";
  }
};

TEST_F(GpuHopperFamily, ADeferredTileOfOneChunkGoesToItsOwnPlace) {
  expect_right(deferred_tiles_of_one_chunk());
}

TEST_F(GpuHopperFamily, ATurnDoesNotOvertakeThePreviousTilesC) { expect_right(turns_with_c_in_the_stages()); }

INSTANTIATE_TEST_SUITE_P(Gpu, GpuFamilies, ::testing::Values("hopper", "portable"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace tilehound
