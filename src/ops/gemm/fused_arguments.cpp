#include "ops/gemm/fused_arguments.hpp"

#include <limits>

#include "base/append_only_map.hpp"

namespace tilehound::gemm {
namespace {

// Beyond this many, a new text is parsed at each call.
constexpr size_t kMaxEpilogueTexts = 4096;

struct EpilogueText {
  std::string_view text;

  bool operator==(const EpilogueText&) const = default;
  size_t hash() const { return std::hash<std::string_view>{}(text); }
};

class ParsedEpilogues {
 public:
  // A kind with only its formula, bias and reads_c set.
  GemmKind parse(std::string_view text) {
    if (const GemmKind* known = kinds_.find({text})) return *known;
    GemmKind kind;
    set_epilogue(kind, text);
    const std::lock_guard lock(adding_);
    if (texts_.size() < kMaxEpilogueTexts) kinds_.insert({texts_.emplace_back(text)}, kind);
    return kind;
  }

 private:
  AppendOnlyMap<EpilogueText, GemmKind> kinds_{kMaxEpilogueTexts};
  std::mutex adding_;
  std::deque<std::string> texts_;  // Behind the keys.
};

void require_agreement(bool used, bool given, const char* term, const char* field, const char* unset) {
  if (used && !given) fail(Cause::kBadInput, "the epilogue uses {}, but {} is {}", term, field, unset);
  if (given && !used) {
    fail(Cause::kBadInput, "{} is set, but no epilogue uses {}; name it there, or leave {} {}", field, term,
         field, unset);
  }
}

void read_epilogue(const char* text, GemmKind& kind) {
  static auto& parsed = *new ParsedEpilogues;  // Never destroyed: calls may come while the process exits.
  const GemmKind stated = parsed.parse(text);
  require_agreement(stated.bias, kind.bias, "a bias", "bias", "null");
  require_agreement(stated.reads_c, kind.reads_c, "residual", "beta", "0");
  kind.formula = stated.formula;
}

const float* read_vector(const float* given, bool used, const char* field, Purpose purpose) {
  if (given != nullptr || purpose == Purpose::kLaunch)
    require_agreement(used, given != nullptr, field, field, "null");
  check_alignment(given, field, sizeof(float));
  return given;
}

// `dense` has the strides that apply to this kind, and `counts` how many places there are along each.
Scales read_scales(const tilehound_scales& given, const char* name, const Scales& dense,
                   const std::array<int, 3>& counts, Purpose purpose) {
  check_pointer(given.data, name, sizeof(float), purpose);
  const auto stride = [&](const char* field, int64_t value, int count, int64_t most) {
    if (value < 0 || value > most / count) {
      fail(Cause::kBadInput, "{}.{} is {}; expected 0 to {}", name, field, value, most / count);
    }
    return value;
  };
  // Kernels step through one matrix's scales with ints.
  constexpr int64_t kMostInMatrix = std::numeric_limits<int>::max() / 2;
  const auto [lines, blocks, matrices] = counts;
  Scales scales = dense;
  scales.data = given.data;
  if (lines > 1)
    scales.line_stride = static_cast<int>(stride("line_stride", given.line_stride, lines, kMostInMatrix));
  if (blocks > 1)
    scales.block_stride = static_cast<int>(stride("block_stride", given.block_stride, blocks, kMostInMatrix));
  if (matrices > 1)
    scales.batch_stride = stride("batch_stride", given.batch_stride, matrices, kMaxSpanBytes / 4);
  return scales;
}

void read_fp8(const tilehound_gemm_args& args, Purpose purpose, Reading& call) {
  GemmParams& params = call.params;
  if (const Alignment alignment = alignment_of(call.kind, params); alignment.a < 16 || alignment.b < 16) {
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("FP8 needs the pointer and strides of {} to be multiples of 16 bytes",
                            alignment.a < 16 ? "a" : "b"));
  }
  const bool by_lines = call.kind.scaling != Scaling::kTensor;
  const bool by_blocks = call.kind.has_block_scales();
  const int blocks = by_blocks ? ceil_div(params.k, kScaleBlock) : 1;
  const int b_lines = by_blocks ? ceil_div(params.n, kScaleBlock) : by_lines ? params.n : 1;
  const GemmParams dense = dense_call(call.shape());
  if (call.kind.scaling != Scaling::kDynamic) {
    params.a_scales = read_scales(args.a_scales, "a_scales", dense.a_scales,
                                  {by_lines ? params.m : 1, blocks, call.matrices()}, purpose);
  } else if (args.a_scales.data != nullptr) {
    fail(Cause::kBadInput, "a_scales is set, but with dynamic scaling the call finds those itself");
  }
  params.b_scales =
      read_scales(args.b_scales, "b_scales", dense.b_scales, {b_lines, blocks, params.batch}, purpose);
}

void read_groups(const tilehound_gemm_args& args, Reading& call) {
  GemmParams& params = call.params;
  check_alignment(args.group_ends, "group_ends", sizeof(int32_t));
  if (args.stride_bias < 0 || args.stride_bias > kMaxSpanBytes / kMaxGroups) {
    fail(Cause::kBadInput, "stride_bias is {}; expected 0 to {}", args.stride_bias,
         kMaxSpanBytes / kMaxGroups);
  }
  params.group_ends = args.group_ends;
  params.stride_bias = args.stride_bias;
  params.stride_a = params.stride_c = params.stride_d = 0;
}

}  // namespace

void read_fused_kind(const tilehound_gemm_args& args, GemmKind& kind) {
  if (args.epilogue != nullptr) read_epilogue(args.epilogue, kind);
  kind.scaling = read_constant(
      args.scaling, "scaling", "a TILEHOUND_SCALING_ constant",
      std::array{Scaling::kNone, Scaling::kTensor, Scaling::kRow, Scaling::kBlock, Scaling::kDynamic});
  kind.fast_sums =
      read_constant(args.fast_accumulation, "fast_accumulation", "0 or 1", std::array{false, true});
  kind.grouped = args.group_ends != nullptr;
}

void read_fused_operands(const tilehound_gemm_args& args, Purpose purpose, Reading& call) {
  const Formula& formula = call.kind.formula;
  call.params.row_scale = read_vector(args.row_scale, formula.uses(Op::kRowScale), "row_scale", purpose);
  call.params.column_scale =
      read_vector(args.column_scale, formula.uses(Op::kColumnScale), "column_scale", purpose);
  if (call.kind.grouped) {
    read_groups(args, call);
  } else if (args.stride_bias != 0) {
    fail(Cause::kBadInput, "stride_bias is {}, but only groups have a bias each", args.stride_bias);
  }
  if (is_fp8(call.kind.in)) {
    read_fp8(args, purpose, call);
  } else if (args.a_scales.data != nullptr || args.b_scales.data != nullptr) {
    fail(Cause::kBadInput, "a_scales and b_scales are for FP8 inputs, not {}", to_string(call.kind.in));
  }
}

}  // namespace tilehound::gemm
