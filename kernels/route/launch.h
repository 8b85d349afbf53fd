// The contract between a routing family and the host's launcher. Host and device both include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (a RouteKind) and one int for each
// knob. It defines, both extern "C":
//
//   __device__ const RouteLaunch tilehound_launch;      how to launch it
//   __global__ void tilehound_kernel(RouteParams);      launched as the dependent of the previous kernel
//
// Stored cubins depend on the layout of these structs. RouteLaunch and RouteParams may grow at their ends;
// any other change needs a new kRouteLaunchVersion.
#pragma once

#include "common/types.h"

namespace tilehound {

// All that a kernel knows of its problem at compile time.
struct RouteKind {
  Dtype type = Dtype::kF32;  // Of the logits.
  int experts = 0;
  int sigmoid = 0;  // Scores are each logit's sigmoid, and not their softmax.
  int groups = 1;   // Of neighbouring experts. It divides them.

  bool operator==(const RouteKind&) const = default;
};

constexpr int kMaxRoutedExperts = 512;
constexpr int kMaxRouteTop = 32;
constexpr int kMaxRouteGroups = 32;
constexpr int kMaxRouteTokens = 1 << 24;

constexpr int kRouteLaunchVersion = 4 << 16;

struct RouteLaunch {
  int version = kRouteLaunchVersion;
  RouteKind kind;

  int threads = 0;
  int block_tokens = 0;
};

struct RouteParams {
  int tokens = 0;
  int top = 1;
  int top_groups = 1;
  int group_top = 1;  // A group's score is the sum of its best one or two.
  int renormalise = 0;
  float scale = 1;
  int wide_ids = 0;  // They have 64 bits.
  Dtype weight_type = Dtype::kF32;

  i64 stride = 0;  // Of the logits, in elements.
  const void* logits = nullptr;
  const float* bias =
      nullptr;          // Added to the scores for the choice, and not for the weights. It may be null.
  void* ids = nullptr;  // [tokens, top], the best first.
  void* weights = nullptr;
};

}  // namespace tilehound
