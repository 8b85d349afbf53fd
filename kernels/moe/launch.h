// The contract between a family for mixtures of experts and the host's one launcher. Host and device both
// include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (a MoeKind) and one int for each
// knob. It defines `__device__ const MoeLaunch tilehound_launch`, and these kernels, all extern "C". They run
// in this order, each as the dependent of the one before:
//
//   tilehound_sort(MoeParams)                 if MoeLaunch::most_pairs is 0; the grid is one cluster
//   tilehound_prepare(MoeParams, 0)           if the first product's launch asks for it
//   tilehound_kernel(MoeParams, MoeMaps)      the first product, and the activation
//   tilehound_prepare(MoeParams, 1)           if the second product's launch asks for it
//   tilehound_down(MoeParams, MoeMaps)        the second product
//   tilehound_combine(MoeParams)
//
// A pair is a token and one of its experts. Sorted by expert, the pairs are the rows of the products.
//
// Stored cubins depend on the layout of these structs. MoeLaunch and MoeParams may grow at their ends; any
// other change needs a new kMoeLaunchVersion.
#pragma once

#include "common/types.h"
#include "packed/format.h"

namespace tilehound {

enum class MoeWeights : int { kPlain, kFp8 };

// The last has no gate: it is relu(up)^2.
enum class MoeActivation : int { kSwiglu, kGeglu, kGegluTanh, kRelu2 };

// All that a kernel knows of its problem at compile time.
struct MoeKind {
  Dtype type = Dtype::kBf16;  // Of x, y, the biases, and plain weights.
  MoeWeights weights = MoeWeights::kPlain;
  MoeActivation activation = MoeActivation::kSwiglu;
  int interleaved = 0;  // Gates and ups alternate. Otherwise all gates come first.
  int transposed = 0;   // An expert's weights have a row for each input, and not for each output.
  packed::Format format = packed::Format::kDense;  // Of plain weights. Neither lossless nor sparse.

  constexpr bool gated() const { return activation != MoeActivation::kRelu2; }
  constexpr bool fp8() const { return weights == MoeWeights::kFp8; }
  constexpr bool is_packed() const { return format != packed::Format::kDense; }

  bool operator==(const MoeKind&) const = default;
};

constexpr int kMaxExperts = 512;
constexpr int kMaxMoeTop = 64;
constexpr int kMaxMoePairs = 1 << 24;
constexpr int kMaxMoeWidth = 1 << 16;
constexpr int kMoeScaleBlock = 128;

constexpr int kMoeWarpPairs = 32;  // A kernel for at most so many has no pair_rows.
constexpr int kMoeSortThreads = 1024;
constexpr int kMoeRowThreads =
    128;  // Of the kernels that prepare and combine. Each takes 8 elements of a row.

constexpr int kMoeLaunchVersion = 4 << 16;

struct MoeProductLaunch {
  int threads = 0;
  int shared_bytes = 0;
  int blocks = 0;  // On each SM.
  int tile_rows = 0;
  int box_bytes = 0;  // Of a row of the weights' box, and its swizzle. 0 if they need no map.
  int box_rows = 0;
  int input_box_rows = 0;  // 0 if the input has a row for each token, and no map.
  int prepared = 0;        // Its input comes from tilehound_prepare.
};

struct MoeLaunch {
  int version = kMoeLaunchVersion;
  MoeKind kind;

  int most_pairs = 0;  // That it takes without the kernel that sorts.
  int batch_invariant =
      0;  // A token has the same bits in all kernels that say so, whatever the other tokens.
  MoeProductLaunch up;
  MoeProductLaunch down;
};

// output[row] = weights[expert] @ input[row] + bias[expert].
struct MoeProduct {
  int n = 0;  // An expert's outputs, of both gate and up.
  int k = 0;
  u32 input_pitch = 0;  // In bytes.
  const void* input = nullptr;
  const float* input_scales = nullptr;  // [rows, k / 128]
  const char* packed = nullptr;         // The weights, if they are.
  i64 expert_pitch = 0;
  const float* weight_scales = nullptr;  // [experts, n / 128, k / 128]
  const void* bias = nullptr;            // [experts, n], or null.
  void* output = nullptr;                // Dense.
};

// At the start of scratch memory, which has arbitrary bytes on entry.
struct MoeCounts {
  int rows;                // The pairs that are not skipped. Without a sort, the struct ends here.
  u32 tickets[2];          // The work tiles of each product that were taken.
  int pairs[kMaxExperts];  // Of each expert.
};

struct MoeParams {
  int tokens = 0;
  int experts = 0;
  Divisor top;
  int wide_ids = 0;  // They have 64 bits.
  Dtype weight_type = Dtype::kF32;
  // activation(gate_scale * min(gate, limit)) / gate_scale * (clamp(up, -limit, limit) + up_offset)
  float limit = 0;
  float gate_scale = 1;
  float up_offset = 0;

  const void* ids = nullptr;  // [tokens, top]. One that is no expert's adds nothing.
  const void* weights = nullptr;
  const void* x = nullptr;
  u32 x_pitch = 0;  // In bytes.
  void* y = nullptr;

  MoeCounts* counts = nullptr;
  int* row_tokens = nullptr;  // Until the second product writes.
  int* pair_rows = nullptr;   // -1 for a pair that is skipped.
  MoeProduct up;
  MoeProduct down;

  constexpr int pairs() const { return tokens * static_cast<int>(top.value); }
};

// Both count in bytes. The weights' has three dimensions, the last for the experts.
struct MoeMaps {
  TensorMap weights;
  TensorMap input;
};

}  // namespace tilehound
