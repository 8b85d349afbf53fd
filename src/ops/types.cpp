#include "ops/types.hpp"

#include <array>

#include "ops/fields.hpp"

namespace tilehound {

std::string_view to_string(Dtype type) {
  constexpr std::array kNames = {"f16", "bf16", "f32", "tf32", "e4m3", "e5m2"};
  return kNames.at(static_cast<size_t>(type));
}

Dtype parse_dtype(std::string_view text) {
  std::string name = lowercase(text);
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (is_one_of(name, {"f16", "fp16", "half", "float16"})) return Dtype::kF16;
  if (is_one_of(name, {"bf16", "bfloat16"})) return Dtype::kBf16;
  if (is_one_of(name, {"f32", "fp32", "float", "float32"})) return Dtype::kF32;
  if (name == "tf32") return Dtype::kTf32;
  if (is_one_of(name, {"e4m3", "fp8", "float8_e4m3fn"})) return Dtype::kE4m3;
  if (is_one_of(name, {"e5m2", "float8_e5m2"})) return Dtype::kE5m2;
  fail(Cause::kBadInput, "the type is \"{}\"; expected f16, bf16, f32, tf32, e4m3 or e5m2", text);
}

}  // namespace tilehound
