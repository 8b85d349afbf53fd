#include "ops/gemm/call.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <tuple>
#include <utility>

#include "ops/gemm/fused_arguments.hpp"
#include "ops/gemm/packing.hpp"

namespace tilehound::gemm {
namespace {

GemmKind read_kind(const tilehound_gemm_args& args) {
  const auto [a_k_major, b_k_major] =
      read_constant(args.layout, "layout", "a TILEHOUND_LAYOUT_ constant",
                    std::array{std::pair{true, true}, std::pair{true, false}, std::pair{false, false},
                               std::pair{false, true}});
  GemmKind kind{read_type(args.a_type, "a_type"),
                read_type(args.d_type, "d_type"),
                a_k_major,
                b_k_major,
                args.bias != nullptr || args.siblings[0].bias != nullptr || args.siblings[1].bias != nullptr,
                args.beta != 0};
  const Dtype b_type = read_type(args.b_type, "b_type");
  if (args.scaling == TILEHOUND_SCALING_DYNAMIC && std::exchange(kind.in, b_type) != kind.out)
    throw Refusal(TILEHOUND_UNSUPPORTED, "with dynamic scaling, a_type must be d_type");
  kind.mixed_fp8 = is_fp8(kind.in) && is_fp8(b_type) && b_type != kind.in;
  if (b_type != kind.b_type()) {
    throw Refusal(TILEHOUND_UNSUPPORTED, formatted("A is {} and B is {}; they must be of one type",
                                                   to_string(kind.in), to_string(b_type)));
  }
  read_fused_kind(args, kind);
  kind.format = read_format(args.b_format, "b_format");
  if (const std::string why = unsupported(kind); !why.empty()) throw Refusal(TILEHOUND_UNSUPPORTED, why);
  return kind;
}

// A batch of matrices as they lie in memory: each has `lines` runs of `length` contiguous elements.
struct Matrices {
  std::string_view name;
  const void* pointer;
  Dtype type;
  int64_t lines;
  int64_t length;
  int64_t batch;
  int64_t ld;
  int64_t stride;
};

// With canonical strides.
Matrices checked(Matrices operand, Purpose purpose) {
  auto& [name, pointer, type, lines, length, batch, ld, stride] = operand;
  check_pointer(pointer, name, size_of(type), purpose);
  if (ld < 0 || (lines > 1 && ld < length)) {
    fail(Cause::kBadInput, "ld{} is {}; with this layout and these sizes it must be at least {}", name, ld,
         length);
  }
  if (stride < 0) fail(Cause::kBadInput, "stride_{} is {}; it cannot be negative", name, stride);
  if (lines == 1) ld = length;
  if (batch == 1) stride = lines * length;

  const double span = static_cast<double>(batch - 1) * static_cast<double>(stride) +
                      static_cast<double>(lines - 1) * static_cast<double>(ld) + static_cast<double>(length);
  if (span * size_of(type) >= static_cast<double>(kMaxSpanBytes)) {
    fail(Cause::kBadInput,
         "with ld{0} {1} and stride_{0} {2}, {0} spans 1 TiB or more; check its sizes and strides", name, ld,
         stride);
  }
  return operand;
}

// Runs start at i * stride + j * ld, and two collide if they start less than a run's length apart.
bool batches_collide(const Matrices& d) {
  const int64_t matrix_span = (d.lines - 1) * d.ld + d.length;
  if (d.batch == 1 || d.stride >= matrix_span) return false;
  if (d.stride < d.length) return true;
  if (d.ld >= (d.batch - 1) * d.stride + d.length) return false;
  // With more elements than places some must collide. Otherwise the shorter loop below is at most 2^20 long.
  if (d.batch * d.lines > ((d.batch - 1) * d.stride + matrix_span) / d.length) return true;

  std::pair outer{d.batch, d.stride};
  std::pair inner{d.lines, d.ld};
  if (outer.first > inner.first) std::swap(outer, inner);
  const auto [count, step] = inner;
  for (int64_t i = 1; i < outer.first; ++i) {
    const int64_t below = i * outer.second / step;
    const int64_t gap = i * outer.second % step;
    if ((below < count && gap < d.length) || (below + 1 < count && step - gap < d.length)) return true;
  }
  return false;
}

// A is read by then.
void read_packed_weight(const tilehound_gemm_args& args, Purpose purpose, Reading& call) {
  GemmParams& params = call.params;
  const GemmParams dense = dense_call(call.shape());
  check_pointer(args.b, "b", 16, purpose);
  check_alignment(args.b_up, "b_up", 16);
  if (args.b != nullptr && args.b == args.d)
    fail(Cause::kBadInput, "d is the same memory as b; only c may be");
  if (params.batch > 1 &&
      (args.stride_b < 0 || args.stride_b % 16 != 0 || args.stride_b > kMaxSpanBytes / params.batch)) {
    fail(Cause::kBadInput,
         "stride_b is {}; expected the bytes from one packed matrix to the next, a multiple of 16",
         args.stride_b);
  }
  std::tie(params.b, params.ldb) = std::tie(args.b, dense.ldb);
  params.stride_b = params.batch > 1 ? args.stride_b : dense.stride_b;
  if (alignment_of(call.kind, params).a < 16) {
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  "packed weights need the pointer and stride of a to be multiples of 16 bytes");
  }
}

void read_factors(const tilehound_gemm_args& args, Purpose purpose, Reading& call) {
  GemmParams& params = call.params;
  const auto factor = [&](std::string_view name, const void* pointer, bool k_major, int64_t other, int64_t ld,
                          int64_t batch, int64_t stride) {
    if (pointer != nullptr && pointer == args.d) {
      fail(Cause::kBadInput, "d is the same memory as {}; only c may be", name);
    }
    return checked({name, pointer, name == "a" ? call.kind.a_type() : call.kind.in,
                    k_major ? other : params.k, k_major ? params.k : other, batch, ld, stride},
                   purpose);
  };
  const Matrices a =
      factor("a", args.a, call.kind.a_k_major, params.m, args.lda, call.matrices(), args.stride_a);
  params.alpha = args.alpha;
  std::tie(params.a, params.lda, params.stride_a) = std::tie(a.pointer, a.ld, a.stride);
  if (call.kind.is_packed()) return read_packed_weight(args, purpose, call);
  const Matrices b = factor("b", args.b, call.kind.b_k_major, args.b_up != nullptr ? params.n / 2 : params.n,
                            args.ldb, params.batch, args.stride_b);
  std::tie(params.b, params.ldb, params.stride_b) = std::tie(b.pointer, b.ld, b.stride);
}

void check_halves(const tilehound_gemm_args& args, const GemmKind& kind) {
  if (args.b_up == nullptr && args.bias_up == nullptr) return;
  if (!kind.gated())
    fail(Cause::kBadInput, "b_up and bias_up are for a gated pair, but the epilogue has none");
  if (args.bias_up != nullptr && !kind.bias) fail(Cause::kBadInput, "bias_up is set, but bias is null");
  if (args.b_up != nullptr && args.b_up == args.d)
    fail(Cause::kBadInput, "d is the same memory as b_up; only c may be");
  if (is_fp8(kind.in)) throw Refusal(TILEHOUND_UNSUPPORTED, "FP8 needs a gated pair's halves side by side");
  check_alignment(args.b_up, "b_up", size_of(kind.in));
  check_alignment(args.bias_up, "bias_up", size_of(kind.out));
}

void read_output(const tilehound_gemm_args& args, Purpose purpose, Reading& call) {
  GemmParams& params = call.params;
  const int columns = call.kind.output_columns(params.n);
  const Matrices d = checked(
      {"d", args.d, call.kind.out, params.m, columns, call.matrices(), args.ldd, args.stride_d}, purpose);
  if (batches_collide(d)) {
    fail(Cause::kBadInput,
         "with stride_d {} and ldd {}, the {} matrices of d, each {} by {}, land on each other", d.stride,
         d.ld, d.batch, d.lines, d.length);
  }
  std::tie(params.d, params.ldd, params.stride_d) = std::tie(args.d, d.ld, d.stride);
  check_alignment(args.bias, "bias", size_of(call.kind.out));
  params.bias = args.bias;
  if (!call.kind.reads_c) return;

  const Matrices c = checked(
      {"c", args.c, call.kind.out, params.m, columns, call.matrices(), args.ldc, args.stride_c}, purpose);
  if (c.pointer != nullptr && c.pointer == d.pointer && (c.ld != d.ld || c.stride != d.stride)) {
    fail(Cause::kBadInput, "c is d, so ldc and stride_c must be {} and {}, not {} and {}", d.ld, d.stride,
         c.ld, c.stride);
  }
  params.beta = args.beta;
  std::tie(params.c, params.ldc, params.stride_c) = std::tie(c.pointer, c.ld, c.stride);
}

}  // namespace

void GemmCall::read_siblings(const tilehound_gemm_args& args) {
  int64_t end = 0;
  for (int number = 0; number < kLaterSiblings; ++number) {
    const auto& [first, b, bias] = args.siblings[number];
    if (first == 0 && b == nullptr && bias == nullptr) {
      end = args.n;  // No later one may follow.
      continue;
    }
    if (first <= end || first >= args.n || b == nullptr || b == args.d) {
      fail(
          Cause::kBadInput,
          "siblings[{}] has the first column {} and the weights {}; expected a column between {} and {}, and "
          "memory other than d's",
          number, first, b, end, args.n);
    }
    check_alignment(bias, "a sibling's bias", size_of(kind().out));
    const uintptr_t addresses = reinterpret_cast<uintptr_t>(b) | reinterpret_cast<uintptr_t>(args.b);
    if (!kind().allows_siblings() || params.batch != 1 || params.k == 0 || addresses % 16 != 0 ||
        (first | args.n) % 64 != 0) {
      throw Refusal(TILEHOUND_UNSUPPORTED,
                    "siblings need one 16-bit product with no epilogue but a bias, and weights that are "
                    "contiguous in K, aligned to 16 bytes, and a multiple of 64 wide");
    }
    siblings_.at(number) = b;
    params.siblings[number] = {.first = static_cast<int>(end = first), .bias = bias};
  }
}

GemmCall::GemmCall(const tilehound_gemm_args* given, Purpose purpose) {
  const auto args = read_struct(given, tilehound_default_gemm_args(), offsetof(tilehound_gemm_args, alpha),
                                "tilehound_gemm_args");
  Reading call{read_kind(args), params};
  call.params.m = read_extent(args.m, "m", kMaxExtent);
  call.params.n = read_extent(args.n, "n", kMaxExtent);
  call.params.k = read_extent(args.k, "k", kMaxExtent);
  call.params.batch = read_extent(args.batch, "batch", kMaxExtent);
  if (empty()) return;

  // Without a product alpha keeps its default, so that an infinite one cannot turn the empty sum into NaN.
  if (args.alpha == 0 && (is_fp8(call.kind.in) || call.kind.is_packed()))
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  "alpha is 0, which is not supported with FP8 inputs or packed weights");
  if (args.alpha == 0) call.params.k = 0;
  if (const std::string why = unsupported(call.shape()); !why.empty())
    throw Refusal(TILEHOUND_UNSUPPORTED, why);
  if (call.params.k > 0) read_factors(args, purpose, call);
  read_output(args, purpose, call);
  read_fused_operands(args, purpose, call);
  check_halves(args, call.kind);
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
  batch_invariant = read_constant(args.batch_invariant, "batch_invariant", "0 or 1", std::array{false, true});
  b_up_ = params.k > 0 ? args.b_up : nullptr;
  bias_up_ = args.bias_up;
  problem_ = {call.shape(), {}};
  read_siblings(args);
  if (has_separate_halves()) params = params_at(pointers(), nullptr);
  problem_ = {call.shape(), alignment_of(call.kind, params)};
}

}  // namespace tilehound::gemm
