// Describes a call's matrices to TMA.
#pragma once

#include "gemm/launch.h"

namespace tilehound::gemm {

// A kernel reads as many of them as it declares.
using AllMaps = GemmMapsWith<true>;

// Fills the maps that the launch description has boxes for, and that the call will use.
void encode_maps(const GemmLaunch& launch, const GemmParams& call, AllMaps& maps);

// Makes the maps of the call `from` those of `to`, which has the same sizes and strides. The maps that
// encode_maps did not fill must be zeros.
void move_maps(const GemmParams& from, const GemmParams& to, AllMaps& maps);

}  // namespace tilehound::gemm
