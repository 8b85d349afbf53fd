// jit::compile refuses a kernel that spills, so compiling is itself a check.
#include <gtest/gtest.h>

#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "ops/gemm/kernel.hpp"
#include "portable/queries.hpp"

namespace tilehound::gemm {
namespace {

GemmLaunch compiled_launch(const GemmKind& kind, const Config& config, const gpu::Device& device) {
  return read_launch(*jit::compile(program(kind, config, device)));
}

class PortableOn : public ::testing::TestWithParam<const char*> {
 protected:
  const gpu::Device device_ = gpu::named_device(GetParam());
};

TEST_P(PortableOn, FirstChoiceForALargeProblemCompilesWithinSharedMemory) {
  const Query query = dense_query(4096, 4096, 4096, device_, "nn");
  const Config config = first_portable_choice(query).config;
  SCOPED_TRACE(to_string(config));
  const GemmLaunch launch = compiled_launch(query.shape.kind, config, device_);
  EXPECT_LE(launch.shared_bytes, device_.shared_per_block);
  EXPECT_STREQ(cannot_run(launch, query.shape.kind, dense_call(query.shape)), nullptr);
}

TEST_P(PortableOn, ConfigAtTheModelsRegisterLimitDoesNotSpill) {
  Query query = dense_query(4096, 4096, 4096, device_, "nt");
  query.shape.kind.in = Dtype::kBf16;
  query.shape.kind.out = Dtype::kF32;
  set_epilogue(query.shape.kind, "beta+bias");
  const std::string loads = device_.compute < 100 ? "load_a=2,load_b=4" : "load_a=4,load_b=8";
  const Config config = parse_config("portable:tile_m=128,tile_n=256,max_parts=4," + loads);
  ASSERT_STREQ(cannot_run(query, config), nullptr);
  const GemmLaunch launch = compiled_launch(query.shape.kind, config, device_);
  EXPECT_LE(launch.shared_bytes, device_.shared_per_block);
  EXPECT_GT(launch.finish_blocks, 0);
}

INSTANTIATE_TEST_SUITE_P(EachArchitecture, PortableOn,
                         ::testing::Values("a100", "a10", "l40s", "h100", "b200", "rtx5090"),
                         [](const auto& info) { return std::string(info.param); });

TEST(PortableCompile, GeneralConfigAsksNothingOfACall) {
  const gpu::Device device = gpu::named_device("a10");
  const GemmKind kind{.a_k_major = false, .bias = true};
  const GemmLaunch launch = compiled_launch(kind, general_config(kind, device), device);
  EXPECT_EQ(launch.a_alignment, 2);
  EXPECT_EQ(launch.b_alignment, 2);
  EXPECT_EQ(launch.d_alignment, 2);
  EXPECT_EQ(launch.n_multiple, 1);
  EXPECT_EQ(launch.min_k, 0);
  EXPECT_EQ(launch.max_parts, 1);
}

TEST(PortableCompile, ConfigFarPastTheRegisterLimitIsRefusedByModelAndCompiler) {
  const gpu::Device device = gpu::named_device("a100");
  const Query query = dense_query(4096, 4096, 4096, device);
  const Config config = parse_config("portable:warps=4,load_a=2,load_b=2");
  EXPECT_STREQ(cannot_run(query, config), "it needs too many registers");
  EXPECT_THROW(compiled_launch(query.shape.kind, config, device), Error);
}

}  // namespace
}  // namespace tilehound::gemm
