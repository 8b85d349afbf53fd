// Attention through the C API, in bf16, against the formula in attention.h.
#pragma once

#include <gtest/gtest.h>

#include <tilehound/tilehound.hpp>
#include <vector>

#include "gpu/handles.hpp"

namespace tilehound::runtime {

struct AttentionCase {
  std::vector<int> queries{1};  // Of each sequence. Unless `packed`, all are alike.
  std::vector<int> keys{1};
  int heads = 4;
  int kv_heads = 2;
  int head_size = 64;
  bool causal = false;
  int32_t alignment = TILEHOUND_TOP_LEFT;
  int window = 0;
  float scale = 0;
  bool packed = false;  // With variable lengths.
  bool scratch = true;
  int stated_queries = 0;  // What the call gives as the longest lengths. 0 for the truth.
  int stated_keys = 0;
};

// Tensors are [token, head, element], with a gap after each token. Pointers have the right alignment, but
// lead nowhere.
tilehound_attention_args args_for_query(const AttentionCase& spec);

// A case's operands on the GPU. The gaps, the keys that no query sees, the outputs and the scratch memory
// begin as NaN.
class AttentionOnGpu {
 public:
  explicit AttentionOnGpu(const AttentionCase& spec);

  const tilehound_attention_args& args() const { return args_; }

  // Waits for the stream. O and the log-sum-exp must be right, and O's gaps untouched.
  ::testing::AssertionResult is_right(CUstream stream) const;

 private:
  template <class T>
  T* upload(const std::vector<T>& host);

  AttentionCase spec_;
  tilehound_attention_args args_;
  std::vector<uint16_t> q_, k_, v_;
  std::vector<gpu::Memory> memory_;
};

}  // namespace tilehound::runtime
