// The names of element types.
#pragma once

#include <string_view>

#include "common/types.h"

namespace tilehound {

std::string_view to_string(Dtype type);  // "f16", "bf16", "f32", "tf32", "e4m3", "e5m2"

// Also "half", "FP16", "torch.float16" and their like. Throws Cause::kBadInput with the choices.
Dtype parse_dtype(std::string_view text);

}  // namespace tilehound
