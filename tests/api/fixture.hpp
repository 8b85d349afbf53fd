// The C API on the fake GPU and the stand-in for cuBLASLt: what is launched, where, and with what.
#pragma once

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <tilehound/tilehound.hpp>

#include "gpu/handles.hpp"
#include "ops/call.hpp"
#include "support/fake_gpu.hpp"
#include "support/paths.hpp"
#include "support/stored.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {

// In the `page`th MiB of a memory that is not there.
inline void* at_page(uintptr_t page, uintptr_t bytes = 0) {
  return reinterpret_cast<void*>((page << 20) + bytes);
}

// Dense, in f16 and the TN layout, on pages 1 to 3.
inline tilehound_gemm_args product(int64_t m, int64_t n = 64, int64_t k = 64) {
  return {sizeof(tilehound_gemm_args),
          TILEHOUND_F16,
          TILEHOUND_F16,
          TILEHOUND_F16,
          TILEHOUND_LAYOUT_TN,
          m,
          n,
          k,
          at_page(1),
          k,
          at_page(2),
          k,
          at_page(3),
          n,
          1,
          0,
          nullptr,
          0,
          nullptr,
          1};
}

inline std::string product_text(int m, int n = 64, int k = 64) {
  return formatted("gemm:m={},n={},k={}", m, n, k);
}

// One head of 64 elements in bf16, on pages 1 to 4.
inline tilehound_attention_args one_head(int64_t queries, int64_t keys) {
  constexpr tilehound_strides kStrides{.token = 64};
  return {sizeof(tilehound_attention_args),
          TILEHOUND_BF16,
          64,
          1,
          1,
          1,
          queries,
          keys,
          at_page(1),
          kStrides,
          at_page(2),
          kStrides,
          at_page(3),
          kStrides,
          at_page(4),
          kStrides};
}

// For EXPECT_TRUE.
inline ::testing::AssertionResult refused(tilehound_status status, tilehound_status expected,
                                          std::string_view message) {
  const std::string_view error = tilehound_last_error();
  if (status == expected && error.find(message) != std::string_view::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the status is " << status << ", and the last error: " << error;
}

class OnFakeGpu : public ::testing::Test {
 protected:
  OnFakeGpu() {
    dlopen(program_path("../lib/fake-cublas/libcublasLt.so.13").c_str(), RTLD_NOW);
    fake = {.green_context = fake.green_context, .tiny_context = fake.tiny_context};
  }

  void store(const HandMadeWinner& winner) const { store_winner(database, winner); }

  Context open(int32_t compile = TILEHOUND_COMPILE_OFF) const {
    return Context({.struct_size = sizeof(tilehound_options), .path = database.c_str(), .compile = compile});
  }

  // The first argument of the one kernel that `call` launches.
  template <class Params>
  Params argument_of(const std::function<void()>& call) const {
    fake.argument_bytes = sizeof(Params);
    launch_of(call);
    fake.argument_bytes = 0;
    Params params;
    std::memcpy(&params, fake.launches[0].argument.data(), sizeof params);
    return params;
  }

  FakeGpu::Launch launch_of(const std::function<void()>& call) const {
    fake.launched = 0;
    call();
    EXPECT_EQ(fake.launched, 1U);
    return fake.launches[0];
  }

  FakeGpu& fake = fake_gpu();
  TempFolder folder;
  const std::string database = folder / "results.db";
};

}  // namespace tilehound
