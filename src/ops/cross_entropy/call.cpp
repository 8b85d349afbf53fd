#include "ops/cross_entropy/call.hpp"

#include "base/hash.hpp"

namespace tilehound::cross_entropy {

CrossEntropyCall::CrossEntropyCall(const tilehound_cross_entropy_args* given, Purpose purpose) {
  const auto args =
      read_struct(given, tilehound_default_cross_entropy_args(),
                  offsetof(tilehound_cross_entropy_args, ignore_index), "tilehound_cross_entropy_args");
  const Shape shape{read_extent(args.rows, "rows", kMaxExtent),
                    read_extent(args.classes, "classes", kMaxExtent), read_type(args.type, "type")};
  if (const char* why = unsupported(shape)) throw Refusal(TILEHOUND_UNSUPPORTED, why);
  params_ = {.rows = shape.rows,
             .classes = shape.classes,
             .logits = args.logits,
             .gradients = args.gradients,
             .stride = shape.rows > 1 ? args.stride : 0,
             .labels = reinterpret_cast<const i64*>(args.labels),
             .ignored = args.ignore_index,
             .weights = args.weights,
             .scale = args.scale,
             .losses = args.losses};
  if (empty()) return;
  problem_ = CrossEntropyProblem(shape);

  if (shape.classes == 0) fail(Cause::kBadInput, "classes is 0; expected 1 or more");
  if (shape.rows > 1 && (args.stride < shape.classes || args.stride > kMaxSpanBytes / shape.rows)) {
    fail(Cause::kBadInput, "stride is {}; expected at least the {} classes, and rows that span under 2 TiB",
         args.stride, shape.classes);
  }
  check_pointer(args.logits, "logits", size_of(shape.type), purpose);
  check_pointer(args.labels, "labels", sizeof(int64_t), purpose);
  check_pointer(args.losses, "losses", sizeof(float), purpose);
  check_alignment(args.weights, "weights", sizeof(float));
  if ((reinterpret_cast<uintptr_t>(args.logits) | reinterpret_cast<uintptr_t>(args.gradients)) % 16 != 0 ||
      params_.stride % 8 != 0) {
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("logits is {}, gradients {} and stride {}; rows must be aligned to 16 bytes",
                            args.logits, args.gradients, args.stride));
  }
}

Pointers CrossEntropyCall::pointers() const {
  return {params_.logits, params_.labels, params_.losses, params_.gradients, params_.weights};
}

CrossEntropyParams CrossEntropyCall::params_at(const Pointers& at) const {
  CrossEntropyParams placed = params_;
  place(at, placed.logits, placed.labels, placed.losses, placed.gradients, placed.weights);
  return placed;
}

ProblemPtr CrossEntropyCall::rounded() const {
  return problem_.with_tokens(bucket_of(params_.rows, 1, kMaxExtent));
}

uint64_t CrossEntropyCall::route_key() const {
  return hash_of(problem_.signature().series, bucket_of(params_.rows, 1, kMaxExtent));
}

}  // namespace tilehound::cross_entropy
