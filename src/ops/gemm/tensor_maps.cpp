#include "ops/gemm/tensor_maps.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "gpu/tensor_map.hpp"
#include "ops/gemm/shape.hpp"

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
  bool gated = false;     // Its rows are those of two halves,
  i64 half_distance = 0;  // which lie this many elements apart.
};

void encode_map(TensorMap& map, const StridedMatrices& matrix, Box box) {
  const auto element = static_cast<cuuint64_t>(size_of(matrix.type));
  const bool batched = matrix.batch > 1 && matrix.stride != 0;
  // A stride that is never stepped over may be anything in the call, but TMA wants a multiple of 16.
  const cuuint64_t row_bytes =
      matrix.outer > 1 ? matrix.leading * element : ceil_div<cuuint64_t>(matrix.inner * element, 16) * 16;
  const auto inner = static_cast<cuuint64_t>(matrix.inner);
  const auto outer = static_cast<cuuint64_t>(matrix.outer);
  const auto batch = static_cast<cuuint64_t>(batched ? matrix.batch : 1);
  const cuuint64_t batch_bytes = batched ? matrix.stride * element : row_bytes;
  const auto box_inner = static_cast<cuuint32_t>(box.inner);
  const auto box_outer = static_cast<cuuint32_t>(box.outer);
  struct Dimensions {
    cuuint32_t count;
    cuuint64_t sizes[5];
    cuuint64_t strides[4];
    cuuint32_t box[5];
  };
  const Dimensions dimensions =
      matrix.gated
          ? Dimensions{5,
                       {inner, 8, 2, outer / 16, batch},
                       {row_bytes, matrix.half_distance * element, 8 * row_bytes, batch_bytes},
                       {box_inner, 8, 2, box_outer / 16, 1}}
          : Dimensions{3, {inner, outer, batch}, {row_bytes, batch_bytes}, {box_inner, box_outer, 1}};
  map = gpu::encode_tensor_map(matrix.data, matrix.type, {dimensions.sizes, dimensions.count},
                               dimensions.strides, dimensions.box);
}

// `matrix` comes as if K-major. Without `edge`, every box is whole.
void encode_operand(TensorMap& map, TensorMap* edge, StridedMatrices matrix, bool k_major, Box box) {
  if (box.inner == 0) return;
  if (is_fp8(matrix.type)) {
    matrix.type = Dtype::kF16;
    matrix.inner /= 2;
    matrix.leading /= 2;
    matrix.stride /= 2;
    matrix.half_distance /= 2;
  }
  if (!k_major) std::swap(matrix.inner, matrix.outer);
  if (!k_major || edge == nullptr) return encode_map(map, matrix, box);
  if (matrix.outer >= box.outer) encode_map(map, matrix, box);
  if (const int rest = matrix.outer % box.outer; rest > 0) encode_map(*edge, matrix, {box.inner, rest});
}

// Where B's map begins. Only 16-bit halves may lie in the other order.
const void* lower_half(const GemmParams& call) {
  const auto back = static_cast<uintptr_t>(2 * std::min<i64>(up_distance(call), 0));
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(call.b) + back);
}

void move_map(TensorMap& map, const void* from, const void* to) {
  if (from == to || std::ranges::all_of(map.opaque, [](u64 word) { return word == 0; })) return;
  auto moved = std::bit_cast<CUtensorMap>(map);
  gpu::check(gpu::driver().cuTensorMapReplaceAddress(&moved, const_cast<void*>(to)),
             "giving TMA a matrix's address");
  map = std::bit_cast<TensorMap>(moved);
}

}  // namespace

void encode_maps(const GemmLaunch& launch, const GemmParams& call, AllMaps& maps) {
  const GemmKind& kind = launch.kind;
  encode_operand(maps.a, kind.grouped ? nullptr : &maps.a_edge,
                 {call.a, kind.in, call.k, call.m, call.lda, call.batch, call.stride_a}, kind.a_k_major,
                 launch.a_box);
  const int b_matrices = call.has_siblings() ? static_cast<int>(kMaxExtent) : call.batch;
  encode_operand(maps.b, &maps.b_edge,
                 {lower_half(call), kind.in, call.k, call.n, call.ldb, b_matrices, call.stride_b,
                  kind.gated(), std::abs(up_distance(call))},
                 kind.b_k_major, launch.b_box);
  const int columns = kind.output_columns(call.n);
  if (launch.d_box.inner > 0)
    encode_map(maps.d, {call.d, kind.out, columns, call.m, call.ldd, call.batch, call.stride_d},
               launch.d_box);
  if (launch.c_box.inner > 0)
    encode_map(maps.c, {call.c, kind.out, columns, call.m, call.ldc, call.batch, call.stride_c},
               launch.c_box);
}

void move_maps(const GemmParams& from, const GemmParams& to, AllMaps& maps) {
  move_map(maps.a, from.a, to.a);
  move_map(maps.a_edge, from.a, to.a);
  move_map(maps.b, lower_half(from), lower_half(to));
  move_map(maps.b_edge, lower_half(from), lower_half(to));
  move_map(maps.d, from.d, to.d);
  move_map(maps.c, from.c, to.c);
}

}  // namespace tilehound::gemm
