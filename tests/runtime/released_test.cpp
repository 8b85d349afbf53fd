// The databases and packs of tests/released still serve, from the cubins that they hold.
#include "released/archive.hpp"
#include "runtime/attention_case.hpp"
#include "runtime/catalog.hpp"
#include "runtime/fused_product.hpp"

namespace tilehound::runtime {
namespace {

// That release's SiLU is right only absolutely.
constexpr TestEpilogue kReleasedSwiglu{
    "swiglu", [](const EpilogueTerms& t) { return t.acc / (1 + std::exp(-t.acc)) * t.up; },
    [](const EpilogueTerms& t) { return 0x1p-9F * std::abs(t.acc * t.up); }};

const std::map<std::string, std::string> kReleasedModels{{"NVIDIA H100 80GB HBM3", "h100"},
                                                         {"NVIDIA H200", "h200"}};

TEST(ReleasedWinners, AreAllInTheCatalog) {
  const cli::ReleasedFiles files;
  Warnings ignored(nullptr, nullptr);
  for (const auto& [name, model] : kReleasedModels) {
    for (const char* ending : {".db", ".pack"}) {
      const db::Database database(files / (model + ending), db::Database::Access::kRead);
      const gpu::Device device = gpu::named_device(model);
      EXPECT_EQ(Catalog(database.snapshot(name), device, {}, ignored).winners().size(), 5U)
          << model << ending;
    }
  }
}

class GpuReleasedWinners : public OnGpu {};

TEST_F(GpuReleasedWinners, ServeTheirProblemsWithRightResultsAndNothingIsCompiled) {
  const auto model = kReleasedModels.find(gpu::query_device(0).name);
  if (model == kReleasedModels.end()) GTEST_SKIP() << "the archive has nothing for this GPU";
  const cli::ReleasedFiles files;
  for (const char* ending : {".db", ".pack"}) {
    const std::string path = files / (model->second + ending);
    const Context context({.struct_size = sizeof(tilehound_options), .path = path.c_str()});
    for (FusedCase spec :
         {FusedCase{16, 512, 1024},
          {64, 1024, 512, kReleasedSwiglu},
          {.m = 32, .n = 512, .k = 512, .a_type = TILEHOUND_E4M3, .scaling = TILEHOUND_SCALING_BLOCK},
          {.m = 96, .n = 256, .k = 256, .rows = {30, 0, 41, 25}}}) {
      spec.d_type = TILEHOUND_BF16;
      const FusedProduct product(spec, stream.get());
      context.gemm(product.args(), stream.get());
      EXPECT_TRUE(product.is_right()) << spec.m << " rows from " << path;
    }
    const AttentionOnGpu attention({.queries = {256}, .keys = {256}, .causal = true});
    context.attention(attention.args(), stream.get());
    EXPECT_TRUE(attention.is_right(stream.get())) << path;
    EXPECT_EQ(context.stats().winner, 5U) << path;
    EXPECT_EQ(context.stats().kernels_compiled, 0U) << path;
  }
}

}  // namespace
}  // namespace tilehound::runtime
