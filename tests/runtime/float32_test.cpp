// f32 and TF32 inputs through the C API.
#include <array>
#include <cmath>
#include <random>

#include "product.hpp"

namespace tilehound::runtime {
namespace {

class GpuFloat32 : public OnGpu {};

TEST_F(GpuFloat32, OddSizesPointersAndFactorsInEveryLayout) {
  const std::vector<Case> shapes = {
      {16, 16, 0},
      {1, 105, 107},
      {1024, 128, 1},
      {.m = 33, .n = 40, .k = 64, .alpha = 0, .beta = 2, .in_place = true, .bias = true},
      {.m = 257, .n = 96, .k = 520, .batch = 2, .a = {.offset = 1, .padding = 47}, .d = {.offset = 1}},
      // Wide loads, whose last one hangs over the end of a line.
      {.m = 129, .n = 133, .k = 301, .a = {.padding = 3}, .b = {.padding = 3}},
      {64, 64, 4100},
      {.m = 64, .n = 64, .k = 4100, .scratch = false}};
  std::vector<Case> cases;
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (int32_t layout = 0; layout < 4; ++layout) {
      Case& spec = cases.emplace_back(shapes[i]);
      spec.layout = layout;
      spec.in = (i + layout) % 4 == 0 ? TILEHOUND_TF32 : TILEHOUND_F32;
      spec.out = TILEHOUND_F32;
    }
  }
  warm_cache(cases);
  expect_right_results(Context(), cases);
}

// TF32 must be rounded, and not cut.
template <size_t kSide>
void expect_identity(const gpu::Stream& stream) {
  using Matrix = std::array<float, kSide * kSide>;
  std::array<Matrix, 2> inputs{};
  std::mt19937 random(1);
  for (size_t i = 0; i < kSide; ++i) inputs[0][i * kSide + i] = 1;
  for (float& value : inputs[1]) value = std::normal_distribution<float>()(random);
  const gpu::Memory memory = gpu::allocate(3 * sizeof(Matrix));
  std::byte* const d = memory.get() + sizeof inputs;
  gpu::check(
      gpu::driver().cuMemcpyHtoDAsync(gpu::address(memory.get()), inputs.data(), sizeof inputs, stream.get()),
      "copying");

  const Context context;
  const auto product = [&](int32_t type) {
    tilehound_gemm_args args =
        args_for_query({kSide, kSide, kSide, 1, TILEHOUND_LAYOUT_NN, type, TILEHOUND_F32});
    args.a = memory.get();
    args.b = memory.get() + sizeof(Matrix);
    args.d = d;
    context.gemm(args, stream.get());
    gpu::check(gpu::driver().cuStreamSynchronize(stream.get()), "multiplying");
    Matrix result{};
    gpu::check(gpu::driver().cuMemcpyDtoH(result.data(), gpu::address(d), sizeof result), "copying");
    return result;
  };
  EXPECT_EQ(product(TILEHOUND_F32), inputs[1]);
  const Matrix rounded = product(TILEHOUND_TF32);
  EXPECT_NE(rounded, inputs[1]);
  for (size_t i = 0; i < rounded.size(); ++i)
    ASSERT_NEAR(rounded[i], inputs[1][i], 0x1p-11 * std::abs(inputs[1][i]));
}

TEST_F(GpuFloat32, TheIdentityKeepsEveryBitUnlessTf32IsAskedFor) {
  expect_identity<46>(stream);
  expect_identity<128>(stream);  // Aligned for TMA.
}

}  // namespace
}  // namespace tilehound::runtime
