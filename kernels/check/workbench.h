// The arguments of the kernels that every operation's trial uses. Host and device both include it.
#pragma once

#include "common/types.h"

namespace tilehound::check {

constexpr int kThreads = 256;

// A bijection in which every input bit reaches every output bit.
constexpr u32 mix(u32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x7feb352dU;
  bits = (bits ^ (bits >> 15)) * 0x846ca68bU;
  return bits ^ (bits >> 16);
}

constexpr u32 hash(u32 seed, u64 index) {
  return mix((static_cast<u32>(index) + static_cast<u32>(index >> 32) * 0x632be5abU) * 0x9e3779b1U ^ seed);
}

// `copies` arrays of independent normal values, each aligned to 16 bytes.
struct NormalFill {
  void* first = nullptr;
  u64 elements = 0;
  u64 copies = 1;
  u64 copy_stride = 0;  // Bytes.
  Dtype type = Dtype::kF16;
  u32 seed = 0;
  float mean = 0;
  float deviation = 1;
};

// Starts and ends at an even address.
struct Span {
  const void* begin = nullptr;
  u64 bytes = 0;
};

constexpr int kMaxSpans = 8;

struct Spans {
  Span span[kMaxSpans];
};

struct Findings {
  u64 checksums_before[kMaxSpans];
  u64 checksums_after[kMaxSpans];

  u64 wrong;  // Elements of the output. The rest describes one of them.
  u64 index;
  double found;
  double expected;
  double tolerance;
  bool unwritten;  // It still has the bits that Workbench::poison gave it.

  float largest_error;  // Of a right element, as a share of its tolerance.
};

}  // namespace tilehound::check
