#include <random>

#include "jit/pool.hpp"
#include "ops/attention_backward/kernel.hpp"
#include "support/edited.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"

namespace tilehound::attention_backward {
namespace {

ProblemPtr backward(std::string_view fields) {
  return parse_problem(formatted("attention_backward:{}", fields));
}

TEST(BackwardProblem, ItsTextReadsBackAndItHasFiveProductsForTheForwardPassesTwo) {
  const ProblemPtr problem = backward("batch=2,heads=8,kv_heads=2,q=100,kv=300,d=64,dtype=bf16,softcap");
  EXPECT_EQ(problem->text(),
            "attention_backward:batch=2,heads=8,kv_heads=2,q=100,kv=300,d=64,dtype=bf16,softcap");
  EXPECT_EQ(problem->flops(), 5.0 * 2 * (2 * 8 * 100 * 300 * 64));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "page", [] { backward("heads=1,q=1,d=64,page=16"); }));
  EXPECT_TRUE(
      fails_with(Cause::kBadInput, "too many tiles", [] { backward("batch=4096,heads=64,q=131072,d=64"); }));
  EXPECT_TRUE(
      fails_with(Cause::kUnavailable, "needs 9.0", [&] { problem->rank({gpu::named_device("a100")}, 1); }));
}

TEST(RelayFamily, TheLargestHeadOfEachFormCompilesWithoutSpillsAndFits) {
  const gpu::Device device = gpu::named_device("h100");
  jit::CompilePool pool(2);
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  for (const char* kind : {"d=64,softcap", "d=128", "d=192", "d=256,softcap"}) {
    const ProblemPtr problem = backward(formatted("heads=1,q=1,{}", kind));
    cubins.push_back(pool.submit(problem->program(device, problem->general_config(device))));
  }
  for (const auto& cubin : cubins) EXPECT_LE(read_launch(*cubin.get()).shared_bytes, device.shared_per_block);
}

constexpr const char* kFlawed =
    "batch=6,heads=8,kv_heads=2,q=700,kv=900,d=128,dtype=bf16,causal,bottom_right,varlen";

const SourceEdit kFlaws[] = {
    {"attention_backward/relay/softmax.cuh", "diagonal - mask.after", "diagonal - mask.after - 1"},
    {"attention_backward/relay/softmax.cuh", "dp[i] -= delta", "dp[i] -= delta * 0.99F"},
    {"attention_backward/relay/relay.cuh", "handling == kFinishWithSum ?", "false ?"},
    {"attention_backward/relay/store.cuh", "key < sequence.key_end", "key <= sequence.key_end"},
    {"attention_backward/relay/store.cuh", "if (parts_ == 1) return;", "return;"},
    {"attention_backward/relay/prepare.cuh", "if (starts == nullptr ||", "if (true ||"}};

jit::Program flawed(const SourceEdit& flaw, const gpu::Device& device) {
  return edited_program(*backward(kFlawed), backward(kFlawed)->general_config(device), device, flaw);
}

TEST(RelayFamily, EachPlantedFlawStillFitsTheSource) {
  for (const SourceEdit& flaw : kFlaws) EXPECT_NO_THROW(flawed(flaw, gpu::named_device("h100")));
}

class GpuRelay : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    device = gpu::query_device(0);
    if (device.compute != 90) GTEST_SKIP() << "attention's backward pass needs Hopper";
  }

  void expect_right(const std::vector<std::pair<std::string, std::string>>& fields_and_settings) {
    const auto cubins = mapped(fields_and_settings, [&](const auto& each) {
      const ProblemPtr problem = backward(each.first);
      return pool.submit(
          problem->program(device, with_settings(problem->general_config(device), each.second)));
    });
    for (size_t i = 0; i < cubins.size(); ++i) {
      const auto& [fields, settings] = fields_and_settings[i];
      const Verdict verdict = shared_referee().verify(*backward(fields), cubins[i].get());
      EXPECT_EQ(verdict.outcome, Outcome::kTimed) << fields << " " << settings << ": " << verdict.reason;
    }
  }

  gpu::Device device;
  jit::CompilePool pool{8};
};

TEST_F(GpuRelay, RandomProblemsPassTheReferee) {
  constexpr std::array kKinds{"d=24,dtype=f16",   "d=64,dtype=bf16,softcap", "d=104,dtype=f16",
                              "d=128,dtype=bf16", "d=168,dtype=f16,softcap", "d=256,dtype=bf16"};
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const auto one_of = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const auto length = [&] { return up_to(one_of(std::array{10, 300, 1500, 1500})); };
  std::vector<std::pair<std::string, std::string>> cases;
  for (size_t i = 0; i < 30; ++i) {
    const int kv_heads = up_to(4);
    std::string fields = formatted("{},kv_heads={},batch={}", kKinds[i % kKinds.size()], kv_heads, up_to(6));
    fields += formatted(",heads={}", kv_heads * up_to(4));
    for (const char* name : {"q", "kv"}) fields += formatted(",{}={}", name, length());
    fields += one_of(std::array{"", ",causal", ",causal", ",window=200", ",causal,window=77"});
    fields += one_of(std::array{"", ",bottom_right"});
    cases.emplace_back(fields + one_of(std::array{"", ",varlen", ",key_ranges"}), "");
  }
  expect_right(cases);
}

// Only these have every SM waiting for its turns.
TEST_F(GpuRelay, ManyRoundsOfJobsPassTheReferee) {
  expect_right({{"batch=16,heads=16,q=1024,d=128,dtype=bf16", ""},
                {"batch=4,heads=16,kv_heads=8,q=4000,d=64,dtype=f16,causal,window=700", ""},
                {"heads=16,kv_heads=4,q=8192,d=128,dtype=bf16,causal", "spacing=15,most_steps=100"},
                {"batch=16,heads=8,kv_heads=4,q=2000,d=256,dtype=bf16,causal", ""},
                {"batch=2,heads=8,q=4096,d=256,dtype=bf16,causal", "spacing=6"},
                {"heads=12,q=16000,kv=512,d=128,dtype=bf16", ""}});
}

TEST_F(GpuRelay, TheRefereeRefusesAFlawedKernel) {
  const auto cubins =
      mapped(kFlaws, [&](const SourceEdit& flaw) { return pool.submit(flawed(flaw, device)); });
  for (size_t i = 0; i < cubins.size(); ++i)
    EXPECT_EQ(shared_referee().verify(*backward(kFlawed), cubins[i].get()).outcome, Outcome::kWrong)
        << kFlaws[i].before;
}

}  // namespace
}  // namespace tilehound::attention_backward
