// The arguments of the kernels that check a mixture of experts. Host and device both include it.
#pragma once

#include "check/workbench.h"
#include "moe/launch.h"
#include "packed/codec.h"

namespace tilehound::check {

// Each token is a copy of one of a few, so that every element of y can be checked in the time that it takes
// to read the weights.
constexpr int kMoePatterns = 8;
// A pattern goes through each expert twice: exactly, and with the roundings that the operation documents.
constexpr int kMoeReferences = 2 * kMoePatterns;

constexpr int pattern_of(u32 seed, int token) {
  return token < kMoePatterns ? token : static_cast<int>(hash(seed, token) % kMoePatterns);
}

// A product's weights, which are dense, and its references: [experts, kMoeReferences, k or n].
struct MoeReference {
  const void* weights = nullptr;
  const float* scales = nullptr;
  const void* bias = nullptr;
  int n = 0;
  int k = 0;
  double* input = nullptr;
  double* output = nullptr;
};

// Random packed weights, whose products have about the size of their inputs.
struct PackedFill {
  void* weights = nullptr;
  packed::Tiling tiling;
  Dtype type = Dtype::kBf16;
  u32 seed = 0;
};

struct MoeCase {
  MoeKind kind;
  MoeParams call;
  u32 seed = 0;
  int nan_token = -1;  // Its values and its weights are NaN.
  const void* patterns = nullptr;
  const int* is_chosen = nullptr;  // For each expert.
  MoeReference up;
  MoeReference down;
};

}  // namespace tilehound::check
