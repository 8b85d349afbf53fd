#include "ops/gemm/tensor_maps.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "gpu/driver.hpp"

namespace tilehound::gemm {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

struct StridedMatrices {
  const void* data;
  Dtype type;
  int inner;
  int outer;
  i64 leading;
  int batch;
  i64 stride;
};

CUtensorMapSwizzle swizzle_of(int bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

void encode_map(TensorMap& map, const StridedMatrices& matrix, Box box) {
  const auto element = static_cast<cuuint64_t>(size_of(matrix.type));
  const bool batched = matrix.batch > 1 && matrix.stride != 0;
  // A stride that is never stepped over may be anything in the call, but TMA wants a multiple of 16.
  const cuuint64_t row_bytes =
      matrix.outer > 1 ? matrix.leading * element : ceil_div<cuuint64_t>(matrix.inner * element, 16) * 16;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.inner), static_cast<cuuint64_t>(matrix.outer),
                              static_cast<cuuint64_t>(batched ? matrix.batch : 1)};
  const cuuint64_t strides[] = {row_bytes, batched ? matrix.stride * element : row_bytes};
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.inner), static_cast<cuuint32_t>(box.outer), 1};
  const cuuint32_t every_element[] = {1, 1, 1};

  CUtensorMap encoded;
  gpu::check(gpu::driver().cuTensorMapEncodeTiled(
                 &encoded, element == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 3,
                 const_cast<void*>(matrix.data), sizes, strides, box_sizes, every_element,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(box.inner * size_of(matrix.type)),
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "describing a matrix to TMA");
  map = std::bit_cast<TensorMap>(encoded);
}

// `matrix` comes as if K-major.
void encode_operand(TensorMap& map, TensorMap& edge, StridedMatrices matrix, bool k_major, Box box) {
  if (box.inner == 0) return;
  if (!k_major) {
    std::swap(matrix.inner, matrix.outer);
    encode_map(map, matrix, box);
    return;
  }
  if (matrix.outer >= box.outer) encode_map(map, matrix, box);
  if (const int rest = matrix.outer % box.outer; rest > 0) encode_map(edge, matrix, {box.inner, rest});
}

void move_map(TensorMap& map, const void* from, const void* to) {
  if (from == to || std::ranges::all_of(map.opaque, [](u64 word) { return word == 0; })) return;
  auto moved = std::bit_cast<CUtensorMap>(map);
  gpu::check(gpu::driver().cuTensorMapReplaceAddress(&moved, const_cast<void*>(to)),
             "giving TMA a matrix's address");
  map = std::bit_cast<TensorMap>(moved);
}

}  // namespace

void encode_maps(const GemmLaunch& launch, const GemmParams& call, GemmMaps& maps) {
  const GemmKind& kind = launch.kind;
  encode_operand(maps.a, maps.a_edge, {call.a, kind.in, call.k, call.m, call.lda, call.batch, call.stride_a},
                 kind.a_k_major, launch.a_box);
  encode_operand(maps.b, maps.b_edge, {call.b, kind.in, call.k, call.n, call.ldb, call.batch, call.stride_b},
                 kind.b_k_major, launch.b_box);
  if (launch.d_box.inner > 0) {
    encode_map(maps.d, {call.d, kind.out, call.n, call.m, call.ldd, call.batch, call.stride_d}, launch.d_box);
  }
}

void move_maps(const GemmParams& from, const GemmParams& to, GemmMaps& maps) {
  move_map(maps.a, from.a, to.a);
  move_map(maps.a_edge, from.a, to.a);
  move_map(maps.b, from.b, to.b);
  move_map(maps.b_edge, from.b, to.b);
  move_map(maps.d, from.d, to.d);
}

}  // namespace tilehound::gemm
