// The argument of the kernels that check a decoding step. Host and device both include it.
#pragma once

#include "check/workbench.h"
#include "decode/launch.h"

namespace tilehound::check {

constexpr int kReferenceThreads = 512;
constexpr int kReferenceBlocks = 8;   // In a cluster.
constexpr int kWrongChoice = 0xffff;  // In a finding, in the place of a block.

// What a step leaves of a token: y, its logits, and then each layer's new key and new value.
struct DecodeResults {
  DecodeKind kind;
  int layers;
  int vocabulary;

  constexpr int count() const { return 2 + 2 * layers; }
  constexpr int size(int result) const {
    return result == 0 ? kind.hidden : result == 1 ? vocabulary : kind.key_width();
  }
  constexpr int start(int result) const {
    return result < 2 ? result * kind.hidden : kind.hidden + vocabulary + (result - 2) * kind.key_width();
  }

  constexpr int router_logits(int layer) const { return start(count()) + layer * kind.experts; }

  // The reference works in what follows those.
  constexpr int work_size() const { return 2 * kind.hidden + kind.intermediate + kind.query_width(); }
  constexpr int doubles() const { return router_logits(layers) + 3 * work_size(); }
};

// An FP8 matrix whose elements are about `deviation`. Its twin, if it has one, is the same in `type`.
struct Fp8Matrix {
  Dtype type;
  Scaling scaling;
  int n;
  int k;
  float deviation;
  void* codes = nullptr;
  float* scales = nullptr;
  void* twin = nullptr;

  constexpr int scale_index(int row, int column) const {
    if (scaling == Scaling::kBlock) return row / kScaleBlock * (k / kScaleBlock) + column / kScaleBlock;
    return scaling == Scaling::kRow ? row : 0;
  }
};

struct DecodeCase {
  DecodeResults results;
  double* references;  // For each token, results.doubles() of the exact step, and then of the plain one.
  DecodeParams call;
};

}  // namespace tilehound::check
