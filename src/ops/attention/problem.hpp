// Attention as an operation. Its tokens() are its keys; with_tokens() also sets the queries if they are as
// many.
#pragma once

#include "ops/attention/shape.hpp"
#include "ops/problem.hpp"

namespace tilehound::attention {

// Of canonical(shape). Throws Cause::kBadInput if the shape is unsupported.
ProblemPtr make_problem(const Shape& shape);

// "heads=32,q=4096,d=128[,batch=1][,kv_heads=heads][,kv=q][,dtype=type][,causal][,window=N][,before=N]
// [,after=N][,bottom_right][,varlen]"
ProblemPtr parse_fields(std::string_view fields, Dtype type = Dtype::kF16);

// Null if `problem` is of another operation.
const Shape* shape_of(const Problem& problem);

}  // namespace tilehound::attention
