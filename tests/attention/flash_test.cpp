#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <thread>

#include "attention/shapes.hpp"
#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "jit/pool.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/attention/space.hpp"
#include "ops/workbench.hpp"
#include "support/edited.hpp"
#include "support/gpu.hpp"
#include "support/shared_referee.hpp"

namespace tilehound::attention {
namespace {

struct Variant {
  AttentionKind kind;
  Config config;
  AttentionFeatures features;
};

// A few random feasible configs that have every value of every knob among them.
std::vector<Variant> variants_with_every_knob_value(const gpu::Device& device) {
  const Family& family = find_family("flash");
  std::vector<std::set<int>> missing;
  for (const Knob& knob : family.knobs) missing.emplace_back(knob.values.begin(), knob.values.end());
  missing.back() = {};  // The other values of key_warps need an FP8 cache.
  RandomShapes random(4);
  std::vector<Variant> variants;
  while (!std::ranges::all_of(missing, &std::set<int>::empty) && variants.size() < 40) {
    Variant variant{{variants.size() % 2 == 0 ? Dtype::kBf16 : Dtype::kF16}, {&family}};
    for (int attempt = 0; attempt < 1000; ++attempt) {
      variant.kind.head_size = random.one_of({64, 128, 256, 8 * random.between(1, 32)});
      variant.config.values.clear();
      for (size_t i = 0; i < missing.size(); ++i) {
        const std::vector<int> choices = missing[i].empty() || random.between(0, 999) < attempt
                                             ? family.knobs[i].values
                                             : std::vector(missing[i].begin(), missing[i].end());
        variant.config.values.push_back(choices[random.between(0, static_cast<int>(choices.size()) - 1)]);
      }
      constexpr int kEveryPack = 16 * 3 * 5 * 7;
      if (cannot_run({{1, kEveryPack, 1, 1, 1, variant.kind}, device}, variant.config) == nullptr) break;
    }
    for (size_t i = 0; i < missing.size(); ++i) missing[i].erase(variant.config.values[i]);
    variants.push_back(variant);
  }
  EXPECT_LT(variants.size(), 40) << "some knob value is never feasible";
  return variants;
}

// Calls `check` with each variant's kernel. A kernel that does not compile is a failure.
template <class Check>
void for_each_compiled(const std::vector<Variant>& variants, const gpu::Device& device, Check check) {
  jit::CompilePool pool(static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  cubins.reserve(variants.size());
  for (const Variant& each : variants)
    cubins.push_back(pool.submit(program(each.kind, each.features, each.config, device)));
  for (size_t i = 0; i < variants.size(); ++i) {
    SCOPED_TRACE(formatted("d={} {}", variants[i].kind.head_size, to_string(variants[i].config)));
    EXPECT_NO_THROW(check(i, cubins[i].get()));
  }
}

Variant first_choice(const Shape& shape, const gpu::Device& device) {
  return {shape.kind, rank({shape, device}, 1).front().config, shape.features};
}

std::vector<Shape> shapes_of(std::initializer_list<const char*> problems) {
  std::vector<Shape> shapes;
  for (const char* fields : problems)
    shapes.push_back(*shape_of(*parse_problem(formatted("attention:{}", fields))));
  return shapes;
}

std::vector<Shape> shapes_with_features() {
  return shapes_of(
      {"batch=5,heads=8,kv_heads=2,q=1,kv=5000,d=128,dtype=bf16,key_ranges,softcap,sinks",
       "batch=1,heads=8,kv_heads=2,q=3,kv=9000,d=128,dtype=bf16,causal,bottom_right,key_ranges,softcap,"
       "sinks",
       "batch=9,heads=4,q=700,d=64,causal,key_ranges",
       "batch=9,heads=4,q=700,d=64,causal,bottom_right,window=200,key_ranges",
       "batch=3,heads=8,kv_heads=4,q=900,d=256,dtype=bf16,causal,softcap",
       "batch=7,heads=16,kv_heads=2,q=300,kv=500,d=64,causal,bottom_right,window=128,varlen,sinks"});
}

std::vector<Shape> paged_shapes() {
  return shapes_of({"batch=1,heads=32,kv_heads=8,q=1,kv=16384,d=128,dtype=bf16,page=16",
                    "batch=150,heads=32,kv_heads=8,q=1,kv=600,d=128,dtype=bf16,page=16",
                    "batch=17,heads=32,kv_heads=8,q=5,kv=3001,d=128,dtype=bf16,causal,page=48",
                    "batch=3,heads=32,kv_heads=8,q=1500,kv=4000,d=128,dtype=bf16,causal,page=16",
                    "batch=9,heads=32,kv_heads=8,q=200,kv=3000,d=128,dtype=bf16,causal,window=1500,page=256",
                    "batch=40,heads=16,kv_heads=2,q=2,kv=2000,d=64,causal,window=128,page=32,softcap,sinks",
                    "batch=5,heads=7,kv_heads=1,q=700,kv=2500,d=72,causal,page=16,sinks",
                    "batch=4,heads=4,kv_heads=2,q=100,kv=1000,d=256,dtype=bf16,page=64"});
}

std::vector<Shape> fp8_shapes() {
  return shapes_of(
      {"batch=19,heads=32,kv_heads=8,q=1,kv=5000,d=128,dtype=bf16,page=16,cache=e4m3",
       "batch=3,heads=32,kv_heads=8,q=900,kv=2000,d=128,dtype=bf16,causal,page=128,cache=e4m3",
       "batch=7,heads=16,kv_heads=2,q=3,kv=3000,d=80,causal,page=32,cache=e4m3,softcap,sinks",
       "batch=3,heads=2,q=90,kv=700,d=256,causal,page=16,cache=e4m3",
       "batch=3,heads=4,q=90,kv=700,d=48,causal,window=70,page=16,cache=e4m3",
       "batch=40,heads=16,kv_heads=2,q=2,kv=2000,d=64,causal,window=128,page=32,cache=e4m3,sinks",
       "batch=2,heads=7,kv_heads=1,q=2,kv=9000,d=80,dtype=bf16,causal,page=48,cache=e4m3,softcap",
       "batch=9,heads=4,kv_heads=2,q=5,kv=1000,d=256,dtype=bf16,causal,window=9,page=64,cache=e4m3"});
}

TEST(FlashFamily, EveryKnobValueAndTheModelsChoicesCompile) {
  const gpu::Device device = gpu::named_device("h100");
  std::vector<Variant> variants = variants_with_every_knob_value(device);
  for (const int size : {64, 128, 256}) {
    variants.push_back(first_choice({4, 16, 16, 8192, 8192, {Dtype::kBf16, size}}, device));
  }
  const Query without_scratch{{4, 16, 16, 8192, 8192, {Dtype::kBf16, 64}}, device, Mode::kMixed, false};
  variants.push_back({without_scratch.shape.kind, rank(without_scratch, 1).front().config});
  for (const auto& shapes : {shapes_with_features(), paged_shapes(), fp8_shapes()}) {
    for (const Shape& shape : shapes) variants.push_back(first_choice(shape, device));
  }
  for_each_compiled(variants, device, [&](size_t i, const jit::CubinPtr& cubin) {
    EXPECT_EQ(read_launch(*cubin).features, variants[i].features);
    EXPECT_EQ(read_launch(*cubin).kind, variants[i].kind);
    EXPECT_LE(read_launch(*cubin).shared_bytes, device.shared_per_block);
  });
}

TEST(FlashFamily, TheChecksCompile) {
  EXPECT_NO_THROW(jit::compile(check_program("check/attention.cuh", gpu::named_device("h100"))));
}

TEST(FlashModel, EveryProblemHasFeasibleChoicesWithAndWithoutScratch) {
  const gpu::Device device = gpu::named_device("h100");
  RandomShapes random(5);
  for (int size = 8; size <= 256; size += 8) {
    const Query query{random.next({Dtype::kF16, size}, random.between(1, 9)), device, Mode::kMixed, false};
    SCOPED_TRACE(make_problem(query.shape)->text());
    EXPECT_STREQ(cannot_run(query, general_config(query.shape.kind, {}, device)), nullptr);
    const Candidate first = rank(query, 3).at(0);
    EXPECT_GT(first.predicted_us, limit_us(*make_problem(query.shape), device) / 2);
    EXPECT_NE(to_string(first.config).find("parts=1,"), std::string::npos);
    EXPECT_FALSE(neighbours(query, first.config).empty());
  }
}

TEST(FlashModel, EveryPagedProblemHasFeasibleChoices) {
  const gpu::Device device = gpu::named_device("h100");
  RandomShapes random(8);
  for (int size = 16; size <= 256; size += 16) {
    for (const bool fp8 : {false, true}) {
      Shape shape = random.next({Dtype::kF16, size}, random.between(1, 9));
      shape.variable_lengths = true;
      shape.features = {.paged = true, .fp8_cache = fp8};
      shape.page_size = 16 * random.between(1, 9);
      SCOPED_TRACE(make_problem(shape)->text());
      const Query query{shape, device};
      EXPECT_STREQ(cannot_run(query, general_config(shape.kind, shape.features, device)), nullptr);
      EXPECT_FALSE(neighbours(query, rank(query, 1).at(0).config).empty());
    }
  }
}

TEST(FlashModel, DecodingPacksTheHeadsAndCutsTheKeys) {
  const std::string config =
      to_string(first_choice({1, 28, 4, 1, 32768, {Dtype::kBf16, 128}}, gpu::named_device("h100")).config);
  EXPECT_NE(config.find("pack=7,"), std::string::npos) << config;
  EXPECT_NE(config.find("parts=128,"), std::string::npos) << config;
}

TEST(FlashModel, OtherGpusAreToldWhatAttentionNeeds) {
  EXPECT_THROW(first_choice({1, 1, 1, 1, 1}, gpu::named_device("a100")), Error);
}

struct Flaw {
  SourceEdit edit;
  const char* reason = "";  // How the referee's begins.
  const char* fields = "heads=3,q=1000";

  ProblemPtr problem() const {
    return parse_problem(formatted("attention:{},d=64,causal,dtype=bf16", fields));
  }
  jit::Program program(const gpu::Device& device) const {
    return edited_program(*problem(), parse_config("flash"), device, edit);
  }
};

constexpr Flaw kFlaws[] = {
    {{"attention/flash/mask.cuh", "return column >= end;", "return column > end;"}},
    {{"attention/flash/softmax.cuh", "output[i] *= factor;", ";"}},
    {{"attention/flash/softmax.cuh", "stats_.sum[row] += added_[row];",
      "stats_.sum[row] += 1.03F * added_[row];"}},
    {{"attention/flash/store.cuh", "log_sum * kLn2)", "log_sum)"}},
    {{"attention/flash/store.cuh", "return token() < job.queries;", "return token() <= job.queries;"}},
    // Scores are scaled before the row max is taken off, however large they are.
    {{"attention/flash/softmax.cuh", "> 0x1p22F;", "> 0x1p127F;"}, "on extreme values"},
    // Keys that no query sees are loaded, and NaN survives their weight of 0.
    {{"attention/flash/block.cuh", "job.key_start, seen,", "job.key_start, max(seen, job.keys),"},
     "on ",
     "batch=5,heads=3,q=100,kv=512,varlen"},
    // The same, past the end of a range.
    {{"attention/flash/block.cuh", "job.sequence, seen}", "job.sequence, max(seen, params.keys)}"},
     "on ",
     "batch=5,heads=3,q=100,key_ranges"},
    {{"attention/flash/softmax.cuh", "ptx::approximate_tanh(", "("}, "on ", "heads=3,q=200,softcap"},
    {{"attention/flash/store.cuh", "ptx::maximum(sink, kLowestScore)", "sink"},
     "on ",
     "heads=3,q=200,kv=9,bottom_right,sinks"},
    // The rest of a sequence's last page is loaded.
    {{"attention/flash/pages.cuh", "min(job.keys - key, box_tokens)", "box_tokens"},
     "on ",
     "batch=5,heads=3,q=9,kv=100,page=16"},
    // So is the start of the page in which its window begins.
    {{"attention/flash/pages.cuh", "early > 0 ?", "false ?"},
     "on ",
     "batch=5,heads=3,q=9,kv=100,window=30,page=16"},
    {{"attention/flash/softmax.cuh", "params.base2_scale * factor", "params.base2_scale"},
     "on ",
     "batch=5,heads=3,q=9,kv=100,page=16"}};

TEST(FlashFamily, EachPlantedFlawStillFitsTheSource) {
  for (const Flaw& flaw : kFlaws) EXPECT_NO_THROW(flaw.program(gpu::named_device("h100")));
}

class GpuFlash : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (shared_referee().device().compute != 90) GTEST_SKIP() << "attention needs Hopper";
  }

  // A fault or a hang costs seconds, so a test stops after a few of them.
  void expect_right(const Shape& shape, const jit::CubinPtr& cubin) {
    if (crashes_ >= 3) return;
    const ProblemPtr problem = make_problem(shape);
    const Verdict verdict = shared_referee().verify(*problem, cubin);
    EXPECT_EQ(verdict.outcome, Outcome::kTimed) << problem->text() << ": " << verdict.reason;
    if (verdict.outcome == Outcome::kFault || verdict.outcome == Outcome::kTimeout) ++crashes_;
  }

  void expect_first_choices_right(const std::vector<Shape>& shapes) {
    std::vector<Variant> variants;
    variants.reserve(shapes.size());
    for (const Shape& shape : shapes) variants.push_back(first_choice(shape, shared_referee().device()));
    for_each_compiled(variants, shared_referee().device(),
                      [&](size_t i, const jit::CubinPtr& cubin) { expect_right(shapes[i], cubin); });
  }

  int crashes_ = 0;
};

TEST_F(GpuFlash, TheModelsChoicesPassTheReferee) {
  std::vector<Shape> shapes;
  for (const char* fields :
       {"heads=1,q=128,d=128", "heads=1,q=1,d=64", "batch=4,heads=17,q=2048,d=128",
        "batch=8,heads=32,kv_heads=8,q=1024,d=128,causal", "batch=3,heads=32,q=1999,d=64,causal",
        "batch=3,heads=8,q=2001,d=256,causal", "batch=2,heads=8,q=3000,d=80,causal,window=512",
        "batch=1,heads=32,kv_heads=8,q=1,kv=32768,d=128",
        "batch=19,heads=28,kv_heads=4,q=3,kv=4001,d=128,causal,bottom_right",
        "heads=4,q=700,kv=200,d=128,causal,bottom_right", "heads=4,q=200,kv=700,d=128,causal",
        "batch=40,heads=8,kv_heads=2,q=600,kv=900,d=128,causal,bottom_right,varlen",
        "batch=9,heads=16,kv_heads=1,q=2,kv=9000,d=64,varlen"}) {
    const char* type = shapes.size() % 2 == 0 ? "bf16" : "f16";
    shapes.push_back(*shape_of(*parse_problem(formatted("attention:{},dtype={}", fields, type))));
  }
  expect_first_choices_right(shapes);
}

TEST_F(GpuFlash, CapsSinksAndKeyRangesPassTheReferee) { expect_first_choices_right(shapes_with_features()); }

TEST_F(GpuFlash, PagedCachesPassTheReferee) { expect_first_choices_right(paged_shapes()); }

TEST_F(GpuFlash, Fp8CachesPassTheReferee) { expect_first_choices_right(fp8_shapes()); }

TEST_F(GpuFlash, TwoWarpgroupsMayDivideTheKeysOfAnFp8Cache) {
  const Shape shape = fp8_shapes().front();
  const Config config = parse_config("flash:pack=4,q_registers=1,parts=128,key_warps=8");
  for_each_compiled({{shape.kind, config, shape.features}}, shared_referee().device(),
                    [&](size_t, const jit::CubinPtr& cubin) { expect_right(shape, cubin); });
}

TEST_F(GpuFlash, PagesPassTheRefereeWithMulticastAndWithoutScratch) {
  const Shape shape = paged_shapes().at(3);
  const std::vector<Variant> variants{
      {shape.kind, parse_config("flash:pack=2,cluster=2,parts=128,pdl=1"), shape.features},
      {shape.kind, parse_config("flash:tile_keys=80,stages=3,overlap=0"), shape.features}};
  for_each_compiled(variants, shared_referee().device(),
                    [&](size_t, const jit::CubinPtr& cubin) { expect_right(shape, cubin); });
}

TEST_F(GpuFlash, EveryKnobValuePassesTheRefereeOnRandomProblems) {
  const std::vector<Variant> variants = variants_with_every_knob_value(shared_referee().device());
  RandomShapes random(6);
  for_each_compiled(variants, shared_referee().device(), [&](size_t i, const jit::CubinPtr& cubin) {
    for (int repeat = 0; repeat < 8; ++repeat)
      expect_right(random.next(variants[i].kind, read_launch(*cubin).tile_heads), cubin);
  });
}

TEST_F(GpuFlash, TheRefereeRefusesAFlawedKernel) {
  jit::CompilePool pool(static_cast<int>(std::size(kFlaws)));
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  for (const Flaw& flaw : kFlaws) cubins.push_back(pool.submit(flaw.program(shared_referee().device())));
  for (size_t i = 0; i < cubins.size(); ++i) {
    const Verdict verdict = shared_referee().verify(*kFlaws[i].problem(), cubins[i].get());
    EXPECT_EQ(verdict.outcome, Outcome::kWrong) << kFlaws[i].edit.after << ": " << verdict.reason;
    EXPECT_TRUE(verdict.reason.starts_with(kFlaws[i].reason))
        << kFlaws[i].edit.after << ": " << verdict.reason;
  }
}

}  // namespace
}  // namespace tilehound::attention
