// An attention problem as plain data.
#pragma once

#include <cstdint>
#include <string>

#include "attention/launch.h"

namespace tilehound::attention {

struct Shape {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 0;  // Of each sequence; with variable lengths, of the longest.
  int64_t keys = 0;
  AttentionKind kind;
  AttentionMask mask;
  bool variable_lengths = false;
  AttentionFeatures features;
  int page_size = 0;  // Only if it is paged. Then its lengths are variable, and its mask is bottom right.

  bool operator==(const Shape&) const = default;
};

// Each query sees at most `window` keys up to its own and, unless causal, as many from its own on. A window
// of 0 is none.
AttentionMask make_mask(bool causal, int64_t window = 0, bool bottom_right = false);

// The same visible keys, with limits that hide nothing and an alignment that changes nothing left out.
Shape canonical(Shape shape);

// Why tilehound has no kernels for this kind, or these sizes; empty if it has.
std::string unsupported(const AttentionKind& kind);
std::string unsupported(const Shape& shape);

// How many pairs of a query and a key are visible in one head of one sequence of full length.
double visible_pairs(const Shape& shape);

// Whether a sequence's keys are known only on the GPU.
inline bool is_ragged(const Shape& shape) { return shape.variable_lengths || shape.features.key_ranges; }

AttentionFeatures features_of(const AttentionParams& call);
Shape shape_of(const AttentionKind& kind, const AttentionParams& call);

// The sizes, strides and usual scale and cap of a call on tensors without padding: [batch, head, token,
// element], or with variable lengths [token, head, element] and room for sequences of full length. The
// log-sum-exp is [batch, head, token] or [head, token]. A paged cache is
// [page, slot, head, element]. Pointers are null.
AttentionParams dense_call(const Shape& shape);

}  // namespace tilehound::attention
