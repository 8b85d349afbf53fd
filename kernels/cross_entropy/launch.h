// The contract between a cross-entropy family and the host's one launcher. Host and device both include it.
//
// A family's source is compiled after a `struct Config` that holds `type` (a Dtype) and one int for each
// knob. It defines, both extern "C":
//
//   __device__ const CrossEntropyLaunch tilehound_launch;    how to launch it
//   __global__ void tilehound_kernel(CrossEntropyParams);    its blocks step through the rows
//
// Stored cubins depend on the layout of these structs. They may grow at their ends; any other change needs a
// new kCrossEntropyLaunchVersion.
#pragma once

#include "common/types.h"

namespace tilehound {

constexpr int kCrossEntropyLaunchVersion = 5 << 24;

struct CrossEntropyLaunch {
  int version = kCrossEntropyLaunchVersion;
  Dtype type = Dtype::kF16;
  int threads = 0;
  int blocks_per_sm = 0;  // At most.
};

// A row's loss is log(sum(exp(logits))) - logits[label]. Its gradient is (softmax(logits) - one_hot(label)) *
// scale * weight. Both are 0 if the label is `ignored`, and otherwise NaN if it is no class.
struct CrossEntropyParams {
  int rows = 0;
  int classes = 0;
  const void* logits = nullptr;  // Rows are aligned to 16 bytes.
  void* gradients = nullptr;     // Optional, and may be the logits.
  i64 stride = 0;                // Between the rows of both, in elements.
  const i64* labels = nullptr;
  i64 ignored = 0;
  const float* weights = nullptr;  // Optional.
  float scale = 1;
  float* losses = nullptr;
};

}  // namespace tilehound
