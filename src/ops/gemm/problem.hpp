// GEMM as an operation.
#pragma once

#include "ops/gemm/shape.hpp"
#include "ops/problem.hpp"

namespace tilehound::gemm {

// Throws Cause::kBadInput unless every size is from 1 to kMaxExtent and the types are supported.
ProblemPtr make_problem(const Shape& shape);

// "m=16,n=4096,k=4096[,batch=1][,dtype=f16][,out=f16][,layout=tn][,epilogue=none]", for FP8
// "[,b_dtype=e4m3][,scales=tensor][,accumulate=accurate]", and "[,groups=8]" instead of a batch.
ProblemPtr parse_fields(std::string_view fields);

// Null if `problem` is of another operation.
const Shape* shape_of(const Problem& problem);

}  // namespace tilehound::gemm
