// What a call costs besides time.
#pragma once

#include "ops/problem.hpp"

namespace tilehound {

// Of a kernel to which the problem's trial has no objection. The error is left at 0.
Usage usage_of(const Problem& problem, const jit::Cubin& kernel, Workbench& workbench);

}  // namespace tilehound
