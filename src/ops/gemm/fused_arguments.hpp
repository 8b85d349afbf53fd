// The fields of tilehound_gemm_args beyond a plain product's: the epilogue, FP8's scales and the groups.
#pragma once

#include "ops/gemm/call.hpp"

namespace tilehound::gemm {

// A call while it is being read.
struct Reading {
  GemmKind kind;
  GemmParams& params;

  int matrices() const { return kind.grouped ? 1 : params.batch; }  // Of A, C and D.
  Shape shape() const { return {params.m, params.n, params.k, params.batch, kind}; }
};

// Completes a kind that has its types and layout, and whose bias and reads_c say what the call gives.
void read_fused_kind(const tilehound_gemm_args& args, GemmKind& kind);

// For a call that is not empty, and whose other operands have been read.
void read_fused_operands(const tilehound_gemm_args& args, Purpose purpose, Reading& call);

}  // namespace tilehound::gemm
