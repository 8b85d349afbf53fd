#include "ops/moe/call.hpp"

#include <cmath>
#include <limits>

#include "base/hash.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/moe/arguments.hpp"

namespace tilehound::moe {
namespace {

constexpr int kAlignment = 16;
constexpr int kMaxSize = std::numeric_limits<int>::max();

Shape read_shape(const tilehound_moe_args& args) {
  using enum MoeActivation;
  if (args.reserved != 0) fail(Cause::kBadInput, "reserved is {}; expected 0", args.reserved);
  Shape shape{.kind = {.type = read_type(args.type, "type"),
                       .weights = read_constant(args.format, "format", "a TILEHOUND_EXPERTS_ constant",
                                                std::array{MoeWeights::kPlain, MoeWeights::kFp8}),
                       .activation = read_constant(args.activation, "activation", "a TILEHOUND_MOE_ constant",
                                                   std::array{kSwiglu, kGeglu, kGegluTanh, kRelu2}),
                       .interleaved = read_switch(args.interleaved, "interleaved"),
                       .transposed = read_switch(args.transposed, "transposed"),
                       .format = gemm::read_format(args.packed, "packed")},
              .tokens = read_extent(args.tokens, "tokens", kMaxSize),
              .experts = read_extent(args.experts, "experts", kMaxSize),
              .top = read_extent(args.top, "top", kMaxSize),
              .hidden = read_extent(args.hidden, "hidden", kMaxSize),
              .intermediate = read_extent(args.intermediate, "intermediate", kMaxSize),
              .ranks = std::clamp(read_extent(args.ranks, "ranks", kMaxSize), 1, kMaxRanks)};
  if (!shape.kind.gated() && (args.interleaved != 0 || args.limit != 0 || args.up_offset != 0))
    fail(Cause::kBadInput, "interleaved, limit and up_offset need an activation with a gate");
  if (const std::string reason = unsupported(shape); !reason.empty())
    throw Refusal(TILEHOUND_UNSUPPORTED, reason);
  return shape;
}

void read_gate(const tilehound_moe_args& args, MoeParams& params) {
  if (!(args.limit >= 0))
    fail(Cause::kBadInput, "limit is {}; expected a number that is not negative", args.limit);
  if (args.gate_scale != 0 && (!std::isnormal(args.gate_scale) || args.gate_scale < 0))
    fail(Cause::kBadInput, "gate_scale is {}; expected a finite number that is not negative",
         args.gate_scale);
  if (args.gate_scale != 0 && args.gate_scale != 1 && args.activation != TILEHOUND_MOE_SWIGLU)
    fail(Cause::kBadInput, "gate_scale is {}, but only SwiGLU has one", args.gate_scale);
  if (!std::isfinite(args.up_offset))
    fail(Cause::kBadInput, "up_offset is {}; expected a finite number", args.up_offset);
  if (args.limit != 0) params.limit = args.limit;
  if (args.gate_scale != 0) params.gate_scale = args.gate_scale;
  params.up_offset = args.up_offset;
}

// In bytes, as `dense` and `most` are.
i64 read_pitch(int64_t stride, const char* name, int element_bytes, i64 dense, i64 most) {
  if (stride < 0) fail(Cause::kBadInput, "{} is {}; it cannot be negative", name, stride);
  if (stride >= most / element_bytes || stride * element_bytes % kAlignment != 0) {
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("{} is {}; expected a multiple of {} that is below {}", name, stride,
                            kAlignment / element_bytes, most / element_bytes));
  }
  return stride == 0 ? dense : stride * element_bytes;
}

struct ExpertsNames {
  const char* data;
  const char* row_stride;
  const char* expert_stride;
  const char* bias;
  const char* scales;
};

void read_experts(const tilehound_experts& given, const ExpertsNames& names, const Shape& shape,
                  Purpose purpose, Experts& experts) {
  if (shape.kind.is_packed() && given.row_stride != 0)
    fail(Cause::kBadInput, "{} is {}, but packed weights have none", names.row_stride, given.row_stride);
  const int bytes = shape.kind.fp8() || shape.kind.is_packed() ? 1 : 2;
  const i64 rows = experts.expert_pitch / experts.row_pitch;
  experts.row_pitch =
      read_pitch(given.row_stride, names.row_stride, bytes, experts.row_pitch, kMaxSpanBytes / rows);
  experts.expert_pitch =
      read_pitch(given.expert_stride, names.expert_stride, bytes, rows * experts.row_pitch, kMaxSpanBytes);
  check_vectors(experts.data = given.data, names.data, purpose);
  check_alignment(experts.bias = given.bias, names.bias, 2);
  if (shape.kind.fp8()) {
    check_pointer(experts.scales = static_cast<const float*>(given.scales), names.scales, sizeof(float),
                  purpose);
  } else if (given.scales != nullptr) {
    fail(Cause::kBadInput, "{} is set, but only FP8 weights have any", names.scales);
  }
}

}  // namespace

MoeCall::MoeCall(const tilehound_moe_args* given, Purpose purpose) {
  const tilehound_moe_args args =
      read_struct(given, {}, offsetof(tilehound_moe_args, x_stride), "tilehound_moe_args");
  const Shape shape = read_shape(args);
  problem_ = MoeProblem(shape);
  layer_ = dense_layer(shape);
  MoeParams& params = layer_.params;
  read_gate(args, params);
  params.wide_ids = read_switch(args.wide_ids, "wide_ids");
  params.weight_type = read_weight_type(args.weight_type);
  if (empty()) return;

  params.x_pitch = static_cast<u32>(read_pitch(args.x_stride, "x_stride", 2, params.x_pitch, kMaxSize));
  check_vectors(params.x = args.x, "x", purpose);
  check_vectors(params.y = args.y, "y", purpose);
  check_pointer(params.ids = args.expert_ids, "expert_ids", params.wide_ids != 0 ? 8 : 4, purpose);
  check_pointer(params.weights = args.expert_weights, "expert_weights", size_of(params.weight_type), purpose);
  read_experts(
      args.gate_up,
      {"gate_up.data", "gate_up.row_stride", "gate_up.expert_stride", "gate_up.bias", "gate_up.scales"},
      shape, purpose, layer_.gate_up);
  read_experts(args.down, {"down.data", "down.row_stride", "down.expert_stride", "down.bias", "down.scales"},
               shape, purpose, layer_.down);
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
}

Pointers MoeCall::pointers() const {
  const auto& [shape, params, gate_up, down] = layer_;
  return {params.x,  params.y,     params.ids, params.weights, gate_up.data,
          down.data, gate_up.bias, down.bias,  gate_up.scales, down.scales};
}

uint64_t MoeCall::route_key() const { return hash_of(problem_.signature().series, rounded_tokens()); }

Layer MoeCall::layer_at(const Pointers& at) const {
  Layer placed = layer_;
  auto& [shape, params, gate_up, down] = placed;
  place(at, params.x, params.y, params.ids, params.weights, gate_up.data, down.data, gate_up.bias, down.bias,
        gate_up.scales, down.scales);
  return placed;
}

}  // namespace tilehound::moe
