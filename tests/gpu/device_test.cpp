#include "gpu/device.hpp"

#include <gtest/gtest.h>

#include <iostream>

#include "gpu/handles.hpp"
#include "support/errors.hpp"
#include "support/gpu.hpp"

namespace tilehound::gpu {
namespace {

TEST(NamedDevices, AreFoundByEitherNameInAnyCase) {
  EXPECT_EQ(named_device("H100").name, "NVIDIA H100 80GB HBM3");
  EXPECT_EQ(named_device("nvidia h200").l2_bytes, 60 << 20);
  EXPECT_EQ(named_device("a10").compute, 86);
  EXPECT_EQ(named_device("a100").compute, 80);
  EXPECT_TRUE(
      fails_with(Cause::kBadInput, "\"h10\"; expected one of h100, h200", [] { named_device("h10"); }));
}

TEST(NamedDevices, OnlyHopperHasAnInstructionSetOfItsOwn) {
  EXPECT_EQ(architecture(named_device("h200")), "sm_90a");
  EXPECT_EQ(architecture(named_device("l40s")), "sm_89");
  EXPECT_EQ(architecture(named_device("b200")), "sm_100");
  EXPECT_EQ(architecture(named_device("rtx5090")), "sm_120");
}

void expect_consistent(const Device& device) {
  SCOPED_TRACE(device.name);
  EXPECT_GT(device.sustained_flops, 0);
  EXPECT_LT(device.sustained_flops, device.peak_flops);
  EXPECT_GT(device.sustained_bandwidth, 0);
  EXPECT_LT(device.sustained_bandwidth, device.peak_bandwidth);
  EXPECT_EQ(device.shared_per_block + 1024, device.shared_per_sm);  // The system keeps 1 KiB of each block.
  EXPECT_GT(device.memory_bytes, device.l2_bytes);
  EXPECT_EQ(device.clusters[1], device.sms);
  for (int size = 2; size < 9; ++size) {
    EXPECT_LE(device.clusters[size] * size, device.sms) << size;
    EXPECT_EQ(device.clusters[size] > 0, device.compute >= 90) << size;
  }
}

TEST(NamedDevices, AreConsistent) {
  for (const std::string& name : device_names()) expect_consistent(named_device(name));
}

TEST(Driver, AnAbsentGpuIsUnavailable) {
  const char* reason = gpu_present() ? "there is no GPU" : "driver";
  EXPECT_TRUE(fails_with(Cause::kUnavailable, reason, [] { query_device(1000); }));
  EXPECT_TRUE(fails_with(Cause::kUnavailable, reason, [] { Context(-1); }));
}

TEST(GpuDevice, IsDescribedWithoutChangingTheCurrentContext) {
  TILEHOUND_REQUIRE_GPU();
  check(driver().cuCtxSetCurrent(nullptr), "leaving the context");
  const Device device = query_device(0);
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "asking for the context");
  EXPECT_EQ(current, nullptr);

  std::cout << device.name << ", driver " << driver_version() << ", " << device.memory_bytes
            << " bytes, clusters " << ::testing::PrintToString(device.clusters) << '\n';
  expect_consistent(device);
  if (const Device* named = find_named_device(device.name)) {
    EXPECT_EQ(device.compute, named->compute);
    EXPECT_EQ(device.sms, named->sms);
    EXPECT_EQ(device.shared_per_block, named->shared_per_block);
    EXPECT_EQ(device.l2_bytes, named->l2_bytes);
  }
}

}  // namespace
}  // namespace tilehound::gpu
