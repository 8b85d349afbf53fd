#include <gtest/gtest.h>

#include <set>

#include "jit/compiler.hpp"
#include "ops/compiled_cases.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/packer.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"

namespace tilehound::packed {
namespace {

// Ragged in every dimension, with every epilogue's terms among them.
ProblemPtr random_problem(RandomCases& random, Format format) {
  constexpr std::array kEpilogues = {"none", "none", "bias+swiglu", "beta+bias",
                                     "gelu(acc + bias) * row_scale * column_scale + residual"};
  gemm::Shape shape = random.shape();
  GemmKind& kind = shape.kind = {.in = shape.kind.in, .out = shape.kind.out, .format = format};
  if (format == Format::kSparseFp8) {
    kind.in = Dtype::kE4m3;
    kind.scaling = random.between(0, 1) == 0 ? Scaling::kTensor : Scaling::kRow;
    kind.fast_sums = random.between(0, 1) == 0;
    kind.mixed_fp8 = random.between(0, 2) == 0;
  }
  gemm::set_epilogue(kind, kEpilogues.at(random.between(0, kEpilogues.size() - 1)));
  kind.grouped = random.between(0, 4) == 0;
  shape.batch = kind.grouped ? random.between(1, 9) : 1;
  const auto round_up = [](int64_t size, int64_t multiple) { return ceil_div(size, multiple) * multiple; };
  shape.m = ceil_div<int64_t>(shape.m, 4);
  shape.n = round_up(shape.n, kind.gated() ? 32 : 1);
  shape.k = round_up(2 * shape.k, random.between(0, 1) == 0 ? 128 : 16);
  return gemm::make_problem(shape);
}

Format format_number(size_t number) { return static_cast<Format>(1 + number % (kFormats - 1)); }

// Random cases, each of which brings a knob value that none before it had. The formats take turns.
std::vector<Case> covering_cases(unsigned seed, const gpu::Device& device) {
  const Family& family = find_family("packed");
  const Target target{device};
  RandomCases random(seed);
  std::vector<Case> cases;
  for (size_t knob = 0; knob < family.knobs.size(); ++knob) {
    for (const int value : family.knobs[knob].values) {
      const auto is_covered = [&] {
        return std::ranges::any_of(cases,
                                   [&](const Case& each) { return each.config.values[knob] == value; });
      };
      for (int attempt = 0; attempt < 2000 && !is_covered(); ++attempt) {
        const ProblemPtr problem = random_problem(random, format_number(seed + cases.size() + attempt / 50));
        for (int draw = 0; draw < 200 && !is_covered(); ++draw) {
          Config config = random.config(family);
          config.values[knob] = value;
          if (problem->cannot_implement(target, config).empty()) cases.push_back({problem, config});
        }
      }
      EXPECT_TRUE(is_covered()) << "no feasible config has " << family.knobs[knob].name << "=" << value;
    }
  }
  return cases;
}

// With the general config, which a server falls back on.
std::vector<Case> first_choices(unsigned seed, size_t count, const gpu::Device& device) {
  RandomCases random(seed);
  std::vector<Case> cases;
  for (size_t i = 0; i < count; ++i) {
    const ProblemPtr problem = random_problem(random, format_number(i));
    cases.push_back({problem, i % 5 == 4 ? problem->general_config(device)
                                         : problem->rank({device, {}}, 1).at(0).config});
  }
  return cases;
}

TEST(PackedFamily, TheChoicesForEveryFormatCompileAndAcceptTheCall) {
  const gpu::Device device = gpu::named_device("h100");
  for_each_compiled(
      first_choices(1, kFormats - 1, device), device, [&](const Case& each, const jit::CubinPtr& cubin) {
        const gemm::Shape& shape = *gemm::shape_of(*each.problem);
        EXPECT_EQ(each.config.family->name, "packed");
        EXPECT_STREQ(gemm::cannot_run(gemm::read_launch(*cubin), shape.kind, gemm::dense_call(shape)),
                     nullptr);
      });
}

TEST(PackedFamily, TakesOnlyPackedWeightsAndNoOtherFamilyDoes) {
  const Target target{gpu::named_device("h100")};
  const ProblemPtr dense = parse_problem("gemm:m=64,n=256,k=256");
  const ProblemPtr packed = parse_problem("gemm:m=64,n=256,k=256,weights=int4");
  EXPECT_EQ(packed->cannot_implement(target, parse_config("packed")), "");
  EXPECT_EQ(dense->cannot_implement(target, parse_config("packed")), "it needs a packed weight");
  for (const char* family : {"hopper", "portable", "simt"})
    EXPECT_EQ(packed->cannot_implement(target, parse_config(family)), "it takes no packed weight");
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "compute capability 9.0",
                         [&] { packed->rank({gpu::named_device("a100")}, 1); }));
  try {
    parse_problem("gemm:m=2000000000,n=2000000000,k=64,weights=int4")->rank(target, 1);
    ADD_FAILURE() << "it has too many tiles";
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).ends_with(target.device.name)) << error.what();
  }
}

TEST(PackedFamily, KeepsAnSmLimitAndBatchInvariance) {
  const Target target{gpu::named_device("h100"), {.constraints = {.sms = 20, .batch_invariant = true}}};
  for (const char* text : {"gemm:m=1,n=4096,k=4096,weights=int4", "gemm:m=500,n=512,k=8192,weights=2:4"}) {
    for (const Candidate& candidate : parse_problem(text)->rank(target, 8)) {
      for (const char* setting : {"wgmma=1,", "slices=1,", "split_k=1,", "blocks=1,"})
        EXPECT_NE(to_string(candidate.config).find(setting), std::string::npos)
            << to_string(candidate.config);
    }
  }
}

TEST(PackedProblem, HasItsFormatInItsKeyAndADenseOneKeepsItsOwn) {
  const std::string dense = "gemm:m=16,n=32,k=256,batch=1,dtype=f16,out=f16,layout=tn,epilogue=none";
  EXPECT_EQ(parse_problem("gemm:m=16,n=32,k=256,weights=dense")->text(), dense);
  std::set<uint64_t> series{parse_problem(dense)->signature().series};
  for (const char* name : {"int4", "int4_g32_zeros", "mxfp4", "fp8_block", "lossless", "2:4"}) {
    const std::string text = dense + ",weights=" + name;
    EXPECT_EQ(parse_problem(text)->text(), text);
    EXPECT_TRUE(series.insert(parse_problem(text)->signature().series).second);
  }
  // Two strips of two tiles, each with 1,024 bytes of codes and 32 of scales, rounded up to 128.
  EXPECT_EQ(parse_problem(dense + ",weights=int4")->bytes(), 2 * 2176 + 2 * 16 * (256 + 32));
}

TEST(PackedProblem, SaysWhatItCannotBe) {
  for (const auto& [fields, message] : std::initializer_list<std::pair<std::string, const char*>>{
           {"k=256,weights=int3", "the weights are \"int3\""},
           {"k=252,weights=int4", "K is 252"},
           {"k=256,weights=int4,layout=nn", "the tn layout"},
           {"k=256,weights=int4,batch=2", "only groups"},
           {"k=256,weights=mxfp4,dtype=f32", "f16 or bf16"},
           {"k=256,weights=2:4,dtype=e4m3,scales=block", "not block scales"},
           {"k=256,weights=fp8,epilogue=swiglu", "multiple of 32"}})
    EXPECT_TRUE(
        fails_with(Cause::kBadInput, message, [text = "gemm:m=16,n=48," + fields] { parse_problem(text); }));
}

TEST(PackedLayout, OfInt4IsTheOneThatItsHeaderDescribes) {
  std::vector<unsigned char> codes(16 * 128);
  std::vector<u16> scales(16);
  codes[5 * 128 + 64 + 32 + 8 + 7] =
      0xb;  // Lane 2 * 4 + 3, register 3, second column; fragment 2 of chunk 1.
  scales[5] = 0x3c00;
  alignas(16) std::array<u32, 288> words{};
  tilehound_pack_args args = tilehound_default_pack_args();
  args.format = TILEHOUND_PACKED_INT4_G128;
  args.scale_type = TILEHOUND_F16;
  args.gpu = -1;
  args.n = 16;
  args.k = args.group = 128;
  args.codes = codes.data();
  args.scales = scales.data();
  args.packed = words.data();
  args.packed_bytes = sizeof words - 1;
  EXPECT_TRUE(fails_with(Cause::kBadInput, "packed_bytes is 1151; this weight takes 1152",
                         [&] { gemm::Packer(&args, nullptr).pack(); }));
  ++args.packed_bytes;
  gemm::Packer(&args, nullptr).pack();
  std::array<u32, 288> expected{};
  expected[128 + 4 * 11 + 2] = 0xb0000000;
  expected[256 + 2] = 0x3c000000;
  EXPECT_EQ(words, expected);
}

TEST(GemmLaunch, OfVersion2IsReadAsADenseKind) {
  // The version, the kind's 80 bytes, and the counts up to c_box.
  const char* source = R"(extern "C" __device__ const int tilehound_launch[] = {
      2, 1, 2, 0x0101, 0x01000000, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
      288, 4096, 128, 256, 64, 2, 1, 1, 8, 1, 0, 1, 0, 0, 64, 128, 64, 128, 0, 0, 16, 16, 4, 2, 1, 1, 0, 0};)";
  const GemmLaunch launch =
      gemm::read_launch(*jit::compile({source, jit::collect_headers("common/types.h"), "sm_90a"}));
  EXPECT_EQ(launch.kind, (GemmKind{.in = Dtype::kBf16, .out = Dtype::kF32, .grouped = true}));
  EXPECT_EQ(launch.threads, 288);
  EXPECT_EQ(launch.tile_n, 256);
  EXPECT_EQ(launch.n_multiple, 2);
}

class GpuPackedFamily : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    if (shared_referee().device().compute != 90) GTEST_SKIP() << "the family is not for this GPU";
  }
};

TEST_F(GpuPackedFamily, EveryKnobValuePassesTheReferee) {
  expect_right(covering_cases(1, shared_referee().device()));
}

TEST_F(GpuPackedFamily, TheModelsChoicesPassTheReferee) {
  expect_right(first_choices(2, size_t{2} * (kFormats - 1), shared_referee().device()));
}

}  // namespace
}  // namespace tilehound::packed
