#include "jit/program.hpp"

#include <random>

#include "jit/compiler.hpp"
#include "programs.hpp"
#include "support/errors.hpp"

namespace tilehound::jit {
namespace {

TEST(Headers, AreWhatTheRootReachesAndSoIsTheHash) {
  std::map<std::string, std::string> files = {
      {"a.h", "#include \"b.h\"\n#include <c.h>\n// #include \"c.h\""},
      {"b.h", " #\tinclude\"a.h\"\r\n#include \"host_only.h\""},
      {"c.h", ""}};
  const HeadersPtr headers = collect_headers("a.h", files);
  EXPECT_EQ(headers->files, (decltype(Headers::files){{"a.h", files["a.h"]}, {"b.h", files["b.h"]}}));
  files["c.h"] = "unseen";
  EXPECT_EQ(collect_headers("a.h", files)->hash, headers->hash);
  files["b.h"] += ' ';
  EXPECT_NE(collect_headers("a.h", files)->hash, headers->hash);
}

TEST(Headers, ExtraFilesHideEmbeddedOnes) {
  EXPECT_TRUE(collect_headers("ptx/convert.cuh")->files.contains("common/types.h"));
  EXPECT_EQ(collect_headers("ptx/convert.cuh", {{"common/types.h", "mine"}})->files.at("common/types.h"),
            "mine");
  EXPECT_TRUE(fails_with(Cause::kCompile, "\"absent.cuh\"", [] { collect_headers("absent.cuh"); }));
}

constexpr const char* kVariables = R"(extern "C" {
__device__ char first[4] = "abc";
__device__ extern const unsigned short second[2] = {0x4142, 0x4344};
__device__ int zeros[3];
__global__ void kernel() { zeros[0] = first[1]; }
})";

TEST(Variables, AreReadForEveryArchitecture) {
  for (const char* architecture : {"sm_80", "sm_90a", "sm_100", "sm_120"}) {
    SCOPED_TRACE(architecture);
    const CubinPtr cubin = compile({kVariables, nullptr, architecture});
    EXPECT_EQ(read_variable(*cubin, "first"), std::string("abc\0", 4));
    EXPECT_EQ(read_variable(*cubin, "second"), "BADC");
    EXPECT_EQ(read_variable(*cubin, "zeros"), std::string(12, '\0'));
    EXPECT_EQ(read_variable(*cubin, "firs"), std::nullopt);
    EXPECT_EQ(read_variable(*cubin, "kernel"), std::nullopt);
  }
}

TEST(Variables, ADamagedImageIsAnErrorAndNeverACrash) {
  const std::string image = compile(hopper_program(kVariables))->image;
  for (const size_t size : {size_t{0}, size_t{10}, image.size() / 2}) {
    EXPECT_TRUE(
        fails_with(Cause::kCompile, "damaged", [&] { read_variable({image.substr(0, size)}, "first"); }));
  }
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Cubin damaged{image};
    for (int i = 0; i < 20; ++i) damaged.image[random() % image.size()] = static_cast<char>(random());
    try {
      read_variable(damaged, trial % 2 == 0 ? "second" : "zeros");
    } catch (const Error& error) {
      refused += error.cause() == Cause::kCompile ? 1 : 0;
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace tilehound::jit
