#include "ops/gemm/shape.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"

namespace tilehound::gemm {
namespace {

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

int matrix_alignment(const void* pointer, Dtype type, int rows, i64 leading, int batch, i64 stride) {
  u64 bits = reinterpret_cast<uintptr_t>(pointer) | 16U;
  if (rows > 1) bits |= static_cast<u64>(leading) * size_of(type);
  if (batch > 1) bits |= static_cast<u64>(stride) * size_of(type);
  return static_cast<int>(bits & -bits);
}

}  // namespace

std::string_view to_string(Dtype type) {
  if (type == Dtype::kF16) return "f16";
  return type == Dtype::kBf16 ? "bf16" : "f32";
}

Dtype parse_dtype(std::string_view text) {
  std::string name = lower_case(text);
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (is_one_of(name, {"f16", "fp16", "half", "float16"})) return Dtype::kF16;
  if (is_one_of(name, {"bf16", "bfloat16"})) return Dtype::kBf16;
  if (is_one_of(name, {"f32", "fp32", "float", "float32"})) return Dtype::kF32;
  fail(Cause::kBadInput, "the type is \"{}\"; expected f16, bf16 or, for the output, f32", text);
}

std::string_view layout_name(const GemmKind& kind) {
  if (kind.a_k_major) return kind.b_k_major ? "tn" : "nn";
  return kind.b_k_major ? "tt" : "nt";
}

void set_layout(GemmKind& kind, std::string_view name) {
  const std::string layout = lower_case(name);
  if (!is_one_of(layout, {"tn", "nn", "nt", "tt"})) {
    fail(Cause::kBadInput, "the layout is \"{}\"; expected tn, nn, nt or tt", name);
  }
  kind.b_k_major = layout[0] == 't';
  kind.a_k_major = layout[1] == 'n';
}

std::string_view epilogue_name(const GemmKind& kind) {
  if (kind.reads_c) return kind.bias ? "beta+bias" : "beta";
  return kind.bias ? "bias" : "";
}

void set_epilogue(GemmKind& kind, std::string_view name) {
  std::string epilogue = lower_case(name);
  std::erase(epilogue, ' ');
  if (!is_one_of(epilogue, {"", "none", "bias", "beta", "beta+bias", "bias+beta"})) {
    fail(Cause::kBadInput, "the epilogue is \"{}\"; expected none, bias, beta or beta+bias", name);
  }
  kind.bias = epilogue.find("bias") != std::string::npos;
  kind.reads_c = epilogue.find("beta") != std::string::npos;
}

std::string unsupported(const GemmKind& kind) {
  if (kind.in == Dtype::kF32) return "f32 inputs are not supported; use f16 or bf16";
  if (kind.out != kind.in && kind.out != Dtype::kF32) {
    return formatted("{0} inputs give {0} or f32 output, not {1}", to_string(kind.in), to_string(kind.out));
  }
  return "";
}

Alignment alignment_of(const GemmKind& kind, const GemmParams& call) {
  const int a_rows = kind.a_k_major ? call.m : call.k;
  const int b_rows = kind.b_k_major ? call.n : call.k;
  return {.a = matrix_alignment(call.a, kind.in, a_rows, call.lda, call.batch, call.stride_a),
          .b = matrix_alignment(call.b, kind.in, b_rows, call.ldb, call.batch, call.stride_b),
          .d = matrix_alignment(call.d, kind.out, call.m, call.ldd, call.batch, call.stride_d)};
}

GemmParams dense_call(const Shape& shape) {
  return {.m = static_cast<int>(shape.m),
          .n = static_cast<int>(shape.n),
          .k = static_cast<int>(shape.k),
          .batch = static_cast<int>(shape.batch),
          .beta = shape.kind.reads_c ? 1.0F : 0.0F,
          .lda = shape.kind.a_k_major ? shape.k : shape.m,
          .ldb = shape.kind.b_k_major ? shape.k : shape.n,
          .ldc = shape.n,
          .ldd = shape.n,
          .stride_a = shape.m * shape.k,
          .stride_b = shape.n * shape.k,
          .stride_c = shape.m * shape.n,
          .stride_d = shape.m * shape.n};
}

}  // namespace tilehound::gemm
