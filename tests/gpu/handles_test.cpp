#include "gpu/handles.hpp"

#include <gtest/gtest.h>

#include "gpu/device.hpp"
#include "jit/compiler.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"

namespace tilehound::gpu {
namespace {

class GpuHandles : public ::testing::Test {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    static const Context context(0);
    context.make_current();
    cubin_ = jit::compile({R"(extern "C" __global__ void add(int* sum, int step) { atomicAdd(sum, step); })",
                           nullptr, architecture(query_device(0))});
    stream_ = make_stream();
    sum_ = allocate(sizeof(int));
    check(driver().cuMemsetD32Async(address(sum_.get()), 0, 1, stream_.get()), "clearing");
  }

  int read_sum() const {
    int sum = 0;
    check(driver().cuStreamSynchronize(stream_.get()), "waiting");
    check(driver().cuMemcpyDtoH(&sum, address(sum_.get()), sizeof sum), "reading");
    return sum;
  }

  jit::CubinPtr cubin_;
  Stream stream_;
  Memory sum_;
};

TEST_F(GpuHandles, AKernelRunsBetweenEvents) {
  const Module module = load_module(cubin_->image);
  const Event start = make_event();
  const Event end = make_event();
  check(driver().cuEventRecord(start.get(), stream_.get()), "recording");
  launch(function(module, "add"), 3, 32, stream_.get(), sum_.get(), 5);
  check(driver().cuEventRecord(end.get(), stream_.get()), "recording");
  EXPECT_EQ(read_sum(), 3 * 32 * 5);
  float milliseconds = -1;
  EXPECT_EQ(driver().event_elapsed_time(&milliseconds, start.get(), end.get()), CUDA_SUCCESS);
  EXPECT_GE(milliseconds, 0);
  EXPECT_TRUE(fails_with(Cause::kGpu, "finding the kernel absent", [&] { function(module, "absent"); }));
}

TEST_F(GpuHandles, AKernelCanBeLoadedInsideACapture) {
  Module module;
  const Graph graph = capture(stream_.get(), [&] {
    module = load_module(cubin_->image);
    launch(function(module, "add"), 1, 1, stream_.get(), sum_.get(), 4);
  });
  EXPECT_EQ(read_sum(), 0);
  for (int i = 0; i < 2; ++i) check(driver().cuGraphLaunch(graph.get(), stream_.get()), "launching");
  EXPECT_EQ(read_sum(), 8);
}

TEST_F(GpuHandles, ACaptureEndsWhenItsBodyThrows) {
  EXPECT_TRUE(fails_with(Cause::kInternal, "planted",
                         [&] { capture(stream_.get(), [] { fail(Cause::kInternal, "planted"); }); }));
  EXPECT_EQ(read_sum(), 0);
}

TEST_F(GpuHandles, RunningOutOfMemoryLeavesTheContextUsable) {
  EXPECT_TRUE(fails_with(Cause::kOutOfMemory, "1099511627776 bytes", [] { allocate(size_t{1} << 40); }));
  EXPECT_NE(allocate(0), nullptr);
  EXPECT_EQ(read_sum(), 0);
}

}  // namespace
}  // namespace tilehound::gpu
