// A plain C program on the real cuBLAS. Winners are stored by hand, so that who won is not left to chance.
#include <future>

#include "base/error.hpp"
#include "gpu/handles.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/gemm/space.hpp"
#include "ops/gemm/vendor_call.hpp"
#include "support/environment.hpp"
#include "support/gpu.hpp"
#include "support/stored.hpp"
#include "user.hpp"

namespace tilehound::dropin {
namespace {

class GpuDropIn : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    try {
      cublas_ = std::filesystem::path(SharedLibrary({"libcublas.so.13"}, "the test program needs it").path())
                    .parent_path();
    } catch (const Error& error) {
      if (gpu_is_required()) FAIL() << error.what();
      GTEST_SKIP() << error.what();
    }
    // It outlives the test, since the next would only have to start it again.
    static const gpu::Context& context = *new gpu::Context(0);
    context.make_current();
    device_ = gpu::query_device(0);
  }

  static ProblemPtr problem(const std::string& fields) {
    return parse_problem("gemm:n=192,k=2048," + fields);
  }

  // The own kernel takes 10 µs.
  void store(const ProblemPtr& tuned, const std::vector<Baseline>& baselines,
             std::optional<Config> config = {}, const Constraints& constraints = {}) {
    if (!config)
      config = gemm::rank({*gemm::shape_of(*tuned), {}, device_, Mode::kMixed, false, constraints}, 1)
                   .front()
                   .config;
    store_winner(folder_ / "db",
                 {tuned->text(), to_string(*config), jit::compile(tuned->program(device_, *config)),
                  baselines, vendor::cublas_version(), constraints});
  }

  void expect_same_answers(const Words& steps, const Words& summary, const Words& options = {}) {
    const Words command = user_command(cublas_, Words{"gpu"} + steps);
    auto plain = std::async(std::launch::async, run_without_drop_in, command);
    const Result served = run_with_drop_in(command, Words{"--db", folder_ / "db"} + options);
    const Result expected = plain.get();
    ASSERT_TRUE(expected.status == 0 && contains(expected.out, "status 0")) << expected;
    EXPECT_EQ(served.out, expected.out) << served;
    expect_summary(served, summary);
  }

  TempFolder folder_;
  std::filesystem::path cublas_;
  gpu::Device device_;
};

TEST_F(GpuDropIn, OwnKernelsGiveCublassAnswers) {
  for (const char* fields :
       {"m=64", "m=64,batch=3,layout=nt", "m=64,layout=nn,epilogue=beta", "m=64,epilogue=bias"}) {
    store(problem(fields), {{"cublas", 20}});
  }
  expect_same_answers({"linear", "padded", "batched", "half", "bias", "relu", "device-scalars", "stream",
                       "linear", "m=40", "linear", "m=8", "linear", "m=64", "sms=8", "linear"},
                      {"served 7 of 11 ", " 6 served: own kernel, tuned for this",
                       " 1 served: own kernel, tuned for a nearby", " 1 passed on: tuned, but not near"});
}

TEST_F(GpuDropIn, FloatsAreRoundedToTf32JustWhereCublasRoundsThem) {
  for (const std::string type : {"f32", "tf32"}) {
    store(problem("m=64,dtype=" + type), {{"cublas", 20}});
    store(problem("m=64,batch=3,layout=nn,dtype=" + type), {{"cublas", 20}});
  }
  const Words calls{"single", "single-batched", "compute=68,algorithm=-1", "compute=77,algorithm=-1"};
  const Words steps = Words{"floats"} + calls + Words{"math=3"} + calls;
  expect_same_answers(steps, {" 8 served: own kernel"});
  const ScopedVariable forbidden("NVIDIA_TF32_OVERRIDE", "0");
  expect_same_answers(steps, {" 8 served: own kernel"});
}

TEST_F(GpuDropIn, AnSmCountTargetGetsOnlyTheWinnersOfThatLimit) {
  store(problem("m=64"), {{"cublas", 20}}, {}, {.sms = 8});
  expect_same_answers({"linear", "sms=8", "linear", "sms=9", "linear"},
                      {" 1 served: own kernel, tuned for this", " 1 passed on: not tuned;",
                       " 1 passed on: not tuned for the program's SM"});
}

TEST_F(GpuDropIn, UnderConstraintsUntunedCallsAreServedToo) {
  expect_same_answers({"linear", "m=1", "linear", "bias"}, {" 3 served: own kernel, not tuned"},
                      {"--batch-invariant", "--sms", "64"});
}

TEST_F(GpuDropIn, WhereCublasWonItsAlgorithmRunsOrTheCallIsPassedOn) {
  for (const char* fields : {"m=64", "m=64,epilogue=bias"}) {
    const ProblemPtr tuned = problem(fields);
    const gemm::Shape& shape = *gemm::shape_of(*tuned);
    const vendor::LtMatmul matmul(vendor::Lt(), gemm::vendor_matmul(shape.kind, gemm::dense_call(shape)));
    store(tuned, {{"lt_heuristic", 6},
                  {"lt_tuned", 5, vendor::to_recipe(matmul.algorithms(0, vendor::Reduction::kFp32).at(0))}});
  }
  store(problem("m=128"), {{"cublas", 5}});
  store(problem("m=96"), {{"cublas", 9.95}});  // A tie says nothing for a smaller M.
  expect_same_answers({"linear", "bias", "padded", "m=128", "linear", "m=72", "linear"},
                      {" 2 served: cuBLASLt's tuned algorithm", " 2 passed on: cuBLAS was faster",
                       " 1 passed on: tuned, but not near"});
}

TEST_F(GpuDropIn, AWinnerThatSplitsKGetsOnlyTheWorkspaceThatTheProgramAllows) {
  const ProblemPtr tuned = problem("m=64");
  const std::vector<Candidate> ranked = tuned->rank({device_}, 4096);
  const auto splits = std::ranges::find_if(ranked, [&](const Candidate& candidate) {
    return !tuned->cannot_implement({.device = device_, .scratch = false}, candidate.config).empty();
  });
  ASSERT_NE(splits, ranked.end());
  store(tuned, {{"cublas", 20}}, splits->config);
  // Setting the stream gives the workspace back to the library.
  expect_same_answers({"linear", "workspace=33554432", "linear", "workspace=0", "linear", "stream", "linear"},
                      {" 3 served: own kernel", " 1 passed on: the winner needs a larger workspace"});
}

}  // namespace
}  // namespace tilehound::dropin
