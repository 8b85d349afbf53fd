#include <numeric>
#include <set>

#include "jit/compiler.hpp"
#include "ops/weight_gradient/kernel.hpp"
#include "ops/workbench.hpp"
#include "support/edited.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"
#include "weight_gradient/ragged/plan.h"

namespace tilehound::weight_gradient {
namespace {

ProblemPtr gradient(std::string_view fields) {
  return parse_problem(formatted("weight_gradient:{}", fields));
}

constexpr const char* kUneven = "rows=3001,groups=23,height=328,width=584,dtype=bf16";

TEST(WeightGradientProblem, ItsTextReadsBackAndItsKernelsCompile) {
  const ProblemPtr problem = gradient(kUneven);
  EXPECT_EQ(problem->text(), formatted("weight_gradient:{}", kUneven));
  EXPECT_TRUE(
      fails_with(Cause::kBadInput, "multiples of 8", [] { gradient("rows=1,groups=1,height=8,width=9"); }));
  EXPECT_TRUE(
      fails_with(Cause::kUnavailable, "Hopper", [&] { problem->rank({gpu::named_device("a100")}, 1); }));
  const gpu::Device device = gpu::named_device("h100");
  const WeightGradientLaunch launch =
      read_launch(*jit::compile(problem->program(device, problem->general_config(device))));
  EXPECT_EQ(launch.type, Dtype::kBf16);
  EXPECT_LE(launch.shared_bytes, device.shared_per_block);
  EXPECT_NO_THROW(jit::compile(check_program("check/weight_gradient.cuh", device)));
}

TEST(RaggedFamily, TheStepsTakeEachRowOfAGroupOnceAfterAtMostASliceOfZeros) {
  for (int rows = 0; rows < 300; ++rows) {
    const ragged::Steps steps(rows);
    std::vector<int> taken;
    const auto take = [&](int first, int count) {
      for (int row = first; row < first + count; ++row) taken.push_back(row);
    };
    for (int slice = 0; slice < steps.first_slices; ++slice) take(steps.row_of_slice(slice), 16);
    ASSERT_LE(taken.size(), 64U);
    for (int step = 1; step < steps.count; ++step) take(steps.row_of_step(step), 64);
    std::vector<int> expected(static_cast<size_t>(std::max(rows, 1) + 15) / 16 * 16);
    std::iota(expected.begin(), expected.end(), rows - std::ssize(expected));
    ASSERT_EQ(taken, expected);
  }
}

TEST(RaggedFamily, EachTileHasOneNumber) {
  for (u32 rows = 1; rows < 20; ++rows) {
    for (u32 columns = 1; columns < 6; ++columns) {
      std::set<u32> seen;
      for (u32 index = 0; index < rows * columns; ++index) {
        const auto [row, column] = ragged::place_of(index, rows, columns, 8);
        ASSERT_TRUE(row < rows && column < columns && seen.insert(row * columns + column).second);
      }
    }
  }
}

// They read the group before, leave out an empty one, and take an end as it is stated.
const SourceEdit kFlaws[] = {
    {"weight_gradient/ragged/load.cuh", "steps.row_of_slice(slice), job_.first_row",
     "slice * kSliceRows, job_.first_row + steps.row_of_slice(0)"},
    {"weight_gradient/ragged/jobs.cuh", "    work(job);", "if (job.rows > 0) work(job);"},
    {"weight_gradient/ragged/jobs.cuh", "begin = end;",
     "begin = passed ? max(params.group_ends[passed - 1], 0) : 0;"}};

jit::Program flawed(const SourceEdit& flaw, const gpu::Device& device) {
  return edited_program(*gradient(kUneven), gradient(kUneven)->general_config(device), device, flaw);
}

TEST(RaggedFamily, EachPlantedFlawStillFitsTheSource) {
  for (const SourceEdit& flaw : kFlaws) EXPECT_NO_THROW(flawed(flaw, gpu::named_device("h100")));
}

TEST(GpuRagged, TheRefereePassesEveryConfigAndRefusesFlawedKernels) {
  TILEHOUND_REQUIRE_GPU();
  const gpu::Device device = gpu::query_device(0);
  if (device.compute != 90) GTEST_SKIP() << "needs Hopper";
  const std::pair<const char*, size_t> cases[] = {
      {kUneven, 9},
      {"rows=1,groups=1,height=8,width=8,dtype=f16", 1},
      {"rows=700,groups=600,height=72,width=136,dtype=f16", 1},
      {"rows=40000,groups=3,height=256,width=264,dtype=f16", 1},
      {"rows=9000,groups=16,height=2880,width=1024,dtype=bf16", 1}};
  for (const auto& [fields, configs] : cases) {
    const ProblemPtr problem = gradient(fields);
    for (const Candidate& each : problem->rank({device}, configs)) {
      const Verdict verdict =
          shared_referee().verify(*problem, jit::compile(problem->program(device, each.config)));
      EXPECT_EQ(verdict.outcome, Outcome::kTimed)
          << fields << " " << to_string(each.config) << ": " << verdict.reason;
    }
  }
  for (const SourceEdit& flaw : kFlaws) {
    const Verdict verdict = shared_referee().verify(*gradient(kUneven), jit::compile(flawed(flaw, device)));
    EXPECT_EQ(verdict.outcome, Outcome::kWrong) << flaw.before << ": " << verdict.reason;
  }
}

}  // namespace
}  // namespace tilehound::weight_gradient
