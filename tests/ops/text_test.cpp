#include <gtest/gtest.h>

#include <cstring>

#include "ops/random_cases.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {
namespace {

// Databases are keyed by this text.
TEST(ProblemText, IsCanonical) {
  EXPECT_EQ(parse_problem("gemm: k=3, n=2, m=1, dtype=BFloat16, layout=NT, epilogue=bias + beta")->text(),
            "gemm:m=1,n=2,k=3,batch=1,dtype=bf16,out=bf16,layout=nt,epilogue=beta+bias");
}

TEST(ProblemText, ReadsBackAsTheSameShape) {
  RandomCases random(1);
  for (int i = 0; i < 500; ++i) {
    const gemm::Shape shape = random.shape();
    const ProblemPtr read = parse_problem(gemm::make_problem(shape)->text());
    EXPECT_EQ(*gemm::shape_of(*read), shape) << read->text();
  }
}

TEST(ProblemText, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {{"conv:m=1", "\"conv\""},
                                                       {"gemm:m=1,n=1", "k is missing"},
                                                       {"gemm:m=1,n=1,k=0", "k is 0"},
                                                       {"gemm:m=1,n=1,k=40 96", "k is \"40 96\""},
                                                       {"gemm:m=1,n=1,k=99999999999999999999", "too large"},
                                                       {"gemm:m=1,n=1,k=1,m=2", "m is given twice"},
                                                       {"gemm:m=1,n=1,k=1,q=2", "no \"q\""},
                                                       {"gemm:m=1,n=1,k=1,dtype=f32,out=f16", "f32 inputs"},
                                                       {"gemm:m=1,n=1,k=1,out=bf16", "not bf16"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails_with(Cause::kBadInput, each.second, [&] { parse_problem(each.first); }));
  }
}

TEST(Layout, FollowsCublasNamesForARowMajorCaller) {
  GemmKind kind;
  gemm::set_layout(kind, "nn");  // x @ w
  EXPECT_TRUE(kind.a_k_major && !kind.b_k_major);
  gemm::set_layout(kind, "tt");  // x.T @ w.T
  EXPECT_TRUE(!kind.a_k_major && kind.b_k_major);
}

TEST(Alignment, IgnoresAStrideThatIsNeverSteppedOver) {
  EXPECT_EQ(gemm::alignment_of({}, gemm::dense_call({.m = 1, .n = 105, .k = 106})),
            (gemm::Alignment{16, 4, 16}));
  EXPECT_EQ(gemm::alignment_of({}, gemm::dense_call({.m = 2, .n = 105, .k = 108})),
            (gemm::Alignment{8, 8, 2}));
}

TEST(ConfigText, FillsDefaultsAndReadsBack) {
  const Config config = parse_config("hopper:tile_n=256");
  EXPECT_TRUE(to_string(config).starts_with("hopper:tile_m=128,tile_n=256,tile_k=64,"));
  EXPECT_EQ(parse_config(to_string(config)), config);
}

TEST(ConfigText, MayNameARetiredKnob) {
  Family family = find_family("hopper");
  const auto read = [&](const char* settings) { return with_settings(default_config(family), settings); };
  EXPECT_TRUE(fails_with(Cause::kBadInput, "no knob", [&] { read("rolling=1"); }));
  FamilyFiles files = copy_of(family);
  std::string& manifest = files.at("family.json");
  manifest.replace(manifest.find("\"hopper\""), std::strlen("\"hopper\""),
                   R"("mine", "retired": ["rolling"])");
  family = make_family(files);
  EXPECT_EQ(read("prefetch=16,rolling=1,evict=4"), read("prefetch=16,evict=4"));
}

TEST(FamilyFolder, LosesAnEditorsByteOrderMarkAndCarriageReturns) {
  const TempFolder folder;
  folder.write("family.json", "{}\r\n");
  folder.write("k.cuh", "\xEF\xBB\xBF#pragma once\r\n");
  EXPECT_EQ(read_family_files(folder.path()),
            (FamilyFiles{{"family.json", "{}\n"}, {"k.cuh", "#pragma once\n"}}));
}

TEST(ConfigText, NamesTheChoices) {
  EXPECT_TRUE(fails_with(Cause::kBadInput, "hopper, packed, portable", [] { parse_config("volta"); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "tile_m, tile_n", [] { parse_config("hopper:tile=1"); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "64, 128, 256", [] { parse_config("hopper:tile_k=1"); }));
}

TEST(ObjectiveText, ReadsBack) {
  EXPECT_EQ(to_string(parse_objective("offline")), "offline");
  EXPECT_EQ(parse_objective(to_string(Objective{Mode::kServer, 250})).gap_us, 250);
}

std::string manifest(const std::string& format, const std::string& knob) {
  return R"({"name": "mine", "operation": "gemm", "source": "k.cuh", "compute": [80, 90], "format": )" +
         format + R"(, "knobs": [{"values": [3, 4], "meaning": "", "name": ")" + knob + R"("}]})";
}

TEST(LoadFamily, MakesItsConfigsReadable) {
  const TempFolder folder;
  folder.write("k.cuh", "");
  folder.write("family.json", manifest("1", "depth"));
  load_family(folder.path());
  EXPECT_EQ(to_string(parse_config("mine")), "mine:depth=3");
}

TEST(LoadFamily, NamesAValueThatItWouldHaveToChange) {
  const TempFolder folder;
  folder.write("k.cuh", "");
  const std::array<std::string, 3> faults[] = {
      {"[3, 4]", "[3.5]", "\"values\" is [3.5]"},
      {"[3, 4]", "[4294967299]", "\"values\" is [4294967299]"},
      {"[3, 4]", "[true]", "\"values\" is [true]"},
      {"[80, 90]", "90", "\"compute\" is 90"},
      {"\"gemm\"", "\"GEMM\"", "the operation \"GEMM\""},
      {"\"source\"", "\"hint\": [], \"source\"", "expected \"hints\""},
      {"[{", R"([{"name": "depth", "values": [1], "meaning": ""}, {)", "depth is declared twice"}};
  for (const auto& [right, wrong, message] : faults) {
    std::string text = manifest("1", "depth");
    folder.write("family.json", text.replace(text.find(right), right.size(), wrong));
    EXPECT_TRUE(fails_with(Cause::kBadInput, message, [&] { load_family(folder.path()); }));
  }
}

TEST(LoadFamily, RefusesANewerFormatAndNamesThatWouldBecomeCode) {
  const TempFolder folder;
  folder.write("k.cuh", "");
  folder.write("family.json", manifest("2", "depth"));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "format is 2", [&] { load_family(folder.path()); }));
  folder.write("family.json", manifest("1", "a = 1; int b"));
  EXPECT_TRUE(
      fails_with(Cause::kBadInput, "not a lower-case identifier", [&] { load_family(folder.path()); }));
}

}  // namespace
}  // namespace tilehound
