#include "ops/weight_gradient/call.hpp"

#include "base/hash.hpp"

namespace tilehound::weight_gradient {
namespace {

i64 read_stride(int64_t stride, const char* field, int rows, int columns) {
  if (stride == 0 || rows <= 1) return columns;
  if (stride < columns || stride >= kMaxSpanBytes / rows) {
    fail(Cause::kBadInput, "{} is {}; expected at least the {} columns, and rows that span under 2 TiB",
         field, stride, columns);
  }
  if (stride % 8 != 0)
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("{} is {}; rows must be aligned to 16 bytes", field, stride));
  return stride;
}

}  // namespace

GradientCall::GradientCall(const tilehound_weight_gradient_args* given, Purpose purpose) {
  const auto args =
      read_struct(given, tilehound_default_weight_gradient_args(),
                  offsetof(tilehound_weight_gradient_args, lda), "tilehound_weight_gradient_args");
  Shape shape{read_extent(args.rows, "rows", kMaxRows), read_extent(args.groups, "groups", kMaxGroups),
              read_extent(args.height, "height", kMaxSide), read_extent(args.width, "width", kMaxSide),
              read_type(args.type, "type")};
  if (const char* why = unsupported(shape)) throw Refusal(TILEHOUND_UNSUPPORTED, why);
  params_ = {.rows = shape.rows, .groups = shape.groups, .height = shape.height, .width = shape.width};
  if (empty()) return;

  if (shape.rows > 0) {
    check_vectors(params_.a = args.a, "a", purpose);
    check_vectors(params_.b = args.b, "b", purpose);
    params_.lda = read_stride(args.lda, "lda", shape.rows, shape.height);
    params_.ldb = read_stride(args.ldb, "ldb", shape.rows, shape.width);
  }
  check_pointer(params_.group_ends = args.group_ends, "group_ends", sizeof(int32_t), purpose);
  check_vectors(params_.d = args.d, "d", purpose);
  if (args.d != nullptr && (args.d == params_.a || args.d == params_.b))
    fail(Cause::kBadInput, "d is the same memory as a or b");
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
  shape.rows = std::max(shape.rows, 1);  // Without any, there are still zeros to write.
  problem_ = GradientProblem(shape);
}

WeightGradientParams GradientCall::params_at(const Pointers& at) const {
  WeightGradientParams placed = params_;
  place(at, placed.a, placed.b, placed.group_ends, placed.d);
  return placed;
}

uint64_t GradientCall::route_key() const { return hash_of(problem_.signature().series, rounded_rows()); }

}  // namespace tilehound::weight_gradient
