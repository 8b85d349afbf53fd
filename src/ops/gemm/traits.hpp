// The traits that configs of every GEMM family have.
#pragma once

#include "ops/gemm/space.hpp"

namespace tilehound::gemm {

void add_common_traits(const Query& query, const Config& config, Profile& profile);

}  // namespace tilehound::gemm
