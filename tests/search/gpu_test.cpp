// What a reward changes in the referee.
#include "support/gpu.hpp"
#include "jit/compiler.hpp"
#include "referee/referee.hpp"

namespace tilehound::search {
namespace {

TEST(GpuReward, WarmOperandsPenaltiesAndLimitsChangeTheVerdict) {
  TILEHOUND_REQUIRE_GPU();
  const auto referee = referee::start_referee({});
  const auto screen = [&](const char* fields, const char* config, const Objective& objective) {
    const ProblemPtr problem = parse_problem(fields);
    const jit::CubinPtr kernel = jit::compile(problem->program(referee->device(), parse_config(config)));
    return referee->screen(*problem, objective, {kernel}).at(0);
  };
  constexpr const char* kProblem = "gemm:m=64,n=64,k=4096";
  constexpr const char* kWhole = "portable:tile_m=64,tile_n=64,warps=4,stages=2";
  constexpr const char* kCut = "portable:tile_m=64,tile_n=64,warps=4,stages=2,max_parts=16";

  EXPECT_LT(screen(kProblem, kWhole, {.warm = true}).us, 0.95 * screen(kProblem, kWhole, {}).us);

  const Objective fined{.penalties = {.kernels = 9}};
  EXPECT_NEAR(screen(kProblem, kCut, fined).us / screen(kProblem, kCut, {}).us, 10, 3);
  EXPECT_NEAR(screen(kProblem, kWhole, fined).us / screen(kProblem, kWhole, {}).us, 1, 0.3);

  const Objective no_workspace{.limits = {0, kNoLimit, kNoLimit}};
  EXPECT_EQ(screen(kProblem, kCut, no_workspace).reason,
            "its workspace_mib is 0.25, and the reward's limit is 0");
  EXPECT_EQ(screen(kProblem, kWhole, no_workspace).outcome, Outcome::kTimed);

  // Rounding to 16 bits uses much of the tolerance.
  EXPECT_EQ(screen(kProblem, kWhole, {.limits = {kNoLimit, kNoLimit, 1}}).reason, "");
  const Verdict inexact = screen(kProblem, kWhole, {.limits = {kNoLimit, kNoLimit, 0.01}});
  EXPECT_TRUE(inexact.reason.starts_with("its error is 0.")) << inexact.reason;
}

}  // namespace
}  // namespace tilehound::search
