// Suites that need a GPU are named Gpu*, and their tests (or SetUp) begin with TILEHOUND_REQUIRE_GPU().
#pragma once

#include <gtest/gtest.h>

#include "gpu/driver.hpp"

namespace tilehound {

// Whether the environment has TILEHOUND_REQUIRE_GPU=1, as on a host where a skipped test would hide a fault.
bool gpu_is_required();

// Why gpu::gpu_present() is false.
std::string why_no_gpu();

}  // namespace tilehound

#define TILEHOUND_REQUIRE_GPU()                                                \
  do {                                                                         \
    if (!::tilehound::gpu::gpu_present()) {                                    \
      if (::tilehound::gpu_is_required()) FAIL() << ::tilehound::why_no_gpu(); \
      GTEST_SKIP() << ::tilehound::why_no_gpu();                               \
    }                                                                          \
  } while (false)
