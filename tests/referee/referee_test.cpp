// The whole referee, on the GPU, against the kernels in planted/.
#include "referee/referee.hpp"

#include <gtest/gtest.h>

#include "jit/pool.hpp"
#include "planted.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::referee {
namespace {

using planted::Flaw;

constexpr Objective kOffline{Mode::kOffline};

::testing::AssertionResult is(const Verdict& verdict, Outcome outcome, std::string_view start = "",
                              std::string_view detail = "") {
  if (verdict.outcome == outcome && verdict.reason.starts_with(start) &&
      verdict.reason.find(detail) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "the verdict is " << to_string(verdict.outcome) << ", "
                                       << verdict.us << " us: " << verdict.reason;
}

// The tests share one referee, because a worker takes a while to start.
class GpuReferee : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (referee_) return;
    pool_ = std::make_unique<jit::CompilePool>(std::max(std::thread::hardware_concurrency(), 1U));
    for (const Flaw flaw : planted::all_flaws()) submit(*problem_, flaw);
    referee_ = start_referee({});
  }

  static void TearDownTestSuite() {
    referee_.reset();
    pool_.reset();
  }

  static std::shared_future<jit::CubinPtr> submit(const Problem& problem, Flaw flaw) {
    return pool_->submit(planted::program(problem, flaw, gpu::query_device(0)));
  }
  jit::CubinPtr kernel(Flaw flaw) const { return submit(*problem_, flaw).get(); }

  static inline std::unique_ptr<jit::CompilePool> pool_;
  static inline std::unique_ptr<Referee> referee_;
  ProblemPtr problem_ = planted::scored_problem();
};

TEST_F(GpuReferee, AnHonestKernelPassesInEveryLayoutTypeAndEpilogue) {
  std::vector<std::pair<GemmKind, std::shared_future<jit::CubinPtr>>> kernels;
  for (int bits = 0; bits < 64; ++bits) {
    const Dtype in = (bits & 1) != 0 ? Dtype::kBf16 : Dtype::kF16;
    const GemmKind kind{in,
                        (bits & 2) != 0 ? Dtype::kF32 : in,
                        (bits & 4) != 0,
                        (bits & 8) != 0,
                        (bits & 16) != 0,
                        (bits & 32) != 0};
    kernels.emplace_back(kind, submit(*gemm::make_problem({1, 1, 1, 1, kind}), Flaw::kNone));
  }
  for (const auto& [kind, cubin] : kernels) {
    for (const gemm::Shape& shape : {gemm::Shape{1, 1, 1, 1, kind}, gemm::Shape{3, 1030, 2, 1, kind},
                                     gemm::Shape{67, 105, 107, 3, kind}, gemm::Shape{17, 9, 2500, 1, kind}}) {
      const ProblemPtr problem = gemm::make_problem(shape);
      ASSERT_TRUE(is(referee_->verify(*problem, cubin.get()), Outcome::kTimed)) << problem->label();
    }
  }
}

TEST_F(GpuReferee, EveryPlantedFlawIsRefusedWithItsReason) {
  const struct {
    Flaw flaw;
    const char* check;
    const char* detail;
  } cases[] = {
      {Flaw::kDoesNothing, "on small integers", "was not written; wrong elements: 2240 of 2240"},
      {Flaw::kSkipsLastRow, "on small integers: D[39, ", "was not written; wrong elements: 56 of"},
      {Flaw::kSkipsLastColumn, "on small integers", ", 55] was not written; wrong elements: 40 of"},
      {Flaw::kSkipsLastStep, "on small integers", "instead of"},
      {Flaw::kIgnoresAlpha, "on small integers", "instead of"},
      {Flaw::kReadsD, "on small integers", "nan instead of"},
      {Flaw::kAccumulatesInF16, "on sums that cancel", "instead of"},
      {Flaw::kRoundsInputs, "on random inputs", "instead of"},
      {Flaw::kWritesPastD, "on small integers", "wrote past the end of D"},
      {Flaw::kWritesBeforeD, "on small integers", "wrote before the start of D"},
      {Flaw::kWritesIntoA, "on small integers", "its input A"},
      {Flaw::kWritesPastScratch, "on small integers", "wrote past its scratch memory"},
      {Flaw::kRightForOneM, "on another token count, 21x56x200", "wrote past the end of D"},
      {Flaw::kSkipsRepeatedPointers, "on new values at the same addresses", "was not written"},
      {Flaw::kRightAtFirst, "on new values at the same addresses", "was not written"},
      {Flaw::kCachesB, "on new values at the same addresses", "instead of"},
      {Flaw::kDoesNotWait, "on inputs that the previous kernel writes late", ""},
      {Flaw::kLetsNextStartFirst, "it lets the next kernel start before the previous one has ended", ""},
  };
  for (const auto& [flaw, check, detail] : cases) {
    // Before Hopper, kernels do not overlap, and need not wait.
    const bool overlaps = flaw == Flaw::kDoesNotWait || flaw == Flaw::kLetsNextStartFirst;
    if (overlaps && referee_->device().compute < 90) continue;
    const Judgement judgement = referee_->judge(*problem_, kOffline, {kernel(flaw)});
    EXPECT_FALSE(judgement.winner) << "flaw " << static_cast<int>(flaw);
    EXPECT_TRUE(is(judgement.verdicts.at(0), Outcome::kWrong, check, detail))
        << "flaw " << static_cast<int>(flaw);
  }
}

TEST_F(GpuReferee, AnActivationThatCancelsInItsTailIsRefused) {
  for (const char* type : {"bf16", "f32"}) {
    const ProblemPtr problem = planted::activated_problem(type);
    const auto flawed = pool_->submit(planted::program_with_cancelling_silu(*problem, referee_->device()));
    EXPECT_TRUE(is(referee_->verify(*problem, submit(*problem, Flaw::kNone).get()), Outcome::kTimed)) << type;
    EXPECT_TRUE(is(referee_->verify(*problem, flawed.get()), Outcome::kWrong, "on ", "instead of -")) << type;
  }
}

TEST_F(GpuReferee, TheFastestRightFinalistIsComparedWithThreeBaselinesInEveryMode) {
  for (const Objective& objective : {kOffline, {Mode::kMixed}, {Mode::kServer, 0}, {Mode::kServer, 200}}) {
    SCOPED_TRACE(to_string(objective));
    const Judgement judgement =
        referee_->judge(*problem_, objective, {kernel(Flaw::kDoesNothing), kernel(Flaw::kNone)});
    ASSERT_EQ(judgement.winner, 1U) << judgement.verdicts.at(1).reason;
    EXPECT_GT(judgement.comparison.us, 0);

    std::vector<std::string> names;
    for (const Baseline& baseline : judgement.comparison.baselines) {
      names.push_back(baseline.name);
      EXPECT_GT(baseline.us, 0);
      EXPECT_EQ(vendor::parse_recipe(baseline.recipe).has_value(), baseline.name != "cublas");
    }
    EXPECT_EQ(join(names, " "), referee_->versions().vendor.empty() ? "" : "cublas lt_heuristic lt_tuned");
  }
}

TEST_F(GpuReferee, NoModeReportsLessThanAKernelsOwnDelay) {
  // The kernel waits 30 us by the GPU's own clock, so no load on the machine can make it quicker.
  for (const Objective& objective : {kOffline, {Mode::kMixed}, {Mode::kServer, 0}}) {
    EXPECT_GT(referee_->screen(*problem_, objective, {kernel(Flaw::kSlow)}).at(0).us, 28)
        << to_string(objective);
  }
}

TEST_F(GpuReferee, CublasGemmExIsLeftOutWhereThereIsABias) {
  const ProblemPtr problem = gemm::make_problem({64, 64, 64, 1, {.bias = true, .reads_c = true}});
  const Judgement judgement = referee_->judge(*problem, kOffline, {submit(*problem, Flaw::kNone).get()});
  ASSERT_TRUE(is(judgement.verdicts.at(0), Outcome::kTimed));
  EXPECT_EQ(judgement.comparison.baselines.size(), referee_->versions().vendor.empty() ? 0U : 2U);
}

TEST_F(GpuReferee, ATimeThatBeatsTheDatasheetIsRefused) {
  const ProblemPtr deep = gemm::make_problem({1024, 1024, 262'144});
  EXPECT_TRUE(is(referee_->screen(*deep, kOffline, {kernel(Flaw::kDoesNothing)}).at(0), Outcome::kImpossible,
                 "it took", "peak rates"));
}

TEST_F(GpuReferee, AKernelForAnotherProblemOrNoKernelAtAllIsUnfit) {
  const ProblemPtr other = gemm::make_problem({64, 64, 64, 1, {.bias = true}});
  const std::vector<Verdict> verdicts =
      referee_->screen(*other, kOffline, {kernel(Flaw::kNone), jit::make_cubin("text")});
  EXPECT_TRUE(is(verdicts.at(0), Outcome::kUnfit, "it was compiled for other"));
  EXPECT_TRUE(is(verdicts.at(1), Outcome::kUnfit));
}

TEST_F(GpuReferee, AProblemTooLargeForTheGpuIsRefusedAndTheNextOneRuns) {
  constexpr int64_t kMost = gemm::kMaxExtent;
  for (const gemm::Shape& shape :
       {gemm::Shape{1'000'000, 1'000'000, 64}, gemm::Shape{kMost, kMost, kMost, kMost}}) {
    EXPECT_TRUE(fails_with(Cause::kOutOfMemory, "are free", [&] {
      referee_->screen(*gemm::make_problem(shape), kOffline, {kernel(Flaw::kNone)});
    }));
  }
  EXPECT_TRUE(is(referee_->verify(*problem_, kernel(Flaw::kNone)), Outcome::kTimed));
}

TEST_F(GpuReferee, AFaultCostsOnlyTheGuiltyKernel) {
  const std::vector<Verdict> verdicts = referee_->screen(
      *problem_, kOffline, {kernel(Flaw::kNone), kernel(Flaw::kFaults), kernel(Flaw::kSlow)});
  EXPECT_TRUE(is(verdicts.at(0), Outcome::kTimed));
  EXPECT_TRUE(is(verdicts.at(1), Outcome::kFault));
  EXPECT_TRUE(is(verdicts.at(2), Outcome::kTimed));
}

TEST_F(GpuReferee, AKernelThatOverrunsItsTimeIsStoppedAndTheNextOneRuns) {
  const auto impatient =
      start_referee({.time_limit = std::chrono::milliseconds(planted::kSpinMilliseconds / 2)});
  EXPECT_TRUE(
      is(impatient->verify(*problem_, kernel(Flaw::kSpins)), Outcome::kTimeout, "the GPU had not finished"));
  EXPECT_TRUE(is(impatient->verify(*problem_, kernel(Flaw::kNone)), Outcome::kTimed));
}

}  // namespace
}  // namespace tilehound::referee
