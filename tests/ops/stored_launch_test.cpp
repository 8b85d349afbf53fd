#include <gtest/gtest.h>

#include "jit/compiler.hpp"
#include "ops/gemm/kernel.hpp"

namespace tilehound::gemm {
namespace {

TEST(StoredLaunch, ADescriptionOfVersion1IsStillRead) {
  // bf16 to f32, nn, with a bias; then the numbers in their order of that time.
  const jit::CubinPtr cubin = jit::compile({R"(extern "C" __device__ const int tilehound_launch[] = {
      1, 1, 2, 0x00010001, 288, 1000, 128, 256, 64, 2, 1, 1, 8, 1, 0, 1, 0, 0,
      64, 128, 64, 32, 0, 0, 16, 16, 8, 2, 7};)",
                                            nullptr, "sm_90a"});
  const GemmLaunch launch = read_launch(*cubin);
  EXPECT_EQ(launch.kind, (GemmKind{Dtype::kBf16, Dtype::kF32, true, false, true, false}));
  EXPECT_EQ(launch.threads, 288);
  EXPECT_EQ(launch.tile_n, 256);
  EXPECT_EQ(launch.b_box.outer, 32);
  EXPECT_EQ(launch.min_k, 7);
  EXPECT_EQ(launch.c_box.inner, 0);
  static_assert(offsetof(GemmParams, stride_d) == 216, "stored kernels read their parameters by offset");
}

}  // namespace
}  // namespace tilehound::gemm
