#include <gtest/gtest.h>

#include "jit/pool.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/workbench.hpp"
#include "planted.hpp"

namespace tilehound {
namespace {

TEST(DeviceCode, CheckKernelsAndPlantedKernelsCompileForAmpereAndHopper) {
  jit::CompilePool pool(static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U)));
  std::vector<std::shared_future<jit::CubinPtr>> checks;
  std::vector<std::shared_future<jit::CubinPtr>> kernels;
  for (const char* name : {"a100", "h100"}) {
    const gpu::Device device = gpu::named_device(name);
    checks.push_back(pool.submit(check_program("check/workbench.cuh", device)));
    checks.push_back(pool.submit(check_program("check/gemm.cuh", device)));
    for (const planted::Flaw flaw : planted::all_flaws()) {
      kernels.push_back(pool.submit(planted::program(*planted::scored_problem(), flaw, device)));
    }
  }
  kernels.push_back(pool.submit(
      planted::program_with_cancelling_silu(*planted::activated_problem("bf16"), gpu::named_device("h100"))));
  for (const auto& cubin : checks) EXPECT_FALSE(cubin.get()->image.empty());
  for (const auto& cubin : kernels) EXPECT_EQ(gemm::read_launch(*cubin.get()).threads, 256);
}

}  // namespace
}  // namespace tilehound
