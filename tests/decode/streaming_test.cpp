#include <random>
#include <set>

#include "jit/pool.hpp"
#include "ops/decode/kernel.hpp"
#include "ops/decode/trial_operands.hpp"
#include "support/edited.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"

namespace tilehound::decode {
namespace {

ProblemPtr step(std::string_view fields) { return parse_problem(formatted("decode:{}", fields)); }

Config first_choice(const Problem& problem, const gpu::Device& device) {
  return problem.rank({device}, 1).front().config;
}

constexpr const char* kSmall =
    "tokens=3,hidden=576,intermediate=1568,heads=9,kv_heads=3,d=64,context=300,dtype=bf16";
constexpr const char* kSmallRouted =
    "tokens=5,hidden=576,intermediate=352,heads=9,kv_heads=3,d=64,context=99,dtype=bf16,experts=6,top=2";
constexpr const char* kQwen3Experts =
    "hidden=2048,intermediate=768,heads=32,kv_heads=4,d=128,dtype=bf16,experts=128,top=8";

TEST(DecodeProblem, OneThatNoKernelHasRoomForIsNoMistake) {
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "no kernel for these sizes fits", [] {
    first_choice(*step("tokens=64,hidden=8192,intermediate=8192,heads=512,d=256"), gpu::named_device("h100"));
  }));
}

TEST(DecodeProblem, ItsTextReadsBackAndCountsItsBytes) {
  const ProblemPtr problem =
      step("hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,layers=1,dtype=bf16");
  EXPECT_EQ(parse_problem(problem->text())->text(), problem->text());
  // A layer of Llama 3.1 8B has 218,103,808 weights in its matrices, and 1,024 keys and values of 1,024
  // elements.
  EXPECT_EQ(problem->bytes(), 2.0 * (218'103'808 + 2 * 1024 * 1024));

  const ProblemPtr routed = step(formatted("{},layers=1", kQwen3Experts));
  EXPECT_EQ(parse_problem(routed->text())->text(), routed->text());
  // Qwen3-30B-A3B's attention, its router, 8 experts, and 1,024 keys and values of 512 elements.
  EXPECT_EQ(routed->bytes(), 2.0 * (18'874'368 + 262'144 + 8 * 4'718'592 + 2 * 1024 * 512));
}

TEST(DecodeProblem, EachFaultIsNamed) {
  const std::pair<const char*, const char*> faults[] = {
      {"hidden=100,intermediate=64,heads=1,d=64", "the hidden size is 100"},
      {"hidden=16384,intermediate=64,heads=1,d=64", "up to 8192"},
      {"hidden=64,intermediate=64,heads=1,d=80", "the head size is 80"},
      {"hidden=64,intermediate=64,heads=4,kv_heads=3,d=64", "kv_heads, which is 3"},
      {"hidden=64,intermediate=64,heads=1,d=64,tokens=65", "tokens is 65"},
      {"hidden=96,intermediate=64,heads=1,d=64,tokens=17", "multiples of 64"},
      {"hidden=64,intermediate=64,heads=1,d=64,experts=8", "top is 0"},
      {"hidden=64,intermediate=64,heads=1,d=64,top=2", "at most experts, which is 0"},
      {"hidden=64,intermediate=64,heads=1,d=64,experts=513,top=2", "at most 512"},
      {"hidden=64,intermediate=64,heads=1,d=64,experts=8,top=2,tokens=17", "with experts takes at most 16"},
      {"hidden=64,intermediate=64,heads=1,d=64,experts=8,top=2,weights=fp8", "no packed or FP8 weights"},
      {"hidden=64,intermediate=64,heads=1,d=64,scales=block", "multiples of 128"},
      {"hidden=64,intermediate=64,heads=1,d=64,scales=row,weights=fp8", "weights that are not packed"},
      {"hidden=64,intermediate=64,heads=1,d=64,scales=row,tokens=17", "FP8 weights takes at most 16"},
      {"hidden=64,intermediate=8192,heads=1,d=64,experts=64,top=8", "64 experts may be chosen"},
      {"hidden=64,intermediate=64,heads=1,d=64,dtype=f32", "only f16 or bf16"},
      {"hidden=64,intermediate=64,heads=1,d=64,activation=relu", "silu or gelu_tanh"}};
  for (const auto& [fields, message] : faults)
    EXPECT_TRUE(fails_with(Cause::kBadInput, message, [text = fields] { step(text); }));
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "needs 9.0",
                         [] { step(kSmall)->rank({gpu::named_device("a100")}, 1); }));
}

ProblemPtr random_step(std::mt19937& random, int most_hidden) {
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const int kv_heads = up_to(8);
  const bool wide = up_to(2) == 1;
  const int unit = wide ? 64 : 32;
  return step(formatted(
      "tokens={},hidden={},intermediate={},heads={},kv_heads={},d={},context={},layers=2,dtype={},activation="
      "{},output_norms={},paged={}",
      wide ? 16 + up_to(48) : up_to(16), unit * up_to(most_hidden / unit), unit * up_to(6400 / unit),
      kv_heads * up_to(10), kv_heads, unit * up_to(256 / unit), up_to(3000), up_to(2) == 1 ? "f16" : "bf16",
      up_to(2) == 1 ? "silu" : "gelu_tanh", up_to(2) - 1, up_to(2) - 1));
}

ProblemPtr random_routed_step(std::mt19937& random) {
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const int experts = up_to(1 << up_to(9));
  return step(
      formatted("tokens={},hidden={},intermediate={},heads=6,kv_heads=2,d={},context={},layers=2,dtype={},"
                "paged={},experts={},top={}",
                up_to(16), 32 * up_to(80), 32 * up_to(30), 32 * up_to(8), up_to(600),
                up_to(2) == 1 ? "f16" : "bf16", up_to(2) - 1, experts, up_to(std::min(experts, 16))));
}

TEST(StreamingFamily, EveryStepHasAConfigThatCanRunIt) {
  std::mt19937 random(1);
  const gpu::Device device = gpu::named_device("h100");
  for (int i = 0; i < 200; ++i) {
    const ProblemPtr problem = i % 4 == 3 ? random_routed_step(random) : random_step(random, 8192);
    EXPECT_EQ(problem->cannot_implement({device}, first_choice(*problem, device)), "") << problem->text();
    EXPECT_EQ(problem->cannot_implement({device}, problem->general_config(device)), "") << problem->text();
  }
}

TEST(StreamingFamily, TheLargestHeadsFitBesideEveryFormatsStages) {
  for (const char* format : {"int4_g32_zeros", "int4_g64_zeros", "nvfp4", "fp8", "lossless"}) {
    const ProblemPtr problem =
        step(formatted("tokens=16,hidden=2048,intermediate=64,heads=8,kv_heads=1,d=256,weights={}", format));
    EXPECT_FALSE(problem->rank({gpu::named_device("h100")}, 1).empty()) << format;
  }
}

TEST(StreamingFamily, FirstChoicesCompileWithoutSpills) {
  const gpu::Device device = gpu::named_device("h200");
  jit::CompilePool pool(2);
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  for (const char* fields :
       {"tokens=16,hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16",
        "hidden=1152,intermediate=6912,heads=4,kv_heads=1,d=256,dtype=f16,activation="
        "gelu_tanh,output_norms",
        "tokens=64,hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16,paged",
        kQwen3Experts}) {
    jit::Program program = step(fields)->program(device, first_choice(*step(fields), device));
    program.may_spill = false;
    cubins.push_back(pool.submit(program));
  }
  EXPECT_EQ(read_launch(*cubins[0].get()).tokens, 16);
  EXPECT_EQ(read_launch(*cubins[1].get()).kind.head_size, 256);
  EXPECT_EQ(read_launch(*cubins[2].get()).tokens, 64);
  EXPECT_EQ(read_launch(*cubins[3].get()).kind.top, 8);
}

TEST(StreamingFamily, AStepThatSpillsIsNotRefused) {
  const gpu::Device device = gpu::named_device("h200");
  const ProblemPtr problem = step(
      "tokens=16,hidden=5120,intermediate=13824,heads=40,kv_heads=8,d=128,dtype=bf16,scales=block,paged");
  const jit::Program program = problem->program(device, first_choice(*problem, device));
  EXPECT_EQ(read_launch(*jit::CompilePool(1).submit(program).get()).tokens, 16);
}

const SourceEdit kFlaws[] = {
    {"decode/streaming/jobs.cuh", "static_cast<int>(layer.window) - 1", "static_cast<int>(layer.window)"},
    {"decode/streaming/jobs.cuh", ".has_new_key = split + 1 == splits.count", ".has_new_key = true"},
    {"decode/streaming/attention.cuh", "if (!rows.are_all())", "if (false)"},
    {"decode/streaming/new_token.cuh", "cursor.slot >= 0 && ", ""},
    {"decode/streaming/new_token.cuh", "normed_ ? params.norm_offset : 0", "0"},
    {"decode/streaming/block.cuh", " + params.epsilon", ""},
    {"decode/streaming/exchange.cuh", "largest_ != kUnwritten", "true"},
    {"decode/streaming/exchange.cuh", "kPlan.gated_offset + ", "kPlan.gated_offset + 0 * "},
    {"decode/streaming/routing.cuh", "common::key_of(logits[i])", "common::key_of(-logits[i])"},
    {"decode/streaming/routing.cuh", "params.renormalise || ", ""},
    {"decode/streaming/routing.cuh", "== expert ? routing().weights[pair]",
     "== expert ? routing().weights[rank]"}};

ProblemPtr step_for(const SourceEdit& flaw) {
  return step(std::string_view(flaw.path).ends_with("routing.cuh") ? kSmallRouted : kSmall);
}

jit::Program flawed(const SourceEdit& flaw, const gpu::Device& device) {
  return edited_program(*step_for(flaw), first_choice(*step_for(flaw), device), device, flaw);
}

TEST(StreamingFamily, EachPlantedFlawStillFitsTheSource) {
  for (const SourceEdit& flaw : kFlaws) EXPECT_NO_THROW(flawed(flaw, gpu::named_device("h100")));
}

class GpuStreaming : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    device = gpu::query_device(0);
    if (device.compute != 90) GTEST_SKIP() << "a decoding step needs Hopper";
  }

  void expect_right(const std::vector<std::pair<ProblemPtr, std::string>>& problems_and_settings) {
    std::vector<std::shared_future<jit::CubinPtr>> cubins;
    cubins.reserve(problems_and_settings.size());
    for (const auto& [problem, settings] : problems_and_settings)
      cubins.push_back(
          pool.submit(problem->program(device, with_settings(first_choice(*problem, device), settings))));
    for (size_t i = 0; i < cubins.size(); ++i) {
      const auto& [problem, settings] = problems_and_settings[i];
      const Verdict verdict = shared_referee().verify(*problem, cubins[i].get());
      EXPECT_EQ(verdict.outcome, Outcome::kTimed)
          << problem->text() << " " << settings << ": " << verdict.reason;
    }
  }

  gpu::Device device;
  jit::CompilePool pool{8};
};

TEST_F(GpuStreaming, RealAndRandomLayersPassTheReferee) {
  std::vector<std::pair<ProblemPtr, std::string>> cases;
  for (const char* fields :
       {"hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16",
        "tokens=16,hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16",
        "tokens=9,hidden=8192,intermediate=4096,heads=64,kv_heads=8,d=128,dtype=bf16",
        "tokens=16,hidden=3072,intermediate=8192,heads=32,d=96,dtype=f16",
        "tokens=64,hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16",
        "tokens=5,hidden=4096,intermediate=1024,heads=32,kv_heads=8,d=128,dtype=bf16,paged",
        "tokens=17,hidden=3072,intermediate=8192,heads=32,d=96,dtype=f16"})
    cases.emplace_back(step(formatted("{},layers=2", fields)), "");
  std::mt19937 random(2);
  for (int i = 0; i < 14; ++i) cases.emplace_back(random_step(random, 5120), "");
  expect_right(cases);
}

TEST_F(GpuStreaming, ExpertsPassTheReferee) {
  std::vector<std::pair<ProblemPtr, std::string>> cases{
      {step(kSmallRouted), "hold=0"},
      {step(kSmallRouted), "hold=1,stages=8,in_flight=56"},
      {step(formatted("{},layers=2", kQwen3Experts)), ""},
      {step(formatted("{},layers=2,tokens=16", kQwen3Experts)), ""},
      {step("tokens=3,hidden=4096,intermediate=14336,heads=32,kv_heads=8,d=128,dtype=bf16,experts=3,top=2,"
            "layers=2"),
       ""},
      {step("tokens=2,hidden=32,intermediate=32,heads=1,d=32,dtype=f16,output_norms,experts=512,top=1"), ""}};
  std::mt19937 random(3);
  for (int i = 0; i < 6; ++i) cases.emplace_back(random_routed_step(random), "");
  expect_right(cases);
}

TEST_F(GpuStreaming, PackedWeightsPassTheReferee) {
  std::vector<std::pair<ProblemPtr, std::string>> cases;
  for (const char* fields :
       {"weights=int4_zeros,dtype=bf16", "weights=int4_g32_zeros,tokens=9,dtype=f16,packed_head",
        "weights=int4_g64,tokens=3,dtype=bf16,paged", "weights=mxfp4,tokens=16,dtype=bf16",
        "weights=nvfp4,tokens=2,dtype=bf16,packed_head,output_norms", "weights=fp8,tokens=5,dtype=bf16",
        "weights=lossless,tokens=4,dtype=bf16,packed_head"})
    cases.emplace_back(
        step(formatted("hidden=2624,intermediate=4544,heads=9,kv_heads=3,d=64,context=99,{}", fields)), "");
  for (const char* fields :
       {"weights=int4_g64,tokens=9", "weights=int4,tokens=2", "weights=int4_zeros,tokens=8"})
    cases.emplace_back(
        step(formatted("hidden=2688,intermediate=4480,heads=6,kv_heads=2,d=64,context=99,dtype=f16,{}",
                       fields)),
        "");
  expect_right(cases);
}

TEST_F(GpuStreaming, Fp8WeightsPassTheReferee) {
  std::vector<std::pair<ProblemPtr, std::string>> cases;
  for (const char* fields :
       {"hidden=2624,intermediate=4544,heads=9,kv_heads=3,scales=tensor,dtype=bf16,paged",
        "hidden=2624,intermediate=4544,heads=9,kv_heads=3,scales=row,dtype=f16,tokens=9",
        "hidden=2688,intermediate=4480,heads=6,kv_heads=2,scales=block,dtype=bf16,tokens=16",
        "hidden=128,intermediate=128,heads=2,scales=block,dtype=f16,tokens=3"})
    cases.emplace_back(step(formatted("d=64,context=99,{}", fields)), "");
  expect_right(cases);
}

TEST_F(GpuStreaming, TheKnobsEndsPassTheReferee) {
  expect_right({{step(kSmall), "tile_tokens=16,stages=8,in_flight=56,hold=1"},
                {step(kSmall), "stages=11,in_flight=32,hold=0"}});
}

TEST_F(GpuStreaming, TheRefereeRefusesAFlawedKernel) {
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  for (const SourceEdit& flaw : kFlaws) cubins.push_back(pool.submit(flawed(flaw, device)));
  for (size_t i = 0; i < cubins.size(); ++i)
    EXPECT_EQ(shared_referee().verify(*step_for(kFlaws[i]), cubins[i].get()).outcome, Outcome::kWrong)
        << kFlaws[i].before;
}

TEST_F(GpuStreaming, AStepGivesTheSameBitsAThousandTimesWhileAnotherStreamTakesAThirdOfTheSms) {
  Workbench workbench(0);
  const gpu::Stream other = gpu::make_stream();
  for (const auto& [tokens, experts] : {std::pair(1, 0), {16, 0}, {64, 0}, {4, 16}}) {
    Shape shape{
        .kind = {Dtype::kBf16, 2048, experts > 0 ? 768 : 8192, 32, 8, 64}, .tokens = tokens, .layers = 3};
    shape.kind.experts = experts;
    shape.kind.top = experts / 4;
    const DecodeProblem problem(shape);
    const Kernel kernel(*pool.submit(problem.program(device, first_choice(problem, device))).get(), device);
    const Variation variation{.vocabulary = 999, .ragged_up_to = 1024};
    const size_t bytes = Operands(problem.shape(), variation, nullptr).bytes();
    const Operands operands(problem.shape(), variation, workbench.arena(static_cast<double>(bytes)));
    operands.fill(workbench);
    DecodeParams call = operands.call();
    call.scratch = workbench.workspace();
    const check::Span logits{call.logits, u64{2} * tokens * variation.vocabulary};

    std::set<u64> seen;
    for (int run = 0; run < 1000; ++run) {
      check::Findings* findings = workbench.clear_findings();
      workbench.poison(call.logits, logits.bytes);
      // It waits for a ticket that never comes, until its deadline.
      if (run % 50 == 0) {
        gpu::launch(workbench.check_kernel("check/workbench.cuh", "wait_for_host"), device.sms / 3, 1024,
                    other.get(), static_cast<const void*>(&findings->index), u32{1});
      }
      kernel.launch(call, workbench.stream());
      workbench.add_checksums({{logits}}, findings->checksums_after);
      seen.insert(workbench.read_findings().checksums_after[0]);
    }
    EXPECT_EQ(seen.size(), 1U) << tokens << " tokens";
  }
}

}  // namespace
}  // namespace tilehound::decode
