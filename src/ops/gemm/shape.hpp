// A GEMM problem as plain data, and the names of its types, layouts and epilogues.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "gemm/launch.h"
#include "ops/gemm/formula.hpp"
#include "ops/types.hpp"

namespace tilehound::gemm {

using tilehound::to_string;

// The largest M, N, K or batch. Kernels index tiles with ints, and a tile may hang over the edge.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (int64_t{1} << 16);

struct Shape {
  int64_t m = 0;  // Grouped, the rows of all groups together.
  int64_t n = 0;  // Gated, the columns of both halves.
  int64_t k = 0;
  int64_t batch = 1;  // Grouped, the groups.
  GemmKind kind;

  // How many there are of A, C and D.
  int64_t matrices() const { return kind.grouped ? 1 : batch; }

  bool operator==(const Shape&) const = default;
};

// The parsers ignore letter case and throw Cause::kBadInput with the choices.
std::string_view layout_name(const GemmKind& kind);  // "tn", "nn", "nt", "tt"
void set_layout(GemmKind& kind, std::string_view name);

std::string_view to_string(Scaling scaling);  // "none", "tensor", "row", "block"
Scaling parse_scaling(std::string_view text);

bool parse_fast_sums(std::string_view accumulate);  // "accurate" or "fast"

// Sets mixed_fp8. Throws Cause::kBadInput if B's type cannot go with kind.in.
void set_b_type(GemmKind& kind, Dtype type);

// The output's type and the scaling where none is stated.
Dtype default_output(Dtype in);
constexpr Scaling default_scaling(Dtype in) { return is_fp8(in) ? Scaling::kTensor : Scaling::kNone; }

// Why tilehound has no kernels for this kind, or for these sizes of it; empty if it has.
std::string unsupported(const GemmKind& kind);
std::string unsupported(const Shape& shape);

// Within one process.
uint64_t hash_of_kind(const GemmKind& kind);

// In bytes, at most 16: what divides a matrix's pointer and both of its strides.
struct Alignment {
  int a = 16;
  int b = 16;
  int d = 16;
  int c = 16;
  int siblings = 0;  // In columns: what divides the width of each. 0 without any.

  bool operator==(const Alignment&) const = default;
};

// Strides that are never stepped over, such as that of a single row, do not count.
Alignment alignment_of(const GemmKind& kind, const GemmParams& call);

// The bytes in which B's strides count.
constexpr int b_unit(const GemmKind& kind) { return kind.is_packed() ? 1 : size_of(kind.in); }

// In those, from the gate's half of B to where the up half follows it.
inline i64 half_of_b(const GemmKind& kind, const GemmParams& call) {
  return kind.is_packed() ? call.n / (2 * packed::kStripRows) * call.ldb
                          : call.n / 2 * (kind.b_k_major ? call.ldb : 1);
}

// From the gate's half of a K-major B to the up half, in elements.
inline i64 up_distance(const GemmParams& call) { return call.n / 2 * call.ldb + call.up_shift; }

// Makes B of weights that lie anywhere, each aligned to 16 bytes. The siblings' first columns must be set.
// False if they lie too far apart.
bool place_siblings(GemmParams& call, const std::array<const void*, 1 + kLaterSiblings>& weights);

// The sizes and strides of a call on matrices without padding. Pointers are null; beta is 1 if C is read.
// Block scales lie as cuBLASLt wants them: A's contiguous along M, and B's along K, padded to a multiple
// of 4.
GemmParams dense_call(const Shape& shape);

}  // namespace tilehound::gemm
