// The fields of tilehound_gemm_args beyond a plain product's: the epilogue, FP8's scales and the groups.
#pragma once

#include "runtime/arguments.hpp"

namespace tilehound::runtime {

// Completes a kind that has its types and layout, and whose bias and reads_c say what the call gives.
void read_fused_kind(const tilehound_gemm_args& args, GemmKind& kind);

// For a call that is not empty, and whose other operands have been read.
void read_fused_operands(const tilehound_gemm_args& args, Purpose purpose, Call& call);

}  // namespace tilehound::runtime
