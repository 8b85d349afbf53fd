#include "ops/gemm/space.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "ops/random_cases.hpp"
#include "support/errors.hpp"

namespace tilehound::gemm {
namespace {

TEST(Ranking, OffersOnlyFeasibleConfigsInOrderOnEveryGpu) {
  RandomCases random(1);
  for (const std::string& name : gpu::device_names()) {
    for (int i = 0; i < 15; ++i) {
      const Target target{gpu::named_device(name), {.mode = i % 2 == 0 ? Mode::kMixed : Mode::kOffline}};
      const ProblemPtr problem = make_problem(random.shape());
      SCOPED_TRACE(name + " " + problem->text());
      std::vector<Candidate> offered = problem->rank(target, 8);
      ASSERT_FALSE(offered.empty());
      EXPECT_TRUE(std::ranges::is_sorted(offered, {}, &Candidate::predicted_us));
      std::ranges::copy(problem->neighbours(target, Config(offered.front().config)),
                        std::back_inserter(offered));
      for (const Candidate& candidate : offered) {
        EXPECT_EQ(problem->cannot_implement(target, candidate.config), "");
        EXPECT_GT(candidate.predicted_us, 1e6 * problem->flops() / target.device.peak_flops);
      }
    }
  }
}

TEST(Ranking, GivesAlignedProblemsToTmaAndTheRestToThePortableFamily) {
  const Target target{gpu::named_device("h100"), {}};
  const auto family = [&](const char* text) {
    return parse_problem(text)->rank(target, 1).at(0).config.family->name;
  };
  EXPECT_EQ(family("gemm:m=4096,n=4096,k=4096"), "hopper");
  EXPECT_EQ(family("gemm:m=16,n=4096,k=4096"), "hopper");
  EXPECT_EQ(family("gemm:m=4096,n=50257,k=768"), "hopper");
  EXPECT_EQ(family("gemm:m=4096,n=4096,k=4095"), "portable");
}

TEST(Ranking, OffersNoScratchToACallerWithoutAny) {
  const gpu::Device device = gpu::named_device("h100");
  const auto cuts = [&](bool scratch) {
    const Query query{{.m = 128, .n = 128, .k = 500'000}, {}, device, Mode::kMixed, scratch};
    return std::ranges::any_of(rank(query, 16), [](const Candidate& candidate) {
      const std::string text = to_string(candidate.config);
      return text.find("parts=1,") == std::string::npos;
    });
  };
  EXPECT_TRUE(cuts(true));
  EXPECT_FALSE(cuts(false));
}

TEST(Ranking, OffersNoClusterThatTheGpuLacks) {
  Target target{gpu::named_device("h100"), {}};
  target.device.clusters = {0, target.device.sms};
  for (const Candidate& candidate : make_problem({512, 512, 4096})->rank(target, 32)) {
    const std::string text = to_string(candidate.config);
    EXPECT_TRUE(text.starts_with("portable") ||
                text.find("cluster_m=1,cluster_n=1,split_k=1,") != std::string::npos)
        << text;
  }
}

TEST(Ranking, CopesWithTheLargestSizes) {
  const Target target{gpu::named_device("h100"), {}};
  EXPECT_FALSE(make_problem({kMaxExtent, kMaxExtent, kMaxExtent, kMaxExtent})->rank(target, 1).empty());
}

TEST(Ranking, RefusesAGpuWithoutTensorCoresForBf16) {
  Target target{gpu::named_device("a100"), {}};
  target.device.compute = 75;
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "8.0 or later", [&] {
    make_problem({64, 64, 64})->rank(target, 1);
  }));
}

}  // namespace
}  // namespace tilehound::gemm
