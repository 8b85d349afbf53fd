// The part of shape.hpp that launching needs. `emit` copies this file, so it depends on nothing else.
#include "ops/gemm/shape.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace tilehound::gemm {
namespace {

int matrix_alignment(const void* pointer, int unit, int rows, i64 leading, int batch, i64 stride) {
  u64 bits = reinterpret_cast<uintptr_t>(pointer) | 16U;
  if (rows > 1) bits |= static_cast<u64>(leading) * unit;
  if (batch > 1) bits |= static_cast<u64>(stride) * unit;
  return static_cast<int>(bits & -bits);
}

void set_dense_scales(const Shape& shape, GemmParams& call) {
  const int64_t blocks = ceil_div<int64_t>(shape.k, kScaleBlock);
  if (shape.kind.has_block_scales()) {
    const int64_t padded = ceil_div<int64_t>(blocks, 4) * 4;
    call.a_scales = {.line_stride = 1, .block_stride = call.m, .batch_stride = blocks * shape.m};
    call.b_scales = {.line_stride = static_cast<int>(padded),
                     .block_stride = 1,
                     .batch_stride = padded * ceil_div<int64_t>(shape.n, kScaleBlock)};
  } else if (shape.kind.scaling == Scaling::kRow) {
    call.a_scales = {.line_stride = 1, .batch_stride = shape.m};
    call.b_scales = {.line_stride = 1, .batch_stride = shape.n};
  } else if (shape.kind.scaling == Scaling::kTensor && shape.kind.grouped) {
    call.b_scales.batch_stride = 1;
  }
}

}  // namespace

Alignment alignment_of(const GemmKind& kind, const GemmParams& call) {
  const int a_rows = kind.a_k_major ? call.m : call.k;
  const int b_rows = kind.b_k_major ? call.n : call.k;
  // Where N is contiguous, a gated pair's second half begins within a row.
  const int half = kind.gated() ? matrix_alignment(nullptr, b_unit(kind), 2, kind.b_k_major ? 0 : call.n / 2,
                                                   2, call.up_shift)
                                : 16;
  int siblings = 0;
  for (const Sibling& later : call.siblings) {
    if (later.first < call.n) siblings = std::gcd(siblings, std::gcd(later.first, call.n));
  }
  return {.a = matrix_alignment(call.a, size_of(kind.a_type()), a_rows, call.lda, call.batch, call.stride_a),
          .b = std::min(half,
                        matrix_alignment(call.b, b_unit(kind), b_rows, call.ldb, call.batch, call.stride_b)),
          .d = matrix_alignment(call.d, size_of(kind.out), call.m, call.ldd, call.batch, call.stride_d),
          .c = kind.reads_c
                   ? matrix_alignment(call.c, size_of(kind.out), call.m, call.ldc, call.batch, call.stride_c)
                   : 16,
          .siblings = siblings};
}

bool place_siblings(GemmParams& call, const std::array<const void*, 1 + kLaterSiblings>& weights) {
  call.b = *std::ranges::min_element(weights, std::less{});
  const auto distance = [&](const void* to) {
    return reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(call.b);
  };
  // Allocators align to this much, so the step is the same for all layers, and one tensor map serves them.
  uintptr_t step = 256;
  for (const void* each : weights) step = std::gcd(step, distance(each));
  const auto is_near = [&](const void* each) { return distance(each) / step < kMaxExtent; };
  const auto matrix = [&](int number) { return static_cast<int>(distance(weights.at(number)) / step); };
  call.stride_b = static_cast<i64>(step / 2);
  call.first_matrix = matrix(0);
  for (int later = 0; later < kLaterSiblings; ++later) call.siblings[later].matrix = matrix(1 + later);
  return std::ranges::all_of(weights, is_near);
}

GemmParams dense_call(const Shape& shape) {
  const int64_t columns = shape.kind.output_columns(shape.n);
  GemmParams call{.m = static_cast<int>(shape.m),
                  .n = static_cast<int>(shape.n),
                  .k = static_cast<int>(shape.k),
                  .batch = static_cast<int>(shape.batch),
                  .beta = shape.kind.reads_c ? 1.0F : 0.0F,
                  .lda = shape.kind.a_k_major ? shape.k : shape.m,
                  .ldb = shape.kind.b_k_major ? shape.k : shape.n,
                  .ldc = columns,
                  .ldd = columns,
                  .stride_a = shape.m * shape.k,
                  .stride_b = shape.n * shape.k,
                  .stride_c = shape.m * columns,
                  .stride_d = shape.m * columns};
  set_dense_scales(shape, call);
  if (shape.kind.is_packed()) {
    const packed::Layout layout(shape.kind.format);
    call.ldb = layout.strip_bytes(call.k);
    call.stride_b = layout.matrix_bytes(call.n, call.k);
  }
  if (shape.kind.grouped) {
    call.stride_a = call.stride_c = call.stride_d = call.a_scales.batch_stride = 0;
    call.stride_bias = shape.n;
  }
  return call;
}

}  // namespace tilehound::gemm
