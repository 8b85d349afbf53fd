// Describes a call's matrices to TMA.
#pragma once

#include "gemm/launch.h"

namespace tilehound::gemm {

// Fills the maps that the launch description has boxes for, and that the call will use.
void encode_maps(const GemmLaunch& launch, const GemmParams& call, GemmMaps& maps);

}  // namespace tilehound::gemm
