// Calls through the C API whose every byte of output is known beforehand. The inputs are small integers, so
// each sum is exact, and the only rounding is the one to D's type.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <tilehound/tilehound.hpp>
#include <vector>

#include "gpu/handles.hpp"
#include "ops/gemm/call.hpp"

namespace tilehound::runtime {

// How a matrix lies in its allocation, in elements.
struct Placement {
  enum class Batches { kApart, kShared, kInterleaved };

  int64_t offset = 0;   // Of its first element.
  int64_t padding = 0;  // After each row or column.
  int64_t gap = 0;      // Between matrices that are apart.
  Batches batches = Batches::kApart;
};

struct Case {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  int64_t batch = 1;
  int32_t layout = TILEHOUND_LAYOUT_TN;
  int32_t in = TILEHOUND_F16;
  int32_t out = TILEHOUND_F16;
  float alpha = 1;
  float beta = 0;         // If it is 0, C is full of NaN.
  bool in_place = false;  // C is D.
  bool bias = false;
  bool scratch = true;
  Placement a, b, c, d;
  int64_t bias_offset = 0;
};

std::string describe(const Case& spec);

// With pointers that have the right alignment, but lead nowhere.
tilehound_gemm_args args_for_query(const Case& spec);

inline gemm::GemmCall call_of(const tilehound_gemm_args& args, Purpose purpose = Purpose::kLaunch) {
  return {&args, purpose};
}

inline size_t bytes_of(int32_t type) { return type == TILEHOUND_F32 || type == TILEHOUND_TF32 ? 4 : 2; }

float load_element(const std::byte* place, int32_t type);
// Rounds to nearest even.
void store_element(std::byte* place, int32_t type, float value);

// A case's operands on the GPU. All around them, and in their padding, is NaN.
class Product {
 public:
  // `memory` is reused from one product to the next, and grown if need be.
  struct Arena {
    gpu::Memory memory;
    size_t bytes = 0;
  };

  Product(const Case& spec, size_t scratch_bytes, Arena& arena, CUstream stream);

  const tilehound_gemm_args& args() const { return args_; }

  // Puts the operands back as they were before any call.
  void reset() const;

  // Waits for the stream. D must be right, and no other byte but the scratch memory's may have changed.
  ::testing::AssertionResult is_right() const;

 private:
  Case spec_;
  CUstream stream_;
  std::byte* device_ = nullptr;
  std::vector<std::byte> before_;
  std::vector<std::byte> expected_;
  size_t scratch_start_ = 0;
  tilehound_gemm_args args_{};
};

// Compiles the calls' first choices into the disk cache, on all cores. One that has no scratch memory also
// gets the kernel that needs none.
void compile_ahead(const std::vector<std::unique_ptr<Call>>& calls);
void warm_cache(const std::vector<Case>& cases);

// One call, on the calling thread's current context.
::testing::AssertionResult gives_right_result(const Context& context, const Case& spec, Product::Arena& arena,
                                              CUstream stream);

// Shares the cases among threads that each have a stream.
void expect_right_results(const Context& context, const std::vector<Case>& cases);

// For suites that need a GPU: its context is current, and there is a stream.
class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override;

  gpu::Stream stream;
  Product::Arena arena;
};

}  // namespace tilehound::runtime
