#include "jit/compiler.hpp"
#include "ops/cross_entropy/kernel.hpp"
#include "support/edited.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"

namespace tilehound::cross_entropy {
namespace {

ProblemPtr loss(std::string_view fields) { return parse_problem(formatted("cross_entropy:{}", fields)); }

constexpr const char* kOdd = "rows=300,classes=50257,dtype=bf16";

TEST(CrossEntropyProblem, ItsTextReadsBackAndItsFirstChoiceCompilesForAnA100) {
  const ProblemPtr problem = loss(kOdd);
  EXPECT_EQ(problem->text(), "cross_entropy:rows=300,classes=50257,dtype=bf16");
  EXPECT_TRUE(fails_with(Cause::kBadInput, "only f16 or bf16", [] { loss("rows=1,classes=1,dtype=f32"); }));
  const gpu::Device device = gpu::named_device("a100");
  EXPECT_EQ(read_launch(*jit::compile(problem->program(device, problem->general_config(device)))).type,
            Dtype::kBf16);
}

TEST(CrossEntropyProblem, ATinyOneTakesLittleMoreThanALaunch) {
  EXPECT_LT(loss("rows=1,classes=1024")->rank({gpu::named_device("h100")}, 1).front().predicted_us, 10);
}

const SourceEdit kFlaws[] = {
    {"cross_entropy/rows/kernel.cuh", "0xfc00 : 0xff80", "0 : 0"},
    {"cross_entropy/rows/kernel.cuh", "i == label % 8 ? weight", "i == label % 8 ? 1"},
    {"cross_entropy/rows/kernel.cuh", "label >= classes", "label > classes"}};

jit::Program flawed(const SourceEdit& flaw, const gpu::Device& device) {
  return edited_program(*loss(kOdd), loss(kOdd)->general_config(device), device, flaw);
}

TEST(RowsFamily, EachPlantedFlawStillFitsTheSource) {
  for (const SourceEdit& flaw : kFlaws) EXPECT_NO_THROW(flawed(flaw, gpu::named_device("h100")));
}

TEST(GpuRows, TheRefereePassesTheBestConfigsAndRefusesFlawedKernels) {
  TILEHOUND_REQUIRE_GPU();
  const gpu::Device device = gpu::query_device(0);
  for (const char* fields : {kOdd, "rows=9,classes=1,dtype=f16", "rows=2000,classes=1003,dtype=f16",
                             "rows=140,classes=262144,dtype=bf16"}) {
    for (const Candidate& each : loss(fields)->rank({device}, 2)) {
      const Verdict verdict =
          shared_referee().verify(*loss(fields), jit::compile(loss(fields)->program(device, each.config)));
      EXPECT_EQ(verdict.outcome, Outcome::kTimed)
          << fields << " " << to_string(each.config) << ": " << verdict.reason;
    }
  }
  for (const SourceEdit& flaw : kFlaws)
    EXPECT_EQ(shared_referee().verify(*loss(kOdd), jit::compile(flawed(flaw, device))).outcome,
              Outcome::kWrong)
        << flaw.before;
}

}  // namespace
}  // namespace tilehound::cross_entropy
