// Group sizes that the referee's checks do not make: given ones, too few rows, and nonsense.
#include <gtest/gtest.h>

#include "jit/compiler.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/workbench.hpp"
#include "support/gpu.hpp"

namespace tilehound::gemm {
namespace {

template <class T>
gpu::Memory on_gpu(const std::vector<T>& values) {
  gpu::Memory memory = gpu::allocate(values.size() * sizeof(T));
  gpu::check(gpu::driver().cuMemcpyHtoD(gpu::address(memory.get()), values.data(), values.size() * sizeof(T)),
             "copying");
  return memory;
}

u16 bf16_of(int small) { return static_cast<u16>(std::bit_cast<u32>(static_cast<float>(small)) >> 16); }

TEST(GpuGroups, EachRowGetsItsGroupsWeightsAndTheRestIsLeft) {
  TILEHOUND_REQUIRE_GPU();
  constexpr size_t kRows = 3300;
  constexpr size_t kSide = 64;
  constexpr u16 kUntouched = 0x1234;
  const Workbench workbench(0);
  const ProblemPtr problem = parse_problem("gemm:m=3300,n=64,k=64,dtype=bf16,groups=6");
  // A row's elements are its number modulo 7, and those of a group's weights the group's number plus 1.
  std::vector<u16> a(kRows * kSide);
  std::vector<u16> b(6 * kSide * kSide);
  for (size_t i = 0; i < a.size(); ++i) a[i] = bf16_of(static_cast<int>(i / kSide % 7));
  for (size_t i = 0; i < b.size(); ++i) b[i] = bf16_of(static_cast<int>(i / (kSide * kSide) + 1));
  const gpu::Memory device_a = on_gpu(a);
  const gpu::Memory device_b = on_gpu(b);

  for (const char* text :
       {"portable:tile_m=64,tile_n=64,warps=4", "hopper:tile_n=64,store=0",
        "hopper:tile_n=64,store=2,cluster_m=2", "hopper:tile_m=24,tile_n=64,consumers=1,swap=1,store=1"}) {
    const Config config = parse_config(text);
    if (workbench.device().compute != 90 && config.family->name == "hopper") continue;
    const Kernel kernel(*jit::compile(problem->program(workbench.device(), config)), workbench.device());
    for (const std::vector<int>& ends : {std::vector{162, 162, 2739, 3185, 3185, 3268}, std::vector(6, 0),
                                         std::vector{-5, 300, 100, 301, 1 << 30, 7}}) {
      std::vector<u16> d((kRows + 256) * kSide, kUntouched);
      const gpu::Memory device_d = on_gpu(d);
      const gpu::Memory device_ends = on_gpu(ends);
      GemmParams call = dense_call(*shape_of(*problem));
      call.a = device_a.get();
      call.b = device_b.get();
      call.d = device_d.get();
      call.group_ends = reinterpret_cast<const int*>(device_ends.get());
      kernel.launch(call, nullptr);
      gpu::check(gpu::driver().cuMemcpyDtoH(d.data(), gpu::address(device_d.get()), 2 * d.size()), "running");

      for (size_t i = 0; i < d.size(); ++i) {
        const auto row = static_cast<int>(i / kSide);
        const auto group =
            static_cast<int>(std::ranges::find_if(ends, [&](int end) { return end > row; }) - ends.begin());
        const u16 expected = group < 6 && i < a.size() ? bf16_of(64 * (row % 7) * (group + 1)) : kUntouched;
        ASSERT_EQ(d[i], expected) << text << ", first end " << ends[0] << ", row " << row;
      }
    }
  }
}

}  // namespace
}  // namespace tilehound::gemm
